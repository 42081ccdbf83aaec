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

use std::io::Seek;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// A name, what it does, and the function that does it.
type Task = (&'static str, &'static str, fn() -> Result<()>);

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

/// `all` runs these two lists side by side, since pip, mypy and pytest use one core each. `wheel` and `package` share a
/// repository, so they must be in one list.
const LANES: [&[&str]; 2] = [&["mypy", "wheel", "package"], &["fmt", "clippy", "candle", "cuda", "cases", "ruff"]];

type Outcome = (&'static str, Result<()>, Duration);

fn main() -> ExitCode {
    let names: Vec<String> = std::env::args().skip(1).collect();
    let tasks: Option<Vec<&Task>> =
        names.iter().map(|name| CHECKS.iter().chain(CHORES).find(|task| task.0 == name)).collect();
    let outcomes = match tasks {
        _ if names == ["all"] => all(),
        Some(tasks) if !tasks.is_empty() => tasks.into_iter().map(run_here).collect(),
        _ => {
            eprintln!("usage: cargo xtask <task>...\n       cargo xtask all, for every check\n");
            CHECKS.iter().chain(CHORES).for_each(|(name, about, _)| eprintln!("  {name:8} {about}"));
            return ExitCode::FAILURE;
        }
    };
    for (name, result, time) in &outcomes {
        let verdict = result.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".to_owned());
        println!("{name:8} {:4} s  {verdict}", time.as_secs());
    }
    if outcomes.iter().all(|(_, result, _)| result.is_ok()) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_here(&(name, about, task): &Task) -> Outcome {
    eprintln!("== {name}: {about}");
    let start = Instant::now();
    (name, task(), start.elapsed())
}

/// In a process of its own, whose output is printed in one piece.
fn run_apart(program: &Path, name: &'static str) -> Outcome {
    let start = Instant::now();
    let run = || {
        let mut log = tempfile::tempfile()?;
        let status = Command::new(program).arg(name).stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
        log.rewind()?;
        std::io::copy(&mut log, &mut std::io::stderr().lock())?;
        ensure!(status.success(), "see its output above");
        Ok(())
    };
    (name, run(), start.elapsed())
}

fn all() -> Vec<Outcome> {
    // Not `current_exe`: a check that builds the workspace may replace this program's file.
    let program = &tools::target_dir().join("debug/xtask");
    std::thread::scope(|scope| {
        let lane = |names: &'static [&str]| {
            scope.spawn(|| names.iter().map(|name| run_apart(program, name)).collect::<Vec<_>>())
        };
        LANES.map(lane).into_iter().flat_map(|lane| lane.join().expect("a lane only waits for processes")).collect()
    })
}

#[test]
fn every_check_is_in_one_lane() {
    let (mut laned, mut checks) = (LANES.concat(), CHECKS.iter().map(|check| check.0).collect::<Vec<_>>());
    laned.sort_unstable();
    checks.sort_unstable();
    assert_eq!(laned, checks);
}
