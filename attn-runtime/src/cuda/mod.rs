//! The CUDA back end.

mod backward;
mod card;
mod forward;
mod int8;
mod latent;
mod loader;
mod memory;
mod module;
mod origin;
mod packed;
mod params;
mod scratch;
mod select;
mod steps;
mod tensor_map;
mod tiled;
mod tuning;

use std::fmt;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DriverError, result, sys};
pub use memory::{Buffer, Lent};
#[cfg(feature = "jit")]
pub use tuning::Tables;

use self::card::{Card, Traits};
use self::memory::Storage;
use crate::call::Call;
use crate::device::{Backend, Owner, OwnerMut, Selection, Uses};
use crate::error::ensure;
use crate::plan::Problem;
use crate::steps::StepKernels;
use crate::table::Table;
use crate::{Device, Error, ErrorKind, Result};

/// A stream on an NVIDIA GPU of compute capability 8.0 or later.
///
/// A `Cuda` and its clones share the kernels that they have loaded, so make one and keep it.
#[derive(Clone)]
pub struct Cuda {
    card: Arc<Card>,
    stream: Arc<CudaStream>,
    shared_bytes: u32,
    #[cfg(feature = "jit")]
    tables: Arc<Tables>,
    #[cfg(feature = "jit")]
    forced: Option<attn_codegen::cuda::schedule::Schedule>,
}

