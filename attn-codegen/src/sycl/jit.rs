//! Compiles kernels at run time, through the disk cache that CUDA's use.

use std::path::Path;
use std::{fs, io};

use attn_nvrtc::Cache;

use super::compiler::batches;
use super::{Compiler, Kernel, file};

/// A compiler, and the cache of what it made.
#[derive(Debug)]
pub struct Jit {
    compiler: Compiler,
    /// Of the DPC++ that built the program. A library has to suit its runtime.
    version: &'static str,
    cache: Option<Cache>,
}

impl Jit {
    /// Neither the compiler nor the cache has to exist.
    pub fn new(built_with: &Path, version: &'static str) -> Result<Self, String> {
        Ok(Self { compiler: Compiler::for_jit(built_with)?, version, cache: Cache::of_user() })
    }

    /// A shared library that has this kernel, if the cache has one.
    pub fn cached(&self, kernel: &Kernel) -> Option<Vec<u8>> {
        self.cache.as_ref()?.read([&kernel.name, &self.identity(kernel), "sycl"], Some(self.version), 0)
    }

    /// The kernels without repeats, divided into what one compilation can take.
    pub fn batches(&self, kernels: Vec<Kernel>) -> Vec<Vec<Kernel>> {
        batches(Some(&self.compiler), kernels)
    }

    /// A shared library with the kernels of one [batch](Self::batches).
    pub fn compile(&self, kernels: &[Kernel]) -> Result<Vec<u8>, String> {
        let failed = |error: io::Error| format!("the temporary folder can't be used: {error}; set TMPDIR");
        let folder = tempfile::tempdir().map_err(failed)?;
        let source = folder.path().join("kernels.cpp");
        fs::write(&source, file(kernels)).map_err(failed)?;
        fs::read(self.compiler.library(&source, kernels.first().map(|kernel| kernel.launch.family))?).map_err(failed)
    }

    /// Stores a library that has this kernel.
    pub fn keep(&self, kernel: &Kernel, library: &[u8]) -> io::Result<()> {
        let cache = self.cache.as_ref().ok_or_else(|| io::Error::other("the user has no home"))?;
        cache.write([&kernel.name, &self.identity(kernel), "sycl"], self.version, library)
    }

    /// Whether the compiler is there.
    pub fn can_compile(&self) -> bool {
        self.compiler.path().is_file()
    }

    fn identity(&self, kernel: &Kernel) -> String {
        format!("{:?}{}", self.compiler.flags(Some(kernel.launch.family)), file([kernel]))
    }
}
