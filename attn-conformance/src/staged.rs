//! A case's tensors, on a device.

use anyhow::{Result, ensure};
use attnsmith::{Argument, DType, Device, Inputs, Outputs, Plan, View, Workspace};

use crate::case::Case;
use crate::data::Data;
use crate::host::Host;
use crate::memory::{FILLER, Stored, Strides};

pub struct Staged<'a, D: Device> {
    case: &'a Case,
    data: &'a Data,
    /// V is missing if it shares K's buffer.
    tensors: Vec<(&'static str, Stored<D>)>,
}

impl<'a, D: Device> Staged<'a, D> {
    pub fn new(device: &D, case: &'a Case, data: &'a Data) -> Result<Self> {
        let (memory, compact) = (case.memory, Strides::Compact);
        let mut tensors = Vec::new();
        let mut separate = vec![
            ("q", Some(&data.q), memory.q),
            ("q_offsets", data.offsets.as_ref().map(|[q, _]| q), compact),
            ("kv_offsets", data.offsets.as_ref().map(|[_, kv]| kv), compact),
            ("kv_lens", data.kv_lens.as_ref(), compact),
            ("mask", data.mask.as_ref(), memory.mask),
            ("key_padding", data.key_padding.as_ref(), memory.mask),
            ("sinks", data.sinks.as_ref(), compact),
            ("alibi_slopes", data.alibi_slopes.as_ref(), compact),
        ];
        if let Strides::Interleaved(_) = memory.k {
            tensors.push(("k", Stored::together(device, &[(&data.k, memory.k), (&data.v, memory.v)])?));
        } else {
            separate.extend([("k", Some(&data.k), memory.k), ("v", Some(&data.v), memory.v)]);
        }
        separate.extend(
            params(case, data)
                .filter(|(_, value)| !value.shape.is_empty())
                .map(|(name, value)| (name, Some(value), compact)),
        );
        for (name, host, strides) in separate {
            if let Some(host) = host {
                tensors.push((name, Stored::new(device, host, strides)?));
            }
        }
        Ok(Self { case, data, tensors })
    }

    fn view(&self, name: &str, part: usize) -> Option<Result<View<'_, D>>> {
        self.tensors.iter().find(|(known, _)| *known == name).map(|(_, stored)| stored.view(part))
    }

    pub fn inputs(&self) -> Result<Inputs<'_, D>> {
        let required = |name, part| self.view(name, part).expect("every call has it");
        let v = self.view("v", 0).unwrap_or_else(|| required("k", 1))?;
        let mut inputs = Inputs::new(required("q", 0)?, required("k", 0)?, v);
        for (name, stored) in &self.tensors {
            let view = stored.view(0)?;
            inputs = match *name {
                "q" | "k" | "v" | "kv_offsets" => inputs,
                "q_offsets" => inputs.offsets(view.typed()?, required("kv_offsets", 0)?.typed()?),
                "kv_lens" => inputs.kv_lens(view.typed()?),
                "mask" => inputs.mask(view),
                "key_padding" => inputs.key_padding(view.typed()?),
                "sinks" => inputs.sinks(view.typed()?),
                "alibi_slopes" => inputs.alibi_slopes(view.typed()?),
                param => inputs.param(param, view),
            };
        }
        let scalars = params(self.case, self.data).filter(|(_, value)| value.shape.is_empty());
        Ok(scalars.fold(inputs, |inputs, (name, value)| inputs.param(name, scalar(value))))
    }

    /// Takes the contents of a case with the same shapes, and keeps its addresses.
    #[cfg(feature = "cuda")]
    pub fn overwrite(&mut self, device: &D, other: &Staged<'_, D>) -> Result<()> {
        self.tensors.iter_mut().zip(&other.tensors).try_for_each(|((_, to), (_, from))| to.overwrite(device, from))
    }

    pub fn require_unchanged(&self) -> Result<()> {
        for (name, stored) in &self.tensors {
            ensure!(stored.is_unchanged()?, "the input `{name}` was written");
        }
        Ok(())
    }
}

fn params<'a>(case: &Case, data: &'a Data) -> impl Iterator<Item = (&'static str, &'a Host)> + use<'a> {
    case.custom.map_or(&[][..], |custom| custom.params).iter().copied().zip(&data.params)
}

fn scalar<'a, D>(value: &Host) -> Argument<'a, D> {
    match (value.dtype, value.values[0]) {
        (DType::I32, value) => (value as i32).into(),
        (DType::Bool, value) => (value != 0.0).into(),
        (_, value) => value.into(),
    }
}

/// What a run wrote, in row-major order.
pub struct Written {
    pub out_shape: Vec<usize>,
    pub out: Vec<f32>,
    pub lse: Option<Vec<f32>>,
    pub probs: Option<Vec<f32>>,
}

/// Outputs and a workspace, all full of NaN.
pub struct Destination<D: Device> {
    out: Stored<D>,
    lse: Option<Stored<D>>,
    probs: Option<Stored<D>>,
    workspace: Workspace<D>,
    _workspace_memory: D::Storage,
}

impl<D: Device> Destination<D> {
    pub fn new(device: &D, case: &Case, plan: &Plan<D>) -> Result<Self> {
        let stats = |shape| Stored::unwritten(device, DType::F32, shape, case.memory.stats);
        let mut memory = device.upload(&vec![FILLER; plan.workspace_bytes().max(1)])?;
        device.synchronize()?;
        Ok(Self {
            out: Stored::unwritten(device, case.dtype, plan.out_shape(), case.memory.out)?,
            lse: case.lse.then(|| stats(plan.lse_shape())).transpose()?,
            probs: plan.probs_shape().map(stats).transpose()?,
            // SAFETY: the memory is on this device, has no other user and is dropped with the workspace.
            workspace: unsafe { Workspace::from_raw(D::lend(&mut memory).0, plan.workspace_bytes())? },
            _workspace_memory: memory,
        })
    }

    pub fn run(&mut self, device: &D, plan: &Plan<D>, inputs: &Inputs<'_, D>) -> Result<()> {
        let mut outputs = Outputs::new(self.out.view_mut()?);
        if let Some(lse) = &mut self.lse {
            outputs = outputs.lse(lse.view_mut()?.typed()?);
        }
        if let Some(probs) = &mut self.probs {
            outputs = outputs.probs(probs.view_mut()?.typed()?);
        }
        Ok(plan.run(device, inputs, outputs, &mut self.workspace)?)
    }

    pub fn read(&self, device: &D) -> Result<Written> {
        Ok(Written {
            out_shape: self.out.view(0)?.shape().to_vec(),
            out: self.out.read(device, "out")?,
            lse: self.lse.as_ref().map(|lse| lse.read(device, "lse")).transpose()?,
            probs: self.probs.as_ref().map(|probs| probs.read(device, "probs")).transpose()?,
        })
    }
}
