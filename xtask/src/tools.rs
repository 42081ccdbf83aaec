//! Runs programs, and installs those that a bare machine lacks.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The workspace.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Where Cargo puts what it builds.
pub fn target_dir() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A command that runs in the workspace.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    // Without Cargo as this program's parent, rustup would follow the toolchain file of each crate that it builds.
    command.envs(option_env!("RUSTUP_TOOLCHAIN").map(|toolchain| ("RUSTUP_TOOLCHAIN", toolchain)));
    command
}

/// `arguments` are divided at spaces.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = command(env!("CARGO"));
    cargo.args(arguments.split(' '));
    cargo
}

pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// What the command prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("can't start {:?}", command.get_program()))?;
    let words = std::iter::once(command.get_program()).chain(command.get_args()).map(OsStr::to_string_lossy);
    ensure!(output.status.success(), "`{:.160}` ended with {}", words.collect::<Vec<_>>().join(" "), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Installs a component of the Rust toolchain, unless its Cargo subcommand already works.
pub fn require_component(component: &str, subcommand: &str) -> Result<()> {
    let is_present = output(cargo(subcommand).arg("--version")).is_ok();
    if is_present { Ok(()) } else { run(command("rustup").args(["component", "add", component])) }
}

/// What a build needs to run bindgen: libclang from its wheel, unless `LIBCLANG_PATH` names another.
pub fn bindgen_environment() -> Result<Vec<(&'static str, OsString)>> {
    let of_wheel = || -> Result<OsString> {
        let script = "import clang; print(clang.__path__[0] + '/native', end='')";
        Ok(output(Python::with(&["libclang==18.*"])?.interpreter().args(["-c", script]))?.into())
    };
    let libclang = std::env::var_os("LIBCLANG_PATH").map_or_else(of_wheel, Ok)?;
    // The wheel lacks the compiler's own headers, such as stddef.h.
    let headers = output(command("gcc").arg("-print-file-name=include"))?;
    Ok(vec![("LIBCLANG_PATH", libclang), ("BINDGEN_EXTRA_CLANG_ARGS", format!("-idirafter {}", headers.trim()).into())])
}

/// The checks' own virtual environment: `.tools/venv`, or the one that `ATTN_VENV` names.
pub struct Python(PathBuf);

impl Python {
    /// Makes the environment if need be, and installs the requirements that it doesn't yet meet.
    pub fn with(requirements: &[&str]) -> Result<Self> {
        let folder = root().join(std::env::var_os("ATTN_VENV").unwrap_or(".tools/venv".into()));
        let python = Self(folder.join("bin/python"));
        // Checks run side by side, and two installers in one environment would damage it.
        std::fs::create_dir_all(&folder)?;
        let lock = std::fs::File::create(folder.join("xtask.lock"))?;
        lock.lock()?;
        if !folder.join("bin/pip").exists() {
            run(command("python3").args(["-m", "venv"]).arg(&folder))?;
        }
        if !folder.join("bin/uv").exists() {
            run(python.module("pip").args(["install", "--quiet", "--disable-pip-version-check", "uv==0.13.*"]))?;
        }
        run(python.install_into(&python.0).args(requirements))?;
        Ok(python)
    }

    /// By uv, which unpacks torch's gigabytes several times faster than pip.
    pub fn install_into(&self, interpreter: &Path) -> Command {
        let mut uv = command(self.0.with_file_name("uv"));
        // Files are linked from the cache, so it must be on the same disk.
        uv.args(["pip", "install", "--quiet", "--cache-dir"]).arg(root().join(".tools/uv")).arg("--python");
        uv.arg(interpreter);
        uv
    }

    pub fn interpreter(&self) -> Command {
        command(&self.0)
    }

    pub fn module(&self, name: &str) -> Command {
        let mut python = self.interpreter();
        python.args(["-m", name]);
        python
    }
}
