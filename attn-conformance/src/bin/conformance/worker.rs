//! A process that runs the checks that its supervisor names.
//!
//! It reads lines of `<check> <target>...`, and answers with lines that start with one of the tags below.

use anyhow::{Context, Result};
use attn_conformance::{Check, LeftOut, Phase, Rig, Target};
use attnsmith::Device;

pub const ON_HOST: &str = "host ";
pub const ON_DEVICE: &str = "device ";
pub const PASSED: &str = "passed";
pub const LEFT_OUT: &str = "left out";
pub const FAILED: &str = "failed ";
/// As `FAILED`, and the device can't be used again in this process.
pub const FAULTED: &str = "faulted ";

pub fn serve<D: Device>(targets: &[Target<D>], checks: &[Check<D>]) -> Result<()> {
    for line in std::io::stdin().lines() {
        let numbers = line?.split(' ').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
        let (&check, chosen) = numbers.split_first().context("expected a check's number")?;
        let mut rig = Rig::new(chosen.iter().map(|&target| targets[target].clone()).collect());
        rig.observer = |phase, step| println!("{}{step}", if phase == Phase::Device { ON_DEVICE } else { ON_HOST });
        match checks[check].run(&rig) {
            Ok(()) => println!("{PASSED}"),
            Err(error) if error.is::<LeftOut>() => println!("{LEFT_OUT}"),
            Err(error) => {
                let tag = if rig.targets.iter().all(|it| it.device.synchronize().is_ok()) { FAILED } else { FAULTED };
                println!("{tag}{}", format!("{error:#}").split_whitespace().collect::<Vec<_>>().join(" "));
            }
        }
    }
    Ok(())
}
