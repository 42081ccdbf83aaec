//! The backward pass: its kernels, and in what order they run.

mod schedule;

use std::ptr::null_mut;
use std::sync::Arc;

use attn_spec::cuda::backward::{Backward, MaskGradient, PASS_THREADS, pass};
use attn_spec::cuda::{Family, MAP_THREADS, Params, entry};
use attn_spec::tensor_cores::backward_obstacle;
use cudarc::driver::sys::{self, CUtensorMap};

use self::schedule::Schedule;
use super::module::{Function, Module, pointer};
use super::origin::Origin;
use super::params::params;
use super::{Cuda, During, select, tensor_map};
use crate::Result;
use crate::call::Call;
use crate::device::Selection;
use crate::error::ensure;
use crate::plan::Problem;
use crate::table::Table;

/// For the kernels whose threads take one element after another.
const BLOCKS_PER_MULTIPROCESSOR: usize = 64;

/// What a run launches.
pub struct Kernels {
    module: Arc<Module>,
    schedule: Schedule,
    prepare: Function,
    map: Option<Function>,
    main: Function,
    queries: Function,
    keys: Option<Function>,
    sinks: Option<Function>,
    mask: Option<Function>,
}

pub fn select(cuda: &Cuda, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
    problem.require("CUDA's backward pass", |word| word != "invariant")?;
    let obstacle = backward_obstacle(problem.shape.dtype, problem.shape.qk_dim, problem.shape.v_dim);
    let (family, fallback) = select::family(cuda, problem, obstacle)?;
    let module = Origin::of(cuda, table, &problem.key)?.load(cuda, family)?;
    let schedule = Schedule::new(problem, module.launch, module.map.as_ref(), cuda.card.multiprocessors as usize)?;
    let optional = |wanted: bool, symbol| wanted.then(|| module.function(symbol, 0)).transpose();
    let (name, workspace_bytes) = (module.name.clone(), schedule.bytes);
    let kernels = Kernels {
        prepare: module.function(pass::PREPARE, 0)?,
        map: optional(module.map.is_some(), entry::MAP)?,
        main: module.function(entry::MAIN, module.launch.shared_bytes)?,
        queries: module.function(pass::QUERIES, 0)?,
        keys: optional(schedule.counts.parts > 1, pass::KEYS)?,
        sinks: optional(problem.program.sinks, pass::SINKS)?,
        mask: optional(problem.mask_gradient, pass::MASK)?,
        schedule,
        module,
    };
    Ok(Selection { kernels, name, fallback, workspace_bytes })
}

impl Kernels {
    /// # Safety
    /// As for `Backend::launch`, and the context must be current.
    pub unsafe fn launch(&self, cuda: &Cuda, problem: &Problem, call: &Call) -> Result<()> {
        let (shape, launch, stream) = (&problem.shape, self.module.launch, &*cuda.stream);
        let (tiled, persistent) = (launch.family != Family::Simple, launch.family == Family::Hopper);
        self.main.require_context(stream)?;
        ensure!(
            call.is_aligned(shape) || !tiled,
            "the plan is for rows of `q`, `k` and `v` that start on 16-byte boundaries, but these don't; plan again"
        );
        let map = self.module.map.as_ref().map(|reads| self.schedule.map(reads, problem, call, launch));
        let (map, map_entries) = map.unwrap_or_default();
        let (params, whole) = (Params { map, ..params(problem, call) }, self.schedule.bind(problem, call, tiled));
        let (works, records) = (whole.work_count as usize, whole.record_count as usize);
        let MaskGradient { address, batch, heads, queries, keys } = whole.grad_mask;
        let mask_len: usize = [batch, heads, queries, keys].map(|size| size as usize).iter().product();
        // The main kernel adds in no fixed order, which shows only where several weights share an element.
        let is_shared = [(batch, shape.batch), (heads, shape.q_heads), (queries, shape.q_len), (keys, shape.kv_len)];
        let adds_mask = tiled && !(problem.deterministic && is_shared.iter().any(|&(size, all)| size == 1 && all > 1));
        let for_main = if adds_mask { whole } else { Backward { grad_mask: MaskGradient::default(), ..whole } };
        let maps = (persistent && works > 0).then(|| self.tensor_maps(problem, &params, &whole)).transpose()?;

        let multiprocessors = cuda.card.multiprocessors as usize;
        let spread =
            |count: usize, each: u32| count.div_ceil(each as usize).min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors);
        let passes = [
            (Some(&self.prepare), records.max(multiprocessors), PASS_THREADS, &whole),
            (self.map.as_ref().filter(|_| works > 0), spread(map_entries, MAP_THREADS / 32), MAP_THREADS, &whole),
            (Some(&self.main), if persistent { works.min(multiprocessors) } else { works }, launch.threads, &for_main),
            (Some(&self.queries), records, PASS_THREADS, &whole),
            (self.keys.as_ref(), works / whole.parts as usize, PASS_THREADS, &whole),
            (self.sinks.as_ref().filter(|_| whole.grad_sinks != 0), shape.q_heads, PASS_THREADS, &whole),
            (self.mask.as_ref().filter(|_| !adds_mask), spread(mask_len, PASS_THREADS), PASS_THREADS, &whole),
        ];
        if adds_mask && mask_len > 0 {
            // SAFETY: the gradient is contiguous and has this many elements, and the caller vouches for its address.
            let status = unsafe { sys::cuMemsetD32Async(address, 0, mask_len, stream.cu_stream()) };
            status.result().during("clearing the mask's gradient")?;
        }
        for (function, blocks, threads, backward) in passes {
            let Some(function) = function.filter(|_| blocks > 0) else { continue };
            let maps = maps.as_ref().map_or(null_mut(), pointer);
            let arguments = &mut [pointer(&params), pointer(&call.args), pointer(backward), maps];
            // SAFETY: a kernel takes as many of the arguments and slots as it declares, in layouts that it asserts. The
            // caller vouches for the addresses, and the kernels stay inside the shapes and the workspace, whatever the
            // index arrays hold.
            unsafe { function.launch(stream, [blocks as u32, threads], arguments) }?;
        }
        Ok(())
    }

    fn tensor_maps(&self, problem: &Problem, params: &Params, backward: &Backward) -> Result<[CUtensorMap; 4]> {
        let (shape, launch) = (&problem.shape, self.module.launch);
        let batch = if shape.is_ragged() { 1 } else { shape.batch };
        let queries = |tensor, dim| tensor_map::encode(tensor, [batch, shape.q_heads, shape.q_len, dim], launch.rows);
        let keys = |tensor, dim| tensor_map::encode(tensor, [batch, shape.kv_heads, shape.kv_len, dim], launch.keys);
        Ok([
            queries(&params.q, shape.qk_dim)?,
            keys(&params.k, shape.qk_dim)?,
            keys(&params.v, shape.v_dim)?,
            queries(&backward.aligned_grad_out, shape.v_dim)?,
        ])
    }
}
