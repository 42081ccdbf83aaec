//! Finds DPC++, and turns a source file into a shared library.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use attn_spec::sycl::{Family, Gpu};

use super::Kernel;

/// What to tell someone who has no compiler.
pub const INSTALL: &str = "install Intel's DPC++ 2025 for x86-64 Linux (the oneAPI Base Toolkit, or conda-forge's \
    dpcpp_impl_linux-64), and put `icpx` on the PATH or name it in ATTN_ICPX";

/// DPC++ defaults to fast maths, which drops the infinities that hide keys.
const FLAGS: &str = "-fsycl -std=c++17 -O2 -fp-model=precise -fPIC -fvisibility=hidden -fno-strict-aliasing \
    -fno-sycl-id-queries-fit-in-int -fno-sycl-instrument-device-code -fsycl-device-code-split=per_kernel";
/// Kernels of one file. Fewer would parse the headers more often, and more would leave cores idle.
const BATCH: usize = 36;
const TRIPLE: &str = "x86_64-unknown-linux-gnu";

/// `icpx`, with the settings of the environment.
#[derive(Clone, Debug)]
pub struct Compiler {
    path: PathBuf,
    /// From `ATTN_SYCL_FLAGS`. They come last, so they win.
    extra: Vec<String>,
    /// From `ATTN_SYCL_TARGETS`: the GPUs to compile for ahead of time.
    targets: Vec<Gpu>,
}

/// Tells Cargo what a build script's result depends on.
pub fn watch_environment() {
    // The PATH changes too often to rebuild for, unless it is the only way in which a compiler could appear.
    let searched = Compiler::locate().is_none().then_some("PATH");
    let names = ["ATTN_ICPX", "CMPLR_ROOT", "ATTN_SYCL_FLAGS", "ATTN_SYCL_TARGETS", "ATTN_SYCL_SPECS", "DOCS_RS"];
    names.into_iter().chain(searched).for_each(|name| println!("cargo::rerun-if-env-changed={name}"));
}

