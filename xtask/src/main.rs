//! The project's checks and chores: `cargo xtask <task>...`.

mod bundle;
mod candle;
mod cases;
mod cuda;
mod lint;
mod package;
mod support;
mod tools;
mod wheel;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;

/// A name, what it does, and the function that does it.
type Task = (&'static str, &'static str, fn() -> Result<()>);

/// What `all` runs, quickest first.
const CHECKS: &[Task] =
    &[
        ("fmt", "rustfmt finds nothing to change", lint::rustfmt),
        ("ruff", "ruff finds nothing to change or to report", lint::ruff),
        ("cases", "`attnsmith run` passes the shared cases on the CPU", cases::check),
        ("clippy", "clippy has no warning, in tests either", lint::clippy),
        ("mypy", "the Python source is well typed", lint::mypy),
        ("cuda", "NVRTC compiles the kernels for each architecture, and no tuned one spills", cuda::check),
        ("package", "a crate outside the workspace builds from the packages and from git", || {
            package::check(tools::root())
        }),
        ("candle", "attn-candle passes clippy and its tests, and generates the tokens of transformers", candle::check),
        ("wheel", "pip builds the wheel from git, and the Python tests pass where it is installed", wheel::check),
    ];

const CHORES: &[Task] = &[
    ("bundle", "puts the programs and cases for a GPU machine in .carry/", bundle::write),
    ("support", "rewrites the key table in docs/support.md", support::write),
];

fn main() -> ExitCode {
    let Some(tasks) = chosen(std::env::args().skip(1)) else {
        eprintln!("usage: cargo xtask <task>...\n\n  {:8} runs every check", "all");
        CHECKS.iter().chain(CHORES).for_each(|(name, about, _)| eprintln!("  {name:8} {about}"));
        return ExitCode::FAILURE;
    };
    let run = |&(name, about, task): &Task| {
        eprintln!("== {name}: {about}");
        let start = Instant::now();
        (name, task().inspect_err(|error| eprintln!("error: {error:#}")), start.elapsed())
    };
    let results: Vec<_> = tasks.iter().map(run).collect();
    for (name, result, time) in &results {
        let verdict = result.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".to_owned());
        println!("{name:8} {:4} s  {verdict}", time.as_secs());
    }
    if results.iter().all(|(_, result, _)| result.is_ok()) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Nothing if there is no name, or an unknown one.
fn chosen(names: impl Iterator<Item = String>) -> Option<Vec<Task>> {
    let mut tasks = Vec::new();
    for name in names {
        match name.as_str() {
            "all" => tasks.extend(CHECKS),
            name => tasks.push(*CHECKS.iter().chain(CHORES).find(|(known, ..)| *known == name)?),
        }
    }
    (!tasks.is_empty()).then_some(tasks)
}
