//! One run's addresses and strides, in the form that every back end takes.

use attn_spec::Arg;
use attn_spec::limits::MAX_PARAMS;

use crate::backward::GradientCall;
use crate::device::Uses;
use crate::error::{ensure, fail};
use crate::geometry::Geometry;
use crate::indices::IndexArrays;
use crate::inputs::Latent;
use crate::plan::Problem;
use crate::shape::Shape;
use crate::{Device, Inputs, Outputs, Result, ViewMut, Workspace};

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

impl From<Operand> for attn_spec::cuda::Strided {
    fn from(tensor: Operand) -> Self {
        let [batch, head, row] = [tensor.batch, tensor.head, tensor.row].map(|stride| stride as i64);
        Self { address: tensor.address as u64, batch, head, row }
    }
}

/// Q, K and V.
pub struct Operands {
    q: Operand,
    k: Operand,
    k_tail: Operand,
    v: Operand,
}

impl Operands {
    pub fn of<D>(shape: &Shape, inputs: &Inputs<'_, D>) -> Self {
        let [k, v] = [&inputs.k, &inputs.v].map(|view| shape.kv_operand(&view.geometry));
        let k_tail = match &inputs.latent {
            Some(Latent::Apart(rotary)) if shape.qk_dim > shape.v_dim => shape.kv_operand(&rotary.geometry),
            Some(_) if shape.qk_dim > shape.v_dim => {
                Operand { address: k.address + shape.v_dim * shape.kv_dtype.size(), ..k }
            }
            _ => k,
        };
        Self { q: shape.operand(&inputs.q.geometry), k, k_tail, v }
    }

    /// Whether every row starts on a 16-byte boundary.
    pub fn are_aligned(&self, shape: &Shape) -> bool {
        let cached = [self.k, self.k_tail, self.v];
        self.q.is_aligned(shape.dtype.size()) && cached.iter().all(|tensor| tensor.is_aligned(shape.kv_dtype.size()))
    }
}

/// Tensors that have been checked against a [`Problem`]. The contents of the index arrays have not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Call {
    pub q: Operand,
    /// In a latent call only the first `v_dim` channels, which are `v` too.
    pub k: Operand,
    /// In a latent call, the keys' channels from `v_dim` on. It starts at that channel, and may have other strides.
    pub k_tail: Operand,
    pub v: Operand,
    /// The backward pass reads it, and the LSE.
    pub out: Operand,
    pub lse: Option<Operand>,
    pub probs: Option<Operand>,
    pub key_mass: Option<Operand>,
    pub arrays: IndexArrays,
    /// Of K and of V. Only `head` is a stride.
    pub kv_scales: Option<[Operand; 2]>,
    pub sinks: Option<usize>,
    /// Two `i64`s.
    pub rng: Option<usize>,
    /// One `i32`.
    pub status: Option<usize>,
    /// In the backward pass.
    pub gradients: Option<GradientCall>,
    /// One for each of the program's slots.
    pub args: [Arg; MAX_PARAMS],
    pub workspace: usize,
}

impl Call {
    /// What both passes read.
    pub fn bind<'a, D: Device>(
        problem: &Problem,
        inputs: &Inputs<'a, D>,
        workspace: &'a mut Workspace<D>,
    ) -> Result<(Self, Uses<'a>)> {
        problem.require_same(inputs)?;
        let (shape, mut uses) = (&problem.shape, Uses::default());
        let args = problem.bind_args(inputs, &mut uses)?;
        let rotary = if let Some(Latent::Apart(rotary)) = &inputs.latent { Some(rotary) } else { None };
        let optional =
            IndexArrays::views(inputs).into_iter().chain([inputs.sinks.as_ref(), inputs.rng.as_ref(), rotary]);
        let views = [&inputs.q, &inputs.k, &inputs.v].into_iter().chain(inputs.kv_scales.iter().flatten());
        uses.reads.extend(views.chain(optional.flatten()).map(|view| view.owner));
        let (workspace, owner) = workspace.lend();
        uses.writes.push(owner);
        let Operands { q, k, k_tail, v } = Operands::of(shape, inputs);
        let [sinks, rng] = [&inputs.sinks, &inputs.rng].map(|view| view.as_ref().map(|view| view.geometry.address));
        let kv_scales =
            inputs.kv_scales.map(|both| both.map(|view| Operand::of(&view.geometry, [None, Some(0), None])));
        let arrays = IndexArrays::of(shape, IndexArrays::views(inputs).map(|view| view.map(|view| view.geometry)));
        Ok((Self { q, k, k_tail, v, arrays, kv_scales, sinks, rng, args, workspace, ..Self::default() }, uses))
    }

    /// What the forward pass writes.
    pub fn bind_outputs<'a, D>(
        &mut self,
        problem: &Problem,
        outputs: Outputs<'a, D>,
        uses: &mut Uses<'a>,
    ) -> Result<()> {
        let (shape, dtype) = (&problem.shape, outputs.out.dtype());
        ensure!(dtype == shape.dtype, "`out` is {dtype}, but it must be {}, as `q` is", shape.dtype);
        self.out = shape.operand(&uses.write("out", outputs.out, &shape.out_dims())?);
        let lse = outputs.lse.map(|lse| uses.write("lse", lse, &shape.lse_dims())).transpose()?;
        self.lse = lse.map(|lse| shape.lse_operand(&lse));
        let mut planned = |name: &str, option: &str, is_set: bool, view, dims: &[usize]| match (is_set, view) {
            (true, Some(view)) => Ok(Some(Operand::of(&uses.write(name, view, dims)?, [Some(0), Some(1), Some(2)]))),
            (true, None) => fail!(Invalid, "the plan has `{option}`, so the outputs need `{name}`"),
            (false, Some(_)) => fail!(Invalid, "the outputs have `{name}`, so plan with `{option}`"),
            (false, None) => Ok(None),
        };
        self.probs = planned("probs", "return_probs", problem.return_probs, outputs.probs, &shape.probs_dims())?;
        self.key_mass =
            planned("key_mass", "key_mass", problem.key_mass.is_some(), outputs.key_mass, &shape.mass_dims())?;
        self.status = outputs.status.map(|word| Ok(uses.write("status", word, &[1])?.address)).transpose()?;
        Ok(())
    }

    /// Whether every row of Q, K and V starts on a 16-byte boundary.
    pub fn is_aligned(&self, shape: &Shape) -> bool {
        Operands { q: self.q, k: self.k, k_tail: self.k_tail, v: self.v }.are_aligned(shape)
    }
}

impl<'a> Uses<'a> {
    /// Adds an output, which must have this shape and dense rows.
    pub(crate) fn write<D, T>(&mut self, name: &str, view: ViewMut<'a, D, T>, dims: &[usize]) -> Result<Geometry> {
        view.geometry.require_rows(name, dims)?;
        self.writes.push(view.owner);
        Ok(view.geometry)
    }
}
