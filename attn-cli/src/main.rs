//! The `attnsmith` command.

/// As `println!`, but a closed pipe is an error to return and not a panic.
macro_rules! say {
    ($($message:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($message)*)?
    }};
}

mod accuracy;
mod bench;
mod case;
mod catalog;
mod demo;
mod device;
mod list;
mod mock;
mod run;
mod spec_file;
mod tensor_file;
#[cfg(feature = "cuda")]
mod tune;
mod warm;
mod warnings;
mod workload;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use attnsmith::Implementation;
use clap::{Parser, Subcommand};

use crate::device::{DeviceName, Target};

/// Attention kernels, generated from short specs.
#[derive(Parser)]
#[command(name = "attnsmith", version)]
struct Cli {
    /// cpu, cuda, sycl, npu or npu-model, with :N for another than the first [default: a GPU if there is one, else the CPU]
    #[arg(long, global = true, help_heading = DEVICE_HEADING)]
    device: Option<DeviceName>,
    /// Forces a kernel family: reference, portable or tuned [default: the fastest that serves the call]
    #[arg(long, global = true, help_heading = DEVICE_HEADING)]
    implementation: Option<Implementation>,
    /// Chooses GPU kernels as a card with this much shared memory for a block would
    #[arg(long, global = true, hide = true, value_name = "BYTES")]
    shared_memory: Option<usize>,
    #[command(subcommand)]
    command: Command,
}

const DEVICE_HEADING: &str = "For demo, run, accuracy, bench, warm and tune";

#[derive(Subcommand)]
enum Command {
    /// Runs a few shipped specs, checks them against the reference and prints their speed
    Demo(demo::Demo),
    /// Computes attention for the tensors in a safetensors file
    Run(run::Run),
    /// Compares each kind of 8-bit attention with the exact kind, on the tensors in a safetensors file
    Accuracy(accuracy::Accuracy),
    /// Times one problem
    Bench(bench::Bench),
    /// Compiles GPU kernels into the disk cache, so that no program waits for them later
    Warm(warm::Warm),
    /// Finds the fastest schedules of a spec's kernels on this GPU, and writes them to a table that the planner reads
    #[cfg(feature = "cuda")]
    Tune(tune::Tune),
    /// Prints the key table
    List(list::List),
    /// Checks spec files
    Check(spec_file::Check),
    /// Generates the Rust and CUDA sources of a spec file
    Emit(spec_file::Emit),
}

fn main() -> ExitCode {
    warnings::show();
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match dispatch(Cli::parse()) {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn dispatch(cli: Cli) -> Result<()> {
    let target = Target { device: cli.device, implementation: cli.implementation, shared_memory: cli.shared_memory };
    match cli.command {
        Command::Demo(demo) => target.run(&demo),
        Command::Run(run) => target.run(&run),
        Command::Accuracy(accuracy) => target.run(&accuracy),
        Command::Bench(bench) => target.run(&bench),
        Command::Warm(warm) => target.run(&warm),
        #[cfg(feature = "cuda")]
        Command::Tune(tune) => tune.run(&target),
        Command::List(list) => target.require_unset().and_then(|()| list.run()),
        Command::Check(check) => target.require_unset().and_then(|()| check.run()),
        Command::Emit(emit) => target.require_unset().and_then(|()| emit.run()),
    }
}
