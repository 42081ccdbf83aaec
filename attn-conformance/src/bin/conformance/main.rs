//! The suite as one program, for a machine that has a GPU and no Rust.

mod report;
mod supervisor;
mod worker;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use attn_conformance::{Check, Target, cpu_checks, cpu_targets};
use attnsmith::Device;
use clap::Parser;

use crate::supervisor::{Limits, Named};

/// Checks attnsmith's kernels against the f64 reference: on the GPU if there is one, else on the CPU.
#[derive(Parser)]
struct Cli {
    /// Runs only the checks whose names contain one of these
    filters: Vec<String>,
    /// Leaves out the checks whose names contain this
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Runs only the short list, which touches every feature once
    #[arg(long)]
    quick: bool,
    /// cpu, cuda, sycl, npu or npu-model. It fails if that is missing
    #[arg(long, conflicts_with_all = ["require_gpu", "cpu"])]
    device: Option<String>,
    /// As --device cuda
    #[arg(long)]
    require_gpu: bool,
    /// As --device cpu
    #[arg(long, conflicts_with = "require_gpu")]
    cpu: bool,
    /// On a GPU: tuned, portable, small (portable within 99 KiB of shared memory) or reference. On a CPU: an
    /// instruction set, or reference [default: all]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    implementation: Vec<String>,
    /// Worker processes [default: one a core]
    #[arg(long, short)]
    jobs: Option<usize>,
    /// Seconds after which a kernel counts as hung
    #[arg(long, default_value_t = 10, value_name = "SECONDS")]
    hang_after: u64,
    /// Stops after this long, and fails if checks are left
    #[arg(long, value_name = "SECONDS")]
    time_limit: Option<u64>,
    /// Prints the names of the chosen checks, and runs nothing
    #[arg(long)]
    list: bool,
    /// Also prints each check that passes, with its time
    #[arg(long, short)]
    verbose: bool,
    #[arg(long, hide = true)]
    worker: bool,
}

fn main() -> ExitCode {
    on_chosen_device(&Cli::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn on_chosen_device(cli: &Cli) -> Result<ExitCode> {
    let named = cli.device.as_deref().or(cli.cpu.then_some("cpu")).or(cli.require_gpu.then_some("cuda"));
    let name = named.unwrap_or_else(|| match cuda_suite() {
        Ok(_) => "cuda",
        Err(reason) => {
            eprintln!("no GPU check will run: {reason}");
            "cpu"
        }
    });
    match name {
        "cpu" => run(cli, name, (cpu_targets(), cpu_checks())),
        "cuda" => run(cli, name, cuda_suite().context("a GPU is required")?),
        #[cfg(feature = "sycl")]
        "sycl" => run(cli, name, sycl_suite(cli)?),
        #[cfg(feature = "npu")]
        "npu" | "npu-model" => run(cli, name, attn_conformance::npu_suite(name == "npu-model")?),
        _ => bail!("this program was built without a back end for `{name}`"),
    }
}

type Suite<D> = (Vec<Target<D>>, Vec<Check<D>>);

#[cfg(feature = "cuda")]
fn cuda_suite() -> Result<Suite<attnsmith::Cuda>> {
    use attnsmith::Implementation::{Portable, Reference, Tuned};
    /// What one block may use on sm_86 and sm_89.
    const SMALL_SHARED_MEMORY: usize = 101_376;

    let gpu = attnsmith::Cuda::new(0)?;
    let mut targets = Target::each(&gpu, &[Tuned, Portable, Reference]);
    targets.push(Target::new("small", gpu.with_shared_memory(SMALL_SHARED_MEMORY), Portable));
    Ok((targets, attn_conformance::cuda_checks()))
}

#[cfg(not(feature = "cuda"))]
fn cuda_suite() -> Result<Suite<attnsmith::Cpu>> {
    bail!("this program was built without the `cuda` feature")
}

#[cfg(feature = "sycl")]
fn sycl_suite(cli: &Cli) -> Result<Suite<attnsmith::Sycl>> {
    fn pick<'a, T>(all: &'a [T], chosen: &[Named]) -> Vec<&'a T> {
        chosen.iter().map(|&(position, _)| &all[position]).collect()
    }
    let (targets, checks) = (attn_conformance::sycl_targets()?, attn_conformance::checks());
    if !cli.worker && !cli.list {
        let (chosen_targets, chosen) = (choose_targets(cli, &targets)?, choose_checks(cli, &checks)?);
        attn_conformance::sycl_precompile(&pick(&targets, &chosen_targets), &pick(&checks, &chosen))?;
    }
    Ok((targets, checks))
}

fn run<D: Device>(cli: &Cli, device_name: &str, (targets, checks): Suite<D>) -> Result<ExitCode> {
    if cli.worker {
        return worker::serve(&targets, &checks).map(|()| ExitCode::SUCCESS);
    }
    let (chosen_targets, mut chosen) = (choose_targets(cli, &targets)?, choose_checks(cli, &checks)?);
    if cli.list {
        chosen.iter().for_each(|(_, name)| println!("{name}"));
        return Ok(ExitCode::SUCCESS);
    }
    // Neighbours in the list share kernels. Apart, one worker compiles each and the others find it in the disk cache.
    fastrand::Rng::with_seed(0).shuffle(&mut chosen);
    chosen.sort_by_key(|&(check, _)| !checks[check].quick);
    let planned = chosen.len() * chosen_targets.len();
    println!("{planned} checks on {}", targets[0].device.name());
    let limits = Limits {
        workers: cli.jobs.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)).max(1),
        hang_after: Duration::from_secs(cli.hang_after),
        total: cli.time_limit.map(Duration::from_secs),
    };
    let report = report::Report::new(planned, cli.verbose);
    supervisor::run(&chosen, &chosen_targets, &limits, device_name, &report)?;
    Ok(report.finish())
}

fn choose_targets<'a, D>(cli: &Cli, targets: &'a [Target<D>]) -> Result<Vec<Named<'a>>> {
    let names: Vec<&str> = targets.iter().map(|target| target.name.as_str()).collect();
    for name in &cli.implementation {
        ensure!(names.contains(&name.as_str()), "unknown implementation `{name}`; use one of {}", names.join(", "));
    }
    let is_wanted = |name: &str| cli.implementation.is_empty() || cli.implementation.iter().any(|it| it == name);
    Ok(names.into_iter().enumerate().filter(|(_, name)| is_wanted(name)).collect())
}

fn choose_checks<'a, D>(cli: &Cli, checks: &'a [Check<D>]) -> Result<Vec<Named<'a>>> {
    let matches = |check: &Check<D>, texts: &[String]| texts.iter().any(|text| check.name.contains(text));
    let is_wanted = |check: &Check<D>| {
        (cli.filters.is_empty() || matches(check, &cli.filters))
            && !matches(check, &cli.skip)
            && (check.quick || !cli.quick)
    };
    let wanted = checks.iter().enumerate().filter(|(_, check)| is_wanted(check));
    let chosen: Vec<Named> = wanted.map(|(position, check)| (position, check.name.as_str())).collect();
    ensure!(!chosen.is_empty(), "no check matches; `--list` prints their names");
    Ok(chosen)
}
