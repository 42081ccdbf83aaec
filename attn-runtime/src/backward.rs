//! The backward pass: its plan and its tensors.

use std::fmt;

use crate::call::{Call, Operand};
use crate::device::Uses;
use crate::error::{ensure, fail};
use crate::plan::Problem;
use crate::table::Table;
use crate::{Device, Inputs, Options, Plan, Result, View, ViewMut, Workspace};

/// The results of the forward pass, and their gradients.
#[derive(Clone, Debug)]
#[must_use]
pub struct Saved<'a, D> {
    out: View<'a, D>,
    lse: View<'a, D>,
    grad_out: View<'a, D>,
    grad_lse: Option<View<'a, D>>,
}

impl<'a, D> Saved<'a, D> {
    /// `grad_out` has the shape and the type of `out`, and any strides.
    pub fn new<T>(out: View<'a, D, T>, lse: View<'a, D, f32>, grad_out: View<'a, D, T>) -> Self {
        Self { out: out.untyped(), lse: lse.untyped(), grad_out: grad_out.untyped(), grad_lse: None }
    }

    /// The gradient of the LSE, if the loss depends on that.
    pub fn grad_lse(self, gradient: View<'a, D, f32>) -> Self {
        Self { grad_lse: Some(gradient.untyped()), ..self }
    }
}

/// What the backward pass writes. Every element of each is written, with 0 for rows outside all sequences.
#[derive(Debug)]
#[must_use]
pub struct Gradients<'a, D> {
    qkv: [ViewMut<'a, D>; 3],
    sinks: Option<ViewMut<'a, D>>,
    mask: Option<ViewMut<'a, D>>,
}

impl<'a, D> Gradients<'a, D> {
    /// Each has the shape and the type of its input, and any strides.
    pub fn new<T>(q: ViewMut<'a, D, T>, k: ViewMut<'a, D, T>, v: ViewMut<'a, D, T>) -> Self {
        Self { qkv: [q, k, v].map(ViewMut::untyped), sinks: None, mask: None }
    }

    /// `[q_heads]`, for a call with sinks.
    pub fn sinks(self, gradient: ViewMut<'a, D, f32>) -> Self {
        Self { sinks: Some(gradient.untyped()), ..self }
    }

    /// For a plan with [`mask_gradient`](Options::mask_gradient). It is contiguous and has the mask's shape, so it is
    /// summed over the axes along which that broadcasts.
    pub fn mask(self, gradient: ViewMut<'a, D, f32>) -> Self {
        Self { mask: Some(gradient.untyped()), ..self }
    }
}

/// The addresses and strides of gradients. Their rows may have any alignment.
#[derive(Clone, Copy, Debug)]
pub struct GradientCall {
    pub out: Operand,
    pub lse: Option<Operand>,
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub sinks: Option<usize>,
    /// The address of a row-major tensor of `f32`s, and its batch, heads, queries and keys. 1 broadcasts.
    pub mask: Option<(usize, [usize; 4])>,
}

/// Kernels chosen for the gradients of one set of options and shapes.
///
/// ```
/// use attnsmith::{Cpu, Gradients, Inputs, Kernels, Options, Saved, View, ViewMut, Workspace};
///
/// // With one key the output is its value, which so gets the output's gradient.
/// let (cpu, one) = (Cpu::new(), [1, 1, 1, 1]);
/// let (zero, v) = (View::new(&[0f32], &one)?, View::new(&[3.0], &one)?);
/// let inputs = Inputs::new(zero, zero, v);
/// let saved = Saved::new(v, View::new(&[0.0], &[1, 1, 1])?, View::new(&[0.5], &one)?); // out, LSE, grad_out
///
/// let plan = Kernels::builtin().plan_backward(&cpu, &Options::new(), &inputs)?;
/// let mut grads = [[f32::NAN]; 3];
/// let [q, k, v] = grads.each_mut().map(|grad| ViewMut::new(grad, &one));
/// let mut workspace = Workspace::new(&cpu, plan.workspace_bytes())?;
/// plan.run(&cpu, &inputs, &saved, Gradients::new(q?, k?, v?), &mut workspace)?;
/// assert_eq!(grads, [[0.0], [0.0], [0.5]]);
/// # Ok::<(), attnsmith::Error>(())
/// ```
pub struct BackwardPlan<D: Device>(Plan<D>);

impl Table {
    /// As [`plan`](Self::plan), for the backward pass of the call with these options and inputs.
    pub fn plan_backward<D: Device>(
        &self,
        device: &D,
        options: &Options,
        inputs: &Inputs<'_, D>,
    ) -> Result<BackwardPlan<D>> {
        self.select(device, Problem::new(options, inputs, true)?).map(BackwardPlan)
    }
}

