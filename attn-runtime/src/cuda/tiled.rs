//! A kernel that takes tiles of one head's queries, with the kernels that prepare its work.

use std::ffi::c_void;
use std::sync::Arc;

use attn_spec::cuda::{MAP_THREADS, PREPARE_THREADS, Params, entry};
use cudarc::driver::sys;

use super::module::{Function, Module, pointer};
use super::scratch::Scratch;
use super::{Cuda, During};
use crate::Result;
use crate::call::Call;
use crate::plan::Problem;

pub struct Tiled {
    pub module: Arc<Module>,
    pub scratch: Scratch,
    pub main: Function,
    prepare: Function,
    map: Option<Function>,
}

impl Tiled {
    /// It uses the first `scratch.bytes` of the workspace.
    pub fn new(cuda: &Cuda, module: Arc<Module>, problem: &Problem) -> Result<Self> {
        Ok(Self {
            scratch: Scratch::new(&problem.shape, module.launch, module.map.as_ref(), cuda.card.multiprocessors)?,
            main: module.function(entry::MAIN, module.launch.shared_bytes)?,
            prepare: module.function(entry::PREPARE, 0)?,
            map: module.map.as_ref().map(|_| module.function(entry::MAP, 0)).transpose()?,
            module,
        })
    }

    /// Enqueues what has to run before the main kernel, and gives `params` with its schedule.
    ///
    /// # Safety
    /// As for `Backend::launch`. The context must be current, and `params` those of the call.
    pub unsafe fn prepare(&self, cuda: &Cuda, problem: &Problem, call: &Call, params: Params) -> Result<Params> {
        let (stream, multiprocessors) = (&*cuda.stream, cuda.card.multiprocessors);
        let mut params = self.scratch.schedule(params, problem, call, multiprocessors);
        let map = self.module.map.as_ref().map(|reads| self.scratch.map(reads, &problem.shape, call));
        let entries;
        (params.map, entries) = map.unwrap_or_default();
        let arguments = &mut [pointer(&params), pointer(&call.args)];
        // SAFETY: the arguments have the layouts that the kernels assert, and the caller vouches for the addresses in
        // them. The kernels stay inside the shapes and the workspace, whatever the index arrays hold.
        unsafe {
            if problem.shape.is_ragged() {
                self.prepare.launch(stream, [multiprocessors, PREPARE_THREADS], arguments)?;
            } else if params.counter != 0 {
                sys::cuMemsetD32Async(params.counter, 0, 1, stream.cu_stream())
                    .result()
                    .during("clearing a counter")?;
            }
            if let Some(map) = self.map.as_ref().filter(|_| entries > 0) {
                let blocks = entries.div_ceil(MAP_THREADS as usize / 32).min(64 * multiprocessors as usize);
                map.launch(stream, [blocks as u32, MAP_THREADS], arguments)?;
            }
        }
        Ok(params)
    }

    /// Enqueues the main kernel.
    ///
    /// # Safety
    /// As for [`Function::launch`], with the parameters that [`prepare`](Self::prepare) gave.
    pub unsafe fn launch(&self, cuda: &Cuda, arguments: &mut [*mut c_void]) -> Result<()> {
        let works = self.scratch.extent.works;
        let blocks = if self.scratch.persistent { works.min(cuda.card.multiprocessors) } else { works };
        if blocks == 0 {
            return Ok(());
        }
        // SAFETY: these are this function's own conditions.
        unsafe { self.main.launch(&cuda.stream, [blocks, self.module.launch.threads], arguments) }
    }
}
