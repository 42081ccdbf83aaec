//! torch's tensors, read in place.

use std::fmt;

use arrayvec::ArrayVec;
use attnsmith::__private::spec::limits::MAX_RANK;
use attnsmith::{DType, Device, Element, View, ViewMut};
use pyo3::exceptions::{PyNotImplementedError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::dlpack::Described;
use crate::error::{invalid, raise};
use crate::torch::Torch;

/// A shape, or strides in elements.
pub type Dims = ArrayVec<usize, MAX_RANK>;

/// The device that holds a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Cpu,
    Cuda(usize),
    Xpu(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Xpu(index) => write!(f, "xpu:{index}"),
        }
    }
}

/// A torch tensor, kept alive, with where its elements are.
pub struct Tensor<'py> {
    pub object: Bound<'py, PyAny>,
    pub place: Place,
    pub dtype: DType,
    pub shape: Dims,
    strides: Dims,
    address: usize,
    /// The caller gave a negated view, and this is a copy with its values.
    was_negated: bool,
}

impl<'py> Tensor<'py> {
    /// Reads the argument called `name`.
    pub fn read(name: &str, mut object: Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let torch = Torch::get(py)?;
        if !object.is_instance(torch.tensor.bind(py))? {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!("`{name}` must be a torch.Tensor, not {kind}")));
        }
        // Such a view's memory holds the negatives of its values.
        let was_negated = object.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        if was_negated {
            object = object.call_method0("resolve_neg")?;
        }
        // SAFETY: it is a `torch.Tensor`.
        let Described { place, dtype, axes, address } = unsafe { torch.exchange.describe(&object)? };
        let Some(mut place) = place else {
            let device = object.getattr("device")?;
            return Err(PyNotImplementedError::new_err(format!(
                "`{name}` is on {device}, not on a CPU or a GPU of NVIDIA or Intel"
            )));
        };
        if let Place::Xpu(index) = &mut place {
            // DLPack gives SYCL's number for the device, which need not be torch's.
            *index = object.call_method0(intern!(py, "get_device"))?.extract()?;
        }
        let Some(dtype) = dtype else {
            return Err(unknown_type(name, &object, "float32, float16, bfloat16, FP8 in a cache, int32 and bool"));
        };
        let Some((shape, strides)) = axes else {
            let rank = object.getattr("ndim")?;
            return Err(invalid(format!("`{name}` has {rank} axes, but a tensor has at most {MAX_RANK}")));
        };
        Ok(Self { object, place, dtype, shape, strides, address, was_negated })
    }

    /// Replaces it by a row-major copy.
    pub fn copy(&mut self) -> PyResult<()> {
        let py = self.object.py();
        let format = PyDict::new(py);
        format.set_item(intern!(py, "memory_format"), &Torch::get(py)?.contiguous_format)?;
        self.object = self.object.call_method(intern!(py, "clone"), (), Some(&format))?;
        (self.address, self.strides) = (address(&self.object)?, row_major(&self.shape));
        Ok(())
    }

    /// Copies it if its rows have gaps, or if they are to be `aligned` and are not.
    pub fn arrange(&mut self, aligned: bool) -> PyResult<()> {
        if !self.has_dense_rows() || (aligned && !self.has_aligned_rows()) { self.copy() } else { Ok(()) }
    }

    /// The length of the last axis.
    pub fn channels(&self) -> usize {
        self.shape.last().copied().unwrap_or(0)
    }

    /// Adds channels of zeros, up to a multiple of 8.
    pub fn pad_channels(&mut self) -> PyResult<()> {
        if !self.channels().is_multiple_of(8) {
            let dim = self.channels().next_multiple_of(8);
            *self = Self::read("padded", crate::host(self.object.py(), "pad_channels", (&self.object, dim))?)?;
        }
        Ok(())
    }

    /// The torch tensor, with only the first `channels` if those are given.
    pub fn cropped(self, channels: Option<usize>) -> PyResult<Bound<'py, PyAny>> {
        match channels.filter(|&dim| dim != self.channels()) {
            Some(dim) => crate::host(self.object.py(), "crop_channels", (&self.object, dim)),
            None => Ok(self.object),
        }
    }

    /// Whether the last axis has no gaps.
    pub fn has_dense_rows(&self) -> bool {
        self.shape.last().is_none_or(|&len| len <= 1) || self.strides.last() == Some(&1)
    }

    /// Whether every row starts on a 16-byte boundary.
    pub fn has_aligned_rows(&self) -> bool {
        let outer = self.shape.iter().zip(&self.strides).rev().skip(1).filter(|(len, _)| **len > 1);
        outer.fold(self.address, |bits, (_, stride)| bits | stride.wrapping_mul(self.dtype.size())).is_multiple_of(16)
    }

    /// An uninitialised row-major tensor on the same device, of the same type or else of f32.
    pub fn new_empty(&self, dtype: DType, shape: &[usize]) -> PyResult<Self> {
        let float32 = &Torch::get(self.object.py())?.float32;
        let (object, dtype) = match dtype == self.dtype {
            true => (self.allocate(None, shape)?, dtype),
            false => (self.allocate(Some(float32), shape)?, DType::F32),
        };
        let (address, strides) = (address(&object)?, row_major(shape));
        let shape = shape.iter().copied().collect();
        Ok(Self { object, place: self.place, dtype, shape, strides, address, was_negated: false })
    }

    /// Uninitialised bytes on the same device, and their address.
    pub fn new_bytes(&self, bytes: usize) -> PyResult<(Bound<'py, PyAny>, usize)> {
        let object = self.allocate(Some(&Torch::get(self.object.py())?.uint8), &[bytes])?;
        let address = address(&object)?;
        Ok((object, address))
    }

    fn allocate(&self, dtype: Option<&Py<PyAny>>, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
        let py = self.object.py();
        let keywords = dtype.map(|dtype| [(intern!(py, "dtype"), dtype)].into_py_dict(py)).transpose()?;
        // torch parses the lengths as separate arguments faster than as one tuple, but it needs an argument.
        let lengths = PyTuple::new(py, shape)?;
        let arguments = if shape.is_empty() { PyTuple::new(py, [lengths])? } else { lengths };
        self.object.call_method(intern!(py, "new_empty"), arguments, keywords.as_ref())
    }

    /// The tensor as an input.
    ///
    /// # Safety
    /// The view must be used only on the tensor's device, and on a GPU only on torch's current stream.
    pub unsafe fn view<D: Device>(&self) -> PyResult<View<'_, D>> {
        // SAFETY: torch keeps a tensor's elements allocated while it lives, and reuses them in stream order after.
        unsafe { View::from_raw(self.address, self.dtype, &self.shape, &self.strides) }.map_err(raise)
    }

    /// The tensor as an output.
    ///
    /// # Safety
    /// As for [`view`](Self::view), and nothing else may refer to its memory.
    pub unsafe fn view_mut<D: Device>(&self) -> PyResult<ViewMut<'_, D>> {
        if self.was_negated {
            return Err(invalid("a tensor that is written can't be a negated view; pass its `resolve_neg()`"));
        }
        // SAFETY: as in `view`.
        unsafe { ViewMut::from_raw(self.address, self.dtype, &self.shape, &self.strides) }.map_err(raise)
    }

    /// As [`view`](Self::view), if it holds `T`.
    ///
    /// # Safety
    /// As for `view`.
    pub unsafe fn typed<D: Device, T: Element>(&self) -> PyResult<View<'_, D, T>> {
        // SAFETY: this is the function's own condition.
        unsafe { self.view() }?.typed().map_err(raise)
    }

    /// As [`view_mut`](Self::view_mut), if it holds `T`.
    ///
    /// # Safety
    /// As for `view_mut`.
    pub unsafe fn typed_mut<D: Device, T: Element>(&self) -> PyResult<ViewMut<'_, D, T>> {
        // SAFETY: this is the function's own condition.
        unsafe { self.view_mut() }?.typed().map_err(raise)
    }
}

/// The exception for a tensor whose type is not among those that attnsmith `takes`.
pub fn unknown_type(name: &str, tensor: &Bound<'_, PyAny>, takes: &str) -> PyErr {
    match tensor.getattr("dtype") {
        Ok(given) => PyTypeError::new_err(format!("`{name}` is {given}, but attnsmith takes {takes}; convert it")),
        Err(error) => error,
    }
}

fn address(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

fn row_major(shape: &[usize]) -> Dims {
    (1..=shape.len())
        .map(|next| shape[next..].iter().fold(1, |stride: usize, &len| stride.saturating_mul(len)))
        .collect()
}
