//! The build-script API.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use proc_macro2::TokenStream;

use crate::cuda::Precompile;
use crate::{Spec, rust};

/// The most keys that one build generates.
const KERNEL_BUDGET: usize = 256;

/// Generates kernels and typed wrappers from spec files, in a build script.
///
/// ```no_run
/// attn_codegen::Build::new().spec("specs/prefix_lm.toml").run();
/// ```
///
/// Each spec becomes `<name>.rs` in `OUT_DIR`, which holds the module that `attnsmith::include_spec!` would give:
///
/// ```text
/// include!(concat!(env!("OUT_DIR"), "/prefix_lm.rs"));
/// ```
///
/// If attnsmith has the feature `cuda` and `ATTN_CUDA_ARCHS` names architectures, such as `80,90a`, the CUDA kernels
/// are also compiled and embedded. So are the SYCL kernels with `sycl` and DPC++, and the Ascend C kernels with `npu`
/// and CANN.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Build {
    paths: Vec<PathBuf>,
    out_dir: Option<PathBuf>,
}

/// Why a [`Build`] failed. It prints one mistake a line, and a spec's with its file, line and column.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BuildError(pub(crate) String);

impl Build {
    /// A build with no specs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a spec file, or every `.toml` file in a folder. A relative path starts at the package's root.
    pub fn spec(mut self, path: impl Into<PathBuf>) -> Self {
        self.paths.push(path.into());
        self
    }

    /// For tests: writes to this folder in place of `OUT_DIR`, and compiles nothing.
    #[doc(hidden)]
    pub fn out_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { out_dir: Some(folder.into()), ..self }
    }

    /// Generates the modules, or reports the mistakes to Cargo and ends the process.
    pub fn run(self) {
        self.try_run().unwrap_or_else(|error| error.exit());
    }

    /// Generates the modules. After a mistake in any spec, nothing has been written.
    pub fn try_run(self) -> Result<(), BuildError> {
        let specs = read_specs(&self.paths)?;
        check_budget(specs.iter().map(|spec| spec.keys().len()).sum(), KERNEL_BUDGET)?;
        let output = Output::new(self.out_dir)?;
        for spec in &specs {
            let module = spec.module_in(output.precompile(), output.out_dir()).map_err(BuildError)?;
            output.write(&format!("{}.rs", spec.name), module)?;
        }
        Ok(())
    }
}

impl BuildError {
    pub(crate) fn exit(self) -> ! {
        self.0.lines().for_each(|line| println!("cargo::error={line}"));
        std::process::exit(1)
    }

    fn io(action: &str, path: &Path, error: &io::Error) -> Self {
        Self(format!("can't {action} {}: {error}", path.display()))
    }
}

/// Where generated code goes, and what is compiled on the way.
pub(crate) struct Output {
    folder: PathBuf,
    archs: Option<String>,
    is_out_dir: bool,
}

impl Output {
    pub fn new(folder: Option<PathBuf>) -> Result<Self, BuildError> {
        for name in ["ATTN_CUDA_ARCHS", "ATTN_NVRTC", "DOCS_RS"] {
            println!("cargo::rerun-if-env-changed={name}");
        }
        if let Some(folder) = folder {
            return Ok(Self { folder, archs: None, is_out_dir: false });
        }
        let unset = || BuildError("OUT_DIR is not set; call this from a build script".to_owned());
        let folder = env::var_os("OUT_DIR").map(PathBuf::from).ok_or_else(unset)?;
        let archs = env::var_os("ATTN_CUDA_ARCHS").map(|archs| archs.to_string_lossy().into_owned());
        // The builder of documentation has no compiler, and nothing that it builds is run.
        let is_used = cfg!(feature = "cuda") && env::var_os("DOCS_RS").is_none();
        let archs = archs.filter(|archs| is_used && !archs.trim().is_empty());
        Ok(Self { folder, archs, is_out_dir: true })
    }

    pub fn out_dir(&self) -> Option<&Path> {
        self.is_out_dir.then_some(&self.folder)
    }

    pub fn precompile(&self) -> Option<Precompile<'_>> {
        self.archs.as_deref().map(|archs| Precompile { archs, out_dir: &self.folder })
    }

    /// Leaves a file alone that already has this text, so that nothing is rebuilt for it.
    pub fn write(&self, name: &str, items: TokenStream) -> Result<(), BuildError> {
        let (path, text) = (self.folder.join(name), rust::print(items));
        if fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        fs::write(&path, text).map_err(|error| BuildError::io("write", &path, &error))
    }
}

/// The specs in these files and folders, or the mistakes in all of them.
pub(crate) fn read_specs(paths: &[PathBuf]) -> Result<Vec<Spec>, BuildError> {
    let mut files = Vec::new();
    for path in paths {
        println!("cargo::rerun-if-changed={}", path.display());
        files.extend(spec_files(path).map_err(|error| BuildError::io("read", path, &error))?);
    }
    if files.is_empty() {
        return Err(BuildError("there are no specs; pass `spec` a file, or a folder with `.toml` files".to_owned()));
    }
    let (mut specs, mut mistakes) = (Vec::<(Spec, &Path)>::new(), Vec::new());
    for file in &files {
        match Spec::read(file) {
            // Some file systems ignore case, and each name becomes a file's.
            Ok(spec) => match specs.iter().find(|(other, _)| other.name.eq_ignore_ascii_case(&spec.name)) {
                Some((_, first)) => {
                    let (file, first, name) = (file.display(), first.display(), spec.name);
                    mistakes.push(format!("{file}: the name `{name}` is taken by {first}; give each spec its own"));
                }
                None => specs.push((spec, file)),
            },
            Err(diagnostics) => mistakes.push(diagnostics.to_string()),
        }
    }
    let specs = specs.into_iter().map(|(spec, _)| spec).collect();
    if mistakes.is_empty() { Ok(specs) } else { Err(BuildError(mistakes.join("\n"))) }
}

fn spec_files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>()?;
    // Editors and archivers leave hidden files with the same extension.
    let is_hidden = |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    files.retain(|file| file.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")) && !is_hidden(file));
    files.sort();
    Ok(files)
}

pub(crate) fn check_budget(kernels: usize, budget: usize) -> Result<(), BuildError> {
    if kernels > budget {
        let count = format!("the specs ask for {kernels} kernels, but the limit for a build is {budget}");
        return Err(BuildError(format!("{count}; list only the types, dims and features that you use")));
    }
    Ok(())
}
