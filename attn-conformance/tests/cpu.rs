//! The suite, on each CPU path that this machine has. `conformance --cpu` gives the slower paths large cases too.

use attn_conformance::{Check, Rig, Target, cpu_checks, cpu_targets};
use attnsmith::Cpu;
use libtest_mimic::{Arguments, Trial};

fn rig() -> Rig<Cpu> {
    let limited = |target: Target<Cpu>| match &*target.name {
        "portable" => target.up_to(1 << 24),
        "reference" => target.up_to(1 << 22),
        _ => target,
    };
    let mut targets = cpu_targets().into_iter();
    Rig::new(targets.next().into_iter().chain(targets.map(limited)).collect())
}

fn main() {
    let trial = |check: Check<Cpu>| {
        Trial::test(check.name.clone(), move || check.run(&rig()).map_err(|error| format!("{error:#}").into()))
    };
    libtest_mimic::run(&Arguments::from_args(), cpu_checks().into_iter().map(trial).collect()).exit();
}
