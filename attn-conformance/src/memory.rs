//! Tensors in a device's memory.

use anyhow::Result;
use attn_runtime::copy_tensor;
use attnsmith::{DType, Device, Tensor, View, ViewMut};

use crate::host::Host;
pub use crate::image::Strides;
use crate::image::{Place, lay_out};

/// One or more tensors in a buffer.
pub struct Stored<D: Device> {
    buffer: Tensor<D>,
    places: Vec<Place>,
    /// What was uploaded. A far tensor has none: its buffer is too large to fill, so its gaps are zeros.
    image: Option<Vec<u8>>,
}

impl<D: Device> Stored<D> {
    pub fn new(device: &D, host: &Host, strides: Strides) -> Result<Self> {
        if !matches!(strides, Strides::Far(_)) {
            return Self::together(device, &[(host, strides)]);
        }
        let place = Place::new(host, strides);
        let buffer = Tensor::zeros_of(device, host.dtype, &[place.buffer_len()])?;
        let mut far = Self { buffer, places: vec![place], image: None };
        copy_tensor(device, Self::new(device, host, Strides::Compact)?.view(0)?, far.view_mut()?)?;
        device.synchronize()?;
        Ok(far)
    }

    pub fn together(device: &D, parts: &[(&Host, Strides)]) -> Result<Self> {
        let (dtype, (places, image)) = (parts[0].0.dtype, lay_out(parts));
        let len = image.len() / dtype.size();
        Ok(Self { buffer: Tensor::from_bytes(device, dtype, &image, &[len])?, places, image: Some(image) })
    }

    /// An output, full of NaN.
    pub fn unwritten(device: &D, dtype: DType, shape: &[usize], strides: Strides) -> Result<Self> {
        Self::new(device, &Host::filled(dtype, shape, f32::NAN), strides)
    }

    pub fn view(&self, part: usize) -> Result<View<'_, D>> {
        let Place { offset, shape, strides, .. } = &self.places[part];
        Ok(self.buffer.view().restride(*offset, shape, strides)?)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_, D>> {
        let Place { offset, shape, strides, .. } = &self.places[0];
        Ok(self.buffer.view_mut().restride(*offset, shape, strides)?)
    }

    /// An output's values, if nothing around them was written.
    pub fn read(&self, device: &D, name: &str) -> Result<Host> {
        let (dtype, place) = (self.buffer.dtype(), &self.places[0]);
        if self.image.is_none() {
            let mut compact = Self::unwritten(device, dtype, &place.shape, Strides::Compact)?;
            copy_tensor(device, self.view(0)?, compact.view_mut()?)?;
            return compact.read(device, name);
        }
        place.read(dtype, self.buffer.to_bytes()?, name)
    }

    /// The whole buffer.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        Ok(self.buffer.to_bytes()?)
    }

    /// Takes the contents of a buffer of the same size, and keeps its address.
    #[cfg(any(feature = "cuda", feature = "npu"))]
    pub fn overwrite(&mut self, device: &D, other: &Self) -> Result<()> {
        self.image.clone_from(&other.image);
        Ok(copy_tensor(device, other.buffer.view(), self.buffer.view_mut())?)
    }

    pub fn is_unchanged(&self) -> Result<bool> {
        self.image.as_ref().map_or(Ok(true), |image| Ok(self.buffer.to_bytes()? == *image))
    }
}
