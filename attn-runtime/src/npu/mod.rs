//! The Ascend back end.

mod card;
mod launch;
mod loader;
mod memory;
mod nz;
mod params;
mod scratch;
mod select;
mod steps;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use attn_npu::acl::Handle;
use attn_npu::{Cann, INSTALL};

pub use self::card::Card;
use self::memory::Storage;
use self::select::Kernels;
use crate::call::Call;
use crate::device::{Backend, Owner, OwnerMut, Selection, Uses};
use crate::error::fail;
use crate::plan::Problem;
use crate::steps::StepKernels;
use crate::table::Table;
use crate::{Device, Result};

/// A stream on an Ascend NPU of the Atlas A2 series.
///
/// This back end has only run on a CPU model of the chip. It has never been compiled by bisheng or run on an NPU.
#[derive(Clone)]
pub struct Npu {
    card: &'static Card,
    stream: usize,
    nz: bool,
}

impl Npu {
    /// The NPU with this index, through the CANN that `ASCEND_HOME_PATH` names.
    ///
    /// Every value that this gives for one index shares a stream and its loaded kernels. Calls make the NPU their
    /// thread's current one.
    pub fn new(ordinal: usize) -> Result<Self> {
        let Some(cann) = Cann::configured() else { fail!(Unavailable, "an NPU needs CANN: {INSTALL}") };
        Self::through(&cann.0, ordinal)
    }

    /// As `new`, through the installation in this folder.
    #[doc(hidden)]
    pub fn through(cann: &Path, ordinal: usize) -> Result<Self> {
        let card = Card::open(Cann(cann.to_owned()), ordinal)?;
        Ok(Self { card, stream: card.stream, nz: false })
    }

    /// The same NPU and kernels, on an `aclrtStream` that another library owns.
    ///
    /// # Safety
    /// The stream must belong to this NPU's default context, and outlive the result and its clones. The caller orders
    /// its work with that of other streams.
    #[must_use]
    pub unsafe fn with_raw_stream(&self, stream: usize) -> Self {
        Self { stream, ..self.clone() }
    }

    /// The same stream, for paged caches in the NZ format, which the cube cores read without converting it.
    ///
    /// Such a cache keeps its shape, `[pages, page_size, kv_heads, dim]` with contiguous pages and a `dim` that is a
    /// multiple of 16. Within a page the elements lie as `[kv_heads * dim / 16, page_size, 16]`. Attention over a page
    /// table and the [`Append`](crate::steps::Append) step take it so; other tensors are as ever. So a cache that
    /// is written here needs a page table to be read, and a [`ContiguousCache`](crate::cache::ContiguousCache) is refused.
    #[must_use]
    pub fn with_nz_caches(&self) -> Self {
        Self { nz: true, ..self.clone() }
    }

    fn stream(&self) -> Handle {
        std::ptr::with_exposed_provenance_mut(self.stream)
    }
}

impl fmt::Debug for Npu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Device for Npu {
    fn name(&self) -> String {
        format!("npu:{} ({})", self.card.ordinal, self.card.chip)
    }

    fn synchronize(&self) -> Result<()> {
        self.card.enter(Uses::default())?;
        // SAFETY: the stream is this device's.
        let waited = self.card.check(unsafe { (self.card.acl.aclrtSynchronizeStream)(self.stream()) }, "running");
        self.card.take_deferred().and(waited)
    }
}

impl Backend for Npu {
    type Storage = Storage;
    type Kernels = Kernels;

    fn allocate(&self, bytes: usize) -> Result<Storage> {
        Storage::new(self.card, bytes, None)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Storage> {
        Storage::new(self.card, bytes.len(), Some(bytes))
    }

    fn share(storage: &Storage) -> (usize, Owner<'_>) {
        (storage.address, Owner::Npu(storage.card))
    }

    fn lend(storage: &mut Storage) -> (usize, OwnerMut<'_>) {
        (storage.address, OwnerMut::Npu(storage.card))
    }

    unsafe fn download(&self, from: usize, owner: Owner<'_>, to: &mut [u8]) -> Result<()> {
        self.card.enter(Uses { reads: [owner].into_iter().collect(), ..Uses::default() })?;
        self.synchronize()?;
        // SAFETY: these are this function's own conditions.
        unsafe { self.copy_to_host(from, to) }
    }

    unsafe fn copy(&self, copies: &[(usize, usize, usize)], uses: Uses<'_>) -> Result<()> {
        self.card.enter(uses)?;
        // SAFETY: these are this function's own conditions.
        copies.iter().try_for_each(|&(from, to, bytes)| unsafe { self.copy_within(from, to, bytes) })
    }

    fn select(&self, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
        select::select(self, table, problem)
    }

    unsafe fn launch(&self, kernels: &Kernels, problem: &Problem, call: &Call, uses: Uses<'_>) -> Result<()> {
        self.card.enter(uses)?;
        // SAFETY: these are this function's own conditions, and the device is current.
        unsafe { launch::launch(self, kernels, problem, call) }
    }

    fn appends_in_fractals(&self) -> bool {
        self.nz
    }

    fn steps(&self, table: &Table) -> Result<Arc<dyn StepKernels<Self>>> {
        Ok(Arc::new(steps::Launchers::load(self.card, table)?))
    }
}
