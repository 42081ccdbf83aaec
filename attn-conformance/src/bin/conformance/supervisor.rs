//! Shares the checks among worker processes.
//!
//! Threads wouldn't do: a GPU fault spoils its whole process, and only ending the process stops a hung kernel.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::report::Report;
use crate::worker::{FAILED, FAULTED, ON_DEVICE, ON_HOST, PASSED};

/// How many times longer than a kernel the reference or a compiler may take.
const HOST_PATIENCE: u32 = 12;

/// One check on one target.
pub struct Job {
    pub name: String,
    pub target: usize,
    pub check: usize,
}

pub struct Limits {
    pub workers: usize,
    pub hang_after: Duration,
    pub total: Option<Duration>,
}

enum Outcome {
    Passed,
    Failed(String),
    /// A failure that the worker doesn't survive.
    Fatal(String),
    OutOfTime,
}

pub fn run(jobs: &[Job], limits: &Limits, device_name: &str, report: &Report) -> Result<()> {
    let (next, deadline) = (AtomicUsize::new(0), limits.total.and_then(|total| Instant::now().checked_add(total)));
    let drive = || -> Result<()> {
        let mut idle = None;
        while let Some(job) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
            let (started, mut worker) = (Instant::now(), idle.take().map_or_else(|| Worker::start(device_name), Ok)?);
            let (verdict, survives) = match worker.run(job, limits.hang_after, deadline, report) {
                Outcome::Passed => (Ok(()), true),
                Outcome::Failed(why) => (Err(why), true),
                Outcome::Fatal(why) => (Err(why), false),
                Outcome::OutOfTime => break,
            };
            report.record(&job.name, verdict, started.elapsed());
            idle = survives.then_some(worker);
        }
        idle.map_or(Ok(()), Worker::finish)
    };
    thread::scope(|scope| {
        let drivers: Vec<_> = (0..limits.workers).map(|_| scope.spawn(drive)).collect();
        drivers.into_iter().try_for_each(|driver| driver.join().expect("a driver doesn't panic"))
    })
}

struct Worker {
    process: Child,
    requests: Option<ChildStdin>,
    replies: Receiver<String>,
}

impl Worker {
    fn start(device_name: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--worker", "--device", device_name]).stdin(Stdio::piped()).stdout(Stdio::piped());
        // The workers fill the cores between them. Two threads still split the CPU kernels' work.
        command.env("RAYON_NUM_THREADS", "2");
        let mut process = command.spawn().context("can't start a worker")?;
        let lines = BufReader::new(process.stdout.take().context("the worker has no pipe")?).lines();
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(Self { requests: process.stdin.take(), process, replies })
    }

    fn run(&mut self, job: &Job, hang_after: Duration, deadline: Option<Instant>, report: &Report) -> Outcome {
        // If the worker has died, the closed pipe below says so.
        let _ = self.requests.as_mut().map(|requests| writeln!(requests, "{} {}", job.target, job.check));
        let host_patience = hang_after.saturating_mul(HOST_PATIENCE);
        let (mut step, mut patience) = ("starting".to_owned(), host_patience);
        loop {
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            let wait = patience.min(left);
            let reply = if wait.is_zero() { Err(RecvTimeoutError::Timeout) } else { self.replies.recv_timeout(wait) };
            let line = match reply {
                Ok(line) => line,
                Err(RecvTimeoutError::Timeout) if left < patience => return Outcome::OutOfTime,
                Err(RecvTimeoutError::Timeout) => return Outcome::Fatal(format!("{step}: hung for {patience:?}")),
                Err(RecvTimeoutError::Disconnected) => {
                    let status =
                        self.process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
                    return Outcome::Fatal(format!("{step}: the worker died with {status}"));
                }
            };
            if let Some(next) = line.strip_prefix(ON_DEVICE) {
                report.saw_kernel(next.split(' ').next().unwrap_or_default());
                (step, patience) = (next.to_owned(), hang_after);
            } else if let Some(next) = line.strip_prefix(ON_HOST) {
                (step, patience) = (next.to_owned(), host_patience);
            } else if let Some(why) = line.strip_prefix(FAILED) {
                return Outcome::Failed(why.to_owned());
            } else if let Some(why) = line.strip_prefix(FAULTED) {
                return Outcome::Fatal(why.to_owned());
            } else if line == PASSED {
                return Outcome::Passed;
            } else {
                println!("{line}");
            }
        }
    }

    /// Lets it exit by itself, which a sanitizer needs for its summary.
    fn finish(mut self) -> Result<()> {
        self.requests = None;
        self.process.wait()?;
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Both succeed, or fail harmlessly, for a process that has already ended.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
