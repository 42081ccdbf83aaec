//! Work that any device can do, and the choice of the device.

use attnsmith::Device;
use pyo3::prelude::*;

use crate::torch::{Place, Tensor};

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
        Place::Cuda(_) => Err(pyo3::exceptions::PyNotImplementedError::new_err(
            "attnsmith was built without its `cuda` feature; build it again with the default features",
        )),
    }
}
