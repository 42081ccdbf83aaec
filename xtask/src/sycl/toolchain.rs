//! Installs what the SYCL checks need into `.tools/`, unless the environment names it.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::tools::{command, output, root, run};

const DPCPP: &str = "dpcpp_impl_linux-64=2025.3.2";

/// `ATTN_ICPX`, or conda-forge's, which comes with Intel's runtime for CPUs.
pub fn icpx() -> Result<PathBuf> {
    installed("ATTN_ICPX", "dpcpp", "bin/icpx", |folder| {
        let mut micromamba = command("micromamba");
        micromamba.args(["create", "--yes", "--quiet", "--channel", "conda-forge", DPCPP, "--prefix"]).arg(folder);
        run(&mut micromamba).context("install micromamba, or name DPC++'s icpx in ATTN_ICPX")
    })
}

/// `ATTN_OCLOC`, or that of Debian sid, since older ones don't know bmg. Its packages are only unpacked.
pub fn ocloc() -> Result<PathBuf> {
    installed("ATTN_OCLOC", "ocloc", "bin/ocloc", |folder| {
        let state = tempfile::tempdir()?;
        download_from_sid(state.path(), &["intel-ocloc", "libigc2", "libigdfcl2"])
            .context("this needs Debian; elsewhere name Intel's ocloc in ATTN_OCLOC")?;
        fs::create_dir_all(folder.join("bin"))?;
        for entry in state.path().join("archives").read_dir()? {
            let package = entry?.path();
            if package.extension().is_some_and(|extension| extension == "deb") {
                run(command("dpkg-deb").arg("--extract").arg(package).arg(folder))?;
            }
        }
        // It needs sid's C library, so it starts through sid's loader.
        let script = "#!/bin/sh\nusr=$(dirname \"$0\")/../usr\nlib=$usr/lib/x86_64-linux-gnu\n\
                      exec \"$lib/ld-linux-x86-64.so.2\" --library-path \"$lib\" \"$usr\"/bin/ocloc-* \"$@\"\n";
        fs::write(folder.join("bin/ocloc"), script)?;
        Ok(fs::set_permissions(folder.join("bin/ocloc"), fs::Permissions::from_mode(0o755))?)
    })
}

/// With all that they depend on, from the machine's own mirror, and with an apt state that is not the machine's.
fn download_from_sid(state: &Path, packages: &[&str]) -> Result<()> {
    let mirrors = output(command("apt-get").args(["indextargets", "--no-release-info", "--format", "$(REPO_URI)"]))?;
    let mirror = mirrors.lines().find(|mirror| mirror.ends_with("/debian/")).context("apt has no mirror of Debian")?;
    let keys = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg";
    fs::write(state.join("sources.list"), format!("deb [{keys} target=Packages] {mirror} sid main\n"))?;
    fs::write(state.join("status"), "")?;
    for folder in ["lists/partial", "archives/partial"] {
        fs::create_dir_all(state.join(folder))?;
    }
    let places =
        [("Etc::SourceList", "sources.list"), ("State::Lists", "lists"), ("State::Status", "status"), ("Cache", "")];
    let apt = || {
        let mut apt = command("apt-get");
        apt.args(places.map(|(option, name)| format!("-oDir::{option}={}", state.join(name).display())));
        apt.args(["-qq", "-oDir::Etc::SourceParts=-", "-oDebug::NoLocking=1", "-oAPT::Sandbox::User=root"]);
        apt
    };
    run(apt().arg("update"))?;
    run(apt().args(["install", "--download-only", "--no-install-recommends"]).args(packages))
}

/// The path in `variable`, or else `part` of `.tools/<name>`. A mark tells a whole folder from one that was cut short.
fn installed(variable: &str, name: &str, part: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    if let Some(path) = env::var_os(variable).filter(|path| !path.is_empty()) {
        return Ok(std::path::absolute(path)?);
    }
    let folder = root().join(".tools").join(name);
    if !folder.join(".installed").exists() {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        install(&folder)?;
        fs::write(folder.join(".installed"), "")?;
    }
    Ok(folder.join(part))
}
