//! Work that any device can do, and the choice of the device.

use attnsmith::Device;
use pyo3::prelude::*;

use crate::tensor::{Place, Tensor};

/// The tensors that an op returns.
pub type Results<'py> = Vec<Bound<'py, PyAny>>;

/// One call of an op, with all its tensors on one device.
pub trait Work<'py> {
    /// Any of the tensors.
    fn tensor(&self) -> &Tensor<'py>;

    /// Plans, allocates in torch, and runs. `threads` is the CPU's count, on which a workspace's size depends.
    ///
    /// # Safety
    /// `device` must be the one that holds the tensors, and on a GPU it must use torch's current stream.
    unsafe fn run<D: Device>(&self, device: &D, threads: usize) -> PyResult<Results<'py>>;
}

/// Does the work on the device that holds its tensors.
pub fn dispatch<'py>(work: &impl Work<'py>) -> PyResult<Results<'py>> {
    match work.tensor().place {
        Place::Cpu => crate::cpu::run(work),
        #[cfg(feature = "cuda")]
        Place::Cuda(index) => crate::cuda::run(work, index),
        #[cfg(not(feature = "cuda"))]
        Place::Cuda(_) => Err(built_without("cuda")),
        #[cfg(feature = "sycl")]
        Place::Xpu(index) => crate::xpu::run(work, index),
        #[cfg(not(feature = "sycl"))]
        Place::Xpu(_) => Err(built_without("sycl")),
    }
}

#[cfg(not(all(feature = "cuda", feature = "sycl")))]
fn built_without(feature: &str) -> PyErr {
    pyo3::exceptions::PyNotImplementedError::new_err(format!(
        "attnsmith was built without its `{feature}` feature; install it with MATURIN_PEP517_ARGS='--features {feature}'"
    ))
}
