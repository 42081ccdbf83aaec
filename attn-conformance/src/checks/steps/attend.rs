//! Attention over what the steps have put together, and its reference.

use std::ops::Range;

use anyhow::{Result, anyhow};
use attn_reference::{Attention, Precision, Rows};
use attnsmith::steps::Partial;
use attnsmith::{DType, Device, Inputs, Kernels, Options, Outputs, Plan, Tensor, Workspace, check_status};

use super::runner::Runner;
use crate::host::Host;
use crate::memory::{Stored, Strides};

/// A sequence's keys and values, each `[len, kv_heads, dim]`.
#[derive(Clone)]
pub struct History {
    pub k: Host,
    pub v: Host,
}

/// Some entries of the first axis.
pub fn rows(host: &Host, range: Range<usize>) -> Host {
    let (size, shape) = (host.shape[1..].iter().product::<usize>(), [&[range.len()], &host.shape[1..]].concat());
    Host { dtype: host.dtype, shape, values: host.values[range.start * size..range.end * size].to_vec() }
}

impl History {
    pub fn len(&self) -> usize {
        self.k.shape[0]
    }

    pub fn part(&self, keys: Range<usize>) -> Self {
        Self { k: rows(&self.k, keys.clone()), v: rows(&self.v, keys) }
    }

    pub fn push(&mut self, new: &Self) {
        for (old, new) in [(&mut self.k, &new.k), (&mut self.v, &new.v)] {
            old.shape[0] += new.shape[0];
            old.values.extend(&new.values);
        }
    }

    /// `out` must be causal attention in bf16 of `q`, which is `[q_len, q_heads, dim]`, as the last tokens.
    pub fn judge(&self, q: &Host, out: &[f32]) -> Result<()> {
        let [queries, k, v] =
            [q, &self.k, &self.v].map(|host| Rows::tnd(&host.values, [0, 1, 2].map(|axis| host.shape[axis])));
        let attention = Attention { causal: true, ..Attention::new(queries, k, v) };
        let expected = attention.expect(attention.queries(), Precision::Bf16);
        let checked =
            expected.check_out(|row, channel| out[(row.q_idx * q.shape[1] + row.head) * self.v.dim() + channel]);
        checked.map(drop).map_err(|error| anyhow!(error))
    }
}

/// A plan, and the memory that it writes.
pub struct Attender<D: Device> {
    device: D,
    plan: Plan<D>,
    workspace: Workspace<D>,
    out: Stored<D>,
    lse: Tensor<D, f32>,
    status: Tensor<D, i32>,
}

impl<D: Device> Attender<D> {
    pub fn new(runner: &Runner<D>, options: Options, inputs: &Inputs<'_, D>, dtype: DType) -> Result<Self> {
        let device = runner.device();
        let plan = Kernels::builtin().plan(device, &options.implementation(runner.implementation), inputs)?;
        Ok(Self {
            device: device.clone(),
            workspace: Workspace::new(device, plan.workspace_bytes())?,
            out: Stored::unwritten(device, dtype, plan.out_shape(), Strides::Compact)?,
            lse: Tensor::zeros(device, plan.lse_shape())?,
            status: Tensor::zeros(device, &[1])?,
            plan,
        })
    }

    pub fn run(&mut self, inputs: &Inputs<'_, D>) -> Result<()> {
        let outputs = Outputs::new(self.out.view_mut()?).lse(self.lse.view_mut()).status(self.status.view_mut());
        Ok(self.plan.run(&self.device, inputs, outputs, &mut self.workspace)?)
    }

    pub fn partial(&self) -> Result<Partial<'_, D>> {
        Ok(Partial::new(self.out.view(0)?, self.lse.view()))
    }

    /// The output, if no run has met a bad index.
    pub fn read(&self) -> Result<Host> {
        check_status(self.status.to_vec()?[0])?;
        self.out.read(&self.device, "out")
    }
}
