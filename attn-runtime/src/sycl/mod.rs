//! The SYCL back end.

mod card;
#[cfg(feature = "jit")]
mod jit;
mod launch;
mod loader;
mod memory;
mod scratch;
mod select;
mod steps;

use std::fmt;
use std::sync::Arc;

pub use memory::Storage;

use self::card::Card;
use self::select::Kernels;
use crate::call::Call;
use crate::device::{Backend, Owner, OwnerMut, Selection, Uses};
use crate::plan::Problem;
use crate::steps::StepKernels;
use crate::table::Table;
use crate::{Device, Error, ErrorKind, Result};

/// An in-order SYCL queue on an Intel GPU, or on Intel's SYCL runtime for CPUs.
///
/// Dropping a [`Tensor`](crate::Tensor) or a [`Workspace`](crate::Workspace) waits for the queue that made it.
#[derive(Clone)]
pub struct Sycl(Arc<Card>);

impl Sycl {
    /// The device with this index. Intel's GPUs come first, and then CPUs.
    ///
    /// Every call with one index gives the same queue.
    pub fn new(ordinal: usize) -> Result<Self> {
        Card::open(ordinal).map(Self)
    }

    /// A queue that the program already has, such as torch's `Stream.sycl_queue`. It must be in order.
    ///
    /// # Safety
    /// `queue` must be the address of a `sycl::queue` of the same `libsycl` as attnsmith's. It is copied, so it may be
    /// destroyed afterwards. The caller orders its work with that of other queues, and keeps the tensors of other
    /// queues alive until that work has finished.
    pub unsafe fn from_raw_queue(queue: usize) -> Result<Self> {
        // SAFETY: these are this function's own conditions.
        unsafe { Card::share(queue) }.map(|card| Self(Arc::new(card)))
    }

    /// The address of the `sycl::queue` that the work goes to. It is valid while this or a clone lives.
    pub fn raw_queue(&self) -> usize {
        self.0.queue.address()
    }

    /// False for the runtime for CPUs, which is for testing: [`Cpu`](crate::Cpu) is much faster.
    pub fn is_gpu(&self) -> bool {
        self.0.about.is_gpu
    }
}

impl fmt::Debug for Sycl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name)
    }
}

impl Device for Sycl {
    fn name(&self) -> String {
        self.0.name.clone()
    }

    fn synchronize(&self) -> Result<()> {
        self.0.queue.wait().during("waiting for the device")
    }
}

impl Backend for Sycl {
    type Storage = Storage;
    type Kernels = Kernels;

    fn allocate(&self, bytes: usize) -> Result<Storage> {
        Storage::new(&self.0, bytes, None)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Storage> {
        Storage::new(&self.0, bytes.len(), Some(bytes))
    }

    fn share(storage: &Storage) -> (usize, Owner<'_>) {
        (storage.address, Owner::Sycl(storage))
    }

    fn lend(storage: &mut Storage) -> (usize, OwnerMut<'_>) {
        (storage.address, OwnerMut::Sycl(storage))
    }

    unsafe fn download(&self, from: usize, owner: Owner<'_>, to: &mut [u8]) -> Result<()> {
        let mut uses = Uses::default();
        uses.reads.push(owner);
        // SAFETY: the caller vouches for the source, and `to` is borrowed until the copy has finished.
        unsafe { self.copy(&[(from, to.as_mut_ptr().expose_provenance(), to.len())], uses)? };
        self.synchronize()
    }

    unsafe fn copy(&self, copies: &[(usize, usize, usize)], uses: Uses<'_>) -> Result<()> {
        self.0.require_own(&uses)?;
        // SAFETY: these are this function's own conditions.
        let copy = |&(from, to, bytes): &(usize, usize, usize)| unsafe { self.0.queue.copy(to, from, bytes) };
        copies.iter().filter(|copy| copy.2 > 0).try_for_each(copy).during("copying")
    }

    fn select(&self, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
        select::select(&self.0, table, problem)
    }

    unsafe fn launch(&self, kernels: &Kernels, problem: &Problem, call: &Call, uses: Uses<'_>) -> Result<()> {
        self.0.require_own(&uses)?;
        // SAFETY: these are this function's own conditions.
        unsafe { launch::launch(&self.0, kernels, problem, call) }
    }

    fn steps(&self, _: &Table) -> Result<Arc<dyn StepKernels<Self>>> {
        Ok(Arc::new(steps::Kernels::load(&self.0)?))
    }
}

/// Turns the runtime's exceptions into our errors.
trait During<T> {
    fn during(self, what: &str) -> Result<T>;
}

impl<T> During<T> for attn_sycl::Result<T> {
    fn during(self, what: &str) -> Result<T> {
        self.map_err(|cause| Error::new(ErrorKind::Device, format!("SYCL failed while {what}: {cause}")))
    }
}
