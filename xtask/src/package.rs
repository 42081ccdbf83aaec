//! Checks that attnsmith works from outside the workspace, on a machine with no CUDA toolkit.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools::{self, root, run, target_dir};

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
    /// `ATTN_CUDA_ARCHS`, which must need no NVRTC while the feature `cuda` is off.
    archs: &'static str,
    /// What the consumer must print.
    expected: &'static str,
}

pub fn check() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    let packaged = Route {
        name: "packaged",
        source: format!("version = \"={VERSION}\""),
        patches: unpack_crates(scratch)?,
        edition: "2021",
        features: "",
        archs: "90a",
        expected: "head dims {}, CUDA kernels {false}",
    };
    let from_git = Route {
        name: "from-git",
        source: format!("git = {:?}", commit_tree()?),
        patches: String::new(),
        edition: "2024",
        features: "\"cuda\", \"hdim96\", \"hdim192\"",
        archs: "",
        expected: "head dims {96, 192}, CUDA kernels {true}",
    };
    for route in [&packaged, &from_git] {
        consume(route, scratch).with_context(|| format!("the consumer `{}` failed", route.name))?;
    }
    macro_errors(&packaged, &scratch.join(packaged.name))
}

/// Packages the crates and unpacks them. The result is the manifest's section that uses them in place of a registry's.
fn unpack_crates(scratch: &Path) -> Result<String> {
    let mut package = cargo("package --quiet --workspace --no-verify --allow-dirty");
    for entry in root().read_dir()? {
        let manifest = fs::read_to_string(entry?.path().join("Cargo.toml")).unwrap_or_default();
        let name = manifest.lines().find_map(|line| line.strip_prefix("name = \"")?.strip_suffix('"'));
        package.args(name.filter(|_| manifest.contains("\npublish = false")).map(|name| format!("--exclude={name}")));
    }
    run(package.env("CARGO_TARGET_DIR", scratch.join("target")))?;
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
fn commit_tree() -> Result<String> {
    let (root, repository) = (root(), target_dir().join("package-check.git"));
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

fn consume(route: &Route, scratch: &Path) -> Result<()> {
    let Route { name, source, patches, edition, features, archs, expected } = route;
    let manifest = format!(
        "[package]\nname = \"{name}\"\nedition = \"{edition}\"\n\n\
         [dependencies]\nattnsmith = {{ {source}, default-features = false, features = [{features}] }}\n\n\
         [build-dependencies]\nattn-codegen = {{ {source} }}\n\n\
         [profile.dev]\ndebug = false\n\n[workspace]\n\n{patches}"
    );
    let folder = scratch.join(name);
    fs::create_dir_all(folder.join("src"))?;
    for (file, text) in CONSUMER.into_iter().chain([("Cargo.toml", manifest.as_str())]) {
        fs::write(folder.join(file), text)?;
    }
    // With the workspace's versions of other crates, its builds of them serve.
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    let ran = cargo("run").env("ATTN_CUDA_ARCHS", archs).current_dir(folder).output()?;
    let [printed, said] = [&ran.stdout, &ran.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    eprint!("{said}");
    ensure!(ran.status.success(), "`cargo run` ended with {}", ran.status);
    ensure!(printed.trim() == *expected, "it printed `{}`, not `{expected}`", printed.trim());
    // Clippy sees only the code with every feature on.
    ensure!(!said.contains("(lib) generated"), "with these features a crate has warnings");
    Ok(())
}

/// Each program in `tests/ui` must fail to build in the consumer's crate, with the errors in the file beside it.
fn macro_errors(route: &Route, consumer: &Path) -> Result<()> {
    for entry in root().join("tests/ui").read_dir()? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            fs::copy(&path, consumer.join("src/main.rs"))?;
            let mut build = cargo("build --quiet --message-format short");
            let said = build.env("ATTN_CUDA_ARCHS", route.archs).current_dir(consumer).output()?.stderr;
            let said = String::from_utf8_lossy(&said);
            let errors: Vec<&str> = said.lines().filter_map(|line| line.strip_prefix("src/main.rs:")).collect();
            let expected = fs::read_to_string(path.with_extension("stderr"))?;
            ensure!(expected.lines().eq(errors), "{} gave other errors:\n{said}", path.display());
        }
    }
    Ok(())
}

/// Cargo, with nothing of CUDA to be found.
fn cargo(arguments: &str) -> Command {
    let mut cargo = tools::cargo(arguments);
    cargo.env("CARGO_TARGET_DIR", target_dir()).env("ATTN_NVRTC", "no-such-library").env_remove("ATTN_CUDA_ARCHS");
    cargo
}
