//! Calls on an Intel GPU, on the SYCL queue of torch's current stream.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use attnsmith::Sycl;
use pyo3::prelude::*;

use crate::error::raise;
use crate::work::{Results, Work};

/// Does work whose tensors are on the device `index`.
pub fn run<'py>(work: &impl Work<'py>, index: usize) -> PyResult<Results<'py>> {
    let queue = crate::host(work.tensor().object.py(), "xpu_queue", (index,))?.extract()?;
    // SAFETY: the queue is that of torch's current stream for this device, which holds the tensors.
    unsafe { work.run(&share(index, queue)?, 0) }
}

/// The queue, shared once so that its kernels are loaded once. torch's own streams last as long as the process.
///
/// # Safety
/// `queue` must be the address of a stream's `sycl::queue`.
unsafe fn share(index: usize, queue: usize) -> PyResult<Sycl> {
    static SHARED: Mutex<BTreeMap<[usize; 2], Sycl>> = Mutex::new(BTreeMap::new());
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = shared.get(&[index, queue]) {
        return Ok(device.clone());
    }
    // SAFETY: torch's queues are in order, and it reuses memory in their order. `xpu_queue` has loaded torch's
    // `libsycl`, which is then the one that attnsmith's libraries bind to.
    let device = unsafe { Sycl::from_raw_queue(queue) }.map_err(raise)?;
    Ok(shared.entry([index, queue]).or_insert(device).clone())
}
