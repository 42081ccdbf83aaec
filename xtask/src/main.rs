//! The project's checks and chores: `cargo xtask <task>...`.

mod api;
mod arm;
mod backends;
mod bundle;
mod candle;
mod cases;
mod cuda;
mod lint;
mod npu;
mod package;
mod queue;
mod support;
mod sycl;
mod tools;
mod wheel;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;

/// A name, what it does, and the function that does it.
type Task = (&'static str, &'static str, fn() -> Result<()>);

/// `all` starts them in this order, so the longest come first.
const CHECKS: &[Task] = &[
    ("sycl", "the SYCL kernels pass on Intel's runtime for CPUs, and compile for its GPUs", sycl::check_sample),
    ("npu", "the Ascend C kernels pass on the model of the chip, and ACL's calls match its header", npu::check),
    ("wheel", "pip builds the wheel, and the Python tests pass where it is installed", wheel::check),
    ("candle", "attn-candle passes clippy and its tests, and generates the tokens of transformers", candle::check),
    ("clippy", "clippy and rustdoc have no warning, and the public names are those of docs/api.txt", lint::clippy),
    ("package", "a crate outside the workspace builds from the packages and from git", package::check),
    ("mypy", "the Python source is well typed", lint::mypy),
    ("cuda", "NVRTC compiles a sample of the kernels, and no tuned one spills", cuda::check_sample),
    ("cases", "`attnsmith run` passes the shared cases on the CPU", cases::check),
    ("charts", "the manual's charts and tables of speed are those of benches/results", lint::charts),
    ("fmt", "rustfmt finds nothing to change", lint::rustfmt),
    ("ruff", "ruff finds nothing to change or to report", lint::ruff),
];

/// What `all` leaves out.
const CHORES: &[Task] = &[
    ("cuda-all", "as `cuda`, for every kernel of every spec file", cuda::check_all),
    ("arm", "the NEON kernels pass a sample of the conformance suite under qemu-user", arm::check),
    ("npu-all", "as `npu`, with the whole conformance suite", npu::check_all),
    ("npu-hardware", "builds with bisheng, and runs the conformance suite on an Ascend NPU", npu::on_hardware),
    ("sycl-all", "as `sycl`, with the whole conformance suite and more machine code", sycl::check_all),
    ("sycl-gpu", "the conformance suite and a benchmark, on an Intel GPU", sycl::on_gpu),
    ("bundle", "puts the programs and cases for a GPU machine in .carry/", bundle::write),
    ("api", "rewrites the list of promised names in docs/api.txt", api::write),
    ("support", "rewrites the key table in docs/support.md", support::write),
];

fn main() -> Result<ExitCode> {
    let names: Vec<String> = std::env::args().skip(1).collect();
    let tasks: Option<Vec<&Task>> =
        names.iter().map(|name| CHECKS.iter().chain(CHORES).find(|task| task.0 == name)).collect();
    let outcomes = match tasks {
        _ if names == ["all"] => queue::run(&CHECKS.iter().map(|check| check.0).collect::<Vec<_>>())?,
        Some(tasks) if !tasks.is_empty() => tasks.into_iter().map(run).collect(),
        _ => {
            eprintln!("usage: cargo xtask <task>...\n       cargo xtask all, for the tasks down to `ruff`\n");
            CHECKS.iter().chain(CHORES).for_each(|(name, about, _)| eprintln!("  {name:12} {about}"));
            return Ok(ExitCode::FAILURE);
        }
    };
    outcomes.iter().for_each(|outcome| println!("{}", outcome.summary));
    Ok(if outcomes.iter().all(|outcome| outcome.passed) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

struct Outcome {
    passed: bool,
    /// One line.
    summary: String,
}

fn run(&(name, about, task): &Task) -> Outcome {
    eprintln!("== {name}: {about}");
    let (start, cpu_start) = (Instant::now(), cpu_seconds());
    let result = task();
    let cpu = cpu_seconds().zip(cpu_start).map(|(end, start)| format!(" {:4} CPU-s", end - start)).unwrap_or_default();
    let verdict = result.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".to_owned());
    let summary = format!("{name:8} {:4} s{cpu}  {}", start.elapsed().as_secs(), verdict.replace('\n', " "));
    Outcome { passed: result.is_ok(), summary }
}

/// Of this process and of the children that it has waited for. Only Linux tells.
fn cpu_seconds() -> Option<u64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let hundredths = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(4).map(|field| field.parse::<u64>().ok());
    Some(hundredths.sum::<Option<u64>>()? / 100)
}
