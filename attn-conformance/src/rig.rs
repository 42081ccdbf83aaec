//! Runs cases on targets.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use attnsmith::{Cpu, Device, ErrorKind, Implementation, Kernels};

use crate::case::Case;
use crate::data::Data;
use crate::destination::{Destination, Planned};
use crate::judge::{Judge, Written};
use crate::options::options;
use crate::staged::Staged;

/// The tile that is assumed of a kernel whose name doesn't end in one.
const DEFAULT_TILE: (usize, usize) = (64, 64);
/// The CPU's reference implementation is scalar and has no tiles, so large cases would take long and show nothing new.
const CPU_REFERENCE_WORK: usize = 1 << 24;

/// A device, and the kernel family to force on it.
#[derive(Clone, Debug)]
pub struct Target<D> {
    /// For reports.
    pub name: String,
    /// Where it runs.
    pub device: D,
    /// A case that it may refuse, and does, runs with `Auto` instead.
    pub implementation: Implementation,
    pub(crate) max_work: usize,
    pub(crate) serves: fn(&Case) -> bool,
}

/// The error of a check whose cases the target [doesn't serve](Target::serving). It has neither passed nor failed.
#[derive(Debug)]
pub struct LeftOut;

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the device doesn't serve this check's cases")
    }
}

impl<D> Target<D> {
    /// A target that runs every case.
    pub fn new(name: &str, device: D, implementation: Implementation) -> Self {
        Self { name: name.to_owned(), device, implementation, max_work: usize::MAX, serves: |_| true }
    }

    /// Leaves the cases with more multiplications to the other targets, but for each check's smallest.
    pub fn up_to(self, work: usize) -> Self {
        Self { max_work: self.max_work.min(work), ..self }
    }

    /// Leaves out the other cases, which its device refuses by design.
    pub fn serving(self, serves: fn(&Case) -> bool) -> Self {
        Self { serves, ..self }
    }

    /// One for each implementation, named after it.
    pub fn each(device: &D, implementations: &[Implementation]) -> Vec<Self>
    where
        D: Clone,
    {
        implementations.iter().map(|&family| Self::new(family.name(), device.clone(), family)).collect()
    }
}

/// Each instruction set that this machine has, and the reference implementation.
pub fn cpu_targets() -> Vec<Target<Cpu>> {
    let path = |device: Cpu| {
        let name = device.name().trim_start_matches("cpu (").split([')', ',']).next().unwrap_or_default().to_owned();
        Target::new(&name, device, Implementation::Auto)
    };
    let reference = Target::new("reference", Cpu::new(), Implementation::Reference).up_to(CPU_REFERENCE_WORK);
    Cpu::paths().into_iter().rev().map(path).chain([reference]).collect()
}

/// What a check is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The reference, or a compiler.
    Host,
    /// A kernel.
    Device,
}

/// What checks run on.
pub struct Rig<D> {
    /// They share the reference's work.
    pub targets: Vec<Target<D>>,
    /// Told of each step, so that a hang or a crash can be traced to it.
    pub observer: fn(Phase, &str),
    kernels: Kernels,
}

impl<D: Device> Rig<D> {
    /// With the built-in table, and no observer.
    pub fn new(targets: Vec<Target<D>>) -> Self {
        Self { targets, observer: |_, _| {}, kernels: Kernels::builtin() }
    }

    /// The same rig, on other targets.
    #[cfg(any(feature = "cuda", feature = "npu"))]
    pub(crate) fn with_targets(&self, targets: impl IntoIterator<Item = Target<D>>) -> Self {
        Self { targets: targets.into_iter().collect(), observer: self.observer, kernels: self.kernels.clone() }
    }

    /// Compares every case with the reference on every target. The error is the first, with a count of the others.
    pub(crate) fn verify(&self, cases: impl IntoIterator<Item = Case>) -> Result<()> {
        let (mut first_failure, mut failed, mut runs) = (None, 0, 0);
        let mut cases: Vec<Case> = cases.into_iter().collect();
        ensure!(!cases.is_empty(), "the check has no cases");
        cases.retain(|case| self.targets.iter().any(|target| (target.serves)(case)));
        let least_work = cases.iter().map(Case::work).min().unwrap_or(0);
        for case in cases {
            let targets = self.targets.iter().filter(|target| (target.serves)(&case));
            let targets = targets.filter(|target| case.work() <= target.max_work.max(least_work));
            if targets.clone().next().is_none() {
                continue;
            }
            (self.observer)(Phase::Host, &case.to_string());
            let data = Data::new(&case);
            let judge = Judge::new(&case, &data);
            for target in targets {
                runs += 1;
                match self.run(target, &case, &data, |written| judge.check(&written)) {
                    // After a fault, a GPU fails whatever it is given.
                    Err(error) if is_kind(&error, ErrorKind::Device) => return Err(first_failure.unwrap_or(error)),
                    Err(error) => (first_failure, failed) = (first_failure.or(Some(error)), failed + 1),
                    Ok(()) => {}
                }
            }
        }
        match first_failure {
            Some(error) => Err(error.context(format!("{failed}/{runs}"))),
            None if runs == 0 => bail!(LeftOut),
            None => Ok(()),
        }
    }

