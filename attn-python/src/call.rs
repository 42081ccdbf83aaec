//! One call on any device: plan, allocate in torch, run.

use attnsmith::{DType, Device, Outputs};
use pyo3::prelude::*;

use crate::error::raise;
use crate::plans::with_plan;
use crate::request::Request;
use crate::scratch::with_workspace;

/// The output, and the LSE and the weights if they were asked for.
pub type Results<'py> = (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>, Option<Bound<'py, PyAny>>);

/// Serves a request. `threads` is as in [`with_plan`].
///
/// # Safety
/// `device` must be the one that holds the request's tensors, and on a GPU it must use torch's current stream.
pub unsafe fn attend<'py, D: Device>(request: &Request<'py>, device: &D, threads: usize) -> PyResult<Results<'py>> {
    let q = &request.q;
    // SAFETY: these are this function's own conditions.
    let inputs = unsafe { request.inputs()? };
    with_plan(request, device, threads, &inputs, |plan| {
        let mut out = q.new_empty(q.dtype, plan.out_shape())?;
        let mut lse = request.return_lse.then(|| q.new_empty(DType::F32, plan.lse_shape())).transpose()?;
        let mut probs = plan.probs_shape().map(|shape| q.new_empty(DType::F32, shape)).transpose()?;
        // SAFETY: the outputs are new tensors on `q`'s device, and the rest is this function's own condition.
        unsafe {
            let mut outputs = Outputs::new(out.view_mut()?);
            if let Some(lse) = &mut lse {
                outputs = outputs.lse(lse.view_mut()?.typed().map_err(raise)?);
            }
            if let Some(probs) = &mut probs {
                outputs = outputs.probs(probs.view_mut()?.typed().map_err(raise)?);
            }
            with_workspace(q, plan.workspace_bytes(), |workspace| {
                // Other Python threads run meanwhile. Even a GPU's launch blocks, when its queue is full.
                q.object.py().detach(|| plan.run(device, &inputs, outputs, workspace)).map_err(raise)
            })?;
        }
        let out = match request.unpadded_v_dim {
            Some(dim) => crate::host(q.object.py(), "crop_channels", (out.object, dim))?,
            None => out.object,
        };
        Ok((out, lse.map(|lse| lse.object), probs.map(|probs| probs.object)))
    })
}
