//! What the adapter needs of a device's storage.

use attnsmith::{DType, Device, View, ViewMut, Workspace};
use candle_core::op::BackpropOp;
use candle_core::{Error, Result, Shape, Storage, Tensor};

/// candle's storage on one kind of device.
pub trait Memory {
    type Device: Device;
    type Storage;
    /// Held while work on a storage is enqueued.
    type Guard<'a>
    where
        Self: 'a;

    fn device(&self) -> &Self::Device;
    fn unwrap(storage: &Storage) -> Option<&Self::Storage>;
    fn wrap(storage: Self::Storage) -> Storage;
    /// The whole of a storage, as one axis.
    fn read<'a>(&'a self, name: &str, storage: &'a Self::Storage) -> Result<(View<'a, Self::Device>, Self::Guard<'a>)>;
    /// Storage of a float type.
    fn allocate(&self, dtype: DType, len: usize) -> Result<Self::Storage>;
    /// What `allocate` gave, in row-major order.
    fn write<'a>(storage: &'a mut Self::Storage, shape: &[usize]) -> attnsmith::Result<ViewMut<'a, Self::Device>>;
    /// Lends `run` a workspace of at least this size.
    fn with_workspace(
        &self,
        bytes: usize,
        run: impl FnOnce(&mut Workspace<Self::Device>) -> attnsmith::Result<()>,
    ) -> Result<()>;
}

/// New storage that a kernel writes.
pub struct Fresh<S> {
    pub storage: S,
    pub shape: Shape,
}

impl<S> Fresh<S> {
    pub fn new<M: Memory<Storage = S>>(memory: &M, dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(Self { storage: memory.allocate(dtype, shape.iter().product())?, shape: shape.into() })
    }

    pub fn view<M: Memory<Storage = S>>(&mut self) -> attnsmith::Result<ViewMut<'_, M::Device>> {
        M::write(&mut self.storage, self.shape.dims())
    }

    pub fn wrap<M: Memory<Storage = S>>(self) -> Fresh<Storage> {
        Fresh { storage: M::wrap(self.storage), shape: self.shape }
    }
}

impl Fresh<Storage> {
    /// A tensor that autograd takes for a constant.
    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }
}

/// The error for a type that no kernel reads.
pub fn unsupported(name: &str, dtype: candle_core::DType) -> Error {
    Error::msg(format!(
        "`{name}` is {}, but attnsmith takes f32, f16, bf16, u32, i32, i64 and u8; convert it",
        dtype.as_str()
    ))
}
