//! The CPU back end. The runtime schedules, packs and keeps the softmax; generated code multiplies and scores.

mod backward;
mod block;
mod block_map;
mod cache;
mod dropout;
mod epilogue;
mod evaluator;
mod forward;
mod gradients;
mod isa;
mod job;
mod kernel;
pub mod loops;
mod mass;
pub mod math;
mod modify;
mod product;
mod quant;
mod reference;
mod rows;
mod schedule;
mod scorer;
mod scratch;
pub mod simd;
mod softmax;
pub mod stage;
mod state;
mod steps;
mod team;
mod visibility;

use std::sync::Arc;

use attn_spec::Implementation;

pub use self::isa::Isa;
use self::job::Job;
use self::kernel::Kernel;
pub use self::loops::Loops;
use self::scratch::ALIGNMENT;
pub use self::stage::ScoreStage;
use self::team::{RunWorkers, Team};
use crate::call::Call;
use crate::device::{Backend, Owner, OwnerMut, Selection, Uses};
use crate::error::fail;
use crate::plan::Problem;
use crate::steps::StepKernels;
use crate::table::Table;
use crate::{Device, Result};

/// This machine's processor.
///
/// Work runs on the current rayon pool, with at most as many threads as the pool that it was planned in has.
#[derive(Clone, Debug)]
pub struct Cpu {
    isa: Isa,
    team: Team,
}

impl Cpu {
    /// The processor, with the fastest instruction set that it has.
    pub fn new() -> Self {
        Self { isa: Isa::best(), team: Team::Rayon }
    }

    /// The processor limited to each instruction set that it has, from the portable one up.
    #[doc(hidden)]
    pub fn paths() -> Vec<Self> {
        Isa::present().map(|isa| Self { isa, team: Team::Rayon }).collect()
    }

    /// Uses another library's threads, and never rayon's. `run(count, worker)` must call `worker` once for each index
    /// below `count`, which is at most `threads`, and wait for them all.
    #[doc(hidden)]
    #[must_use]
    pub fn with_team(self, threads: usize, run: RunWorkers) -> Self {
        Self { team: Team::Foreign(threads, run), ..self }
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        format!("cpu ({})", self.isa.name())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

/// Bytes, with enough to spare that an aligned start can be found among them.
///
/// Asking the allocator for the alignment would make it write the zeros. This way pages are not touched until used.
pub struct Memory(Vec<u8>);

impl Memory {
    fn padding(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % ALIGNMENT
    }
}

impl Backend for Cpu {
    type Storage = Memory;
    /// None for the reference.
    type Kernels = Option<Kernel>;

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        match bytemuck::allocation::try_zeroed_vec(bytes.saturating_add(ALIGNMENT)) {
            Ok(bytes) => Ok(Memory(bytes)),
            Err(()) => fail!(Device, "out of memory: can't allocate {bytes} bytes"),
        }
    }

    fn upload(&self, bytes: &[u8]) -> Result<Memory> {
        let mut memory = self.allocate(bytes.len())?;
        let start = memory.padding();
        memory.0[start..][..bytes.len()].copy_from_slice(bytes);
        Ok(memory)
    }

    fn share(storage: &Memory) -> (usize, Owner<'_>) {
        (storage.0.as_ptr().expose_provenance() + storage.padding(), Owner::UNTRACKED)
    }

    fn lend(storage: &mut Memory) -> (usize, OwnerMut<'_>) {
        (storage.0.as_mut_ptr().expose_provenance() + storage.padding(), OwnerMut::UNTRACKED)
    }

    unsafe fn download(&self, from: usize, _: Owner<'_>, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and a `&mut` overlaps nothing that is borrowed.
        unsafe { self.copy(&[(from, to.as_mut_ptr().expose_provenance(), to.len())], Uses::default()) }
    }

    unsafe fn copy(&self, copies: &[(usize, usize, usize)], _: Uses<'_>) -> Result<()> {
        for &(from, to, bytes) in copies {
            let (from, to) = (std::ptr::with_exposed_provenance::<u8>(from), std::ptr::with_exposed_provenance_mut(to));
            // SAFETY: these are this function's own conditions.
            unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) };
        }
        Ok(())
    }

    fn steps(&self, _: &Table) -> Result<Arc<dyn StepKernels<Self>>> {
        Ok(Arc::new(steps::Kernels))
    }

    fn select(&self, table: &Table, problem: &Problem) -> Result<Selection<Option<Kernel>>> {
        let isa = match problem.implementation {
            Implementation::Reference => return Ok(reference::select(problem)),
            Implementation::Portable => Isa::Portable,
            Implementation::Tuned if self.isa == Isa::Portable => {
                fail!(
                    Unsupported,
                    "implementation `tuned` needs a CPU with AVX2 or NEON; use `auto`, `portable` or `reference`"
                )
            }
            _ => self.isa,
        };
        Ok(Kernel::select(isa, self.team.threads(), table, problem))
    }

    unsafe fn launch(&self, kernel: &Option<Kernel>, problem: &Problem, call: &Call, _: Uses<'_>) -> Result<()> {
        // SAFETY: these are this function's own conditions.
        let job = unsafe { Job::new(problem, call)? };
        // SAFETY: as above, and a `Cpu` only ever has an instruction set of this machine.
        unsafe {
            match &call.gradients {
                Some(gradients) => {
                    gradients::prepare(kernel.as_ref().map_or(Isa::Portable, |kernel| kernel.isa), &job, gradients)
                }
                None => job.clear_unused_rows(),
            }
            match (kernel, &call.gradients) {
                _ if problem.shape.batch == 0 => {}
                (Some(kernel), Some(gradients)) => backward::run(kernel, &job, gradients, self.team),
                (Some(kernel), None) => forward::run(kernel, &job, self.team),
                (None, _) => reference::run(&job, self.team),
            }
        }
        Ok(())
    }
}
