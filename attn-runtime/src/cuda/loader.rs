//! Finds a kernel: among those loaded, in embedded machine code, in the disk cache or by NVRTC, in that order.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use attn_nvrtc::{Cache, Compiler};
use attn_spec::Key;
use attn_spec::cuda::{Family, Launch, runs_on};

use super::card::Card;
use super::module::Module;
use super::scratch::MapReads;
use crate::error::fail;
use crate::loading::{OncePerKey, is_compiling_forbidden};
use crate::{Error, ErrorKind, Result};

/// A kernel's text, and the machine code that was built from it ahead of time.
pub struct Code {
    pub name: String,
    pub launch: Launch,
    pub map: Option<MapReads>,
    pub source: String,
    pub cubins: &'static [(&'static str, &'static [u8])],
}

/// All that decides which of a key's kernels is used.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Wish {
    pub family: Family,
    pub shared_bytes: u32,
    #[cfg(feature = "jit")]
    pub tiling: Option<attn_codegen::cuda::Tiling>,
}

/// The modules that are loaded in one context.
pub type Modules = OncePerKey<(Key, Wish), Arc<Module>>;

impl Card {
    /// The module for `key`, which `code` describes if it isn't loaded yet.
    pub fn module(
        &self,
        key: &Key,
        wish: Wish,
        may_compile: bool,
        code: impl FnOnce() -> Result<Code>,
    ) -> Result<Arc<Module>> {
        self.modules.get_or_make((key.clone(), wish), || {
            let code = code()?;
            let cubin = self.cubin(&code, may_compile)?;
            Module::load(&self.context, code, &cubin).map(Arc::new)
        })
    }

    pub fn load(&self, code: Code) -> Result<Module> {
        let cubin = self.cubin(&code, true)?;
        Module::load(&self.context, code, &cubin)
    }

    /// The embedded machine code that suits this card best.
    pub fn embedded(&self, cubins: &[(&str, &'static [u8])]) -> Option<&'static [u8]> {
        let (major, minor) = self.capability;
        cubins.iter().filter(|(arch, _)| runs_on(arch, major, minor)).max_by_key(|(arch, _)| *arch).map(|cubin| cubin.1)
    }

    fn cubin(&self, code: &Code, may_compile: bool) -> Result<Cow<'static, [u8]>> {
        if let Some(cubin) = self.embedded(code.cubins) {
            return Ok(cubin.into());
        }
        let (name, arch, cache) = (&*code.name, &*self.arch(), Cache::of_user());
        let compiler = (may_compile && !is_compiling_forbidden()).then(|| Compiler::load_for_driver(self.driver));
        let version = compiler.iter().flatten().next().map(|compiler| compiler.version());
        if let Some(cubin) =
            cache.as_ref().and_then(|cache| cache.read([name, &code.source, arch], version, self.driver))
        {
            return Ok(cubin.into());
        }
        if !may_compile {
            fail!(Unavailable, "{name} is neither embedded nor cached for sm_{arch}");
        }
        let Some(compiler) = compiler else {
            fail!(
                Unavailable,
                "{name} is neither embedded nor cached for sm_{arch}, and ATTN_NO_COMPILE forbids compiling it; build \
                 with ATTN_CUDA_ARCHS={arch}, or fill the cache with `attnsmith warm`"
            );
        };
        let compiler = compiler.map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))?;
        let start = Instant::now();
        let compiled = compiler.compile(name, &code.source, arch);
        let cubin = compiled.map_err(|error| Error::new(ErrorKind::Device, error.to_string()))?.cubin;
        tracing::info!(kernel = name, seconds = start.elapsed().as_secs_f32(), "compiled");
        if let Some(Err(error)) = cache.map(|cache| cache.write([name, &code.source, arch], compiler.version(), &cubin))
        {
            tracing::warn!(kernel = name, %error, "not cached; set ATTN_CACHE_DIR to a folder that can be written");
        }
        Ok(cubin.into())
    }
}
