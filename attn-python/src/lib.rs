//! `attnsmith._native`: the bodies of the torch ops in `torch.ops.attnsmith`.
//!
//! Tensors are read through DLPack and made by their Python methods, so one build serves every version of torch.

mod allocator;
mod arguments;
mod backward;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod dlpack;
mod error;
mod expressions;
mod forward;
mod options;
mod plans;
mod request;
mod scratch;
mod steps;
mod tensor;
mod torch;
mod work;
#[cfg(feature = "sycl")]
mod xpu;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use attnsmith::__private::spec;
    use attnsmith::Cpu;
    use attnsmith::steps::{PackedWeights, WeightFormat};
    use pyo3::prelude::*;
    use pyo3::types::PyTuple;

    #[pymodule_export]
    use crate::allocator::{PageAllocator, SequenceId};
    use crate::arguments::Arguments;
    use crate::backward::Backward;
    use crate::error::{invalid, raise};
    use crate::request::Request;
    use crate::steps::StepCall;
    use crate::torch::Torch;
    use crate::work::{Results, dispatch};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const HAS_SYCL: bool = cfg!(feature = "sycl");

    #[pymodule_export]
    const MAX_HEAD_DIM: usize = spec::limits::MAX_HEAD_DIM;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::cpu::find_openmp(module.py())
    }

    /// Runs attention. `args` are those of the op's schema.
    #[pyfunction]
    fn attend<'py>(args: &Bound<'py, PyTuple>) -> PyResult<Results<'py>> {
        dispatch(&Request::read(&mut Arguments::new(args))?)
    }

    /// Computes attention's gradients. `args` are those of the op's schema.
    #[pyfunction]
    fn attend_backward<'py>(args: &Bound<'py, PyTuple>) -> PyResult<Results<'py>> {
        dispatch(&Backward::read(&mut Arguments::new(args))?)
    }

    /// Runs a step. `first` names the first of `args`, which are those of its op's schema.
    #[pyfunction]
    fn step(name: String, first: &str, args: Bound<'_, PyTuple>) -> PyResult<()> {
        dispatch(&StepCall::new(name, first, args)?).map(drop)
    }

    /// The codes and the scales of a matrix, whose f32 weights are given as bytes. No block means E5M2.
    #[pyfunction]
    fn pack_weights(weights: &[u8], shape: [usize; 2], block: Option<usize>) -> PyResult<[Vec<u8>; 2]> {
        let weights: Vec<f32> = weights.as_chunks().0.iter().map(|bytes| f32::from_ne_bytes(*bytes)).collect();
        let format = block.map_or(WeightFormat::E5M2, WeightFormat::Int4);
        let packed = PackedWeights::new(&Cpu::new(), &weights, shape, format).map_err(raise)?;
        Ok([packed.codes().to_bytes().map_err(raise)?, packed.scales().to_bytes().map_err(raise)?])
    }

    /// The start and the end of a rank's two chunks.
    #[pyfunction]
    fn causal_split(len: usize, ranks: usize, rank: usize) -> PyResult<[(usize, usize); 2]> {
        Ok(attnsmith::steps::causal_split(len, ranks, rank).map_err(raise)?.map(|chunk| (chunk.start, chunk.end)))
    }

    /// What a call with these tensors has to go through.
    #[pyfunction]
    fn route(args: &Bound<'_, PyTuple>) -> PyResult<u8> {
        Ok(Torch::get(args.py())?.route(args.iter())? as u8)
    }

    /// Raises the error that a status word stands for.
    #[pyfunction]
    fn check_status(word: i32) -> PyResult<()> {
        attnsmith::check_status(word).map_err(raise)
    }

    /// The key and the kernel of this thread's latest call.
    #[pyfunction]
    fn explain() -> Option<String> {
        crate::plans::explain_latest()
    }

    /// Whether CUDA's backward pass has a kernel on the tensor cores for this type and these head dims.
    #[pyfunction]
    fn has_tiled_backward(dtype: &str, qk_dim: usize, v_dim: usize) -> PyResult<bool> {
        Ok(spec::tensor_cores::backward_obstacle(dtype.parse().map_err(invalid)?, qk_dim, v_dim).is_none())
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
