//! Formatters, linters and the type checker. Their versions are fixed, so a new release can't fail an old commit.

use anyhow::Result;

use crate::tools::{Python, cargo, command, output, require_component, run};

/// What the Python source imports.
pub const PYTHON_LIBRARIES: [&str; 3] = ["torch==2.11.*", "transformers==5.17.*", "tqdm"];

const MATPLOTLIB: &str = "matplotlib==3.11.*";

/// With DOCS_RS no compiler may be looked for, even if architectures are named.
const WITHOUT_COMPILERS: [(&str, &str); 3] =
    [("DOCS_RS", "1"), ("ATTN_CUDA_ARCHS", "90a"), ("ATTN_NVRTC", "no-such-library")];

/// By file and not by crate, which also covers the crates outside the workspace.
pub fn rustfmt() -> Result<()> {
    require_component("rustfmt", "fmt")?;
    let files = output(command("git").args(["ls-files", "--cached", "--others", "--exclude-standard", "*.rs"]))?;
    // The macros' error tests are laid out for their messages.
    let files = files.lines().filter(|file| !file.starts_with("tests/ui/"));
    run(command("rustfmt").args(["--check", "--edition", "2024"]).args(files))
}

pub fn clippy() -> Result<()> {
    require_component("clippy", "clippy")?;
    run(cargo("clippy --workspace --all-targets --all-features -- --deny warnings").envs(WITHOUT_COMPILERS))?;
    rustdoc()?;
    crate::api::check()
}

pub fn rustdoc() -> Result<()> {
    let mut doc = cargo("doc --no-deps --all-features -p attnsmith -p attn-codegen -p workspace-hack");
    run(doc.envs(WITHOUT_COMPILERS).env("RUSTDOCFLAGS", "--deny warnings"))
}

pub fn ruff() -> Result<()> {
    let python = Python::with(&["ruff==0.17.*"])?;
    run(python.module("ruff").arg("check"))?;
    run(python.module("ruff").args(["format", "--check"]))
}

pub fn charts() -> Result<()> {
    run(Python::with(&[MATPLOTLIB])?.interpreter().args(["benches/charts.py", "--check"]))
}

pub fn mypy() -> Result<()> {
    let python = Python::with(&[&["mypy==2.5.*", "types-tqdm", MATPLOTLIB][..], &PYTHON_LIBRARIES].concat())?;
    run(python.module("mypy").args(["attn-python/python", "benches"]))
}
