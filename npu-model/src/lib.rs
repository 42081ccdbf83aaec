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
    -fno-math-errno -fno-semantic-interposition -fPIC -shared -Wl,-soname,libnpu_model.so -Iinclude all.cpp -o \
    lib64/libascendcl.so";

/// The model's folder in the kernel cache. The first call builds it, with g++ or the compiler that `CXX` names.
pub fn install() -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (FILES, OPTIONS, env::consts::ARCH).hash(&mut hasher);
    let no_home = || io::Error::other("the NPU's model needs a cache folder; set ATTN_CACHE_DIR");
    let cache = std::path::absolute(attn_nvrtc::Cache::of_user().ok_or_else(no_home)?.root())?;
    let home = cache.join(format!("npu-model-{:016x}", hasher.finish()));
    if !home.exists() {
        fs::create_dir_all(&cache)?;
        let draft = tempfile::tempdir_in(&cache)?;
        build(draft.path())?;
        // Another process may have won the race.
        fs::rename(draft.path(), &home).or_else(|error| if home.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(home)
}

fn build(home: &Path) -> io::Result<()> {
    ["bin", "include", "lib64", "src"].iter().try_for_each(|folder| fs::create_dir(home.join(folder)))?;
    FILES.iter().try_for_each(|(path, text)| fs::write(home.join(path), text))?;
    #[cfg(unix)]
    fs::set_permissions(home.join("bin/bisheng"), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    let sources = FILES.iter().filter(|(path, _)| path.ends_with(".cpp"));
    fs::write(home.join("all.cpp"), sources.map(|(path, _)| format!("#include \"{path}\"\n")).collect::<String>())?;
    let compiler = env::var_os("CXX").unwrap_or("g++".into());
    let failure = |cause: String| io::Error::other(format!("{compiler:?} can't build the NPU's model: {cause}"));
    let output = Command::new(&compiler).current_dir(home).args(OPTIONS.split_whitespace()).output();
    let output = output.map_err(|error| failure(format!("{error}; install g++")))?;
    if output.status.success() { Ok(()) } else { Err(failure(String::from_utf8_lossy(&output.stderr).into_owned())) }
}
