//! The suite, on each CPU path that this machine has.

use attn_conformance::{Check, Rig, cpu_checks, cpu_targets};
use attnsmith::Cpu;
use libtest_mimic::{Arguments, Trial};

fn main() {
    let trial = |check: Check<Cpu>| {
        Trial::test(check.name.clone(), move || {
            check.run(&Rig::new(cpu_targets())).map_err(|error| format!("{error:#}").into())
        })
    };
    libtest_mimic::run(&Arguments::from_args(), cpu_checks().into_iter().map(trial).collect()).exit();
}
