//! Plan once, run many times.

use std::fmt;

use attn_spec::ir::Var;
use attn_spec::{Align, DType, Features, Implementation, Key, Program, Variant};

use crate::call::Call;
use crate::device::{Selection, Uses};
use crate::error::{ensure, fail};
use crate::indices::Indices;
use crate::shape::{Dims, Shape};
use crate::table::Table;
use crate::{Device, Inputs, Options, Outputs, Result, View, Workspace};

/// A validated call without its addresses: all that a back end needs to choose kernels.
#[derive(Clone, Debug)]
pub struct Problem {
    pub shape: Shape,
    pub key: Key,
    /// The key's variant, lowered.
    pub program: Program,
    pub scale: f32,
    pub align: Align,
    pub return_probs: bool,
    pub implementation: Implementation,
    /// Whether every row of Q, K and V starts on a 16-byte boundary.
    pub aligned: bool,
    pub(crate) softcap: Option<f32>,
    pub(crate) window_left: Option<usize>,
    pub(crate) window_right: Option<usize>,
    pub(crate) coordinate_axes: Vec<(usize, usize, Var)>,
}

impl Problem {
    pub(crate) fn new<D: Device>(options: &Options, inputs: &Inputs<'_, D>) -> Result<Self> {
        options.check()?;
        let shape = Shape::of(options.layout, inputs)?;
        let features = Features {
            causal: options.causal,
            window_left: options.window_left.is_some(),
            // A causal mask already hides every later key.
            window_right: options.window_right.is_some() && !options.causal,
            softcap: options.softcap.is_some(),
            true_hides: options.true_hides,
            ..Features::default()
        };
        let features = with_tensors(features, inputs);
        ensure!(features.mask != Some(DType::I32), "`mask` is i32, but it must be bool, or a float type to be added");
        ensure!(
            !features.true_hides || features.key_padding || features.mask == Some(DType::Bool),
            "`true_hides` is set, but there is neither a boolean `mask` nor `key_padding` for it to apply to"
        );
        if options.return_probs && shape.is_ragged() {
            fail!(Unsupported, "`return_probs` doesn't support layout TND; it supports BNSD and BSND");
        }
        let variant = Variant { features, custom: options.custom.clone() };
        let program = variant.program();
        let coordinate_axes = program.score.iter().chain(&program.mask).flat_map(|e| e.coordinate_axes()).collect();
        let problem = Self {
            shape,
            key: Key { dtype: shape.dtype, qk_dim: shape.qk_dim, v_dim: shape.v_dim, variant },
            program,
            scale: options.scale.unwrap_or((shape.qk_dim as f64).sqrt().recip() as f32),
            align: options.align,
            return_probs: options.return_probs,
            implementation: options.implementation,
            aligned: [&inputs.q, &inputs.k, &inputs.v]
                .iter()
                .all(|view| shape.operand(&view.geometry).is_aligned(shape.dtype.size())),
            softcap: options.softcap,
            window_left: options.window_left,
            window_right: options.window_right,
            coordinate_axes,
        };
        problem.bind_args(inputs, &mut Uses::default())?;
        Ok(problem)
    }

    /// Refuses inputs with other sizes, types or optional tensors than those planned for.
    pub(crate) fn require_same<D>(&self, inputs: &Inputs<'_, D>) -> Result<()> {
        let shape = Shape::of(self.shape.layout, inputs)?;
        ensure!(shape == self.shape, "the plan is for {:?}, but the inputs have {shape:?}; plan again", self.shape);
        let planned = &self.key.variant;
        let features = with_tensors(planned.features, inputs);
        ensure!(
            features == planned.features,
            "the plan is for the variant {:?}, but the inputs make it {:?}; plan again",
            planned.words(),
            Variant { features, custom: planned.custom.clone() }.words()
        );
        Ok(())
    }
}

/// `features`, with those that follow from which tensors are given.
fn with_tensors<D>(features: Features, inputs: &Inputs<'_, D>) -> Features {
    Features {
        alibi: inputs.alibi_slopes.is_some(),
        sinks: inputs.sinks.is_some(),
        key_padding: inputs.key_padding.is_some(),
        mask: inputs.mask.as_ref().map(View::dtype),
        ..features
    }
}

/// Kernels chosen for one set of options and shapes. It runs any inputs that have those shapes and types.
pub struct Plan<D: Device> {
    problem: Problem,
    selection: Selection<D::Kernels>,
    out_dims: Dims,
    lse_dims: Dims,
    probs_dims: Dims,
}

