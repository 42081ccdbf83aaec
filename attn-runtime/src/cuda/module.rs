//! A kernel and its helpers on the GPU.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use attn_spec::cuda::Launch;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, CudaStream, result, sys};

use super::loader::Code;
use super::scratch::MapReads;
use super::{Cuda, During};
use crate::Result;
use crate::error::ensure;

pub struct Module {
    pub name: String,
    pub launch: Launch,
    /// What its block map depends on, if it has one.
    pub map: Option<MapReads>,
    functions: Mutex<Vec<(&'static CStr, Function)>>,
    image: Arc<Image>,
}

/// An entry point. It keeps its module loaded.
#[derive(Clone)]
pub struct Function {
    handle: sys::CUfunction,
    shared_bytes: u32,
    image: Arc<Image>,
}

/// Unloads when it is dropped.
struct Image {
    context: Arc<CudaContext>,
    handle: sys::CUmodule,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Image {}
// SAFETY: as above.
unsafe impl Sync for Image {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Module {
    pub fn load(context: &Arc<CudaContext>, Code { name, launch, map, .. }: Code, cubin: &[u8]) -> Result<Self> {
        let what = &format!("loading {name}");
        // Embedded bytes have no alignment, and the driver reads them as an ELF file.
        let words: Vec<u64> = bytemuck::pod_collect_to_vec(cubin);
        context.bind_to_thread().during(what)?;
        // SAFETY: the words are NVRTC's whole output, and the driver copies what it keeps.
        let handle = unsafe { result::module::load_data(words.as_ptr().cast()) }.during(what)?;
        let image = Arc::new(Image { context: context.clone(), handle });
        Ok(Self { name, launch, map, functions: Mutex::default(), image })
    }

    /// The entry point `symbol`, to be launched with `shared_bytes` of dynamic shared memory.
    ///
    /// With lazy loading this is also what puts it on the GPU, so a plan calls it and a run never has to.
    pub fn function(&self, symbol: &'static CStr, shared_bytes: u32) -> Result<Function> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        // The driver's limit only ever rises, so earlier plans stay within it.
        let covers = |(known, function): &&(_, Function)| *known == symbol && function.shared_bytes >= shared_bytes;
        if let Some((_, function)) = functions.iter().find(covers) {
            return Ok(Function { shared_bytes, ..function.clone() });
        }
        let (what, mut handle) = (&format!("loading {}", self.name), null_mut());
        self.image.context.bind_to_thread().during(what)?;
        // SAFETY: the module is loaded, the first call writes one handle, and the second is given that.
        unsafe {
            sys::cuModuleGetFunction(&mut handle, self.image.handle, symbol.as_ptr()).result().during(what)?;
            let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            sys::cuFuncSetAttribute(handle, limit, shared_bytes.cast_signed()).result().during(what)?;
        }
        let function = Function { handle, shared_bytes, image: self.image.clone() };
        functions.push((symbol, function.clone()));
        Ok(function)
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
    /// Refuses a stream of another context.
    pub fn require_context(&self, stream: &CudaStream) -> Result<()> {
        let is_same = self.image.context.cu_ctx() == stream.context().cu_ctx();
        ensure!(is_same, "the plan was made for another GPU or context; plan again");
        Ok(())
    }

    /// # Safety
    /// The context must be current, and `arguments` point to what the kernel takes, with valid addresses in them.
    pub unsafe fn launch(
        &self,
        stream: &CudaStream,
        [blocks, threads]: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (grid, block, stream) = ((blocks, 1, 1), (threads, 1, 1), stream.cu_stream());
        // SAFETY: these are this function's own conditions.
        unsafe { result::launch_kernel(self.handle, grid, block, self.shared_bytes, stream, arguments) }
            .during(LAUNCHING)
    }

    /// As `launch`, but from compute capability 9.0 on the kernel may start before the one before it has finished.
    ///
    /// # Safety
    /// As for `launch`. The kernel must call `await_earlier_kernel` before it touches what that one writes, and in any
    /// case before it ends.
    pub unsafe fn launch_early(
        &self,
        cuda: &Cuda,
        [blocks, threads]: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        if !cuda.card.starts_early() {
            // SAFETY: these are this function's own conditions.
            return unsafe { self.launch(&cuda.stream, [blocks, threads], arguments) };
        }
        let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
        value.programmaticStreamSerializationAllowed = 1;
        let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        // SAFETY: these are this function's own conditions.
        unsafe { self.launch_with(&cuda.stream, [blocks, threads], (id, value), arguments) }
    }

    /// As `launch`, in clusters of `size` thread blocks, which must divide their number.
    ///
    /// # Safety
    /// As for `launch`.
    pub unsafe fn launch_in_clusters(
        &self,
        stream: &CudaStream,
        grid: [u32; 2],
        size: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
        (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (size, 1, 1);
        let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        // SAFETY: these are this function's own conditions.
        unsafe { self.launch_with(stream, grid, (id, value), arguments) }
    }

    /// # Safety
    /// As for `launch`, and whatever the attribute asks.
    unsafe fn launch_with(
        &self,
        stream: &CudaStream,
        [blocks, threads]: [u32; 2],
        (id, value): (sys::CUlaunchAttributeID, sys::CUlaunchAttributeValue),
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream.cu_stream(),
            attrs: &mut sys::CUlaunchAttribute { id, pad: [0; 4], value },
            numAttrs: 1,
        };
        // SAFETY: these are this function's own conditions, and the attribute lives as long as `config`.
        unsafe { sys::cuLaunchKernelEx(&config, self.handle, arguments.as_mut_ptr(), null_mut()) }
            .result()
            .during(LAUNCHING)
    }
}

const LAUNCHING: &str = "launching a kernel";

/// An argument, as a launch takes it.
pub fn pointer<T>(argument: &T) -> *mut c_void {
    std::ptr::from_ref(argument).cast_mut().cast()
}
