//! The exact forward pass: which kernels share a call, and in what order they run.

use std::ptr::null_mut;
use std::sync::Arc;

use attn_spec::cuda::{Family, Launch, Params, SHORT_QUERIES, Strided, entry, fits_latent_kernel};
use attn_spec::limits::MAX_LEN;

use super::module::{Function, pointer};
use super::origin::Origin;
use super::packed::Packed;
use super::params::{params, with_readable_addresses};
use super::scratch::Extent;
use super::tensor_map::TensorMaps;
use super::tiled::Tiled;
use super::{Cuda, select};
use crate::Result;
use crate::call::Call;
use crate::device::Selection;
use crate::error::{ensure, fail};
use crate::plan::Problem;
use crate::table::Table;

/// What a run launches. If there are both main kernels, a sequence's own number of queries chooses between them.
pub struct Kernels {
    family: Family,
    tiled: Option<Tiled>,
    packed: Option<Packed>,
    probs: Option<(Function, Launch, Extent)>,
    /// With its grid, and the offset in the workspace of an LSE for a call that gives none.
    mass: Option<(Function, [u32; 2], usize)>,
    /// Which tuning table chose the schedule, if one did.
    pub tuning: Option<Arc<str>>,
}

pub fn select(cuda: &Cuda, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
    let (family, fallback) = select::family(cuda, problem, None)?;
    let (shape, origin) = (&problem.shape, Origin::of(cuda, table, &problem.key)?);
    let (is_tiled, packed_queries) = division(problem, family);
    let is_latent = family == Family::Hopper && fits_latent_kernel(origin.key());
    let packed_family = if is_latent { Family::Latent } else { Family::Decode };
    let first = origin.tuned(cuda, if is_tiled { family } else { packed_family }, problem)?;
    let tiled = is_tiled.then(|| Tiled::new(cuda, first.module.clone(), problem)).transpose()?;
    // A table's decode schedules were timed with the GPU to themselves.
    let module = || if is_tiled { origin.load(cuda, packed_family) } else { Ok(first.module.clone()) };
    let packed = packed_queries.map(|most| Packed::new(cuda, &*module()?, problem, most, tiled.as_ref(), first.split));
    let packed = packed.transpose()?;
    let tiled_bytes = tiled.as_ref().map_or(0, |tiled| tiled.scratch.bytes);
    let mut bytes = packed.as_ref().map_or(tiled_bytes, |packed| packed.end(problem));

    let (mut probs, mut mass) = (None, None);
    if problem.return_probs {
        let simple = origin.load(cuda, Family::Simple)?;
        probs = Some((simple.function(entry::PROBS, 0)?, simple.launch, Extent::of(shape, simple.launch)?));
    }
    if problem.key_mass.is_some() {
        let (simple, lse) = (origin.load(cuda, Family::Simple)?, bytes.next_multiple_of(64));
        let threads = simple.launch.threads;
        let Ok(blocks) = i32::try_from(shape.batch * shape.kv_heads * shape.kv_len.div_ceil(threads as usize)) else {
            fail!(Unsupported, "`key_mass` has more than 2^31 blocks of {threads} keys; split the batch");
        };
        mass = Some((simple.function(entry::MASS, 0)?, [blocks as u32, threads], lse));
        bytes = lse + shape.lse_dims().iter().product::<usize>() * size_of::<f32>();
    }
    let names = tiled.iter().map(|tiled| &*tiled.module.name).chain(packed.iter().map(|packed| &*packed.name));
    let name = names.collect::<Vec<_>>().join(" and ");
    let kernels = Kernels { family, tiled, packed, probs, mass, tuning: first.note };
    Ok(Selection { name, fallback, workspace_bytes: bytes, kernels })
}

/// Whether the tiled kernel runs, and up to how many queries a sequence goes to a packed kernel, if one runs.
fn division(problem: &Problem, family: Family) -> (bool, Option<usize>) {
    let (shape, storage) = (&problem.shape, problem.key.storage);
    if family == Family::Simple || problem.dropout.is_some() {
        (true, None)
    } else if storage.latent || storage.sparse {
        (false, Some(MAX_LEN))
    } else if shape.q_len <= SHORT_QUERIES {
        (false, Some(SHORT_QUERIES))
    } else {
        // A ragged batch without a cache is rarely decoding, and should not pay for two more launches.
        let may_decode = storage.paged || problem.invariant || shape.q_len <= SHORT_QUERIES * shape.batch;
        (true, (shape.is_ragged() && may_decode).then_some(SHORT_QUERIES))
    }
}

impl Kernels {
    /// # Safety
    /// As for `Backend::launch`, and the context must be current.
    pub unsafe fn launch(&self, cuda: &Cuda, problem: &Problem, call: &Call) -> Result<()> {
        let shape = &problem.shape;
        self.tiled.iter().try_for_each(|tiled| tiled.main.require_context(&cuda.stream))?;
        ensure!(
            call.is_aligned(shape) || self.family == Family::Simple,
            "the plan is for rows of `q`, `k` and `v` that start on 16-byte boundaries, but these don't; plan again"
        );
        let call = &with_readable_addresses(problem, call);
        let mut params = params(problem, call);
        params.packed_queries = if self.packed.is_some() { SHORT_QUERIES as i32 } else { 0 };
        if let Some((.., offset)) = self.mass.as_ref().filter(|_| call.lse.is_none()) {
            let [head, batch] = [shape.q_len, if shape.is_ragged() { 0 } else { shape.q_heads * shape.q_len }];
            params.lse =
                Strided { address: (call.workspace + offset) as u64, batch: batch as i64, head: head as i64, row: 1 };
        }
        // SAFETY: these are this function's own conditions. A kernel takes as many of the arguments, and as many of
        // the slots, as it declares.
        unsafe {
            if !shape.is_empty() {
                self.attend(cuda, problem, call, &params)?;
            }
            if let Some((probs, launch, Extent { tiles, works: works @ 1.. })) = &self.probs {
                let params = Params { tiles: *tiles, works: *works, packed_queries: 0, ..params };
                probs.launch(&cuda.stream, [*works, launch.threads], &mut [pointer(&params), pointer(&call.args)])?;
            }
            if let Some((mass, grid, _)) = self.mass.as_ref().filter(|(_, [blocks, _], _)| *blocks > 0) {
                mass.launch(&cuda.stream, *grid, &mut [pointer(&params), pointer(&call.args)])?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`launch`](Self::launch), with the call's `params`.
    unsafe fn attend(&self, cuda: &Cuda, problem: &Problem, call: &Call, params: &Params) -> Result<()> {
        // SAFETY: these are this function's own conditions. The two main kernels write different rows, and the tiled
        // one starts early only if it is Hopper's, which awaits the packed one before it ends.
        unsafe {
            let Some(tiled) = &self.tiled else {
                return self.packed.iter().try_for_each(|packed| packed.launch(cuda, problem, call, params, || Ok(())));
            };
            let maps = (self.family == Family::Hopper).then(|| TensorMaps::new(tiled, problem, call, params));
            let (maps, scheduled) = (maps.transpose()?, tiled.prepare(cuda, problem, call, *params)?);
            let arguments = &mut [pointer(&scheduled), pointer(&call.args), maps.as_ref().map_or(null_mut(), pointer)];
            let mut attend = |early| tiled.attend(cuda, &scheduled, early, arguments);
            match &self.packed {
                Some(packed) => packed.launch(cuda, problem, call, params, || attend(packed.shares)),
                None => attend(false),
            }
        }
    }
}