    /// Runs one case, makes sure that it wrote only its outputs, and hands those to `inspect`.
    pub(crate) fn run<T>(
        &self,
        target: &Target<D>,
        case: &Case,
        data: &Data,
        inspect: impl FnOnce(Written) -> Result<T>,
    ) -> Result<T> {
        let device = &target.device;
        let staged = Staged::new(device, case, data)?;
        let plan = self.plan(target, case, data, &staged)?;
        let label = format!("{} {case}", plan.kernel_name());
        let attempt = || {
            let mut destination = Destination::new(device, case, data, &plan)?;
            (self.observer)(Phase::Device, &label);
            destination.run(device, &plan, &staged)?;
            device.synchronize()?;
            (self.observer)(Phase::Host, &label);
            staged.require_unchanged()?;
            inspect(destination.read(device)?)
        };
        attempt().context(label)
    }

    /// Runs one plan with one workspace, with no wait within a pair of runs. A race shows as other bits.
    pub(crate) fn require_same_bits(&self, target: &Target<D>, case: &Case, data: &Data, pairs: usize) -> Result<()> {
        let (device, staged) = (&target.device, Staged::new(&target.device, case, data)?);
        let plan = self.plan(target, case, data, &staged)?;
        let label = format!("{} {case}", plan.kernel_name());
        let mut destination = Destination::new(device, case, data, &plan)?;
        let mut bits_after = |runs| {
            (self.observer)(Phase::Device, &label);
            (0..runs).try_for_each(|_| destination.run(device, &plan, &staged))?;
            let bits = destination.bytes();
            (self.observer)(Phase::Host, &label);
            bits
        };
        let first = bits_after(1)?;
        for _ in 0..pairs {
            ensure!(bits_after(2)? == first, "{label}: a later run gave other bits");
        }
        staged.require_unchanged()
    }

    /// The data of a backward case, with the target's own forward pass as its start.
    pub(crate) fn after_forward(&self, target: &Target<D>, case: &Case) -> Result<Data> {
        let data = Data::inputs(case);
        let written = self.run(target, &case.forward(), &data, Ok)?;
        Ok(data.with_results(case, written["out"].clone(), written["lse"].clone()))
    }

    /// A family that refuses a case which it needn't serve hands it to `Auto`. The device itself must serve it.
    pub(crate) fn plan(
        &self,
        target: &Target<D>,
        case: &Case,
        data: &Data,
        staged: &Staged<'_, D>,
    ) -> Result<Planned<D>> {
        ensure!((target.serves)(case), LeftOut);
        let (options, inputs) = (options(case, data)?, staged.inputs()?);
        let plan = |implementation| {
            let options = options.clone().implementation(implementation);
            match case.backward {
                Some(_) => self.kernels.plan_backward(&target.device, &options, &inputs).map(Planned::Backward),
                None => self.kernels.plan(&target.device, &options, &inputs).map(Planned::Forward),
            }
        };
        let may_refuse =
            if target.implementation == Implementation::Reference { case.int8.is_some() } else { !case.suits_tiles() };
        match plan(target.implementation) {
            Err(error) if may_refuse && error.kind() == ErrorKind::Unsupported => plan(Implementation::Auto),
            result => result,
        }
        .with_context(|| format!("planning {case}"))
    }

    /// The rows and keys in a tile of each target's kernel for `case`, without repeats.
    pub(crate) fn tiles(&self, case: &Case) -> Result<Vec<(usize, usize)>> {
        let (data, mut tiles) = (Data::inputs(case), Vec::new());
        for target in &self.targets {
            let staged = Staged::new(&target.device, case, &data)?;
            tiles.extend(tile_of(self.plan(target, case, &data, &staged)?.kernel_name()));
        }
        tiles.sort_unstable();
        tiles.dedup();
        Ok(if tiles.is_empty() { vec![DEFAULT_TILE] } else { tiles })
    }
}

fn tile_of(kernel: &str) -> Option<(usize, usize)> {
    let (rows, keys) = kernel.rsplit('_').next()?.split_once('x')?;
    rows.parse().ok().zip(keys.parse().ok())
}

pub(crate) fn is_kind(error: &anyhow::Error, kind: ErrorKind) -> bool {
    error.downcast_ref::<attnsmith::Error>().is_some_and(|error| error.kind() == kind)
}
