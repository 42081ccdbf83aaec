//! The candle adapter, which is a workspace of its own.

use anyhow::Result;

use crate::lint::PYTHON_LIBRARIES;
use crate::tools::{Python, cargo, require_component, run};

const MANIFEST: &str = "--manifest-path attn-candle/Cargo.toml";
/// Lints the library, the tests and the example as they are built. `cargo clippy` would go through candle once more.
const WITH_CLIPPY: [(&str, &str); 2] = [("RUSTC_WORKSPACE_WRAPPER", "clippy-driver"), ("RUSTFLAGS", "--deny warnings")];

pub fn check() -> Result<()> {
    require_component("clippy", "clippy")?;
    run(cargo(&format!("test {MANIFEST}")).envs(WITH_CLIPPY))?;
    let example = format!("run --quiet {MANIFEST} --example generate --");
    let mut compare = Python::with(&PYTHON_LIBRARIES)?.interpreter();
    run(compare.envs(WITH_CLIPPY).args(["attn-candle/tests/same_tokens.py", env!("CARGO")]).args(example.split(' ')))
}
