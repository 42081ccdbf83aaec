//! Compiles kernels with the real `joint_matrix` into machine code for Intel's GPUs, and reads what the compiler says
//! of each.

use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::{Bench, toolchain};
use crate::tools::run;

/// GPUs, and the kernels to compile for them.
type Build = (&'static str, &'static [&'static str]);

pub const SAMPLE: [Build; 1] = [("pvc,bmg", &["Matrix16 f16 d64", "Matrix16 bf16 d128 causal"])];

pub const OTHERS: [Build; 2] = [
    (
        "pvc,bmg",
        &[
            "Matrix16 bf16 d64 causal key_padding",
            "Matrix16 f16 d128 causal window_left paged kv_e4m3",
            "SubGroup16 bf16 d64 causal",
            "SubGroup16 f16 d128 causal window_left paged kv_e4m3",
        ],
    ),
    ("dg2", &["Matrix8 f16 d64", "SubGroup8 f16 d128 causal paged"]),
];

/// With the options of a user's build.
pub fn check(bench: &Bench, builds: &[Build]) -> Result<()> {
    let ocloc = toolchain::ocloc()?;
    let folders = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let path = env::join_paths(ocloc.parent().map(Into::into).into_iter().chain(folders))?;
    for &(targets, kernels) in builds {
        let cache = tempfile::tempdir()?;
        let mut compile = bench.program("sycl-check", "");
        compile.env("PATH", &path).env("ATTN_CACHE_DIR", cache.path()).env_remove("ATTN_SYCL_FLAGS");
        run(compile.env("ATTN_SYCL_TARGETS", targets).arg("precompile").args(kernels))?;
        let entries = cache.path().read_dir()?.collect::<Result<Vec<_>, _>>()?;
        ensure!(entries.len() == kernels.len(), "{} of {kernels:?} were compiled", entries.len());
        for entry in entries {
            let library = fs::read(entry.path().read_dir()?.next().context("a cache entry is empty")??.path())?;
            let folder = entry.file_name().to_string_lossy().into_owned();
            let name = folder.split('-').next().unwrap_or_default();
            inspect(&String::from_utf8_lossy(&library), name, targets.split(',').count())?;
            println!("{name} compiles for {targets} without spills");
        }
    }
    Ok(())
}

/// Each machine-code image has a YAML section, in which `execution_env` follows a kernel's name.
fn inspect(library: &str, name: &str, targets: usize) -> Result<()> {
    let kernels = library.split("- name:").filter_map(|entry| entry.split_once("payload_arguments:"));
    let about =
        kernels.map(|(about, _)| about).filter(|about| about.contains(name) && about.contains("execution_env:"));
    let about: Vec<&str> = about.collect();
    ensure!(about.len() >= targets, "{name} has machine code for {} of {targets} targets", about.len());
    for about in about {
        ensure!(
            about.contains("has_dpas:") == name.contains("xmx"),
            "{name} must have DPAS just if it is for XMX:{about}"
        );
        // Private memory is a spill that the compiler chose before it counted registers.
        ensure!(!about.contains("spill_size:") && !about.contains("private_size:"), "{name} spills:{about}");
    }
    Ok(())
}

#[test]
fn a_spill_a_missing_target_or_no_dpas_is_found() {
    let image = |facts: &str| format!("- name: 9fwd_xmx16_a\n execution_env:\n {facts}\n payload_arguments:\n");
    assert!(inspect(&image("has_dpas: true"), "fwd_xmx16_a", 1).is_ok());
    assert!(inspect(&image("has_dpas: true"), "fwd_xmx16_a", 2).is_err());
    for facts in ["", "has_dpas: true\n spill_size: 64", "has_dpas: true\n private_size: 64"] {
        assert!(inspect(&image(facts), "fwd_xmx16_a", 1).is_err());
    }
}
