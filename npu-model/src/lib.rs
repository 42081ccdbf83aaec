//! A strict CPU model of the Atlas A2, in the form of an installation of CANN: a `bisheng`, the Ascend C headers and
//! `libascendcl.so`. attnsmith uses it as it would the real one. It is test equipment, and far too slow for anything else.
//!
//! This crate is private to attnsmith.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../cann/", $path)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "bin/bisheng",
    "include/kernel_operator.h",
    "include/npu_model.h",
    "src/acl.cpp",
    "src/copies.cpp",
    "src/cores.cpp",
    "src/cube.cpp",
    "src/floats.cpp",
    "src/memory.cpp",
    "src/model.h",
    "src/vector.cpp",
];

/// The library has a name of its own, so that a kernel for the model never binds to a real ACL.
const OPTIONS: &str = "-std=c++17 -O2 -ftree-vectorize -fvect-cost-model=dynamic -ffp-contract=off -fno-strict-aliasing \
    -fno-math-errno -fno-semantic-interposition -fPIC -shared -Wl,-soname,libnpu_model.so -Iinclude all.cpp -o";
const LIBRARY: &str = "lib64/libascendcl.so";

/// The model's folder in the kernel cache. The first call builds it, with g++ or the compiler that `CXX` names.
pub fn install() -> io::Result<PathBuf> {
    let no_home = || io::Error::other("the NPU's model needs a cache folder; set ATTN_CACHE_DIR");
    install_in(attn_nvrtc::Cache::of_user().ok_or_else(no_home)?.root())
}

/// As [`install`], for the kernel cache in this folder.
pub fn install_in(cache: &Path) -> io::Result<PathBuf> {
    made_once(&std::path::absolute(cache)?, "npu-model", (FILES, OPTIONS, env::consts::ARCH), build)
}

/// An installation beside the model's, whose compiler first replaces `from` by `to`, and fails if a source lacks it.
pub fn install_with_edit(from: &str, to: &str) -> io::Result<PathBuf> {
    const SCRIPT: &str = include_str!("../cann/bin/edit");
    let model = install()?;
    made_once(&model, "edit", (SCRIPT, from, to), |home| {
        write_files(home, &[("bin/bisheng", SCRIPT), ("from", from), ("to", to)])?;
        fs::hard_link(model.join(LIBRARY), home.join(LIBRARY))
    })
}

/// A folder that is named after all that it is made from, and appears whole or not at all.
fn made_once(
    parent: &Path,
    name: &str,
    inputs: impl Hash,
    make: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    let home = parent.join(format!("{name}-{:016x}", hasher.finish()));
    if !home.exists() {
        fs::create_dir_all(parent)?;
        let draft = tempfile::tempdir_in(parent)?;
        make(draft.path())?;
        // Another process may have won the race.
        fs::rename(draft.path(), &home).or_else(|error| if home.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(home)
}

fn write_files(home: &Path, files: &[(&str, &str)]) -> io::Result<()> {
    ["bin", "include", "lib64", "src"].iter().try_for_each(|folder| fs::create_dir(home.join(folder)))?;
    files.iter().try_for_each(|(path, text)| fs::write(home.join(path), text))?;
    #[cfg(unix)]
    fs::set_permissions(home.join("bin/bisheng"), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    Ok(())
}

fn build(home: &Path) -> io::Result<()> {
    write_files(home, FILES)?;
    let sources = FILES.iter().filter(|(path, _)| path.ends_with(".cpp"));
    fs::write(home.join("all.cpp"), sources.map(|(path, _)| format!("#include \"{path}\"\n")).collect::<String>())?;
    let compiler = env::var_os("CXX").unwrap_or("g++".into());
    let failure = |cause: String| io::Error::other(format!("{compiler:?} can't build the NPU's model: {cause}"));
    let output = Command::new(&compiler).current_dir(home).args(OPTIONS.split_whitespace()).arg(LIBRARY).output();
    let output = output.map_err(|error| failure(format!("{error}; install g++")))?;
    if output.status.success() { Ok(()) } else { Err(failure(String::from_utf8_lossy(&output.stderr).into_owned())) }
}
