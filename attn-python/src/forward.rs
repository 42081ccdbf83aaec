//! The forward pass of attention.

use attnsmith::{DType, Device, Outputs, Plan};
use pyo3::prelude::*;

use crate::error::raise;
use crate::plans::with_plan;
use crate::request::Request;
use crate::scratch::with_workspace;
use crate::tensor::Tensor;
use crate::work::{Results, Work};

/// It returns the output, and then the LSE, the weights and the keys' mass as far as they are asked for.
impl<'py> Work<'py> for Request<'py> {
    fn tensor(&self) -> &Tensor<'py> {
        &self.q
    }

    unsafe fn run<D: Device>(&self, device: &D, threads: usize) -> PyResult<Results<'py>> {
        let (q, py) = (&self.q, self.q.object.py());
        // SAFETY: these are this function's own conditions.
        let inputs = unsafe { self.inputs()? };
        with_plan(self, device, threads, &inputs, |plan: &Plan<D>| {
            if self.choices.check_indices {
                py.detach(|| plan.check_indices(device, &inputs)).map_err(raise)?;
            }
            let floats = |shape: Option<&[usize]>| shape.map(|shape| q.new_empty(DType::F32, shape)).transpose();
            let out = q.new_empty(q.dtype, plan.out_shape())?;
            let lse = floats(self.choices.return_lse.then(|| plan.lse_shape()))?;
            let (probs, mass) = (floats(plan.probs_shape())?, floats(plan.key_mass_shape())?);
            // SAFETY: the outputs are new tensors on `q`'s device. Only a GPU writes the status word, atomically, and it
            // trusts no index that it reads. The rest is this function's own condition.
            unsafe {
                let mut outputs = Outputs::new(out.view_mut()?);
                if let Some(lse) = &lse {
                    outputs = outputs.lse(lse.typed_mut()?);
                }
                if let Some(probs) = &probs {
                    outputs = outputs.probs(probs.typed_mut()?);
                }
                if let Some(mass) = &mass {
                    outputs = outputs.key_mass(mass.typed_mut()?);
                }
                if let Some(status) = &self.status {
                    outputs = outputs.status(status.typed_mut()?);
                }
                with_workspace(q, plan.workspace_bytes(), |workspace| {
                    // Other Python threads run meanwhile. Even a GPU's launch blocks, when its queue is full.
                    py.detach(|| plan.run(device, &inputs, outputs, workspace)).map_err(raise)
                })?;
            }
            let out = out.cropped(self.unpadded.map(|[_, v_dim]| v_dim))?;
            Ok([out].into_iter().chain([lse, probs, mass].into_iter().flatten().map(|tensor| tensor.object)).collect())
        })
    }
}
