//! Owned memory on a device.

use std::fmt;
use std::marker::PhantomData;

use attn_spec::DType;

use crate::device::{OwnerMut, Uses};
use crate::error::ensure;
use crate::geometry::{Geometry, element_count};
use crate::{Device, Element, Error, ErrorKind, Result, Untyped, View, ViewMut};

/// A row-major tensor that owns its memory. Programs that have their own buffers need only views.
///
/// ```
/// use attnsmith::{Cpu, DType, Tensor};
///
/// let mut lens = Tensor::from_slice(&Cpu::new(), &[5, 9], &[2])?;
/// lens.copy_from_slice(&[6, 10])?; // The address stays, as a captured graph needs.
/// assert_eq!((lens.dtype(), lens.to_vec()?), (DType::I32, vec![6, 10]));
/// # Ok::<(), attnsmith::Error>(())
/// ```
pub struct Tensor<D: Device, T = Untyped> {
    device: D,
    storage: D::Storage,
    geometry: Geometry,
    marker: PhantomData<T>,
}

impl<D: Device, T: Element> Tensor<D, T> {
    /// A tensor of zeros.
    pub fn zeros(device: &D, shape: &[usize]) -> Result<Self> {
        Tensor::zeros_of(device, T::DTYPE, shape)?.typed()
    }

    /// A copy of `data`.
    pub fn from_slice(device: &D, data: &[T], shape: &[usize]) -> Result<Self> {
        Tensor::from_bytes(device, T::DTYPE, bytemuck::cast_slice(data), shape)?.typed()
    }

    /// Replaces the elements, after the work enqueued so far. The tensor doesn't move, so a captured graph sees them.
    pub fn copy_from_slice(&mut self, data: &[T]) -> Result<()> {
        Geometry::contiguous(self.geometry.address, data.len(), T::DTYPE, self.shape())?;
        self.copy_to_start(data)
    }

    /// Replaces the first elements.
    pub(crate) fn copy_to_start(&mut self, data: &[T]) -> Result<()> {
        assert!(data.len() <= self.geometry.span());
        let ((address, owner), mut uses) = (D::lend(&mut self.storage), Uses::default());
        uses.writes.push(owner);
        if data.is_empty() {
            return Ok(());
        }
        // SAFETY: the storage is borrowed, and has at least as many bytes.
        unsafe { self.device.overwrite(address, bytemuck::cast_slice(data), uses) }
    }

    /// The elements, once the work enqueued so far has finished.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let bytes = self.to_bytes()?;
        let elements = bytes.chunks_exact(size_of::<T>()).map(bytemuck::checked::try_pod_read_unaligned);
        let not_bool = |_| Error::new(ErrorKind::Invalid, "a bool tensor holds a byte that is neither 0 nor 1");
        elements.collect::<std::result::Result<_, _>>().map_err(not_bool)
    }
}

impl<D: Device> Tensor<D> {
    /// A tensor of zeros, with its type given at run time.
    pub fn zeros_of(device: &D, dtype: DType, shape: &[usize]) -> Result<Self> {
        let len = element_count(dtype, shape)?;
        Self::over(device, device.allocate(len * dtype.size())?, len, dtype, shape)
    }

    /// A copy of `bytes`, which hold elements in the machine's byte order.
    pub fn from_bytes(device: &D, dtype: DType, bytes: &[u8], shape: &[usize]) -> Result<Self> {
        let len = element_count(dtype, shape)?;
        ensure!(
            bytes.len() == len * dtype.size(),
            "shape {shape:?} needs {len} {dtype} elements, which are {} bytes, but the data has {} bytes",
            len * dtype.size(),
            bytes.len()
        );
        Self::over(device, device.upload(bytes)?, len, dtype, shape)
    }

    fn over(device: &D, mut storage: D::Storage, len: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        let geometry = Geometry::contiguous(D::lend(&mut storage).0, len, dtype, shape)?;
        Ok(Self { device: device.clone(), storage, geometry, marker: PhantomData })
    }
}

impl<D: Device, T> Tensor<D, T> {
    /// Zeros of the type that `model` holds.
    pub(crate) fn zeros_like(device: &D, model: View<'_, D, T>, shape: &[usize]) -> Result<Self> {
        let Tensor { device, storage, geometry, .. } = Tensor::zeros_of(device, model.dtype(), shape)?;
        Ok(Self { device, storage, geometry, marker: PhantomData })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.geometry.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.geometry.dtype
    }

    /// Borrows it as an input.
    pub fn view(&self) -> View<'_, D, T> {
        View::from_parts(self.geometry, D::share(&self.storage).1)
    }

    /// Borrows it as an output.
    pub fn view_mut(&mut self) -> ViewMut<'_, D, T> {
        ViewMut::from_parts(self.geometry, D::lend(&mut self.storage).1)
    }

    /// The same tensor, if it holds `U`.
    pub fn typed<U: Element>(self) -> Result<Tensor<D, U>> {
        let geometry = self.geometry.expect(U::DTYPE)?;
        Ok(Tensor { device: self.device, storage: self.storage, geometry, marker: PhantomData })
    }

    /// The elements' bytes, once the work enqueued so far has finished.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; element_count(self.dtype(), self.shape())? * self.dtype().size()];
        let (address, owner) = D::share(&self.storage);
        // SAFETY: the storage was made with exactly this many bytes, on this device.
        unsafe { self.device.download(address, owner, &mut bytes)? };
        Ok(bytes)
    }
}

impl<D: Device, T> fmt::Debug for Tensor<D, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?})", self.dtype(), self.shape())
    }
}

/// Scratch memory for [`Plan::run`](crate::Plan::run). One can serve every plan that needs no more than it has.
///
/// Its contents mean nothing between runs.
pub struct Workspace<D: Device> {
    storage: Option<D::Storage>,
    address: usize,
    bytes: usize,
}

impl<D: Device> Workspace<D> {
    /// Allocates `bytes` on the device.
    pub fn new(device: &D, bytes: usize) -> Result<Self> {
        let mut storage = (bytes > 0).then(|| device.allocate(bytes)).transpose()?;
        let address = storage.as_mut().map_or(0, |storage| D::lend(storage).0);
        Ok(Self { storage, address, bytes })
    }

    /// Scratch memory that another library owns. It must be aligned to 64 bytes, and may hold anything.
    ///
    /// # Safety
    /// `bytes` at `address` must be allocated on the device that the workspace is used with, and used by nothing
    /// else, until the work that uses it has finished.
    pub unsafe fn from_raw(address: usize, bytes: usize) -> Result<Self> {
        ensure!(
            bytes == 0 || (address != 0 && address.is_multiple_of(64)),
            "the workspace's address {address:#x} is null, or is not aligned to 64 bytes"
        );
        Ok(Self { storage: None, address, bytes })
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn lend(&mut self) -> (usize, OwnerMut<'_>) {
        self.storage.as_mut().map_or((self.address, OwnerMut::UNTRACKED), D::lend)
    }
}

impl<D: Device> fmt::Debug for Workspace<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Workspace({} bytes)", self.bytes)
    }
}
