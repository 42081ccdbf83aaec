//! The CPU back end.

mod isa;
mod job;
mod reference;

use self::isa::Isa;
use self::job::Job;
use crate::call::Call;
use crate::device::{Backend, Owner, OwnerMut, Selection, Uses};
use crate::error::fail;
use crate::plan::Problem;
use crate::table::Table;
use crate::{Device, Result};

/// The matrix loops for each instruction set.
#[derive(Debug)]
pub struct Loops;

/// A variant's score and mask for each instruction set.
#[derive(Debug)]
pub struct ScoreStage;

/// This machine's processor.
#[derive(Clone, Debug)]
pub struct Cpu {
    isa: Isa,
}

impl Cpu {
    /// The processor, with the best instruction set that it has.
    pub fn new() -> Self {
        Self { isa: Isa::best() }
    }

    /// The processor limited to each instruction set that it has, from the portable one to the best.
    #[doc(hidden)]
    pub fn paths() -> Vec<Self> {
        Isa::ALL.into_iter().filter(|&isa| isa <= Isa::best()).map(|isa| Self { isa }).collect()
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

/// One cache line.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Line([u8; 64]);

impl Backend for Cpu {
    type Storage = Vec<Line>;
    type Kernels = ();

    fn allocate(&self, bytes: usize) -> Result<Vec<Line>> {
        match bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(size_of::<Line>())) {
            Ok(lines) => Ok(lines),
            Err(()) => fail!(Device, "out of memory: can't allocate {bytes} bytes"),
        }
    }

    fn upload(&self, bytes: &[u8]) -> Result<Vec<Line>> {
        let mut lines = self.allocate(bytes.len())?;
        bytemuck::cast_slice_mut(&mut lines)[..bytes.len()].copy_from_slice(bytes);
        Ok(lines)
    }

    fn share(storage: &Vec<Line>) -> (usize, Owner<'_>) {
        (storage.as_ptr().expose_provenance(), Owner::UNTRACKED)
    }

    fn lend(storage: &mut Vec<Line>) -> (usize, OwnerMut<'_>) {
        (storage.as_mut_ptr().expose_provenance(), OwnerMut::UNTRACKED)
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

    fn select(&self, _: &Table, _: &Problem) -> Result<Selection<()>> {
        Ok(Selection { kernels: (), name: "fwd_cpu_reference".to_owned(), fallback: None, workspace_bytes: 0 })
    }

    unsafe fn launch(&self, _: &(), problem: &Problem, call: &Call, _: Uses<'_>) -> Result<()> {
        // SAFETY: these are this function's own conditions.
        let job = unsafe { Job::new(problem, call)? };
        job.clear_unused_rows();
        reference::run(&job);
        Ok(())
    }
}
