//! Tensors in a device's memory, with NaN in every gap and on both sides.

use anyhow::{Result, bail};
use attn_runtime::copy_tensor;
use attnsmith::{DType, Device, Tensor, View, ViewMut};

use crate::host::{Host, decode, encode};

/// A byte that makes a NaN of every float type.
pub const FILLER: u8 = 0xff;
/// Elements of filler before and after a tensor. It keeps the alignment.
const GUARD: usize = 128;
/// The stride that puts the third entry of an axis past element 2^31.
const FAR_STRIDE: usize = (1 << 30) + 64;

/// How a tensor lies in its buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strides {
    #[default]
    Compact,
    /// With gaps on every axis, of whole vectors.
    Gapped,
    /// With gaps of one element.
    OddGaps,
    /// Compact, one element past an aligned address.
    OffByOne,
    /// With these two axes exchanged in memory.
    Exchanged(usize, usize),
    /// With this axis first in memory, and the others in their order.
    Outermost(usize),
    /// With stride 0 on this axis.
    Shared(usize),
    /// With this axis, which must have three entries, reaching past element 2^31.
    Far(usize),
    /// In the even (0) or odd (1) rows of a buffer with twice as many.
    Interleaved(usize),
}

#[derive(Clone, Debug)]
struct Place {
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl Place {
    fn new(host: &Host, kind: Strides) -> Self {
        let (shape, vector) = (&host.shape[..], if host.dtype.is_fp8() { 16 } else { 8 });
        let mut order: Vec<usize> = (0..shape.len()).collect();
        match kind {
            Strides::Exchanged(a, b) => order.swap(a, b),
            Strides::Outermost(axis) => order[..=axis].rotate_right(1),
            _ => {}
        }
        let (mut strides, mut span) = (vec![0; shape.len()], 1);
        for (depth, &axis) in order.iter().rev().enumerate() {
            (strides[axis], span) = match kind {
                Strides::Gapped => (span, span * shape[axis] + vector),
                Strides::OddGaps => (span, span * shape[axis] + 1),
                Strides::Shared(shared) if shared == axis => (0, span),
                Strides::Far(far) if far == axis => (FAR_STRIDE, span),
                Strides::Interleaved(_) if depth == 0 => (span, 2 * shape[axis]),
                _ => (span, span * shape[axis]),
            };
        }
        let shift = match kind {
            Strides::OffByOne => 1,
            Strides::Interleaved(row) => row * shape[shape.len() - 1],
            _ => 0,
        };
        Self { offset: GUARD + shift, shape: shape.to_vec(), strides }
    }

    fn buffer_len(&self) -> usize {
        let reach = self.shape.iter().zip(&self.strides).map(|(len, stride)| len.saturating_sub(1) * stride);
        self.offset + reach.sum::<usize>() + 1 + GUARD
    }

    /// Each element's position in the buffer, in row-major order.
    fn positions(&self) -> Vec<usize> {
        self.shape.iter().zip(&self.strides).fold(vec![self.offset], |outer, (&len, &stride)| {
            outer.into_iter().flat_map(|start| (0..len).map(move |at| start + at * stride)).collect()
        })
    }
}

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

    /// Tensors of one type whose strides keep them apart.
    pub fn together(device: &D, parts: &[(&Host, Strides)]) -> Result<Self> {
        let (dtype, size) = (parts[0].0.dtype, parts[0].0.dtype.size());
        let places: Vec<Place> = parts.iter().map(|(host, strides)| Place::new(host, *strides)).collect();
        let len = places.iter().map(Place::buffer_len).max().unwrap_or(0);
        let mut image = vec![FILLER; len * size];
        for ((host, _), place) in parts.iter().zip(&places) {
            for (at, &value) in place.positions().into_iter().zip(&host.values) {
                encode(dtype, value, &mut image[at * size..][..size]);
            }
        }
        Ok(Self { buffer: Tensor::from_bytes(device, dtype, &image, &[len])?, places, image: Some(image) })
    }

    /// An output, full of NaN.
    pub fn unwritten(device: &D, dtype: DType, shape: &[usize], strides: Strides) -> Result<Self> {
        Self::new(device, &Host::filled(dtype, shape, f32::NAN), strides)
    }

    pub fn view(&self, part: usize) -> Result<View<'_, D>> {
        let Place { offset, shape, strides } = &self.places[part];
        Ok(self.buffer.view().restride(*offset, shape, strides)?)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_, D>> {
        let Place { offset, shape, strides } = &self.places[0];
        Ok(self.buffer.view_mut().restride(*offset, shape, strides)?)
    }

    /// An output's values, if nothing around them was written.
    pub fn read(&self, device: &D, name: &str) -> Result<Host> {
        let (dtype, size, place) = (self.buffer.dtype(), self.buffer.dtype().size(), &self.places[0]);
        if self.image.is_none() {
            let mut compact = Self::unwritten(device, dtype, &place.shape, Strides::Compact)?;
            copy_tensor(device, self.view(0)?, compact.view_mut()?)?;
            return compact.read(device, name);
        }
        let mut bytes = self.buffer.to_bytes()?;
        let take = |at: usize| {
            let element = &mut bytes[at * size..][..size];
            let value = decode(dtype, element);
            element.fill(FILLER);
            value
        };
        let values = place.positions().into_iter().map(take).collect();
        if let Some(at) = bytes.iter().position(|&byte| byte != FILLER) {
            let (at, Place { shape, strides, .. }) = ((at / size) as isize - place.offset as isize, place);
            bail!("wrote outside `{name}` {shape:?} with strides {strides:?}, first at element {at}");
        }
        Ok(Host { dtype, shape: place.shape.clone(), values })
    }

    /// The whole buffer.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        Ok(self.buffer.to_bytes()?)
    }

    /// Takes the contents of a buffer of the same size, and keeps its address.
    #[cfg(feature = "cuda")]
    pub fn overwrite(&mut self, device: &D, other: &Self) -> Result<()> {
        self.image.clone_from(&other.image);
        Ok(copy_tensor(device, other.buffer.view(), self.buffer.view_mut())?)
    }

    pub fn is_unchanged(&self) -> Result<bool> {
        self.image.as_ref().map_or(Ok(true), |image| Ok(self.buffer.to_bytes()? == *image))
    }
}
