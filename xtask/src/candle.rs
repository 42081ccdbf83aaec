//! The candle adapter, which is a workspace of its own.

use anyhow::Result;

use crate::lint::PYTHON_LIBRARIES;
use crate::tools::{Python, cargo, require_component, run, target_dir};

const MANIFEST: &str = "--manifest-path attn-candle/Cargo.toml";
/// Lints the library, the tests and the example as they are built. `cargo clippy` would go through candle once more.
const WITH_CLIPPY: [(&str, &str); 2] = [("RUSTC_WORKSPACE_WRAPPER", "clippy-driver"), ("CLIPPY_ARGS", "-Dwarnings")];

pub fn check() -> Result<()> {
    require_component("clippy", "clippy")?;
    // The workspace's folder has a third of the dependencies.
    let target = [("CARGO_TARGET_DIR", target_dir())];
    run(cargo(&format!("test {MANIFEST}")).envs(WITH_CLIPPY).envs(target.clone()))?;
    let example = format!("run --quiet {MANIFEST} --example generate --");
    let mut compare = Python::with(&PYTHON_LIBRARIES)?.interpreter();
    compare.envs(WITH_CLIPPY).envs(target);
    run(compare.args(["attn-candle/tests/same_tokens.py", env!("CARGO")]).args(example.split(' ')))
}
