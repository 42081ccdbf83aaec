//! A process that runs the checks that its supervisor names.
//!
//! It reads lines of `<target> <check>`, and answers with lines that start with one of the tags below.

use anyhow::{Context, Result};
use attn_conformance::{Check, Phase, Rig, Target};
use attnsmith::Device;

pub const ON_HOST: &str = "host ";
pub const ON_DEVICE: &str = "device ";
pub const PASSED: &str = "passed";
pub const FAILED: &str = "failed ";
/// As `FAILED`, and the device can't be used again in this process.
pub const FAULTED: &str = "faulted ";

pub fn serve<D: Device>(targets: &[Target<D>], checks: &[Check<D>]) -> Result<()> {
    for line in std::io::stdin().lines() {
        let line = line?;
        let (target, check) = line.split_once(' ').context("expected two numbers")?;
        let target = &targets[target.parse::<usize>()?];
        let mut rig = Rig::new(vec![target.clone()]);
        rig.observer = |phase, step| println!("{}{step}", if phase == Phase::Device { ON_DEVICE } else { ON_HOST });
        match checks[check.parse::<usize>()?].run(&rig) {
            Ok(()) => println!("{PASSED}"),
            Err(error) => {
                let tag = if target.device.synchronize().is_ok() { FAILED } else { FAULTED };
                println!("{tag}{}", format!("{error:#}").split_whitespace().collect::<Vec<_>>().join(" "));
            }
        }
    }
    Ok(())
}
