//! Checks on Intel's runtime for CPUs, which `ATTN_SYCL_GPU` passes off as one GPU or another.

use std::process::Command;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use tempfile::TempDir;

use super::{CPU_FLAGS, GROUPS, failure, shared_cases, toolchain};
use crate::backends::Built;
use crate::tools::{command, run};

const XMX: &[&str] = &["SubGroup8", "Matrix16"];
/// A case with few queries runs as decoding does.
const DECODE: &[&str] = &["SubGroup8", "SubGroup16"];
const BOTH: &[&str] = &["SubGroup8", "SubGroup16", "Matrix16"];

/// The kernels of the shared cases, to compile in one file. One that is missing here only costs time.
const CASE_KERNELS: [(&str, &[&str]); 15] = [
    ("bf16 d64", BOTH),
    ("bf16 d64 causal", BOTH),
    ("bf16 d64 causal alibi", XMX),
    ("bf16 d64 causal paged", BOTH),
    ("bf16 d64 causal window_left", DECODE),
    ("bf16 d64 causal window_left sinks", XMX),
    ("bf16 d64 key_padding", XMX),
    ("bf16 d64 mask_bool", DECODE),
    ("bf16 d64 mask_f32", DECODE),
    ("bf16 d64 softcap mask_bool", XMX),
    ("bf16 d72 causal", XMX),
    ("bf16 d128 causal", XMX),
    ("bf16 d128 causal paged kv_e4m3", DECODE),
    ("bf16 d192v128 causal", XMX),
    ("bf16 d512 causal", XMX),
];

/// One worker compiles each kernel once, and compiling is no hang.
const SUITE: [&str; 3] = ["--device=sycl", "--jobs=1", "--hang-after=3600"];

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
        command.env("ATTN_SYCL_FLAGS", flags("")).env("ATTN_SYCL_GPU", gpu);
        command.env("ATTN_ICPX", &self.icpx).env_remove("ATTN_SYCL_TARGETS").env("ONEAPI_DEVICE_SELECTOR", "*:cpu");
        // The runtime keeps its machine code too, since each case is a process.
        command.env("ATTN_CACHE_DIR", self.cache.path().join("libraries")).env("SYCL_CACHE_PERSISTENT", "1");
        command.env("SYCL_CACHE_DIR", self.cache.path().join("machine"));
        // More threads only spin while the other parts want the cores.
        command.env("CL_CONFIG_CPU_TBB_NUM_WORKERS", "1");
        command
    }
}

/// With the stand-in for `joint_matrix`. A relative path has no space at which the options would be divided.
fn flags(more: &str) -> String {
    format!("{CPU_FLAGS} -Iattn-sycl-check/stand_in {more}")
}

/// On the device as it is, and then on XMX through the stand-in.
pub fn cases(bench: &Bench) -> Result<()> {
    let kernels = CASE_KERNELS.iter().flat_map(|(key, families)| families.iter().map(move |it| format!("{it} {key}")));
    run(bench.program("sycl-check", "").arg("precompile").args(kernels))?;
    ["", "bmg"].par_iter().try_for_each(|gpu| run(&mut bench.configured(shared_cases(&bench.built, &GROUPS)?, gpu)))
}

/// The steps, and the kernels that no shared case reaches. What is skipped needs gigabytes, or more kernels.
pub fn conformance_sample(bench: &Bench) -> Result<()> {
    let skipped = ["far_pages", "merge_ranks", "merge_mla", "replay"].map(|name| ["--skip", name]).concat();
    let chosen = ["--implementation=auto", "steps::", "decode::tiny_split", "mass::tiny_prefill"];
    conformance(bench, "dg2", &[&chosen[..], &skipped].concat())
}

pub fn conformance(bench: &Bench, gpu: &str, arguments: &[&str]) -> Result<()> {
    let mut suite = bench.program("conformance", gpu);
    run(suite.args(SUITE).args(arguments))
}

/// It must be silent on the sample, and must catch an overrun.
pub fn sanitizer(bench: &Bench) -> Result<()> {
    let watched = |name| {
        let mut program = bench.program(name, "bmg");
        // Optimised, the instrumented kernels take minutes to compile.
        program.env("ATTN_SYCL_FLAGS", flags("-O0 -Xarch_device -fsanitize=address"));
        program.env("UR_ENABLE_LAYERS", "UR_LAYER_ASAN");
        program
    };
    let keys = ["Matrix16 bf16 d128 causal paged", "SubGroup16 bf16 d128 causal paged", "SubGroup16 bf16 d64 causal"];
    run(watched("sycl-check").arg("precompile").args(keys))?;
    run(watched("conformance").args(SUITE).args([
        "--implementation=auto",
        "paged::tiny_prefill",
        "paged::tiny_decode",
    ]))?;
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
