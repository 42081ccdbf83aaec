//! One line a failure, and a summary. A run in which everything fails still fits on a few screens.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// Failures of one target that get their line. Later ones are only named.
const DETAILED_FAILURES: usize = 12;
const NAMED_FAILURES: usize = 40;
const MAX_LINE: usize = 330;

#[derive(Clone)]
pub enum Verdict {
    Passed,
    Failed(String),
    /// The device refuses its cases by design.
    LeftOut,
}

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
    left_out: usize,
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

    /// `time` is the check's on all targets.
    pub fn record(&self, target: &str, check: &str, verdict: Verdict, time: Duration) {
        let (job, mut tally) = (format!("{target} {check}"), self.tally());
        let (passed, failed) = tally.targets.entry(target.to_owned()).or_default();
        match verdict {
            Verdict::LeftOut => tally.left_out += 1,
            Verdict::Passed => {
                *passed += 1;
                if self.verbose {
                    println!("ok {job} {time:.1?}");
                }
            }
            Verdict::Failed(why) => {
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
        if tally.left_out > 0 {
            println!("{} left out, since the device doesn't serve them", tally.left_out);
        }
        let planned = self.planned - tally.left_out;
        let (not_run, kernels, time) = (planned - all_passed - all_failed, tally.kernels.len(), self.started.elapsed());
        println!("{all_passed} passed, {all_failed} failed, {not_run} not run; {kernels} kernels in {time:.1?}");
        if all_passed == planned && planned > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
