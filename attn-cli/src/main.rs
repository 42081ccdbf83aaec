//! The `attnsmith` command.

mod case;
mod device;
mod run;
mod tensor_file;

use std::process::ExitCode;

use anyhow::Result;
use attnsmith::Implementation;
use clap::{Parser, Subcommand};

use crate::device::{DeviceName, Target};

/// Attention kernels, generated from short specs.
#[derive(Parser)]
#[command(name = "attnsmith", version)]
struct Cli {
    /// cpu, cuda or cuda:N [default: a GPU if there is one, else the CPU]
    #[arg(long, global = true)]
    device: Option<DeviceName>,
    /// Forces a kernel family: reference, portable or tuned [default: the fastest that serves the call]
    #[arg(long, global = true)]
    implementation: Option<Implementation>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Computes attention for the tensors in a safetensors file
    Run(run::Run),
}

fn main() -> ExitCode {
    match dispatch(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch(cli: Cli) -> Result<()> {
    let target = Target { device: cli.device, implementation: cli.implementation };
    match cli.command {
        Command::Run(run) => target.run(&run),
    }
}
