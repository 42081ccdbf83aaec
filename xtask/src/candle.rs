//! The candle adapter, which is a workspace of its own.

use anyhow::Result;

use crate::lint::PYTHON_LIBRARIES;
use crate::tools::{Python, cargo, require_component, run};

const MANIFEST: &str = "--manifest-path attn-candle/Cargo.toml";

pub fn check() -> Result<()> {
    require_component("clippy", "clippy")?;
    run(&mut cargo(&format!("clippy {MANIFEST} --all-targets -- --deny warnings")))?;
    run(&mut cargo(&format!("test {MANIFEST}")))?;
    let example = format!("run --quiet {MANIFEST} --example generate --");
    let mut compare = Python::with(&PYTHON_LIBRARIES)?.interpreter();
    run(compare.args(["attn-candle/tests/same_tokens.py", env!("CARGO")]).args(example.split(' ')))
}
