//! Runs a step, with good input or bad, and compares what it wrote.

use std::any::Any;

use anyhow::{Context, Result, ensure};
use attnsmith::steps::{Step, Steps};
use attnsmith::{Cpu, DType, Device, ErrorKind, Implementation, Kernels, Tensor, ViewMut};

use crate::host::Host;
use crate::memory::{Stored, Strides};
use crate::{Phase, Target};

/// What an integer output holds before it is written.
const UNWRITTEN: f32 = -7.0;
/// A bit that no kernel sets, and so none may clear.
const EARLIER_STATUS: i32 = 1 << 20;
/// Out of range for everything, but 0 to a kernel that reads only 32 bits of an `i64`.
pub const HUGE: f32 = 4_294_967_296.0;

/// The one bad value among a step's inputs.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// How the message starts.
    pub element: &'static str,
    /// Of the status word.
    pub bit: i32,
}

pub struct Runner<D> {
    pub steps: Steps<D>,
    pub implementation: Implementation,
    name: &'static str,
    observer: fn(Phase, &str),
}

/// One of the ways to run a step.
pub struct Launch<'a, D> {
    steps: &'a Steps<D>,
    /// Without it the run is checked on the host.
    status: Option<ViewMut<'a, D, i32>>,
}

/// Makes a step of some outputs, and launches it.
type Attempt<'b, D, const N: usize> = &'b dyn for<'a> Fn([ViewMut<'a, D>; N], Launch<'a, D>) -> Result<()>;

impl<'a, D: Device> Launch<'a, D> {
    pub fn run(self, step: impl Step<'a, D>) -> Result<()> {
        Ok(match self.status {
            Some(status) => self.steps.run_reporting(step, status),
            None => self.steps.run_checked(step),
        }?)
    }
}

impl<D: Device> Runner<D> {
    pub fn new(target: &Target<D>, name: &'static str, observer: fn(Phase, &str)) -> Result<Self> {
        let steps = Kernels::builtin().steps(&target.device)?;
        Ok(Self { steps, implementation: target.implementation, name, observer })
    }

    pub fn device(&self) -> &D {
        self.steps.device()
    }

    pub fn on(&self, device: &D) -> Result<Self> {
        Ok(Self { steps: Kernels::builtin().steps(device)?, ..*self })
    }

    pub fn store(&self, host: &Host) -> Result<Stored<D>> {
        Stored::new(self.device(), host, Strides::Compact)
    }

    /// A list that is aligned only to its elements.
    pub fn list(&self, dtype: DType, values: &[f32]) -> Result<Stored<D>> {
        let host = Host { dtype, shape: vec![values.len()], values: values.to_vec() };
        Stored::new(self.device(), &host, Strides::OffByOne)
    }

    pub fn unwritten_integers(&self, shape: &[usize]) -> Result<Stored<D>> {
        Stored::new(self.device(), &Host::filled(DType::I32, shape, UNWRITTEN), Strides::OddGaps)
    }

    /// Does work on the device and waits for it, so that a hang is traced to this check.
    pub fn watch(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        (self.observer)(Phase::Device, self.name);
        let outcome = work().and_then(|()| Ok(self.device().synchronize()?));
        (self.observer)(Phase::Host, self.name);
        outcome
    }

    /// Runs the step that `step` makes of the outputs, and gives what they then hold.
    ///
    /// A fault must be named by a checked run, which writes nothing. A CPU refuses every run so, and there is no
    /// result. Any other device must set the fault's bit.
    pub fn run<const N: usize>(
        &self,
        mut outputs: [Stored<D>; N],
        fault: Option<Fault>,
        step: Attempt<'_, D, N>,
    ) -> Result<Option<[Host; N]>> {
        let mut status = Tensor::from_slice(self.device(), &[EARLIER_STATUS], &[1])?;
        let mut attempt = |outputs: &mut [Stored<D>; N], reporting: bool| {
            self.watch(&mut || {
                let views = all(outputs.each_mut().map(Stored::view_mut))?;
                step(views, Launch { steps: &self.steps, status: reporting.then(|| status.view_mut()) })
            })
        };
        if let Some(Fault { element, .. }) = fault {
            let (before, is_cpu) =
                (all(outputs.each_ref().map(Stored::bytes))?, (self.device() as &dyn Any).is::<Cpu>());
            for reporting in [false, true].into_iter().take(1 + usize::from(is_cpu)) {
                require_refusal(attempt(&mut outputs, reporting), element)?;
                ensure!(all(outputs.each_ref().map(Stored::bytes))? == before, "the refused step wrote to an output");
            }
            if is_cpu {
                return Ok(None);
            }
        }
        attempt(&mut outputs, true)?;
        let (gained, bit) = (status.to_vec()?[0] ^ EARLIER_STATUS, fault.map_or(0, |fault| fault.bit));
        ensure!(gained == bit, "the status word changed by {gained:#x}, not by {bit:#x}");
        all(outputs.each_ref().map(|output| output.read(self.device(), "an output"))).map(Some)
    }
}

/// The first error, or every value.
pub fn all<T, const N: usize>(results: [Result<T>; N]) -> Result<[T; N]> {
    let values = results.into_iter().collect::<Result<Vec<T>>>()?;
    Ok(values.try_into().unwrap_or_else(|_| unreachable!("there is a value for each result")))
}

/// The call must be invalid, with a message that starts so.
pub fn require_refusal<T, E: Into<anyhow::Error>>(outcome: std::result::Result<T, E>, start: &str) -> Result<()> {
    let error: anyhow::Error = outcome.err().with_context(|| format!("no refusal starts with {start:?}"))?.into();
    let is_invalid = crate::rig::is_kind(&error, ErrorKind::Invalid);
    ensure!(is_invalid && error.to_string().starts_with(start), "the error should start with {start:?}: {error:#}");
    Ok(())
}

/// Each element must be the rounding of a number within `slack` of the exact one, or NaN where that is.
pub fn require_close(name: &str, got: &Host, exact: &[f64], slack: f64) -> Result<()> {
    ensure!(got.values.len() == exact.len(), "`{name}` has shape {:?}, for {} elements", got.shape, exact.len());
    let [least, most] = [-slack, slack].map(|by| Host::from_fn(got.dtype, &got.shape, |at| (exact[at] + by) as f32));
    for (at, (&value, &exact)) in got.values.iter().zip(exact).enumerate() {
        let is_close = (least.values[at]..=most.values[at]).contains(&value) || (value.is_nan() && exact.is_nan());
        ensure!(is_close, "element {at} of `{name}` {:?} is {value}, not {exact}", got.shape);
    }
    Ok(())
}

pub fn require_equal(name: &str, got: &Host, exact: &[f32]) -> Result<()> {
    require_close(name, got, &wide(exact), 0.0)
}

pub fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// `count` different numbers below `limit`, in any order.
pub fn distinct(count: usize, limit: usize, rng: &mut fastrand::Rng) -> Vec<f32> {
    let mut numbers: Vec<f32> = (0..limit).map(|number| number as f32).collect();
    rng.shuffle(&mut numbers);
    numbers.truncate(count);
    numbers
}
