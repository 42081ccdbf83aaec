//! Calls on the CPU, on torch's own threads.
//!
//! OpenMP's idle threads spin for a while after each of torch's ops, so a second pool would compete with them.

use std::any::Any;
use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use attnsmith::Cpu;
use pyo3::prelude::*;

use crate::torch::Torch;
use crate::work::{Results, Work};

/// `GOMP_parallel`, which GNU's, LLVM's and Intel's OpenMP all have: a function, its argument, threads and flags.
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// torch's OpenMP, and the process that loaded it. Its threads don't survive a fork, and it would wait for them.
static OPENMP: OnceLock<(Parallel, u32)> = OnceLock::new();

/// Looks for torch's OpenMP. Without it, each call starts its own threads.
pub fn find_openmp(py: Python<'_>) -> PyResult<()> {
    if let Some(address) = crate::host(py, "openmp_address", ())?.extract::<Option<usize>>()? {
        // SAFETY: it is the address of `GOMP_parallel`, in a library that Python never unloads.
        let parallel =
            unsafe { std::mem::transmute::<*const (), Parallel>(std::ptr::with_exposed_provenance(address)) };
        OPENMP.get_or_init(|| (parallel, std::process::id()));
    }
    Ok(())
}

/// Does work whose tensors are on the CPU.
pub fn run<'py>(work: &impl Work<'py>) -> PyResult<Results<'py>> {
    let py = work.tensor().object.py();
    let threads = Torch::get(py)?.threads(py)?;
    // SAFETY: the tensors are on the CPU.
    unsafe { work.run(&Cpu::new().with_team(threads, run_workers), threads) }
}

/// Workers, which threads take in turn, so that all of them run however few threads there are.
struct Queue<'a> {
    worker: &'a (dyn Fn(usize) + Sync),
    count: usize,
    next: AtomicUsize,
    /// A panic can't unwind through OpenMP, so it waits here.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Queue<'_> {
    fn drain(&self) {
        let indices = std::iter::repeat_with(|| self.next.fetch_add(1, Ordering::Relaxed));
        let work = || indices.take_while(|&index| index < self.count).for_each(self.worker);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

/// # Safety
/// `queue` must point to a [`Queue`].
unsafe extern "C" fn drain(queue: *mut c_void) {
    // SAFETY: this is the function's own condition.
    unsafe { &*queue.cast::<Queue<'_>>() }.drain();
}

fn run_workers(count: usize, worker: &(dyn Fn(usize) + Sync)) {
    let queue = Queue { worker, count, next: AtomicUsize::new(0), panic: Mutex::new(None) };
    match OPENMP.get().filter(|(_, process)| *process == std::process::id()) {
        // SAFETY: the queue is `Sync`, and the call returns only when every thread is done with it. A count of 0 asks
        // for torch's whole team: for a smaller one, GNU's OpenMP would end the other threads and start them again.
        Some((parallel, _)) => unsafe { parallel(drain, (&raw const queue).cast_mut().cast(), 0, 0) },
        None => std::thread::scope(|scope| {
            for _ in 1..count {
                // A thread that can't start leaves its share to the others.
                drop(std::thread::Builder::new().spawn_scoped(scope, || queue.drain()));
            }
            queue.drain();
        }),
    }
    if let Some(panic) = queue.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(panic);
    }
}
