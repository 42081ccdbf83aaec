//! The NEON loops, on an emulated processor.

use anyhow::{Context, Result};

use crate::tools::{cargo, command, output, run};

const LINKER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";

/// Emulation is slow, so these are the small checks of every feature, and those of each loop that NEON has. The second
/// core has no dot products of bytes, so INT8 takes other loops there.
const SAMPLE: [(&str, &[&str]); 2] = [
    ("neoverse-n1", &["tiny_", "fp8::every_code", "pitfall::unaligned", "int8::odd_dims_unaligned"]),
    ("cortex-a72", &["int8::tiny_"]),
];

pub fn check() -> Result<()> {
    for tool in [LINKER, EMULATOR] {
        output(command(tool).arg("--version")).context("it needs Debian's gcc-aarch64-linux-gnu and qemu-user")?;
    }
    for (core, filter) in SAMPLE.iter().flat_map(|(core, filters)| filters.iter().map(move |filter| (core, filter))) {
        // Distributions package Arm's standard library some releases late.
        let mut test = cargo("test --ignore-rust-version --target aarch64-unknown-linux-gnu -p attn-conformance");
        test.args(["--no-default-features", "--test", "cpu", "--", filter]);
        test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
        let runner = format!("{EMULATOR} -cpu {core} -L /usr/aarch64-linux-gnu");
        run(test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner))?;
    }
    Ok(())
}