/// The kernels without repeats, in files that one set of options serves.
pub(super) fn batches(compiler: Option<&Compiler>, mut kernels: Vec<Kernel>) -> Vec<Vec<Kernel>> {
    let targets = |kernel: &Kernel| compiler.map(|compiler| compiler.targets_of(Some(kernel.launch.family)));
    kernels.sort_by_cached_key(|kernel| (targets(kernel), kernel.symbol.clone()));
    kernels.dedup_by(|a, b| a.symbol == b.symbol);
    kernels.chunk_by(|a, b| targets(a) == targets(b)).flat_map(|alike| alike.chunks(BATCH)).map(Vec::from).collect()
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The words of a variable, between commas or spaces.
pub(super) fn list(name: &str) -> Option<Vec<String>> {
    let text = variable(name)?.to_string_lossy().into_owned();
    Some(text.split([',', ' ']).filter(|word| !word.is_empty()).map(str::to_owned).collect())
}

impl Compiler {
    /// For a build script. `None` if DPC++ is not configured, or can't build for the target.
    pub fn for_build() -> Result<Option<Self>, String> {
        let is_native = ["HOST", "TARGET"].iter().all(|name| env::var(name).is_ok_and(|triple| triple == TRIPLE));
        let Some(path) = Self::locate().filter(|_| is_native && variable("DOCS_RS").is_none()) else { return Ok(None) };
        if !path.is_file() {
            return Err(format!("ATTN_ICPX is {}, which is not a file; {INSTALL}", path.display()));
        }
        println!("cargo::rerun-if-changed={}", path.display());
        Self::at(path).map(Some)
    }

    /// At run time: the one that `ATTN_ICPX` names, or else the one that built the program, or else any.
    pub fn for_jit(built_with: &Path) -> Result<Self, String> {
        let is_kept = variable("ATTN_ICPX").is_none() && built_with.is_file();
        Self::at(Self::locate().filter(|_| !is_kept).unwrap_or_else(|| built_with.to_owned()))
    }

    fn locate() -> Option<PathBuf> {
        let folders = variable("CMPLR_ROOT").map(|root| Path::new(&root).join("bin")).into_iter();
        let folders = folders.chain(env::split_paths(&variable("PATH").unwrap_or_default()).collect::<Vec<_>>());
        let found = || folders.map(|folder| folder.join("icpx")).find(|path| path.is_file());
        std::path::absolute(variable("ATTN_ICPX").map(PathBuf::from).or_else(found)?).ok()
    }

    fn at(path: PathBuf) -> Result<Self, String> {
        let names = list("ATTN_SYCL_TARGETS").unwrap_or_default();
        let targets = names.iter().map(|name| Gpu::named(name).map_err(|error| format!("ATTN_SYCL_TARGETS: {error}")));
        let extra = variable("ATTN_SYCL_FLAGS").unwrap_or_default();
        let extra = extra.to_string_lossy().split_whitespace().map(str::to_owned).collect();
        Ok(Self { path, extra, targets: targets.collect::<Result<_, _>>()? })
    }

    /// The program.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its release, as in `2025.3.2.20260112`.
    pub fn version(&self) -> Result<String, String> {
        let banner = run(Command::new(&self.path).arg("--version"))?;
        let last_word = banner.lines().next().and_then(|line| line.split_whitespace().last()).unwrap_or_default();
        Ok(last_word.chars().filter(|&letter| letter.is_ascii_alphanumeric() || letter == '.').collect())
    }

    fn targets_of(&self, family: Option<Family>) -> Vec<&'static str> {
        let runs = |gpu: &&Gpu| family.is_some_and(|family| family.gpus().any(|it| it.name == gpu.name));
        self.targets.iter().filter(runs).map(|gpu| gpu.name).collect()
    }

    /// The options for kernels of this family. They are left as SPIR-V, for the driver, unless a target runs them.
    pub fn flags(&self, family: Option<Family>) -> Vec<String> {
        let devices = self.targets_of(family);
        let ahead = ["-fsycl-targets=spir64_gen", "-Xs", &format!("-device {}", devices.join(","))].map(str::to_owned);
        let ahead = ahead.into_iter().filter(|_| !devices.is_empty());
        FLAGS.split_whitespace().map(str::to_owned).chain(ahead).chain(self.extra.iter().cloned()).collect()
    }

    /// Compiles `<stem>.cpp`, whose kernels have this family's options, into `<stem>.so`.
    ///
    /// It is a shared library because the device code of a static one is never registered.
    pub fn library(&self, source: &Path, family: Option<Family>) -> Result<PathBuf, String> {
        let (library, flags) = (source.with_extension("so"), self.flags(family));
        let mut build = cc::Build::new();
        build.cpp(true).compiler(&self.path).host(TRIPLE).target(TRIPLE).opt_level(2).debug(false).warnings(false);
        build.no_default_flags(true).inherit_rustflags(false).cargo_metadata(false).cargo_warnings(false);
        build.emit_rerun_if_env_changed(false).out_dir(source.parent().unwrap_or(source)).flags(&flags);
        let tool = build.file(source).try_get_compiler().map_err(|error| error.to_string())?;
        // `cc` would print the compiler's messages for Cargo, so they are fetched again for the error.
        let explain = |error: cc::Error| {
            run(tool.to_command().arg("-fsyntax-only").arg(source)).err().unwrap_or_else(|| error.to_string())
        };
        let objects = build.try_compile_intermediates().map_err(explain)?;
        // The library finds SYCL's runtime where the compiler has it, and its calls stay within itself.
        let mut runtime = OsString::from("-Wl,-Bsymbolic,-rpath,");
        runtime.push(fs::canonicalize(&self.path).as_deref().unwrap_or(&self.path).with_file_name("../lib"));
        run(tool.to_command().arg("-shared").args(objects).arg(runtime).arg("-o").arg(&library))?;
        Ok(library)
    }
}

/// What the command prints, if it succeeds.
fn run(command: &mut Command) -> Result<String, String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("{program} can't be started: {error}; {INSTALL}"))?;
    let [said, complaints] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if output.status.success() {
        Ok(said.into_owned())
    } else {
        Err(format!("{program} ended with {}: {complaints:.4000}{said:.1000}", output.status))
    }
}
