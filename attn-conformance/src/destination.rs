//! Runs either pass into memory that is full of NaN.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use attn_spec::status::BAD_POSITION;
use attnsmith::{BackwardPlan, DType, Device, Gradients, Outputs, Plan, Workspace};

use crate::case::Case;
use crate::data::Data;
use crate::host::Host;
use crate::image::FILLER;
use crate::judge::Written;
use crate::memory::{Stored, Strides};
use crate::staged::Staged;

/// The status word starts with a bit that attention never sets, and must keep it.
const EARLIER_STATUS: i32 = BAD_POSITION;

/// A plan for either pass.
pub enum Planned<D: Device> {
    Forward(Plan<D>),
    Backward(BackwardPlan<D>),
}

impl<D: Device> Planned<D> {
    pub fn kernel_name(&self) -> &str {
        match self {
            Self::Forward(plan) => plan.kernel_name(),
            Self::Backward(plan) => plan.kernel_name(),
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        match self {
            Self::Forward(plan) => plan.workspace_bytes(),
            Self::Backward(plan) => plan.workspace_bytes(),
        }
    }
}

/// Outputs and a workspace.
pub struct Destination<D: Device> {
    tensors: Vec<(&'static str, Stored<D>)>,
    workspace: Workspace<D>,
    _workspace_memory: D::Storage,
}

impl<D: Device> Destination<D> {
    pub fn new(device: &D, case: &Case, data: &Data, plan: &Planned<D>) -> Result<Self> {
        let (memory, float) = (case.memory, DType::F32);
        let wanted = match plan {
            Planned::Forward(plan) => vec![
                ("out", Some(plan.out_shape()), case.dtype, memory.out),
                ("lse", case.lse.then(|| plan.lse_shape()), float, memory.stats),
                ("probs", plan.probs_shape(), float, memory.stats),
                ("key_mass", plan.key_mass_shape(), float, memory.stats),
            ],
            Planned::Backward(_) => {
                let mask = data.mask.as_ref().filter(|_| case.backward.is_some_and(|it| it.mask_gradient));
                vec![
                    ("grad_q", Some(&data.q.shape[..]), case.dtype, memory.grads),
                    ("grad_k", Some(&data.k.shape[..]), case.dtype, memory.grads),
                    ("grad_v", Some(&data.v.shape[..]), case.dtype, memory.grads),
                    ("grad_sinks", data.sinks.as_ref().map(|sinks| &sinks.shape[..]), float, Strides::Compact),
                    ("grad_mask", mask.map(|mask| &mask.shape[..]), float, Strides::Compact),
                ]
            }
        };
        let mut tensors = Vec::new();
        for (name, shape, dtype, strides) in wanted {
            if let Some(shape) = shape {
                tensors.push((name, Stored::unwritten(device, dtype, shape, strides)?));
            }
        }
        if case.lse && case.backward.is_none() {
            tensors
                .push(("status", Stored::new(device, &Host::integers(&[EARLIER_STATUS as usize]), Strides::Compact)?));
        }
        let mut memory = device.upload(&vec![FILLER; plan.workspace_bytes().max(1)])?;
        device.synchronize()?;
        // SAFETY: the memory is on this device, has no other user and is dropped with the workspace.
        let workspace = unsafe { Workspace::from_raw(D::lend(&mut memory).0, plan.workspace_bytes())? };
        Ok(Self { tensors, workspace, _workspace_memory: memory })
    }

    pub fn run(&mut self, device: &D, plan: &Planned<D>, staged: &Staged<'_, D>) -> Result<()> {
        let views = self.tensors.iter_mut().map(|(name, stored)| Ok((*name, stored.view_mut()?)));
        let mut views = views.collect::<Result<Vec<_>>>()?.into_iter();
        let mut next = || views.next().expect("every call of its kind has it").1;
        match plan {
            Planned::Forward(plan) => {
                let mut outputs = Outputs::new(next());
                for (name, view) in views {
                    outputs = match name {
                        "lse" => outputs.lse(view.typed()?),
                        "probs" => outputs.probs(view.typed()?),
                        "key_mass" => outputs.key_mass(view.typed()?),
                        _ => outputs.status(view.typed()?),
                    };
                }
                Ok(plan.run(device, &staged.inputs()?, outputs, &mut self.workspace)?)
            }
            Planned::Backward(plan) => {
                let mut gradients = Gradients::new(next(), next(), next());
                for (name, view) in views {
                    gradients = if name == "grad_sinks" {
                        gradients.sinks(view.typed()?)
                    } else {
                        gradients.mask(view.typed()?)
                    };
                }
                Ok(plan.run(device, &staged.inputs()?, &staged.saved()?, gradients, &mut self.workspace)?)
            }
        }
    }

    pub fn read(&self, device: &D) -> Result<Written> {
        let tensors = self.tensors.iter().map(|(name, stored)| Ok((*name, stored.read(device, name)?)));
        let mut tensors: BTreeMap<_, _> = tensors.collect::<Result<_>>()?;
        let word = tensors.remove("status").map_or(EARLIER_STATUS, |word| word.values[0] as i32);
        ensure!(word & EARLIER_STATUS != 0, "the status word lost a bit that it had before the run");
        Ok(Written { tensors, status: word & !EARLIER_STATUS })
    }

    /// Every output's buffer, as it is.
    pub fn bytes(&self) -> Result<Vec<Vec<u8>>> {
        self.tensors.iter().map(|(_, stored)| stored.bytes()).collect()
    }
}
