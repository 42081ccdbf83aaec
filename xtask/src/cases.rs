//! The shared cases: files with expected results from other sources, kept outside the repository.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::backends::Built;
use crate::tools::{Python, root, run};

pub const GROUPS: [&str; 9] =
    ["dense", "real", "invalid", "variants", "onnx", "cache", "latent", "quantised", "backward"];

pub fn folder() -> Result<PathBuf> {
    let folder = root().join(std::env::var_os("ATTN_CASES").unwrap_or("../shared/cases".into()));
    ensure!(
        folder.join("check.py").exists(),
        "{} has no check.py; name the cases' folder in ATTN_CASES",
        folder.display()
    );
    Ok(folder)
}

pub fn check() -> Result<()> {
    let (folder, python) = (folder()?, Python::with(&["numpy"])?);
    let built = Built::command_line()?;
    for implementation in ["auto", "portable", "reference"] {
        let program = format!("{:?} --implementation {implementation}", built.path("attnsmith"));
        let mut check = python.interpreter();
        check.arg(folder.join("check.py")).args(GROUPS.map(|group| folder.join(group)));
        run(check.args(["--device", "cpu", "--command", &program]))?;
    }
    Ok(())
}
