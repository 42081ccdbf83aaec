//! The memory behind a call's workspace.

use std::cell::Cell;

use attnsmith::{Device, Workspace};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::error::raise;
use crate::tensor::{Place, Tensor};

/// What a workspace is aligned to. torch's allocators give at least this on a GPU, but a user's own need not.
const ALIGN: usize = 256;
/// The most that a thread keeps between calls on the CPU, where touching new pages costs more than a decode step.
const MOST_KEPT: usize = 64 << 20;

thread_local! {
    static KEPT: Cell<Vec<u8>> = Cell::default();
}

/// Calls `with` on an uninitialised workspace of `bytes`, on the device that holds `beside`.
///
/// # Safety
/// `with` must use it only on that device, and on a GPU only on torch's current stream.
pub unsafe fn with_workspace<D: Device, R>(
    beside: &Tensor<'_>,
    bytes: usize,
    with: impl FnOnce(&mut Workspace<D>) -> PyResult<R>,
) -> PyResult<R> {
    let at = |address: usize| {
        // SAFETY: below, `address` starts `bytes + ALIGN` that nothing else uses until `with` returns. A CPU has
        // finished by then, and on a GPU torch reuses them only in the order of the stream.
        with(&mut unsafe { Workspace::from_raw(address.next_multiple_of(ALIGN), bytes) }.map_err(raise)?)
    };
    if bytes == 0 {
        return at(0);
    }
    if beside.place != Place::Cpu {
        let (_tensor, address) = beside.new_bytes(bytes + ALIGN)?;
        return at(address);
    }
    let mut memory = Some(KEPT.take()).filter(|kept| kept.capacity() >= bytes + ALIGN).unwrap_or_default();
    let exhausted = |_| PyMemoryError::new_err(format!("can't allocate a workspace of {bytes} bytes"));
    memory.try_reserve_exact(bytes + ALIGN).map_err(exhausted)?;
    let result = at(memory.as_mut_ptr().expose_provenance());
    if memory.capacity() <= MOST_KEPT {
        KEPT.set(memory);
    }
    result
}
