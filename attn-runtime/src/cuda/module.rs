//! Kernels on the GPU, from embedded machine code, the disk cache or NVRTC, in that order.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use attn_nvrtc::{Cache, Compiler};
use attn_spec::Key;
use attn_spec::cuda::{Launch, entry, runs_on};
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, CudaStream, result, sys};

use super::During;
use super::card::Card;
use crate::error::fail;
use crate::{Error, ErrorKind, Result};

/// A kernel's text, and the machine code that was built from it ahead of time.
pub struct Code {
    pub name: String,
    pub source: String,
    pub cubins: &'static [(&'static str, &'static [u8])],
}

/// The modules that are loaded in one context.
#[derive(Default)]
pub struct Modules(Mutex<HashMap<(Key, Identity), Slot>>);

/// What tells the kernels of one key apart.
pub type Identity = String;
/// Threads that want the same kernel wait for one compilation, and others don't wait at all.
type Slot = Arc<Mutex<Option<Arc<Module>>>>;

impl Card {
    /// The module for `key`, which `code` describes if it isn't loaded yet.
    pub fn module(
        &self,
        key: &Key,
        identity: Identity,
        launch: Launch,
        code: impl FnOnce() -> Code,
    ) -> Result<Arc<Module>> {
        let slot = self
            .modules
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry((key.clone(), identity))
            .or_default()
            .clone();
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(module) = &*slot {
            return Ok(module.clone());
        }
        let code = code();
        let cubin = self.cubin(&code)?;
        Ok(slot.insert(Arc::new(Module::load(&self.context, code.name, launch, &cubin)?)).clone())
    }

    /// The embedded machine code that suits this card best.
    pub fn embedded(&self, cubins: &[(&str, &'static [u8])]) -> Option<&'static [u8]> {
        let (major, minor) = self.capability;
        cubins.iter().filter(|(arch, _)| runs_on(arch, major, minor)).max_by_key(|(arch, _)| *arch).map(|cubin| cubin.1)
    }

    fn cubin(&self, code: &Code) -> Result<Cow<'static, [u8]>> {
        if let Some(cubin) = self.embedded(code.cubins) {
            return Ok(cubin.into());
        }
        let (name, arch, cache) = (&*code.name, &*self.arch(), Cache::of_user());
        let forbidden = std::env::var_os("ATTN_NO_COMPILE").is_some_and(|value| !value.is_empty() && value != "0");
        let compiler = (!forbidden).then(|| Compiler::load_for_driver(self.driver));
        let version = compiler.iter().flatten().next().map(|compiler| compiler.version());
        if let Some(cubin) =
            cache.as_ref().and_then(|cache| cache.read([name, &code.source, arch], version, self.driver))
        {
            return Ok(cubin.into());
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

/// A kernel and its helpers, loaded.
pub struct Module {
    pub context: Arc<CudaContext>,
    pub name: String,
    pub launch: Launch,
    handle: sys::CUmodule,
}

/// One of a [`Module`]'s entry points. It keeps the module loaded.
pub struct Function {
    pub module: Arc<Module>,
    handle: sys::CUfunction,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Module {
    fn load(context: &Arc<CudaContext>, name: String, launch: Launch, cubin: &[u8]) -> Result<Self> {
        let what = &format!("loading {name}");
        // Embedded bytes have no alignment, and the driver reads them as an ELF file.
        let image: Vec<u64> = bytemuck::pod_collect_to_vec(cubin);
        context.bind_to_thread().during(what)?;
        // SAFETY: the image is NVRTC's whole output, and the driver copies what it keeps.
        let handle = unsafe { result::module::load_data(image.as_ptr().cast()) }.during(what)?;
        let module = Self { context: context.clone(), name, launch, handle };
        let (main, bytes) = (module.entry(entry::MAIN)?, launch.shared_bytes.cast_signed());
        // SAFETY: the function belongs to a module that is loaded.
        unsafe { sys::cuFuncSetAttribute(main, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes) }
            .result()
            .during(what)?;
        Ok(module)
    }

    /// With lazy loading, this is also what puts the function on the GPU, so that a run never has to.
    pub fn function(self: &Arc<Self>, symbol: &CStr) -> Result<Function> {
        self.context.bind_to_thread().during("selecting the GPU")?;
        Ok(Function { handle: self.entry(symbol)?, module: self.clone() })
    }

    fn entry(&self, symbol: &CStr) -> Result<sys::CUfunction> {
        let mut function = null_mut();
        // SAFETY: the module is loaded, and the call writes one handle.
        unsafe { sys::cuModuleGetFunction(&mut function, self.handle, symbol.as_ptr()) }
            .result()
            .during("loading a kernel")?;
        Ok(function)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // If the context has failed, there is nothing left to unload.
        if self.context.synchronize().is_ok() {
            // SAFETY: no function of the module is left, and none is running.
            self.context.record_err(unsafe { result::module::unload(self.handle) });
        }
    }
}

impl Function {
    /// # Safety
    /// The context must be current, and `arguments` point to what the kernel takes, with valid addresses in them.
    pub unsafe fn launch(
        &self,
        stream: &CudaStream,
        [blocks, threads, shared_bytes]: [u32; 3],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (grid, block) = ((blocks, 1, 1), (threads, 1, 1));
        // SAFETY: these are this function's own conditions.
        unsafe { result::launch_kernel(self.handle, grid, block, shared_bytes, stream.cu_stream(), arguments) }
            .during("launching a kernel")
    }
}
