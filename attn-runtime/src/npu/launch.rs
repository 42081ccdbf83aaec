//! Enqueues a plan's kernels.

use std::ptr::{from_ref, null};

use attn_spec::npu::MAX_GATHER_SPAN;

use super::Npu;
use super::params::params;
use super::select::Kernels;
use crate::Result;
use crate::call::Call;
use crate::error::fail;
use crate::plan::Problem;

/// # Safety
/// As for `Backend::launch`, and the device must be current.
pub unsafe fn launch(device: &Npu, kernels: &Kernels, problem: &Problem, call: &Call) -> Result<()> {
    device.card.require_own(kernels.card, "the plan")?;
    for (slot, axes) in &kernels.gathers {
        let tensor = &call.args[*slot];
        if axes.iter().map(|&axis| i64::from(tensor.last[axis]) * tensor.strides[axis]).sum::<i64>() > MAX_GATHER_SPAN {
            let name = &problem.program.slots[*slot].param.name;
            fail!(Unsupported, "the elements of `{name}` for one query span more than 2^30, which is the NPU's limit");
        }
    }
    let (scratch, stream) = (&kernels.scratch, device.stream());
    let params = params(problem, call, scratch, device.nz)?;
    let (blocks, first) = (scratch.blocks as u32, from_ref(&params).cast());
    // SAFETY: the arguments have the layouts that the kernels assert, and the caller vouches for the addresses in them.
    // The kernels stay inside the shapes and the workspace, whatever the index arrays hold.
    unsafe {
        device.clear(call.workspace + scratch.q_sums, scratch.bytes - scratch.q_sums)?;
        device.card.launch(|| (kernels.attend)(blocks, stream, first, call.args.as_ptr().cast()))?;
        if problem.key.backward || scratch.splits > 1 || call.status.is_some() {
            device.card.launch(|| (kernels.finish)(2 * blocks, stream, first, null()))?;
        }
    }
    Ok(())
}
