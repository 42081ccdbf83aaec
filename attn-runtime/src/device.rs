//! What a back end provides.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::Arc;

use arrayvec::ArrayVec;
use attn_spec::limits::MAX_PARAMS;

use crate::Result;
use crate::call::Call;
use crate::error::fail;
use crate::plan::Problem;
use crate::steps::StepKernels;
use crate::table::Table;

/// Where attention runs: [`Cpu`](crate::Cpu), or `Cuda`, `Sycl` or `Npu` with the feature of that name.
pub trait Device: Backend + Clone + Debug + Send + Sync + 'static {
    /// The hardware, for people to read.
    fn name(&self) -> String;

    /// Waits until the work enqueued so far has finished.
    fn synchronize(&self) -> Result<()>;
}

/// The private half of a [`Device`]. It can't be named outside this crate, which seals `Device`.
pub trait Backend {
    /// Owned memory, aligned to at least 64 bytes.
    type Storage: Send + Sync;
    /// The kernels that a plan runs.
    type Kernels: Send + Sync;

    /// Memory filled with zeros.
    fn allocate(&self, bytes: usize) -> Result<Self::Storage>;
    fn upload(&self, bytes: &[u8]) -> Result<Self::Storage>;
    /// The address, and who to tell about its use.
    fn share(storage: &Self::Storage) -> (usize, Owner<'_>);
    fn lend(storage: &mut Self::Storage) -> (usize, OwnerMut<'_>);

    /// Copies to the host, after the work enqueued so far.
    ///
    /// # Safety
    /// `to.len()` bytes at `from` must be readable on this device.
    unsafe fn download(&self, from: usize, owner: Owner<'_>, to: &mut [u8]) -> Result<()>;

    /// Enqueues copies within the device, each given as `(from, to, bytes)`.
    ///
    /// # Safety
    /// Each source must be readable and each destination writable, and they must not overlap.
    unsafe fn copy(&self, copies: &[(usize, usize, usize)], uses: Uses<'_>) -> Result<()>;

    /// Enqueues a copy from the host. `bytes` is not empty, and is not read after this returns.
    ///
    /// # Safety
    /// As many bytes at `to` must be writable on this device.
    unsafe fn overwrite(&self, to: usize, bytes: &[u8], uses: Uses<'_>) -> Result<()>
    where
        Self: Device,
    {
        let staged = self.upload(bytes)?;
        // SAFETY: the source is new, has these bytes and outlives the copy. The caller vouches for the destination.
        unsafe { self.copy(&[(Self::share(&staged).0, to, bytes.len())], uses)? };
        self.synchronize()
    }

    /// Chooses, and if need be compiles, the kernels for a problem.
    fn select(&self, table: &Table, problem: &Problem) -> Result<Selection<Self::Kernels>>;

    /// Enqueues the work, without allocating or waiting.
    ///
    /// # Safety
    /// `kernels` must come from `select` for `problem`, and `call` must have been bound to it. The call's memory,
    /// with the workspace that `select` asked for, must be borrowed until this returns.
    unsafe fn launch(&self, kernels: &Self::Kernels, problem: &Problem, call: &Call, uses: Uses<'_>) -> Result<()>;

    /// Which tuning table chose the kernels and what it says, if one did.
    fn tuning(_kernels: &Self::Kernels) -> Option<&str> {
        None
    }

    /// Whether the cache write gives pages a format that only attention through a page table reads.
    fn appends_in_fractals(&self) -> bool {
        false
    }

    /// Loads, and if need be compiles, the kernels of the [steps](crate::steps).
    fn steps(&self, _table: &Table) -> Result<Arc<dyn StepKernels<Self>>>
    where
        Self: Debug,
    {
        fail!(Unsupported, "{self:?} has no kernels for the steps around attention, such as a cache's append")
    }
}

/// What [`Backend::select`] chose.
pub struct Selection<K> {
    pub kernels: K,
    /// The main kernel's name.
    pub name: String,
    /// Why it is slower than this device's best, if it is.
    pub fallback: Option<String>,
    pub workspace_bytes: usize,
}

impl<K> Selection<K> {
    /// The same choice, with its kernels in another form.
    pub fn map<L>(self, wrap: impl FnOnce(K) -> L) -> Selection<L> {
        let Self { kernels, name, fallback, workspace_bytes } = self;
        Selection { kernels: wrap(kernels), name, fallback, workspace_bytes }
    }
}

/// The buffer behind a view, where a device orders work by buffer.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    Untracked(PhantomData<&'a ()>),
    #[cfg(feature = "cuda")]
    Cuda(&'a dyn crate::cuda::Buffer),
    #[cfg(feature = "sycl")]
    Sycl(&'a crate::sycl::Storage),
    #[cfg(feature = "npu")]
    Npu(&'a crate::npu::Card),
}

/// As [`Owner`], for a buffer that is written.
pub enum OwnerMut<'a> {
    Untracked(PhantomData<&'a mut ()>),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Lent<'a>),
    #[cfg(feature = "sycl")]
    Sycl(&'a crate::sycl::Storage),
    #[cfg(feature = "npu")]
    Npu(&'a crate::npu::Card),
}

impl Owner<'_> {
    pub const UNTRACKED: Self = Self::Untracked(PhantomData);
}

impl OwnerMut<'_> {
    pub const UNTRACKED: Self = Self::Untracked(PhantomData);

    pub fn reborrow(&mut self) -> OwnerMut<'_> {
        match self {
            Self::Untracked(_) => OwnerMut::UNTRACKED,
            #[cfg(feature = "cuda")]
            Self::Cuda(buffer) => OwnerMut::Cuda(buffer.reborrow()),
            #[cfg(feature = "sycl")]
            Self::Sycl(storage) => OwnerMut::Sycl(storage),
            #[cfg(feature = "npu")]
            Self::Npu(card) => OwnerMut::Npu(card),
        }
    }
}

/// Every tensor of `Inputs` and of `Saved`.
pub const MAX_READS: usize = 17 + MAX_PARAMS;
/// Every tensor of `Outputs` or of `Gradients`, and the workspace.
pub const MAX_WRITES: usize = 7;

/// The buffers that one piece of work touches.
#[derive(Default)]
pub struct Uses<'a> {
    pub reads: ArrayVec<Owner<'a>, MAX_READS>,
    pub writes: ArrayVec<OwnerMut<'a>, MAX_WRITES>,
}
