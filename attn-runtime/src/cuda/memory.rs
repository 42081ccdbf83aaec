//! cudarc's buffers as views, and the ordering of their uses between streams.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use arrayvec::ArrayVec;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use super::{Cuda, During};
use crate::device::{MAX_READS, MAX_WRITES, Owner, OwnerMut, Uses};
use crate::error::ensure;
use crate::geometry::Geometry;
use crate::{Element, Result, View, ViewMut};

/// One of cudarc's own buffers. Other implementors of its safe traits could give any address, so they are left out.
pub trait Buffer: Send + Sync {
    /// The stream that it was allocated on.
    fn home(&self) -> &Arc<CudaStream>;
    /// Makes `stream` wait for earlier writes. The guard records the read.
    fn begin_read<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

/// A [`Buffer`] that can be written.
pub trait BufferMut: Buffer {
    /// Makes `stream` wait for earlier reads and writes. The guard records the write.
    fn begin_write<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

/// A `&'a mut dyn BufferMut` that is covariant, so that a view's lifetime can shrink as a slice's does.
pub struct Lent<'a>(NonNull<dyn BufferMut + 'a>, PhantomData<&'a mut ()>);

// SAFETY: it is an exclusive borrow of a buffer that is `Send` and `Sync`.
unsafe impl Send for Lent<'_> {}
// SAFETY: as above.
unsafe impl Sync for Lent<'_> {}

impl<'a> Lent<'a> {
    pub(super) fn new(buffer: &'a mut impl BufferMut) -> Self {
        Self(NonNull::from(buffer), PhantomData)
    }

    pub fn reborrow(&mut self) -> Lent<'_> {
        Lent(self.0, PhantomData)
    }

    fn into_inner(mut self) -> &'a mut dyn BufferMut {
        // SAFETY: the buffer is borrowed exclusively for `'a`, and none of its methods stores a shorter borrow in it.
        unsafe { self.0.as_mut() }
    }
}

macro_rules! buffers {
    ($($buffer:ty),*; $($writable:ty),*) => {
        $(impl<T: Element> Buffer for $buffer {
            fn home(&self) -> &Arc<CudaStream> {
                DeviceSlice::stream(self)
            }

            fn begin_read<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.device_ptr(stream)
            }
        })*
        $(impl<T: Element> BufferMut for $writable {
            fn begin_write<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.device_ptr_mut(stream)
            }
        })*
    };
}

buffers!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; CudaSlice<T>, CudaViewMut<'_, T>);

impl<'a, T: Element> View<'a, Cuda, T> {
    /// All of a `CudaSlice`, `CudaView` or `CudaViewMut`, in row-major order.
    pub fn from_cuda(buffer: &'a (impl Buffer + DeviceSlice<T>), shape: &[usize]) -> Result<Self> {
        Ok(Self::from_parts(geometry(buffer, shape)?, Owner::Cuda(buffer)))
    }
}

impl<'a, T: Element> ViewMut<'a, Cuda, T> {
    /// All of a `CudaSlice` or `CudaViewMut`, in row-major order.
    pub fn from_cuda(buffer: &'a mut (impl BufferMut + DeviceSlice<T>), shape: &[usize]) -> Result<Self> {
        Ok(Self::from_parts(geometry(buffer, shape)?, OwnerMut::Cuda(Lent::new(buffer))))
    }
}

fn geometry<T: Element>(buffer: &(impl Buffer + DeviceSlice<T>), shape: &[usize]) -> Result<Geometry> {
    Geometry::contiguous(address(buffer), buffer.len(), T::DTYPE, shape)
}

fn address(buffer: &impl Buffer) -> usize {
    let (address, guard) = buffer.begin_read(buffer.home());
    // Nothing is read, so there is no use to record.
    std::mem::forget(guard);
    address as usize
}

/// A [`Tensor`](crate::Tensor)'s or a workspace's memory.
pub struct Storage {
    pub(super) buffer: CudaSlice<i32>,
    pub(super) address: usize,
}

impl Storage {
    /// It holds `contents`, or else zeros.
    pub(super) fn new(stream: &Arc<CudaStream>, bytes: usize, contents: Option<&[u8]>) -> Result<Self> {
        let allocating = format!("allocating {bytes} bytes");
        let buffer = stream.alloc_zeros(bytes.div_ceil(4).max(1)).during(&allocating)?;
        let mut storage = Self { address: address(&buffer), buffer };
        if let Some(contents) = contents.filter(|contents| !contents.is_empty()) {
            // SAFETY: any bits are a `u8`.
            let mut to = unsafe { storage.buffer.transmute_mut(contents.len()) }.expect("the buffer is large enough");
            stream.memcpy_htod(contents, &mut to).during("copying to the GPU")?;
            // The source may be pinned, and then the copy would outlast its borrow.
            stream.synchronize().during("copying to the GPU")?;
        }
        Ok(storage)
    }
}

impl Cuda {
    /// Calls `work` with the context current, after the buffers' uses on other streams and before their next ones.
    pub(super) fn enqueue(&self, uses: Uses<'_>, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let context = &self.card.context;
        context.bind_to_thread().during("selecting the GPU")?;
        // Events cost host time, and a program with one stream needs none.
        let needs_events = |home: &Arc<CudaStream>| {
            let (theirs, ours) = (home.context().ordinal(), context.ordinal());
            ensure!(
                home.context().cu_ctx() == context.cu_ctx(),
                "a tensor is in a context of GPU {theirs}, but the call is for another context, of GPU {ours}"
            );
            Ok(home.context().is_managing_stream_synchronization() || home.cu_stream() != self.stream.cu_stream())
        };
        let mut guards = ArrayVec::<_, { MAX_READS + MAX_WRITES }>::new();
        for owner in uses.reads {
            if let Owner::Cuda(buffer) = owner
                && needs_events(buffer.home())?
            {
                guards.push(buffer.begin_read(&self.stream).1);
            }
        }
        for owner in uses.writes {
            if let OwnerMut::Cuda(lent) = owner
                && let buffer = lent.into_inner()
                && needs_events(buffer.home())?
            {
                guards.push(buffer.begin_write(&self.stream).1);
            }
        }
        work()
    }
}
