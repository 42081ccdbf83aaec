//! The threads that a run uses.

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

/// Calls `worker(index)` once for each index below `threads`, at the same time if it can, and waits for them all.
pub type RunWorkers = fn(threads: usize, worker: &(dyn Fn(usize) + Sync));

#[derive(Clone, Copy, Debug)]
pub enum Team {
    /// The caller's rayon pool.
    Rayon,
    /// Another library's threads.
    Foreign(usize, RunWorkers),
}

impl Team {
    pub fn threads(self) -> usize {
        match self {
            Self::Rayon => rayon::current_num_threads(),
            Self::Foreign(threads, _) => threads.max(1),
        }
    }

    /// Calls `worker` on up to `most` threads.
    pub fn run(self, most: usize, worker: &(dyn Fn() + Sync)) {
        match (self, most.min(self.threads())) {
            (_, 0 | 1) => worker(),
            (Self::Rayon, threads) => (0..threads).into_par_iter().with_max_len(1).for_each(|_| worker()),
            (Self::Foreign(_, run), threads) => run(threads, &|_| worker()),
        }
    }
}

/// Hands out the numbers below a limit, each to one thread.
pub struct Queue {
    next: AtomicUsize,
    len: usize,
}

impl Queue {
    pub fn new(len: usize) -> Self {
        Self { next: 0.into(), len }
    }

    pub fn take(&self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&next| next < self.len)
    }
}
