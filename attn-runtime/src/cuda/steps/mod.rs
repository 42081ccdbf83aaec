//! The steps around attention on a GPU.

use std::ffi::CString;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use attn_spec::cuda::Embedded;
use attn_spec::steps::Work;
use attn_spec::steps::cuda::Entry;
use cudarc::driver::sys::CUstreamCaptureStatus;

use super::loader::Code;
use super::module::Function;
use super::{Cuda, During};
use crate::Result;
use crate::device::Uses;
use crate::error::fail;
use crate::steps::StepKernels;
use crate::table::Table;

static SYMBOLS: LazyLock<Vec<(Entry, CString)>> = LazyLock::new(|| {
    Entry::all().map(|entry| (entry, CString::new(entry.symbol()).expect("a symbol has no NUL"))).collect()
});

/// A card's kernels, once they have been loaded.
#[derive(Default)]
pub struct Loaded(Mutex<Option<Arc<Kernels>>>);

struct Kernels(Vec<(Entry, Function)>);

pub fn load(cuda: &Cuda, table: &Table) -> Result<Arc<dyn StepKernels<Cuda>>> {
    let mut loaded = cuda.card.steps.0.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(kernels) = &*loaded {
        return Ok(kernels.clone());
    }
    let &[Embedded { name, launch, source, cubins }] = table.cuda_steps else {
        fail!(NoKernel, "this table has no CUDA kernels for the steps; start from `Kernels::builtin`");
    };
    let module = cuda.card.load(Code { name: name.to_owned(), launch, map: None, source: source.concat(), cubins })?;
    let functions = SYMBOLS.iter().map(|(entry, symbol)| Ok((*entry, module.function(symbol, 0)?)));
    Ok(loaded.insert(Arc::new(Kernels(functions.collect::<Result<_>>()?))).clone())
}

impl StepKernels<Cuda> for Kernels {
    fn is_capturing(&self, cuda: &Cuda) -> Result<bool> {
        let status = cuda.stream.capture_status().during("asking whether a graph is being captured")?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    unsafe fn launch(&self, cuda: &Cuda, work: &Work, uses: Uses<'_>) -> Result<()> {
        let (entry, blocks) = Entry::of(work);
        // The kernels count pieces of work in 32 bits.
        if blocks * u128::from(entry.threads()) > u32::MAX.into() {
            fail!(
                Unsupported,
                "the step `{}` is too large for one launch; give it fewer tokens at a time",
                work.name()
            );
        }
        let (_, function) = self.0.iter().find(|(known, _)| *known == entry).expect("every entry was loaded");
        function.require_context(&cuda.stream)?;
        let (size, step) = ([blocks as u32, entry.threads()], work.bytes().as_ptr().cast_mut().cast());
        // SAFETY: the kernel takes this step's struct, whose arrays are bound. One that starts early awaits the earlier
        // kernel before it reads or writes them. `enqueue` makes the context current.
        cuda.enqueue(uses, || unsafe {
            match entry.starts_early() {
                true => function.launch_early(cuda, size, &mut [step]),
                false => function.launch(&cuda.stream, size, &mut [step]),
            }
        })
    }
}
