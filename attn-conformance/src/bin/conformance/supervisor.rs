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

use crate::report::{Report, Verdict};
use crate::worker::{FAILED, FAULTED, LEFT_OUT, ON_DEVICE, ON_HOST, PASSED};

/// How many times longer than a kernel the reference or a compiler may take.
const HOST_PATIENCE: u32 = 12;

/// A position in the suite's list, and the name of what is there.
pub type Named<'a> = (usize, &'a str);

pub struct Limits {
    pub workers: usize,
    pub hang_after: Duration,
    pub total: Option<Duration>,
}

enum Outcome {
    Ended(Verdict),
    /// A failure that the worker doesn't survive.
    Fatal(String),
    OutOfTime,
}

pub fn run(checks: &[Named], targets: &[Named], limits: &Limits, device_name: &str, report: &Report) -> Result<()> {
    let (next, deadline) = (AtomicUsize::new(0), limits.total.and_then(|total| Instant::now().checked_add(total)));
    let drive = || -> Result<()> {
        let mut driver = Driver { idle: None, device_name, hang_after: limits.hang_after, deadline, report };
        while let Some(&check) = checks.get(next.fetch_add(1, Ordering::Relaxed)) {
            if driver.settle(check, targets)?.is_none() {
                break;
            }
        }
        driver.idle.map_or(Ok(()), Worker::finish)
    };
    thread::scope(|scope| {
        let drivers: Vec<_> = (0..limits.workers.min(checks.len())).map(|_| scope.spawn(drive)).collect();
        drivers.into_iter().try_for_each(|driver| driver.join().expect("a driver doesn't panic"))
    })
}

/// Keeps one worker alive. Its methods give `None` once the time is up.
struct Driver<'a> {
    idle: Option<Worker>,
    device_name: &'a str,
    hang_after: Duration,
    deadline: Option<Instant>,
    report: &'a Report,
}

impl Driver<'_> {
    /// Runs a check on all targets at once, which computes the reference once. If it fails, each runs it alone.
    fn settle(&mut self, (check, name): Named, targets: &[Named]) -> Result<Option<()>> {
        let started = Instant::now();
        let Some(together) = self.attempt(check, targets)? else { return Ok(None) };
        let mut verdicts = vec![together.clone(); targets.len()];
        if let (Verdict::Failed(why), 2..) = (together, targets.len()) {
            for (verdict, &target) in verdicts.iter_mut().zip(targets) {
                let Some(alone) = self.attempt(check, &[target])? else { break };
                *verdict = alone;
            }
            if !verdicts.iter().any(|verdict| matches!(verdict, Verdict::Failed(_))) {
                verdicts[0] = Verdict::Failed(format!("only the first time: {why}"));
            }
        }
        for ((_, target), verdict) in targets.iter().zip(verdicts) {
            self.report.record(target, name, verdict, started.elapsed());
        }
        Ok(Some(()))
    }

    fn attempt(&mut self, check: usize, targets: &[Named]) -> Result<Option<Verdict>> {
        let mut worker = self.idle.take().map_or_else(|| Worker::start(self.device_name), Ok)?;
        let request = targets.iter().fold(check.to_string(), |request, (target, _)| format!("{request} {target}"));
        let (verdict, survives) = match worker.run(&request, self.hang_after, self.deadline, self.report) {
            Outcome::Ended(verdict) => (verdict, true),
            Outcome::Fatal(why) => (Verdict::Failed(why), false),
            Outcome::OutOfTime => return Ok(None),
        };
        self.idle = survives.then_some(worker);
        Ok(Some(verdict))
    }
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

    fn run(&mut self, request: &str, hang_after: Duration, deadline: Option<Instant>, report: &Report) -> Outcome {
        // If the worker has died, the closed pipe below says so.
        let _ = self.requests.as_mut().map(|requests| writeln!(requests, "{request}"));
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
                // A step starts with its kernels' names, as in `a and b`.
                next.split(" and ").filter_map(|rest| rest.split(' ').next()).for_each(|name| report.saw_kernel(name));
                (step, patience) = (next.to_owned(), hang_after);
            } else if let Some(next) = line.strip_prefix(ON_HOST) {
                (step, patience) = (next.to_owned(), host_patience);
            } else if let Some(why) = line.strip_prefix(FAILED) {
                return Outcome::Ended(Verdict::Failed(why.to_owned()));
            } else if let Some(why) = line.strip_prefix(FAULTED) {
                return Outcome::Fatal(why.to_owned());
            } else if line == PASSED {
                return Outcome::Ended(Verdict::Passed);
            } else if line == LEFT_OUT {
                return Outcome::Ended(Verdict::LeftOut);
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
