//! Checks on Intel's runtime for CPUs, which `ATTN_SYCL_GPU` passes off as one GPU or another.

use std::process::Command;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use tempfile::TempDir;

use super::{CPU_FLAGS, GROUPS, failure, shared_cases, toolchain};
use crate::backends::Built;
use crate::tools::{command, root, run};

/// The keys of the shared cases, to compile in one file. A key that is missing here only costs time.
const CASE_KEYS: [&str; 14] = [
    "bf16 d64",
    "bf16 d64 causal",
    "bf16 d64 causal alibi",
    "bf16 d64 causal paged",
    "bf16 d64 causal window_left",
    "bf16 d64 causal window_left sinks",
    "bf16 d64 key_padding",
    "bf16 d64 mask_bool",
    "bf16 d64 mask_f32",
    "bf16 d64 softcap mask_bool",
    "bf16 d72 causal",
    "bf16 d128 causal",
    "bf16 d192v128 causal",
    "bf16 d512 causal",
];

/// The programs, and a folder for what they compile.
pub struct Bench {
    built: Built,
    cache: TempDir,
    icpx: std::path::PathBuf,
}

impl Bench {
    pub fn new(built: Built) -> Result<Self> {
        Ok(Self { built, cache: tempfile::tempdir()?, icpx: toolchain::icpx()? })
    }

    /// A program whose device has the limits of `gpu`, or its own if that is empty.
    pub fn program(&self, name: &str, gpu: &str) -> Command {
        self.configured(command(self.built.path(name)), gpu)
    }

    fn configured(&self, mut command: Command, gpu: &str) -> Command {
        let stand_in = root().join("attn-sycl-check/stand_in");
        command.env("ATTN_SYCL_FLAGS", format!("{CPU_FLAGS} -I{}", stand_in.display())).env("ATTN_SYCL_GPU", gpu);
        command.env("ATTN_ICPX", &self.icpx).env_remove("ATTN_SYCL_TARGETS").env("ONEAPI_DEVICE_SELECTOR", "*:cpu");
        // The runtime keeps its machine code too, since each case is a process.
        command.env("ATTN_CACHE_DIR", self.cache.path().join("libraries")).env("SYCL_CACHE_PERSISTENT", "1");
        command.env("SYCL_CACHE_DIR", self.cache.path().join("machine"));
        command
    }
}

/// On the device as it is, and then on XMX through the stand-in.
pub fn cases(bench: &Bench) -> Result<()> {
    let keys = ["SubGroup8", "Matrix16"].map(|family| CASE_KEYS.map(|key| format!("{family} {key}")));
    run(bench.program("sycl-check", "").arg("precompile").args(keys.concat()))?;
    ["", "bmg"].par_iter().try_for_each(|gpu| run(&mut bench.configured(shared_cases(&bench.built, &GROUPS)?, gpu)))
}

pub fn conformance_sample(bench: &Bench) -> Result<()> {
    conformance(bench, "dg2", &["--implementation=auto", "steps::"])
}

pub fn conformance(bench: &Bench, gpu: &str, arguments: &[&str]) -> Result<()> {
    let mut suite = bench.program("conformance", gpu);
    run(suite.args(["--device=sycl", "--jobs=1", "--hang-after=1200"]).args(arguments))
}

/// It must be silent on the sample, and must catch an overrun.
pub fn sanitizer(bench: &Bench) -> Result<()> {
    let watched = |name| {
        let mut program = bench.program(name, "bmg");
        let stand_in = root().join("attn-sycl-check/stand_in");
        let flags = format!("{CPU_FLAGS} -I{} -Xarch_device -fsanitize=address", stand_in.display());
        program.env("ATTN_SYCL_FLAGS", flags).env("UR_ENABLE_LAYERS", "UR_LAYER_ASAN");
        program
    };
    run(watched("conformance").args(["--device=sycl", "--jobs=1", "--hang-after=1200", "paged::tiny_"]))?;
    let said = failure(watched("sycl-check").arg("overrun"))?;
    ensure!(said.contains("out-of-bounds-access"), "the sanitizer missed an overrun: {said}");
    Ok(())
}

/// Its kernels are embedded, with the real `joint_matrix`.
pub fn users_crate(bench: &Bench) -> Result<()> {
    for (part, gpu) in [("variant", ""), ("queues", ""), ("exception", "bmg")] {
        run(bench.program("sycl-check", gpu).env("ATTN_NO_COMPILE", "1").arg(part))?;
    }
    Ok(())
}
