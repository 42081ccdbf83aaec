//! `attnsmith._native`: the body of the torch op `attnsmith::attention`.
//!
//! Tensors are read through DLPack and made by their Python methods, so one build serves every version of torch.

mod call;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod dlpack;
mod error;
mod expressions;
mod plans;
mod request;
mod scratch;
mod torch;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::PyTuple;

    use crate::call::Results;
    use crate::request::Request;
    use crate::torch::{Place, Torch};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::cpu::find_openmp(module.py())
    }

    /// Runs attention. `args` are those of the op's schema.
    #[pyfunction]
    fn attend<'py>(args: &Bound<'py, PyTuple>) -> PyResult<Results<'py>> {
        let request = Request::read(args)?;
        match request.q.place {
            Place::Cpu => crate::cpu::attend(request),
            #[cfg(feature = "cuda")]
            Place::Cuda(index) => crate::cuda::attend(request, index),
            #[cfg(not(feature = "cuda"))]
            Place::Cuda(_) => Err(pyo3::exceptions::PyNotImplementedError::new_err(
                "attnsmith was built without its `cuda` feature; build it again with the default features",
            )),
        }
    }

    /// Whether every tensor among `args` is an ordinary one that autograd need not follow.
    #[pyfunction]
    fn all_plain(args: &Bound<'_, PyTuple>) -> PyResult<bool> {
        Torch::get(args.py())?.all_plain(args.iter())
    }

    /// The key and the kernel of this thread's latest call.
    #[pyfunction]
    fn explain() -> Option<String> {
        crate::plans::explain_latest()
    }

    /// The standard ALiBi slopes.
    #[pyfunction]
    fn alibi_slopes(heads: usize) -> Vec<f32> {
        attnsmith::alibi_slopes(heads)
    }
}

/// Calls a function of `attnsmith._host`, which holds the steps that are rare and simpler in Python.
fn host<'py>(py: Python<'py>, function: &str, args: impl pyo3::call::PyCallArgs<'py>) -> PyResult<Bound<'py, PyAny>> {
    py.import("attnsmith._host")?.call_method1(function, args)
}
