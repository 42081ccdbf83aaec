//! A kernel that takes tiles of one head's queries, with the kernels that prepare its work.

use std::ffi::c_void;
use std::sync::Arc;

use attn_spec::cuda::{Bias, Launch, MAP_THREADS, PREPARE_THREADS, Params, entry};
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
    /// What the score reads ahead, if anything.
    pub bias: Option<Bias>,
    prepare: Function,
    map: Option<Function>,
}

impl Tiled {
    /// It uses the first `scratch.bytes` of the workspace.
    pub fn new(cuda: &Cuda, module: Arc<Module>, problem: &Problem) -> Result<Self> {
        Ok(Self {
            scratch: Scratch::new(&problem.shape, module.launch, module.map.as_ref(), cuda.card.multiprocessors)?,
            main: module.function(entry::MAIN, module.launch.shared_bytes)?,
            bias: problem.program.score.as_ref().and_then(Bias::find),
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
        let beside_packed = params.packed_queries != 0;
        if beside_packed && self.scratch.persistent {
            params.counter = call.workspace as u64;
        }
        // In a cluster a tile's steps depend on its neighbour, and so could its bits.
        params.paired = (self.module.launch.cluster > 1 && !problem.invariant && !beside_packed).into();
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

    /// The main kernel's thread blocks, and the threads of each.
    fn grid(&self, cuda: &Cuda) -> [u32; 2] {
        let (works, Launch { threads, cluster, .. }) = (self.scratch.extent.works, self.module.launch);
        // The work of a cluster is numbered together, even where it runs as single thread blocks.
        let resident = (cuda.card.multiprocessors / cluster).max(1) * cluster;
        [if self.scratch.persistent { works.next_multiple_of(cluster).min(resident) } else { works }, threads]
    }

    /// Enqueues the main kernel. If it is `early`, it may start before the kernel before it has finished.
    ///
    /// # Safety
    /// As for [`Function::launch`], with the `params` that [`prepare`](Self::prepare) gave. If it is `early`, as for
    /// [`Function::launch_early`].
    pub unsafe fn attend(
        &self,
        cuda: &Cuda,
        params: &Params,
        early: bool,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        // SAFETY: these are this function's own conditions.
        unsafe {
            match self.grid(cuda) {
                [0, _] => Ok(()),
                grid if params.paired != 0 => {
                    self.main.launch_in_clusters(&cuda.stream, grid, self.module.launch.cluster, arguments)
                }
                grid if early => self.main.launch_early(cuda, grid, arguments),
                grid => self.main.launch(&cuda.stream, grid, arguments),
            }
        }
    }
}
