//! The CPU back end.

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
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Cpu {}

impl Cpu {
    /// The processor, with the best instruction set that it has.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        "cpu".to_owned()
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

    fn select(&self, _: &Table, problem: &Problem) -> Result<Selection<()>> {
        fail!(Unsupported, "no CPU kernel for `{}`", problem.key)
    }

    unsafe fn launch(&self, _: &(), problem: &Problem, _: &Call, _: Uses<'_>) -> Result<()> {
        fail!(Unsupported, "no CPU kernel for `{}`", problem.key)
    }
}
