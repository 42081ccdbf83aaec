//! An installation of CANN, and its compiler.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The variable that CANN's `set_env.sh` sets to its folder.
pub const HOME: &str = "ASCEND_HOME_PATH";
/// What to do if CANN is missing.
pub const INSTALL: &str = "install the Ascend driver and the CANN toolkit 9.1 or later, \
    and source its set_env.sh, which sets ASCEND_HOME_PATH";
/// bisheng's name for the Atlas A2.
pub const ARCH: &str = "dav-2201";
/// Of every compilation.
pub const OPTIONS: [&str; 6] = ["-shared", "-fPIC", "-O3", "-std=c++17", "-DASCENDC_DUMP=0", "--npu-arch=dav-2201"];

/// The folder of an installation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cann(pub PathBuf);

impl Cann {
    /// The one that the environment names.
    pub fn configured() -> Option<Self> {
        env::var_os(HOME).filter(|home| !home.is_empty()).map(|home| Self(home.into()))
    }

    /// The compiler. Releases keep it in different folders.
    pub fn bisheng(&self) -> Result<PathBuf, String> {
        let of_host = format!("{}-linux/ccec_compiler/bin", env::consts::ARCH);
        let folders = ["bin", &of_host, "compiler/ccec_compiler/bin", "tools/bisheng_compiler/bin"];
        let found = folders.into_iter().map(|folder| self.0.join(folder).join("bisheng")).find(|path| path.is_file());
        found.ok_or_else(|| format!("{} has no bisheng; {INSTALL}", self.0.display()))
    }

    /// All that tells this compiler from another.
    pub fn compiler_version(&self) -> Result<String, String> {
        output(Command::new(self.bisheng()?).arg("--version"))
    }

    /// Makes a shared library of a source, with a command that runs bisheng with the [`OPTIONS`].
    pub fn compile(mut bisheng: Command, source: &Path) -> Result<Vec<u8>, String> {
        let folder = tempfile::tempdir().map_err(|error| format!("can't make a temporary folder: {error}"))?;
        let library = folder.path().join("kernel.so");
        output(bisheng.arg(source).arg("-o").arg(&library))?;
        fs::read(&library).map_err(|error| format!("bisheng left no library of {}: {error}", source.display()))
    }

    /// As [`compile`](Self::compile), for a text.
    pub fn compile_text(&self, name: &str, text: &str) -> Result<Vec<u8>, String> {
        let unwritten = |error| format!("can't write {name} to a temporary folder: {error}");
        let folder = tempfile::tempdir().map_err(unwritten)?;
        let source = folder.path().join(format!("{name}.asc"));
        fs::write(&source, text).map_err(unwritten)?;
        let mut bisheng = Command::new(self.bisheng()?);
        bisheng.args(OPTIONS);
        Self::compile(bisheng, &source)
    }
}

fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("can't start {command:?}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{command:?} ended with {}: {}", output.status, String::from_utf8_lossy(&output.stderr)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
