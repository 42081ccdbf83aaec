//! Runs tasks side by side, each in a process of its own, whose output is printed in one piece.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::Result;

use crate::Outcome;

/// In the tasks' processes, it names a folder that they share.
pub const IN_QUEUE: &str = "XTASK_IN_QUEUE";
/// Tasks at once, beyond one a core. Some are always waiting for a download or for Cargo's lock.
const SPARE_TASKS: usize = 3;

pub fn run(names: &[&str]) -> Result<Vec<Outcome>> {
    // A task that builds the workspace replaces this program's file.
    let (folder, next) = (tempfile::tempdir()?, AtomicUsize::new(0));
    std::fs::copy(std::env::current_exe()?, folder.path().join("xtask"))?;
    let work = || {
        let own = std::iter::from_fn(|| names.get(next.fetch_add(1, Ordering::Relaxed)));
        let failed = |name, error| Outcome { passed: false, summary: format!("{name:8} FAILED: {error:#}") };
        own.map(|name| run_apart(folder.path(), name).unwrap_or_else(|error| failed(name, error))).collect::<Vec<_>>()
    };
    let count = thread::available_parallelism().map_or(1, usize::from) + SPARE_TASKS;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
        Ok(threads.into_iter().flat_map(|thread| thread.join().expect("it only waits for processes")).collect())
    })
}

fn run_apart(folder: &Path, name: &str) -> Result<Outcome> {
    let (mut log, mut bytes) = (tempfile::tempfile()?, Vec::new());
    let mut task = Command::new(folder.join("xtask"));
    let status = task.arg(name).env(IN_QUEUE, folder).stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
    log.rewind()?;
    log.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    eprint!("{text}");
    let own_summary = text.lines().last().filter(|line| line.starts_with(name)).map(str::to_owned);
    let summary = own_summary.unwrap_or_else(|| format!("{name:8} ended with {status}"));
    Ok(Outcome { passed: status.success(), summary })
}
