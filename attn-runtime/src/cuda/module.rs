//! A kernel and its helpers on the GPU.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use attn_spec::Key;
use attn_spec::cuda::{Family, Launch, entry};
use attn_spec::ir::TileRule;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, CudaStream, result, sys};

use super::During;
use super::loader::Code;
use super::scratch::MapReads;
use crate::Result;

pub struct Module {
    pub name: String,
    pub launch: Launch,
    pub main: Function,
    pub prepare: Function,
    pub map: Option<(Function, MapReads)>,
    /// Only the simple family has it.
    pub probs: Option<Function>,
    image: Image,
}

/// An entry point. It can only be borrowed from its module, so it is loaded.
pub struct Function(sys::CUfunction);

/// Unloads when it is dropped.
struct Image {
    context: Arc<CudaContext>,
    handle: sys::CUmodule,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    pub fn load(context: &Arc<CudaContext>, key: &Key, Code { name, launch, .. }: Code, cubin: &[u8]) -> Result<Self> {
        let what = &format!("loading {name}");
        // Embedded bytes have no alignment, and the driver reads them as an ELF file.
        let words: Vec<u64> = bytemuck::pod_collect_to_vec(cubin);
        context.bind_to_thread().during(what)?;
        // SAFETY: the words are NVRTC's whole output, and the driver copies what it keeps.
        let handle = unsafe { result::module::load_data(words.as_ptr().cast()) }.during(what)?;
        let image = Image { context: context.clone(), handle };
        // With lazy loading this is also what puts a function on the GPU, so that a run never has to.
        let function = |symbol: &CStr| {
            let mut function = null_mut();
            // SAFETY: the module is loaded, and the call writes one handle.
            unsafe { sys::cuModuleGetFunction(&mut function, handle, symbol.as_ptr()) }.result().during(what)?;
            Ok(Function(function))
        };
        let (main, limit) = (function(entry::MAIN)?, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
        // SAFETY: the function belongs to a module that is loaded.
        unsafe { sys::cuFuncSetAttribute(main.0, limit, launch.shared_bytes.cast_signed()) }.result().during(what)?;
        let simple = launch.family == Family::Simple;
        let mapped = key.variant.program().mask.filter(|_| !simple).and_then(|mask| TileRule::new(&mask).mapped);
        Ok(Self {
            prepare: function(entry::PREPARE)?,
            map: mapped.map(|mapped| Ok((function(entry::MAP)?, MapReads::of(&mapped)))).transpose()?,
            probs: simple.then(|| function(entry::PROBS)).transpose()?,
            name,
            launch,
            main,
            image,
        })
    }

    pub fn is_in(&self, context: &CudaContext) -> bool {
        self.image.context.cu_ctx() == context.cu_ctx()
    }
}

impl Drop for Image {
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
        let status = unsafe { result::launch_kernel(self.0, grid, block, shared_bytes, stream.cu_stream(), arguments) };
        status.during("launching a kernel")
    }
}
