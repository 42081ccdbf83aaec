//! Finds a module: among those loaded, in an embedded library, in the disk cache or by bisheng, in that order.

use std::sync::Arc;
use std::time::Instant;

use attn_npu::{ARCH, Cann, KernelLibrary, Launcher, OPTIONS};
use attn_nvrtc::Cache;
use attn_spec::Key;
use attn_spec::npu::{Embedded, Launch};

use super::Card;
use crate::device::Uses;
use crate::error::fail;
use crate::loading::{OncePerKey, is_compiling_forbidden};
use crate::{Error, ErrorKind, Result};

/// Kernels that are ready to run.
pub struct Module {
    pub name: String,
    pub launch: Launch,
    library: KernelLibrary,
}

impl Module {
    pub fn launcher(&self, kernel: &str) -> Result<Launcher> {
        self.library.launcher(kernel).map_err(failed)
    }
}

/// Where a module's source comes from.
#[derive(Clone)]
pub enum Origin {
    Table(&'static Embedded),
    /// The steps, if there is no key.
    #[cfg(feature = "jit")]
    Generator(Option<Key>),
}

/// The modules that are loaded for one NPU, by their place in the table or else by their key.
pub type Modules = OncePerKey<(usize, Option<Key>), Arc<Module>>;

impl Card {
    pub(super) fn module(&self, origin: Origin) -> Result<Arc<Module>> {
        let identity = match &origin {
            Origin::Table(embedded) => (std::ptr::from_ref(*embedded).addr(), None),
            #[cfg(feature = "jit")]
            Origin::Generator(key) => (0, key.clone()),
        };
        self.modules.get_or_make(identity, || self.load(origin).map(Arc::new))
    }

    fn load(&self, origin: Origin) -> Result<Module> {
        let (name, launch, bytes) = match origin {
            Origin::Table(embedded) => {
                let compile = || self.compiled(embedded.name, &embedded.source.concat());
                let bytes = self.prebuilt(embedded).map_or_else(compile, |bytes| Ok(bytes.to_vec()))?;
                (embedded.name.to_owned(), embedded.launch, bytes)
            }
            #[cfg(feature = "jit")]
            Origin::Generator(key) => {
                use attn_codegen::npu::Kernel;
                let generate = |key: Key| Kernel::new(&key).map_err(|reason| super::select::refusal(&key, &reason));
                let kernel = key.map_or_else(|| Ok(Kernel::steps()), generate)?;
                let bytes = self.compiled(&kernel.name, &kernel.source())?;
                (kernel.name, kernel.launch, bytes)
            }
        };
        self.enter(Uses::default())?;
        // SAFETY: the library was compiled from a generated source.
        let library =
            unsafe { KernelLibrary::load(&bytes) }.map_err(|cause| failed(format!("can't load {name}: {cause}")))?;
        Ok(Module { name, launch, library })
    }

    /// A build embeds libraries for the configured CANN, and so for no other.
    pub(super) fn prebuilt(&self, embedded: &Embedded) -> Option<&'static [u8]> {
        embedded.library.filter(|_| Cann::configured().as_ref() == Some(&self.cann))
    }

    fn compiled(&self, name: &str, source: &str) -> Result<Vec<u8>> {
        let version = self.cann.compiler_version().map_err(|cause| Error::new(ErrorKind::Unavailable, cause))?;
        let (inputs, cache) = ([&version, &OPTIONS.join(" "), source].concat(), Cache::of_user());
        if let Some(bytes) = cache.as_ref().and_then(|cache| cache.read([name, &inputs, ARCH], Some("bisheng"), 0)) {
            return Ok(bytes);
        }
        if is_compiling_forbidden() {
            fail!(
                Unavailable,
                "{name} is neither embedded nor cached, and ATTN_NO_COMPILE forbids compiling it; build where CANN is \
                 configured"
            );
        }
        let start = Instant::now();
        let bytes = self.cann.compile_text(name, source).map_err(failed)?;
        tracing::info!(kernel = name, seconds = start.elapsed().as_secs_f32(), "compiled");
        if let Some(Err(error)) = cache.map(|cache| cache.write([name, &inputs, ARCH], "bisheng", &bytes)) {
            tracing::warn!(kernel = name, %error, "not cached; set ATTN_CACHE_DIR to a folder that can be written");
        }
        Ok(bytes)
    }
}

fn failed(message: String) -> Error {
    Error::new(ErrorKind::Device, message)
}
