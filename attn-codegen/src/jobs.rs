//! Compilations side by side, in a build script.

use std::sync::Mutex;

/// Does each job, on as many threads as Cargo allows.
pub fn run_all<J: Send>(jobs: Vec<J>, run: impl Fn(J) -> Result<(), String> + Sync) -> Result<(), String> {
    let jobs = Mutex::new(jobs);
    let work = || std::iter::from_fn(|| jobs.lock().ok()?.pop()).try_for_each(&run);
    let threads = std::env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1usize).max(1);
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
