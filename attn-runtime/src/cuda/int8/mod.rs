//! 8-bit attention: two passes quantise K and V into the workspace, and a tiled kernel reads them there.

mod balance;
mod room;

use attn_spec::cuda::Family;
use attn_spec::cuda::int8::{self, Format, MAX_DIM};
use attn_spec::{DType, Implementation};

use self::room::Room;
use super::module::{Function, pointer};
use super::origin::Origin;
use super::params::{params, with_readable_addresses};
use super::scratch::Extent;
use super::tiled::Tiled;
use super::{Cuda, select};
use crate::Result;
use crate::call::Call;
use crate::device::Selection;
use crate::error::{ensure, fail};
use crate::plan::Problem;
use crate::table::Table;

/// The first compute capability with FP8 tensor cores.
const FIRST_WITH_FP8: (u32, u32) = (8, 9);

/// What a run launches.
pub struct Kernels {
    passes: [Function; 2],
    tiled: Tiled,
    room: Room,
    /// Whether some tiles are short, so that the tall ones of every head must go first.
    balanced: bool,
}

pub fn select(cuda: &Cuda, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
    let (family, fallback) = family(cuda, problem)?;
    let origin = Origin::of(cuda, table, &problem.key)?;
    let module = origin.load(cuda, family)?;
    let format = Format::new(origin.key(), module.launch.keys);
    let (name, passes) =
        (module.name.clone(), [module.function(int8::MEASURE, 0)?, module.function(int8::QUANTISE, 0)?]);
    let mut tiled = Tiled::new(cuda, module, problem)?;
    let tiles = balance::tiles(problem, tiled.module.launch, cuda.card.multiprocessors as usize);
    if let Some(tiles) = tiles {
        let works = tiles * problem.shape.batch * problem.shape.q_heads;
        tiled.scratch.extent = Extent { tiles: tiles as u32, works: works as u32 };
    }
    let room = Room::new(&problem.shape, format, cuda.card.multiprocessors, tiled.scratch.bytes)?;
    let kernels = Kernels { passes, tiled, room, balanced: tiles.is_some() };
    Ok(Selection { name, fallback, workspace_bytes: room.end, kernels })
}

/// The exact kernels are never a stand-in: they would accept `qk_quant` and ignore it.
fn family(cuda: &Cuda, problem: &Problem) -> Result<(Family, Option<String>)> {
    let (shape, card) = (&problem.shape, &cuda.card);
    if problem.invariant {
        fail!(Unsupported, "`invariant` doesn't support `qk_quant`, whose scales depend on other rows; leave one out");
    }
    if problem.implementation == Implementation::Reference {
        fail!(Unsupported, "CUDA has no `reference` implementation with `qk_quant`; use `auto`, or the CPU's");
    }
    let dim = shape.qk_dim.max(shape.v_dim);
    if dim > MAX_DIM {
        fail!(Unsupported, "`qk_quant` on CUDA serves head dims up to {MAX_DIM}, but this is {dim}; leave it out");
    }
    if let Some(obstacle) = select::obstacle(problem) {
        fail!(Unsupported, "`qk_quant` on CUDA can't serve this call: {obstacle}; leave it out");
    }
    if problem.key.quant.is_some_and(|quant| quant.pv_dtype == DType::E4M3) && card.capability < FIRST_WITH_FP8 {
        fail!(Unsupported, "`pv_dtype` is e4m3, but {} has no FP8 tensor cores; use f16", card.name);
    }
    select::family(cuda, problem, None)
}

impl Kernels {
    /// # Safety
    /// As for `Backend::launch`, and the context must be current.
    pub unsafe fn launch(&self, cuda: &Cuda, problem: &Problem, call: &Call) -> Result<()> {
        self.tiled.main.require_context(&cuda.stream)?;
        ensure!(
            call.is_aligned(&problem.shape),
            "`qk_quant` needs rows of `q`, `k` and `v` that start on 16-byte boundaries, but these don't"
        );
        if problem.shape.is_empty() {
            return Ok(());
        }
        let call = &with_readable_addresses(problem, call);
        let quantised = self.room.at(call.workspace, problem.smooth_k);
        // SAFETY: these are this function's own conditions. The workspace has the room that the plan asked for, and the
        // kernels stay inside it whatever the index arrays hold.
        unsafe {
            let mut params = self.tiled.prepare(cuda, problem, call, params(problem, call))?;
            if self.balanced {
                params.tail = params.works;
            }
            let arguments = &mut [pointer(&params), pointer(&call.args), pointer(&quantised)];
            if problem.shape.batch == 0 {
                return Ok(());
            }
            let [measure, quantise] = &self.passes;
            measure.launch(&cuda.stream, self.room.grid, arguments)?;
            quantise.launch_early(cuda, self.room.grid, arguments)?;
            self.tiled.attend(cuda, &params, true, arguments)
        }
    }
}
