//! Each step is a struct that borrows its tensors, and [`Steps::run`] enqueues it as one kernel. Lists and tables of
//! integers may hold `i32` or `i64`.

mod append;
mod bind;
mod check;
mod compress;
mod merge;
mod project;
mod restore;
mod split;
mod tables;
mod weights;

use std::fmt;
use std::sync::Arc;

pub use append::{Append, Destination, Rope, Rotate};
use attn_spec::steps::{self as raw, Work};
use bind::{Bind, Binder};
pub(crate) use bind::{StepKernels, require_slots};
pub use compress::{Compact, Compression, SelectKeys};
pub use merge::{Merge, Partial};
pub use project::{Project, ProjectAppend};
pub use restore::Restore;
pub use split::causal_split;
pub use tables::{Locate, PageTable};
pub use weights::{PackedWeights, WeightFormat, Weights};

use crate::error::ensure;
use crate::table::Table;
use crate::{Device, Result, ViewMut};

/// [`Append`], [`Rotate`], [`Project`], [`ProjectAppend`], [`Restore`], [`Locate`], [`PageTable`], [`Merge`],
/// [`SelectKeys`], [`Compact`] or [`AdvanceRng`]. Other crates can't implement it.
pub trait Step<'a, D>: Bind<'a, D> {}

impl<'a, D, S: Bind<'a, D>> Step<'a, D> for S {}

/// The steps' kernels, loaded on a device.
#[derive(Clone)]
pub struct Steps<D> {
    device: D,
    kernels: Arc<dyn StepKernels<D>>,
}

impl Table {
    /// Loads, and if need be compiles, the kernels of the steps.
    pub fn steps<D: Device>(&self, device: &D) -> Result<Steps<D>> {
        Ok(Steps { device: device.clone(), kernels: device.steps(self)? })
    }
}

impl<D: Device> Steps<D> {
    /// Where the work goes.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// The same kernels on another stream of the same device.
    #[must_use]
    pub fn on(&self, device: &D) -> Self {
        Self { device: device.clone(), kernels: self.kernels.clone() }
    }

    /// Checks the step's shapes and enqueues it. On a GPU it doesn't allocate, compile or wait, so it can be captured.
    ///
    /// A CPU refuses a bad slot, position, length or page, and names it. A GPU skips what depends on the bad value.
    /// After an `Invalid` error, nothing has been written.
    pub fn run<'a>(&self, step: impl Step<'a, D>) -> Result<()> {
        self.enqueue(step, Binder::default(), self.kernels.needs_host_check())
    }

    /// As [`run`](Self::run), and a GPU reports what it skips in a [status word](crate::Outputs::status).
    pub fn run_reporting<'a>(&self, step: impl Step<'a, D>, status: ViewMut<'a, D, i32>) -> Result<()> {
        self.enqueue(step, Binder::reporting(status)?, self.kernels.needs_host_check())
    }

    /// As [`run`](Self::run), but on every device a bad value is an error that names it, and nothing is written.
    ///
    /// It waits for the device and copies the step's lists to the host, so it can't be captured.
    pub fn run_checked<'a>(&self, step: impl Step<'a, D>) -> Result<()> {
        self.enqueue(step, Binder::default(), true)
    }

    /// For a change to a cache, which a replay could not repeat on the host.
    pub(crate) fn require_no_capture(&self, call: &str) -> Result<()> {
        ensure!(
            !self.kernels.is_capturing(&self.device)?,
            "`{call}` can't be captured in a graph; call it before the capture, or between replays"
        );
        Ok(())
    }

    fn enqueue<'a>(&self, step: impl Step<'a, D>, mut binder: Binder<'a>, checked: bool) -> Result<()> {
        let Some(work) = step.bind(&mut binder)? else { return Ok(()) };
        // SAFETY: the work's arrays were bound from views that are borrowed for `'a`, and `uses` lists their buffers.
        unsafe {
            if checked {
                check::contents(&self.device, &work, &binder.uses)?;
            }
            self.kernels.launch(&self.device, &work, binder.uses)
        }
    }
}

impl<D: fmt::Debug> fmt::Debug for Steps<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Steps({:?})", self.device)
    }
}

/// Moves the [state of dropout](crate::Inputs::rng) on, so that a replayed graph draws a new mask.
#[derive(Debug)]
#[must_use]
pub struct AdvanceRng<'a, D> {
    state: ViewMut<'a, D, i64>,
    by: u64,
}

impl<'a, D> AdvanceRng<'a, D> {
    /// Adds `by` to the offset in `state`, which is `[2]`. One call of attention uses one offset.
    pub fn new(state: ViewMut<'a, D, i64>, by: u64) -> Self {
        Self { state, by }
    }
}

impl<'a, D> Bind<'a, D> for AdvanceRng<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let state = binder.uses.write("state", self.state, &[2])?.address as u64;
        Ok(Some(Work::AdvanceRng(raw::AdvanceRng { state, by: self.by })))
    }
}
