//! One run's addresses and strides, in the form that every back end takes.

use attn_spec::Arg;
use attn_spec::limits::MAX_PARAMS;

use crate::device::Uses;
use crate::error::{ensure, fail};
use crate::geometry::Geometry;
use crate::plan::Problem;
use crate::shape::{Dims, Shape};
use crate::{Device, Inputs, Outputs, Result, View, ViewMut, Workspace};

/// A tensor whose rows are dense. Strides count elements, and are 0 on an axis of length 1 and for TND's batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operand {
    pub address: usize,
    pub batch: usize,
    pub head: usize,
    pub row: usize,
}

impl Operand {
    /// `axes` says which of the tensor's are the batch, the heads and the rows.
    pub fn of(tensor: &Geometry, axes: [Option<usize>; 3]) -> Self {
        let [batch, head, row] = axes.map(|axis| axis.map_or(0, |axis| tensor.step(axis)));
        Self { address: tensor.address, batch, head, row }
    }

    /// Whether every row starts on a 16-byte boundary.
    pub fn is_aligned(&self, element_size: usize) -> bool {
        (self.address | ((self.batch | self.head | self.row) * element_size)).is_multiple_of(16)
    }
}

/// Tensors that have been checked against a [`Problem`]. The contents of the index arrays have not.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub out: Operand,
    pub lse: Option<Operand>,
    pub probs: Option<Operand>,
    /// For TND, the addresses of the query and the key offsets.
    pub offsets: Option<[usize; 2]>,
    pub kv_lens: Option<usize>,
    pub sinks: Option<usize>,
    /// One for each of the program's slots.
    pub args: [Arg; MAX_PARAMS],
    pub workspace: usize,
}

impl Call {
    pub fn bind<'a, D: Device>(
        problem: &Problem,
        inputs: &Inputs<'a, D>,
        outputs: Outputs<'a, D>,
        workspace: &'a mut Workspace<D>,
    ) -> Result<(Self, Uses<'a>)> {
        problem.require_same(inputs)?;
        let (shape, mut uses) = (&problem.shape, Uses::default());
        let args = problem.bind_args(inputs, &mut uses)?;
        let mut read = |view: &View<'a, D>| {
            uses.reads.push(view.owner);
            view.geometry
        };
        let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|view| shape.operand(&read(view)));
        let [q_offsets, kv_offsets, kv_lens, sinks] =
            [&inputs.q_offsets, &inputs.kv_offsets, &inputs.kv_lens, &inputs.sinks]
                .map(|view| view.as_ref().map(|view| read(view).address));
        let (out, lse, probs) = bind_outputs(problem, outputs, &mut uses)?;
        let (workspace, owner) = workspace.lend();
        uses.writes.push(owner);
        let offsets = q_offsets.zip(kv_offsets).map(<[usize; 2]>::from);
        Ok((Self { q, k, v, out, lse, probs, offsets, kv_lens, sinks, args, workspace }, uses))
    }
}

fn bind_outputs<'a, D>(
    problem: &Problem,
    outputs: Outputs<'a, D>,
    uses: &mut Uses<'a>,
) -> Result<(Operand, Option<Operand>, Option<Operand>)> {
    let shape: &Shape = &problem.shape;
    let mut write = |name: &str, view: ViewMut<'a, D>, dims: Dims| {
        ensure!(view.shape() == &dims[..], "`{name}` has shape {:?}, but this call needs {dims:?}", view.shape());
        view.geometry.require_dense_rows(name)?;
        uses.writes.push(view.owner);
        Ok(view.geometry)
    };
    let dtype = outputs.out.dtype();
    ensure!(dtype == shape.dtype, "`out` is {dtype}, but it must be {}, as `q` is", shape.dtype);
    let out = shape.operand(&write("out", outputs.out, shape.out_dims())?);
    let in_order = [Some(0), Some(1), Some(2)];
    let lse_axes = if shape.is_ragged() { [None, Some(0), Some(1)] } else { in_order };
    let lse = outputs.lse.map(|lse| write("lse", lse, shape.lse_dims())).transpose()?;
    let probs = match (problem.return_probs, outputs.probs) {
        (true, Some(probs)) => Some(write("probs", probs, shape.probs_dims())?),
        (true, None) => fail!(Invalid, "the plan has `return_probs`, so the outputs need `probs`"),
        (false, Some(_)) => fail!(Invalid, "the outputs have `probs`, so plan with `return_probs`"),
        (false, None) => None,
    };
    Ok((out, lse.map(|lse| Operand::of(&lse, lse_axes)), probs.map(|probs| Operand::of(&probs, in_order))))
}