impl Cuda {
    /// The default stream of the GPU with this index.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::from_stream(card::open(ordinal)?.default_stream())
    }

    /// A stream that the program already has.
    pub fn from_stream(stream: Arc<CudaStream>) -> Result<Self> {
        let card = Arc::new(Card::new(stream.context().clone())?);
        Ok(Self {
            shared_bytes: card.shared_bytes,
            #[cfg(feature = "jit")]
            tables: Arc::new(Tables::of(&card.name)),
            #[cfg(feature = "jit")]
            forced: None,
            card,
            stream,
        })
    }

    /// Where the work goes.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The same GPU and kernels, on a `CUstream` that another library owns.
    ///
    /// # Safety
    /// The stream must belong to this GPU's context, and outlive the result and its clones. The caller orders its
    /// work with that of other streams.
    pub unsafe fn with_raw_stream(&self, stream: usize) -> Self {
        // SAFETY: these are this function's own conditions.
        let stream = unsafe { self.card.context.wrap_borrowed_stream(std::ptr::with_exposed_provenance_mut(stream)) };
        Self { stream, ..self.clone() }
    }

    /// The same device, choosing kernels as a card with less shared memory, and so without `wgmma`, would.
    #[doc(hidden)]
    pub fn with_shared_memory(&self, bytes: usize) -> Self {
        Self { shared_bytes: bytes.min(self.shared_bytes as usize) as u32, ..self.clone() }
    }

    /// The same device, following these tuning tables alone.
    #[doc(hidden)]
    #[cfg(feature = "jit")]
    pub fn with_tables(&self, tables: Tables) -> Self {
        Self { tables: Arc::new(tables), ..self.clone() }
    }

    /// The same device, with this schedule for every forward kernel of its family.
    ///
    /// # Safety
    /// The schedule must be legal for every key that is planned with the result.
    #[doc(hidden)]
    #[cfg(feature = "jit")]
    pub unsafe fn with_schedule(&self, schedule: attn_codegen::cuda::schedule::Schedule) -> Self {
        Self { forced: Some(schedule), ..self.clone() }
    }

    /// What decides which kernels it can run, and how they are compiled.
    #[doc(hidden)]
    pub fn traits(&self) -> Traits {
        let Card { name, driver, multiprocessors, .. } = &*self.card;
        let (name, arch, shared_bytes) = (name.clone(), self.card.arch(), self.shared_bytes);
        Traits { name, arch, driver: *driver, multiprocessors: *multiprocessors, shared_bytes }
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Device for Cuda {
    fn name(&self) -> String {
        format!("cuda:{} ({})", self.card.context.ordinal(), self.card.name)
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().during("waiting for the GPU")
    }
}

/// What a plan launches.
pub enum Kernels {
    Forward(forward::Kernels),
    Backward(backward::Kernels),
    Int8(int8::Kernels),
}

impl Backend for Cuda {
    type Storage = Storage;
    type Kernels = Kernels;

    fn allocate(&self, bytes: usize) -> Result<Storage> {
        Storage::new(&self.stream, bytes, None)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Storage> {
        Storage::new(&self.stream, bytes.len(), Some(bytes))
    }

    fn share(storage: &Storage) -> (usize, Owner<'_>) {
        (storage.address, Owner::Cuda(&storage.buffer))
    }

    fn lend(storage: &mut Storage) -> (usize, OwnerMut<'_>) {
        (storage.address, OwnerMut::Cuda(Lent::new(&mut storage.buffer)))
    }

    unsafe fn download(&self, from: usize, owner: Owner<'_>, to: &mut [u8]) -> Result<()> {
        if !to.is_empty() {
            let mut uses = Uses::default();
            uses.reads.push(owner);
            // SAFETY: the caller vouches for the source, and `to` is borrowed until the copy has finished.
            let mut copy = || unsafe { result::memcpy_dtoh_async(to, from as u64, self.stream.cu_stream()) };
            self.enqueue(uses, || copy().during("copying to the host"))?;
        }
        self.synchronize()
    }

    unsafe fn copy(&self, copies: &[(usize, usize, usize)], uses: Uses<'_>) -> Result<()> {
        let copy = |&(from, to, bytes): &(usize, usize, usize)| {
            // SAFETY: these are this function's own conditions.
            unsafe { result::memcpy_dtod_async(to as u64, from as u64, bytes, self.stream.cu_stream()) }
        };
        self.enqueue(uses, || copies.iter().filter(|copy| copy.2 > 0).try_for_each(copy).during("copying on the GPU"))
    }

    unsafe fn overwrite(&self, to: usize, bytes: &[u8], uses: Uses<'_>) -> Result<()> {
        let what = "copying to the GPU";
        self.enqueue(uses, || {
            let is_live =
                self.stream.capture_status().during(what)? == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
            ensure!(
                is_live,
                "a copy from the host can't be captured in a graph; make it before the capture, or between replays"
            );
            // The caller's bytes may be pinned, and then the copy would outlast their borrow.
            let pageable = bytes.to_vec();
            // SAFETY: the caller vouches for the destination, and the driver stages pageable memory before it returns.
            unsafe { result::memcpy_htod_async(to as u64, &pageable, self.stream.cu_stream()) }.during(what)
        })
    }

    fn steps(&self, table: &Table) -> Result<Arc<dyn StepKernels<Self>>> {
        steps::load(self, table)
    }

    fn select(&self, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
        Ok(if problem.key.backward {
            backward::select(self, table, problem)?.map(Kernels::Backward)
        } else if problem.key.quant.is_some() {
            int8::select(self, table, problem)?.map(Kernels::Int8)
        } else {
            forward::select(self, table, problem)?.map(Kernels::Forward)
        })
    }

    fn tuning(kernels: &Kernels) -> Option<&str> {
        if let Kernels::Forward(kernels) = kernels { kernels.tuning.as_deref() } else { None }
    }

    unsafe fn launch(&self, kernels: &Kernels, problem: &Problem, call: &Call, uses: Uses<'_>) -> Result<()> {
        // SAFETY: these are this function's own conditions, and `enqueue` makes the context current.
        self.enqueue(uses, || unsafe {
            match kernels {
                Kernels::Forward(kernels) => kernels.launch(self, problem, call),
                Kernels::Backward(kernels) => kernels.launch(self, problem, call),
                Kernels::Int8(kernels) => kernels.launch(self, problem, call),
            }
        })
    }
}

/// Turns the driver's errors into ours.
trait During<T> {
    fn during(self, what: &str) -> Result<T>;
}

impl<T> During<T> for std::result::Result<T, DriverError> {
    fn during(self, what: &str) -> Result<T> {
        self.map_err(|error| {
            let cause = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
            Error::new(ErrorKind::Device, format!("CUDA failed while {what}: {cause} ({:?})", error.0))
        })
    }
}
