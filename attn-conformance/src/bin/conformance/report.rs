//! One line a failure, and a summary. A run in which everything fails still fits on a few screens.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// Failures of one target that get their line. Later ones are only named.
const DETAILED_FAILURES: usize = 12;
const NAMED_FAILURES: usize = 40;
const MAX_LINE: usize = 330;

pub struct Report {
    planned: usize,
    verbose: bool,
    started: Instant,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// By target: the count that passed, and the names that failed.
    targets: BTreeMap<String, (usize, Vec<String>)>,
    kernels: BTreeSet<String>,
}

impl Report {
    pub fn new(planned: usize, verbose: bool) -> Self {
        Self { planned, verbose, started: Instant::now(), tally: Mutex::default() }
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("nothing panics while it holds the tally")
    }

    pub fn saw_kernel(&self, name: &str) {
        self.tally().kernels.insert(name.to_owned());
    }

    /// `job` is a target's name and a check's, with a space between them.
    pub fn record(&self, job: &str, verdict: Result<(), String>, time: Duration) {
        let ((target, check), mut tally) = (job.split_once(' ').unwrap_or_default(), self.tally());
        let (passed, failed) = tally.targets.entry(target.to_owned()).or_default();
        match verdict {
            Ok(()) => {
                *passed += 1;
                if self.verbose {
                    println!("ok {job} {time:.1?}");
                }
            }
            Err(why) => {
                failed.push(check.to_owned());
                if self.verbose {
                    println!("FAIL {job}: {why}");
                } else if failed.len() <= DETAILED_FAILURES {
                    println!("FAIL {job}: {why:.MAX_LINE$}");
                }
            }
        }
    }

    pub fn finish(&self) -> ExitCode {
        let tally = self.tally();
        let (mut all_passed, mut all_failed) = (0, 0);
        for (target, (passed, failed)) in &tally.targets {
            let others: Vec<&str> =
                failed.iter().skip(DETAILED_FAILURES).take(NAMED_FAILURES).map(String::as_str).collect();
            let others = if others.is_empty() { String::new() } else { format!(", among them {}", others.join(" ")) };
            println!("{target}: {passed} passed, {} failed{others}", failed.len());
            (all_passed, all_failed) = (all_passed + passed, all_failed + failed.len());
        }
        let (not_run, kernels, time) =
            (self.planned - all_passed - all_failed, tally.kernels.len(), self.started.elapsed());
        println!("{all_passed} passed, {all_failed} failed, {not_run} not run; {kernels} kernels in {time:.1?}");
        if all_passed == self.planned { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
