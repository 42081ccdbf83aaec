//! candle's CUDA storage. The work goes on the device's own stream.

use std::sync::{Arc, Mutex, PoisonError};

use attnsmith::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use attnsmith::{Cuda, DType, View, ViewMut, Workspace};
use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::{CudaDevice, CudaStorage, Error, Result, Storage};

use crate::memory::{Memory, unsupported};

pub struct Gpu {
    ours: Cuda,
    theirs: CudaDevice,
    stream: Arc<CudaStream>,
}

impl Gpu {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        /// One for each context, so that its kernels are loaded once.
        static OPENED: Mutex<Vec<Cuda>> = Mutex::new(Vec::new());
        let stream = device.cuda_stream();
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        let known = opened.iter().position(|cuda| cuda.stream().context().cu_ctx() == stream.context().cu_ctx());
        let index = known.unwrap_or(opened.len());
        if known.is_none() {
            opened.push(Cuda::from_stream(stream.clone()).map_err(Error::wrap)?);
        }
        // SAFETY: the stream is of this context, and is kept beside the result. Buffers' guards order it with others.
        let ours = unsafe { opened[index].with_raw_stream(stream.cu_stream().expose_provenance()) };
        Ok(Self { ours, theirs: device.clone(), stream })
    }
}

impl Memory for Gpu {
    type Device = Cuda;
    type Storage = CudaStorage;
    type Guard<'a> = SyncOnDrop<'a>;

    fn device(&self) -> &Cuda {
        &self.ours
    }

    fn unwrap(storage: &Storage) -> Option<&CudaStorage> {
        if let Storage::Cuda(storage) = storage { Some(storage) } else { None }
    }

    fn wrap(storage: CudaStorage) -> Storage {
        Storage::Cuda(storage)
    }

    fn read<'a>(&'a self, name: &str, storage: &'a CudaStorage) -> Result<(View<'a, Cuda>, SyncOnDrop<'a>)> {
        fn span<'a, T>(data: &'a CudaSlice<T>, stream: &'a CudaStream) -> ((u64, SyncOnDrop<'a>), usize) {
            (data.device_ptr(stream), data.len())
        }
        let stream = &self.stream;
        let (((address, guard), len), dtype) = match &storage.slice {
            Slice::F32(data) => (span(data, stream), DType::F32),
            Slice::F16(data) => (span(data, stream), DType::F16),
            Slice::BF16(data) => (span(data, stream), DType::Bf16),
            Slice::I32(data) => (span(data, stream), DType::I32),
            Slice::U32(data) => (span(data, stream), DType::I32),
            Slice::I64(data) => (span(data, stream), DType::I64),
            Slice::U8(data) => (span(data, stream), DType::Bool),
            _ => return Err(unsupported(name, storage.dtype())),
        };
        // SAFETY: the elements are on this device and have the size of `dtype`, which takes any bits. They are borrowed
        // until the work is enqueued, and the stream and the guard order later writes and their release after it.
        Ok((unsafe { View::from_raw(address as usize, dtype, &[len], &[1]) }.map_err(Error::wrap)?, guard))
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<CudaStorage> {
        // SAFETY: a run writes every element of its outputs, and they are dropped unread if it fails.
        let slice = unsafe {
            match dtype {
                DType::F16 => Slice::F16(self.theirs.alloc(len)?),
                DType::Bf16 => Slice::BF16(self.theirs.alloc(len)?),
                _ => Slice::F32(self.theirs.alloc(len)?),
            }
        };
        Ok(CudaStorage { slice, device: self.theirs.clone() })
    }

    fn write<'a>(storage: &'a mut CudaStorage, shape: &[usize]) -> attnsmith::Result<ViewMut<'a, Cuda>> {
        match &mut storage.slice {
            Slice::F16(data) => ViewMut::from_cuda(data, shape).map(ViewMut::untyped),
            Slice::BF16(data) => ViewMut::from_cuda(data, shape).map(ViewMut::untyped),
            Slice::F32(data) => ViewMut::from_cuda(data, shape).map(ViewMut::untyped),
            _ => unreachable!("`allocate` gives no other type"),
        }
    }

    fn with_workspace(
        &self,
        bytes: usize,
        run: impl FnOnce(&mut Workspace<Cuda>) -> attnsmith::Result<()>,
    ) -> Result<()> {
        // SAFETY: a workspace may hold anything.
        let mut memory = (bytes > 0).then(|| unsafe { self.theirs.alloc::<u8>(bytes) }).transpose()?;
        let lent = memory.as_mut().map(|memory| memory.device_ptr_mut(&self.stream));
        let address = lent.as_ref().map_or(0, |(address, _guard)| *address as usize);
        // SAFETY: the memory is new, and is released on the stream that the work goes on, after it.
        let mut workspace = unsafe { Workspace::from_raw(address, bytes) }.map_err(Error::wrap)?;
        run(&mut workspace).map_err(Error::wrap)
    }
}
