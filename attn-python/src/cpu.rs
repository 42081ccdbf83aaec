//! Calls on the CPU, with torch's number of threads.

use attnsmith::Cpu;
use pyo3::prelude::*;

use crate::call::{self, Results};
use crate::request::Request;
use crate::torch::Torch;

/// Serves a request whose tensors are on the CPU.
pub fn attend(request: Request<'_>) -> PyResult<Results<'_>> {
    let py = request.q.object.py();
    let threads = Torch::get(py)?.threads(py)?;
    // SAFETY: the tensors are on the CPU.
    unsafe { call::attend(&request, &Cpu::new(), threads) }
}
