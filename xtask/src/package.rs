//! Checks that attnsmith works from outside the workspace, on a machine with no CUDA toolkit.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools::{output, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The program that stands for a user's. Its manifest is written here, for each way to get attnsmith.
const CONSUMER: [(&str, &str); 3] = [
    ("build.rs", include_str!("../consumer/build.rs")),
    ("src/main.rs", include_str!("../consumer/src/main.rs")),
    ("recent.toml", include_str!("../consumer/recent.toml")),
];

/// One way for the consumer to depend on attnsmith.
struct Route {
    name: &'static str,
    /// The keys of a dependency that say where it comes from.
    source: String,
    /// More of the manifest.
    patches: String,
    edition: &'static str,
    features: &'static str,
    /// What the consumer must print.
    expected: &'static str,
}

pub fn check(root: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    let packaged = Route {
        name: "packaged",
        source: format!("version = \"={VERSION}\""),
        patches: unpack_crates(root, scratch)?,
        edition: "2021",
        features: "\"hdim96\"",
        expected: "head dims {96}, CUDA kernels {false}",
    };
    let from_git = Route {
        name: "from-git",
        source: format!("git = {:?}", commit_tree(root)?),
        patches: String::new(),
        edition: "2024",
        features: "\"cuda\", \"hdim192\", \"hdim256\"",
        expected: "head dims {192, 256}, CUDA kernels {true}",
    };
    for route in [packaged, from_git] {
        consume(&route, root, scratch).with_context(|| format!("the consumer `{}` failed", route.name))?;
    }
    run(cargo(root, scratch).args(["build", "--package", "attnsmith", "--all-features"]))?;
    // With DOCS_RS no compiler may be looked for, even if architectures are named.
    run(cargo(root, scratch)
        .args(["doc", "--no-deps", "--package", "attnsmith", "--package", "attn-codegen", "--all-features"])
        .envs([("DOCS_RS", "1"), ("ATTN_CUDA_ARCHS", "90a"), ("RUSTDOCFLAGS", "--deny warnings")]))?;
    Ok(())
}

/// Packages the crates and unpacks them. The result is the manifest's section that uses them in place of a registry's.
fn unpack_crates(root: &Path, scratch: &Path) -> Result<String> {
    let unpublished = ["--exclude", "xtask", "--exclude", "attn-python"];
    run(cargo(root, scratch).args(["package", "--workspace", "--no-verify", "--allow-dirty"]).args(unpublished))?;
    let mut patches = "[patch.crates-io]\n".to_owned();
    for entry in scratch.join("target/package").read_dir()? {
        let (archive, ending) = (entry?, format!("-{VERSION}.crate"));
        if let Some(name) = archive.file_name().to_string_lossy().strip_suffix(&ending) {
            run(Command::new("tar").arg("-xzf").arg(archive.path()).current_dir(scratch))?;
            patches += &format!("{name} = {{ path = \"../{name}-{VERSION}\" }}\n");
        }
    }
    Ok(patches)
}

/// The URL of a new repository that holds the working tree. Its place is fixed, as Cargo keeps a clone for each URL.
pub fn commit_tree(root: &Path) -> Result<String> {
    let repository = root.join("target/package-check.git");
    if repository.exists() {
        fs::remove_dir_all(&repository)?;
    }
    run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository))?;
    let identity = ["-c", "user.name=xtask", "-c", "user.email=xtask@localhost", "-c", "commit.gpgsign=false"];
    for step in [&["add", "--all"][..], &["commit", "--quiet", "--no-verify", "--message", "The working tree"]] {
        let mut git = Command::new("git");
        git.current_dir(root).env("GIT_DIR", &repository).env("GIT_WORK_TREE", root).env_remove("GIT_INDEX_FILE");
        run(git.args(identity).args(step))?;
    }
    Ok(format!("file://{}", repository.display()))
}

fn consume(route: &Route, root: &Path, scratch: &Path) -> Result<()> {
    let Route { name, source, patches, edition, features, expected } = route;
    let manifest = format!(
        "[package]\nname = \"{name}\"\nedition = \"{edition}\"\n\n\
         [dependencies]\nattnsmith = {{ {source}, default-features = false, features = [{features}] }}\n\n\
         [build-dependencies]\nattn-codegen = {{ {source} }}\n\n\
         [workspace]\n\n{patches}"
    );
    let folder = scratch.join(name);
    fs::create_dir_all(folder.join("src"))?;
    for (file, text) in CONSUMER.into_iter().chain([("Cargo.toml", manifest.as_str())]) {
        fs::write(folder.join(file), text)?;
    }
    let printed = output(cargo(root, scratch).arg("run").current_dir(folder))?;
    ensure!(printed.trim() == *expected, "it printed `{}`, not `{expected}`", printed.trim());
    Ok(())
}

/// Cargo, with nothing of CUDA to be found.
fn cargo(root: &Path, scratch: &Path) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(root).env("CARGO_TARGET_DIR", scratch.join("target"));
    // A consumer's own profile, so that the third-party crates are built once for all the steps.
    cargo.envs([("CARGO_PROFILE_DEV_OPT_LEVEL", "0"), ("CARGO_PROFILE_DEV_DEBUG", "false")]);
    cargo.env("ATTN_NVRTC", scratch.join("no-such-library")).env_remove("ATTN_CUDA_ARCHS");
    cargo
}
