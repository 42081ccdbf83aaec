//! The SYCL back end: on Intel's runtime for CPUs, and on a GPU for someone who has one.

mod ahead;
mod toolchain;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::cases;
use crate::tools::{Python, cargo, command, root, run, target_dir};

const GROUPS: [&str; 5] = ["dense", "real", "variants", "cache", "invalid"];

/// The keys of those cases, to compile in one file. A key that is missing here only costs time.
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

type Part = (&'static str, fn(&Programs) -> Result<()>);

pub fn check() -> Result<()> {
    let programs = Programs::build("dev")?;
    let parts: [Part; 6] = [
        ("a user's crate", downstream),
        ("the shared cases", |programs| shared_cases(programs, None)),
        ("the shared cases on XMX", |programs| shared_cases(programs, Some("bmg"))),
        ("conformance", conformance),
        ("the sanitizer", sanitizer),
        ("machine code", ahead::check),
    ];
    let wanted = std::env::var("ATTN_SYCL_PART").unwrap_or_default();
    ensure!(parts.iter().any(|part| part.0.contains(&wanted)), "no part's name contains `{wanted}`");
    for (name, part) in parts.into_iter().filter(|part| part.0.contains(&wanted)) {
        let start = Instant::now();
        part(&programs).context(name)?;
        println!("{name}: ok after {} s", start.elapsed().as_secs());
    }
    Ok(())
}
