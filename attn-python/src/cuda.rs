//! Calls on a GPU, on torch's current stream.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use attnsmith::Cuda;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::raise;
use crate::work::{Results, Work};

/// torch's functions for its current device and stream, in the forms that build no Python object.
struct Current {
    exchange_device: Py<PyAny>,
    raw_stream: Py<PyAny>,
}

impl Current {
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static CURRENT: PyOnceLock<Current> = PyOnceLock::new();
        CURRENT.get_or_try_init(py, || {
            let (exchange_device, raw_stream) = crate::host(py, "prepare_cuda", ())?.extract()?;
            Ok(Self { exchange_device, raw_stream })
        })
    }
}

/// Does work whose tensors are on the GPU `index`.
pub fn run<'py>(work: &impl Work<'py>, index: usize) -> PyResult<Results<'py>> {
    let py = work.tensor().object.py();
    let current = Current::get(py)?;
    // The library makes its context current, which to torch would be a change of device that outlasts the call.
    let before: usize = current.exchange_device.bind(py).call1((index,))?.extract()?;
    let results = open(index).and_then(|device| {
        let stream = current.raw_stream.bind(py).call1((index,))?.extract()?;
        // SAFETY: the stream is torch's current one for this device, which holds the tensors, and it outlives the call.
        unsafe { work.run(&device.with_raw_stream(stream), 0) }
    });
    if before != index {
        current.exchange_device.bind(py).call1((before,))?;
    }
    results
}

/// The device, opened once so that its kernels are loaded once.
fn open(index: usize) -> PyResult<&'static Cuda> {
    static OPENED: Mutex<BTreeMap<usize, &'static Cuda>> = Mutex::new(BTreeMap::new());
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = opened.get(&index) {
        return Ok(device);
    }
    let device = Box::leak(Box::new(Cuda::new(index).map_err(raise)?));
    Ok(opened.entry(index).or_insert(device))
}
