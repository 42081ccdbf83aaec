//! The Python package as a user gets it: built by pip, and installed outside the checkout.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::lint::PYTHON_LIBRARIES;
use crate::tools::{Python, output, root, run, target_dir};

const PRINT_PACKAGES: &str = "import sysconfig; print(sysconfig.get_path('purelib'))";
const PRINT_TRANSFORMERS: &str = "import importlib.metadata as m; print(m.version('transformers'))";

pub fn check() -> Result<()> {
    let (tools, scratch) = (Python::with(&[&["pytest"][..], &PYTHON_LIBRARIES].concat())?, tempfile::tempdir()?);
    let scratch = scratch.path();
    // The profile and the folder of the other checks, so that only the bindings are new.
    run(tools
        .module("pip")
        .args(["wheel", "--no-deps", ".", "--wheel-dir"])
        .arg(scratch)
        .env("MATURIN_PEP517_ARGS", "--profile dev --strip")
        .env("CARGO_TARGET_DIR", target_dir()))?;
    let wheel = scratch.read_dir()?.next().context("pip made no wheel")??.path();
    ensure!(wheel.to_string_lossy().contains("-cp310-abi3-"), "{} is not an abi3 wheel", wheel.display());

    let environment = scratch.join("venv");
    run(tools.module("venv").arg("--without-pip").arg(&environment))?;
    let python = |arguments: &[&str]| {
        let mut python = Command::new(environment.join("bin/python"));
        python.current_dir(scratch).env_remove("PYTHONPATH").args(arguments);
        // Threads that spin make torch many times slower on a machine whose cores are shared.
        python.env("OMP_WAIT_POLICY", "passive");
        // The tests start a dozen interpreters, and each would spend seconds compiling torch's modules again.
        python.env_remove("PYTHONDONTWRITEBYTECODE").env("PYTHONPYCACHEPREFIX", scratch.join("bytecode"));
        python
    };
    // torch is gigabytes, so the new environment borrows the one that is already here.
    let (borrowed, own) =
        (output(tools.interpreter().args(["-c", PRINT_PACKAGES]))?, output(&mut python(&["-c", PRINT_PACKAGES]))?);
    fs::write(Path::new(own.trim()).join("tools.pth"), borrowed)?;
    let install = || python(&["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]);
    let tests = root().join("attn-python/tests");
    let pytest = |paths: &[&str]| run(python(&["-m", "pytest", "--quiet"]).args(paths.iter().map(|p| tests.join(p))));
    run(install().arg(&wheel))?;
    pytest(&["."])?;
    let version = || output(&mut python(&["-c", PRINT_TRANSFORMERS]));
    let pinned = version()?;
    run(install().args(["--upgrade", "transformers"]))?;
    if version()? == pinned { Ok(()) } else { pytest(&["test_transformers.py", "test_transformers_masks.py"]) }
}
