//! Plan once, run many times.

use std::fmt;

use crate::call::Call;
use crate::device::{Selection, Uses};
use crate::error::ensure;
use crate::indices;
pub use crate::problem::Problem;
use crate::shape::Dims;
use crate::table::Table;
use crate::{Device, Inputs, Options, Outputs, Result, Workspace};

/// Kernels chosen for one set of options and shapes. It runs any inputs that have those shapes and types.
///
/// ```
/// use attnsmith::{Cpu, Inputs, Kernels, Options, Outputs, Tensor, View, Workspace};
///
/// // One plan serves every step of decoding, since a length is data and not a shape.
/// let cpu = Cpu::new();
/// let (q, cache) = (View::new(&[0f32], &[1, 1, 1, 1])?, View::new(&[2f32, 4.0, 9.0, 1.0], &[1, 1, 4, 1])?);
/// let with_len = |len| Ok::<_, attnsmith::Error>(Inputs::new(q, cache, cache).kv_lens(View::new(len, &[1])?));
/// let plan = Kernels::builtin().plan(&cpu, &Options::new(), &with_len(&[0])?)?;
/// let mut workspace = Workspace::new(&cpu, plan.workspace_bytes())?;
/// let mut out = Tensor::<_, f32>::zeros(&cpu, plan.out_shape())?;
/// for (len, mean) in [(&[2], 3.0), (&[4], 4.0)] {
///     plan.run(&cpu, &with_len(len)?, Outputs::new(out.view_mut()), &mut workspace)?;
///     assert_eq!(out.to_vec()?, [mean]);
/// }
/// # Ok::<(), attnsmith::Error>(())
/// ```
pub struct Plan<D: Device> {
    pub(crate) problem: Problem,
    selection: Selection<D::Kernels>,
    out_dims: Dims,
    lse_dims: Dims,
    probs_dims: Dims,
    mass_dims: Dims,
}

impl Table {
    /// Validates a call, selects its kernels and sizes its workspace. No tensor's contents are read.
    pub fn plan<D: Device>(&self, device: &D, options: &Options, inputs: &Inputs<'_, D>) -> Result<Plan<D>> {
        self.select(device, Problem::new(options, inputs, false)?)
    }

    pub(crate) fn select<D: Device>(&self, device: &D, problem: Problem) -> Result<Plan<D>> {
        let selection = device.select(self, &problem)?;
        match &selection.fallback {
            Some(reason) => tracing::info!(key = %problem.key, kernel = selection.name, reason, "slower kernel"),
            None => tracing::debug!(key = %problem.key, kernel = selection.name, "planned"),
        }
        let Problem { shape, .. } = problem;
        let (out_dims, lse_dims, probs_dims) = (shape.out_dims(), shape.lse_dims(), shape.probs_dims());
        Ok(Plan { problem, selection, out_dims, lse_dims, probs_dims, mass_dims: shape.mass_dims() })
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
        self.run_bound(device, inputs, workspace, |call, uses| call.bind_outputs(&self.problem, outputs, uses))
    }

    /// `bind` adds what the pass writes.
    pub(crate) fn run_bound<'a>(
        &self,
        device: &D,
        inputs: &Inputs<'a, D>,
        workspace: &'a mut Workspace<D>,
        bind: impl FnOnce(&mut Call, &mut Uses<'a>) -> Result<()>,
    ) -> Result<()> {
        let (has, needs) = (workspace.bytes(), self.workspace_bytes());
        ensure!(has >= needs, "the workspace has {has} bytes, but this plan needs {needs}; see `workspace_bytes`");
        let (mut call, mut uses) = Call::bind(&self.problem, inputs, workspace)?;
        bind(&mut call, &mut uses)?;
        // Without queries there are still zeros to write for the keys.
        if self.problem.shape.is_empty() && !self.problem.key.backward && self.problem.key_mass.is_none() {
            return Ok(());
        }
        // SAFETY: the kernels were selected for this problem, the call is bound to it, its views are borrowed for the
        // whole of this function, and the workspace is large enough.
        unsafe { device.launch(&self.selection.kernels, &self.problem, &call, uses) }
    }

    /// Copies the index arrays and FP8 scales to the host, waiting for the device, and names the first bad element.
    ///
    /// A CPU run does this itself. A GPU run can't, so it clamps bad values: it stays in bounds and sets the
    /// [status word](Outputs::status), but its result is unspecified.
    pub fn check_indices(&self, device: &D, inputs: &Inputs<'_, D>) -> Result<()> {
        indices::download_and_check(device, &self.problem, inputs)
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

    /// The shape of the keys' mass, if the plan computes it.
    pub fn key_mass_shape(&self) -> Option<&[usize]> {
        self.problem.key_mass.map(|_| &self.mass_dims[..])
    }

    /// The name of the main kernel. Names may change between releases.
    pub fn kernel_name(&self) -> &str {
        &self.selection.name
    }

    /// The key and the kernel, with the reason if that is slower than the device's best, and the tuning table if one
    /// chose its schedule. For people to read.
    pub fn explain(&self) -> String {
        let slower = self.selection.fallback.as_ref().map(|reason| format!(", which is slower: {reason}"));
        let tuned = D::tuning(&self.selection.kernels).map(|note| format!("; {note}"));
        let [slower, tuned] = [slower, tuned].map(Option::unwrap_or_default);
        format!("{} runs on {}{slower}{tuned}", self.problem.key, self.selection.name)
    }
}

impl<D: Device> fmt::Debug for Plan<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({})", self.explain())
    }
}
