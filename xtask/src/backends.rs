//! Builds the workspace's programs, with or without the optional back ends.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::queue::IN_QUEUE;
use crate::tools::{cargo, run, target_dir};

/// A back end that `cargo test --workspace` doesn't build.
pub struct Backend {
    /// With commas between them.
    pub features: &'static str,
    pub programs: &'static [&'static str],
    /// Installs its tools, and gives the variables that the build needs.
    pub environment: fn() -> Result<Vec<(&'static str, OsString)>>,
}

/// Under `all`, one build has all of these.
const SHARING: &[&Backend] = &[&crate::sycl::BACKEND, &crate::npu::BACKEND];

/// Copies of built programs, since the next build with other features replaces the originals.
pub struct Built(TempDir);

impl Built {
    /// As `cargo test --workspace` built it.
    pub fn command_line() -> Result<Self> {
        Self::build("dev", &[], &["attnsmith"])
    }

    /// `profile` is `dev` or `release`.
    pub fn with(backend: &Backend, profile: &str) -> Result<Self> {
        let own = [backend];
        let backends = if std::env::var_os(IN_QUEUE).is_some() { SHARING } else { &own };
        Self::build(profile, backends, backend.programs)
    }

    pub fn path(&self, program: &str) -> PathBuf {
        self.0.path().join(program)
    }

    fn build(profile: &str, backends: &[&Backend], programs: &[&str]) -> Result<Self> {
        // With a test among the targets, dependencies have the features of `cargo test`, so its build serves.
        let mut build = cargo(&format!("build --workspace --test tasks --profile {profile}"));
        for backend in backends {
            build.args(["--features", backend.features]).envs((backend.environment)()?);
        }
        let all_programs: Vec<&str> = backends.iter().flat_map(|it| it.programs).chain(programs).copied().collect();
        build.args(all_programs.iter().map(|program| format!("--bin={program}")));
        // These checks run no CPU kernel.
        for package in ["attn-runtime", "attnsmith"].iter().filter(|_| !backends.is_empty()) {
            build.arg(format!("--config=profile.dev.package.{package}.opt-level=0"));
        }
        fs::create_dir_all(target_dir())?;
        let lock = fs::File::create(target_dir().join("programs.lock"))?;
        lock.lock()?;
        let source = target_dir().join(if profile == "dev" { "debug" } else { profile });
        // A second task can't just ask Cargo: clippy may have run the build scripts with other variables in between.
        let kept = std::env::var_os(IN_QUEUE).filter(|_| !backends.is_empty()).map(PathBuf::from);
        if kept.as_ref().is_none_or(|kept| programs.iter().any(|program| !kept.join(program).exists())) {
            run(&mut build)?;
            kept.iter().try_for_each(|kept| copy(&all_programs, &source, kept))?;
        }
        let built = Self(tempfile::tempdir()?);
        copy(programs, &kept.unwrap_or(source), built.0.path())?;
        Ok(built)
    }
}

fn copy(programs: &[&str], from: &Path, to: &Path) -> Result<()> {
    Ok(programs.iter().try_for_each(|program| fs::copy(from.join(program), to.join(program)).map(drop))?)
}
