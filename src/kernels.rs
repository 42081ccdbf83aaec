use attn_runtime::table::Table;

use crate::steps::Steps;
use crate::{BackwardPlan, Device, Inputs, KernelSet, Options, Plan, Result};

/// The key table: the kernels that this program was built with.
///
/// ```
/// use attnsmith::{Cpu, Kernels, View};
///
/// attnsmith::attention! { name: halved, dtype: f32, head_dim: 1, score: score * 0.5 }
///
/// # fn main() -> attnsmith::Result<()> {
/// let kernels = Kernels::builtin().with(halved::KERNELS);
/// let x = View::new(&[1f32], &[1, 1, 1, 1])?;
/// let plan = kernels.plan(&Cpu::new(), &halved::options(), &halved::Inputs { q: x, k: x, v: x }.untyped())?;
/// assert!(!plan.kernel_name().contains("interpreted"));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Kernels(Table);

impl Kernels {
    /// The kernels of the shipped specs, for the head dims that the Cargo features name.
    pub fn builtin() -> Self {
        let mut table = crate::specs::kernels::TABLE.clone();
        table.cuda_steps = crate::__private::CUDA_STEPS;
        Self(table)
    }

    /// Adds the kernels of your own specs.
    #[must_use]
    pub fn with(self, kernels: KernelSet) -> Self {
        Self(self.0.with(kernels))
    }

    /// Validates a call, selects its kernels and sizes its workspace. No tensor's contents are read.
    pub fn plan<D: Device>(&self, device: &D, options: &Options, inputs: &Inputs<'_, D>) -> Result<Plan<D>> {
        self.0.plan(device, options, inputs)
    }

    /// As [`plan`](Self::plan), for the gradients of the call with these options and inputs.
    pub fn plan_backward<D: Device>(
        &self,
        device: &D,
        options: &Options,
        inputs: &Inputs<'_, D>,
    ) -> Result<BackwardPlan<D>> {
        self.0.plan_backward(device, options, inputs)
    }

    /// Loads, and if need be compiles, the kernels of the [steps](crate::steps) around attention. Keep the result.
    pub fn steps<D: Device>(&self, device: &D) -> Result<Steps<D>> {
        self.0.steps(device)
    }

    #[doc(hidden)]
    pub fn table(&self) -> &Table {
        &self.0
    }
}