impl Table {
    /// Validates a call, selects its kernels and sizes its workspace. No tensor's contents are read.
    pub fn plan<D: Device>(&self, device: &D, options: &Options, inputs: &Inputs<'_, D>) -> Result<Plan<D>> {
        let problem = Problem::new(options, inputs)?;
        let selection = device.select(self, &problem)?;
        match &selection.fallback {
            Some(reason) => tracing::info!(key = %problem.key, kernel = selection.name, reason, "slower kernel"),
            None => tracing::debug!(key = %problem.key, kernel = selection.name, "planned"),
        }
        let Problem { shape, .. } = problem;
        let (out_dims, lse_dims, probs_dims) = (shape.out_dims(), shape.lse_dims(), shape.probs_dims());
        Ok(Plan { problem, selection, out_dims, lse_dims, probs_dims })
    }
}

impl<D: Device> Plan<D> {
    /// Checks the tensors against the plan and enqueues the work. It doesn't allocate, compile or wait for a GPU.
    ///
    /// After an `Invalid` error, nothing has been written.
    pub fn run(
        &self,
        device: &D,
        inputs: &Inputs<'_, D>,
        outputs: Outputs<'_, D>,
        workspace: &mut Workspace<D>,
    ) -> Result<()> {
        let (has, needs) = (workspace.bytes(), self.workspace_bytes());
        ensure!(has >= needs, "the workspace has {has} bytes, but this plan needs {needs}; see `workspace_bytes`");
        let (call, uses) = Call::bind(&self.problem, inputs, outputs, workspace)?;
        if self.problem.shape.is_empty() {
            return Ok(());
        }
        // SAFETY: the kernels were selected for this problem, the call is bound to it, its views are borrowed for the
        // whole of this function, and the workspace is large enough.
        unsafe { device.launch(&self.selection.kernels, &self.problem, &call, uses) }
    }

    /// Copies the offsets and `kv_lens` to the host, waiting for the device, and names the first bad element.
    ///
    /// A CPU run does this itself. A GPU run can't, so it clamps bad values: it stays in bounds, but its result is
    /// unspecified. Call this for arrays that you don't trust.
    pub fn check_indices(&self, device: &D, inputs: &Inputs<'_, D>) -> Result<()> {
        self.problem.require_same(inputs)?;
        let args = self.problem.bind_args(inputs, &mut Uses::default())?;
        let download = |view: &View<'_, D>| -> Result<Vec<i32>> {
            let mut values = vec![0i32; view.shape()[0]];
            // SAFETY: `require_same` found the view to be a dense list, and `Inputs` takes only `i32`s for it.
            unsafe { device.download(view.geometry.address, view.owner, bytemuck::cast_slice_mut(&mut values))? };
            Ok(values)
        };
        let [q, kv, lens] = [&inputs.q_offsets, &inputs.kv_offsets, &inputs.kv_lens].map(|v| v.as_ref().map(download));
        let (q, kv, lens) = (q.transpose()?, kv.transpose()?, lens.transpose()?);
        let offsets = q.as_deref().zip(kv.as_deref()).map(<[&[i32]; 2]>::from);
        Indices { offsets, kv_lens: lens.as_deref() }.check(&self.problem, &args)
    }

    /// The scratch memory that a run needs.
    pub fn workspace_bytes(&self) -> usize {
        self.selection.workspace_bytes
    }

    /// The shape of the output.
    pub fn out_shape(&self) -> &[usize] {
        &self.out_dims
    }

    /// The shape of the LSE.
    pub fn lse_shape(&self) -> &[usize] {
        &self.lse_dims
    }

    /// The shape of the weights, if the plan computes them.
    pub fn probs_shape(&self) -> Option<&[usize]> {
        self.problem.return_probs.then_some(&self.probs_dims)
    }

    /// The name of the main kernel. Names may change between releases.
    pub fn kernel_name(&self) -> &str {
        &self.selection.name
    }

    /// The key and the kernel, with the reason if that is slower than the device's best. For people to read.
    pub fn explain(&self) -> String {
        let slower = self.selection.fallback.as_ref().map(|reason| format!(", which is slower: {reason}"));
        format!("{} runs on {}{}", self.problem.key, self.selection.name, slower.unwrap_or_default())
    }
}

impl<D: Device> fmt::Debug for Plan<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({})", self.explain())
    }
}