impl<D: Device> BackwardPlan<D> {
    /// Checks the tensors against the plan and enqueues the work. It doesn't allocate, compile or wait for a GPU.
    ///
    /// After an `Invalid` error, nothing has been written.
    pub fn run(
        &self,
        device: &D,
        inputs: &Inputs<'_, D>,
        saved: &Saved<'_, D>,
        gradients: Gradients<'_, D>,
        workspace: &mut Workspace<D>,
    ) -> Result<()> {
        self.0.run_bound(device, inputs, workspace, |call, uses| {
            bind(call, &self.0.problem, inputs, saved, gradients, uses)
        })
    }

    /// The scratch memory that a run needs.
    pub fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes()
    }

    /// As [`Plan::kernel_name`].
    pub fn kernel_name(&self) -> &str {
        self.0.kernel_name()
    }

    /// As [`Plan::explain`].
    pub fn explain(&self) -> String {
        self.0.explain()
    }
}

impl<D: Device> fmt::Debug for BackwardPlan<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BackwardPlan({})", self.explain())
    }
}

fn bind<'a, D>(
    call: &mut Call,
    problem: &Problem,
    inputs: &Inputs<'a, D>,
    saved: &Saved<'a, D>,
    gradients: Gradients<'a, D>,
    uses: &mut Uses<'a>,
) -> Result<()> {
    let (shape, [q, k, v]) = (&problem.shape, gradients.qkv);
    let types = [saved.out.dtype(), saved.grad_out.dtype(), q.dtype(), k.dtype(), v.dtype()];
    for (name, dtype) in ["out", "grad_out", "grad_q", "grad_k", "grad_v"].into_iter().zip(types) {
        ensure!(dtype == shape.dtype, "`{name}` is {dtype}, but it must be {}, as `q` is", shape.dtype);
    }
    let mut read = |name: &str, view: &View<'a, D>, dims: &[usize]| {
        uses.reads.push(view.owner);
        view.geometry.require_rows(name, dims).map(|()| view.geometry)
    };
    call.out = shape.operand(&read("out", &saved.out, &shape.out_dims())?);
    call.lse = Some(shape.lse_operand(&read("lse", &saved.lse, &shape.lse_dims())?));
    let out = shape.operand(&read("grad_out", &saved.grad_out, &shape.out_dims())?);
    let lse = saved.grad_lse.as_ref().map(|lse| read("grad_lse", lse, &shape.lse_dims())).transpose()?;
    ensure!(
        gradients.sinks.is_none() || problem.program.sinks,
        "there is a gradient for `sinks`, but the call has none"
    );
    let sinks = gradients.sinks.map(|sinks| uses.write("grad_sinks", sinks, &[shape.q_heads])).transpose()?;
    let mask = match (inputs.mask.filter(|_| problem.mask_gradient), gradients.mask) {
        (Some(mask), Some(gradient)) => Some(bind_mask(mask.shape(), gradient, uses)?),
        (Some(_), None) => fail!(Invalid, "the plan has `mask_gradient`, so the gradients need `mask`"),
        (None, Some(_)) => fail!(Invalid, "the gradients have `mask`, so plan with `mask_gradient`"),
        (None, None) => None,
    };
    call.gradients = Some(GradientCall {
        out,
        lse: lse.map(|lse| shape.lse_operand(&lse)),
        q: shape.operand(&uses.write("grad_q", q, inputs.q.shape())?),
        k: shape.operand(&uses.write("grad_k", k, inputs.k.shape())?),
        v: shape.operand(&uses.write("grad_v", v, inputs.v.shape())?),
        sinks: sinks.map(|sinks| sinks.address),
        mask,
    });
    Ok(())
}

fn bind_mask<'a, D>(dims: &[usize], gradient: ViewMut<'a, D>, uses: &mut Uses<'a>) -> Result<(usize, [usize; 4])> {
    let gradient = uses.write("grad_mask", gradient, dims)?;
    let row_major = |axis: usize| gradient.step(axis) == 0 || gradient.step(axis) == dims[axis + 1..].iter().product();
    ensure!(
        (0..dims.len()).all(row_major),
        "`grad_mask` has strides {:?}, but it must be contiguous",
        gradient.strides()
    );
    let mut padded = [1; 4];
    padded[4 - dims.len()..].copy_from_slice(dims);
    Ok((gradient.address, padded))
}
