//! The backward pass of attention.

use attnsmith::{BackwardPlan, DType, Device, Gradients, Saved};
use pyo3::prelude::*;

use crate::arguments::Arguments;
use crate::error::raise;
use crate::plans::with_plan;
use crate::request::Request;
use crate::scratch::with_workspace;
use crate::tensor::Tensor;
use crate::work::{Results, Work};

/// A call, its results and their gradients.
pub struct Backward<'py> {
    request: Request<'py>,
    out: Tensor<'py>,
    lse: Tensor<'py>,
    grad_out: Tensor<'py>,
    grad_lse: Option<Tensor<'py>>,
    mask_gradient: bool,
}

impl<'py> Backward<'py> {
    pub fn read(args: &mut Arguments<'py>) -> PyResult<Self> {
        let mut request = Request::read(args)?;
        let (mut out, lse) = (args.tensor("out")?, args.list("lse", DType::F32)?);
        let (mut grad_out, grad_lse) = (args.tensor("grad_out")?, args.optional_list("grad_lse", DType::F32)?);
        let mask_gradient = args.value("mask_gradient")?;
        [&mut out, &mut grad_out].into_iter().try_for_each(|tensor| request.arrange_like_v(tensor))?;
        let options = std::mem::take(&mut request.choices.options);
        request.choices.options = options.return_probs(false).key_mass(None).mask_gradient(mask_gradient);
        Ok(Self { request, out, lse, grad_out, grad_lse, mask_gradient })
    }
}

/// It returns the gradients of Q, K and V, then in f32 that of the mask if it is asked for, and that of any sinks.
impl<'py> Work<'py> for Backward<'py> {
    fn tensor(&self) -> &Tensor<'py> {
        &self.request.q
    }

    unsafe fn run<D: Device>(&self, device: &D, threads: usize) -> PyResult<Results<'py>> {
        let Request { q, k, v, mask, sinks, unpadded, .. } = &self.request;
        // SAFETY: these are this function's own conditions.
        let inputs = unsafe { self.request.inputs()? };
        with_plan(&self.request, device, threads, &inputs, |plan: &BackwardPlan<D>| {
            let like = |input: &Tensor<'py>| q.new_empty(q.dtype, &input.shape);
            let floats = |input: &Tensor<'py>| q.new_empty(DType::F32, &input.shape);
            let (grad_q, grad_k, grad_v) = (like(q)?, like(k)?, like(v.as_ref().unwrap_or(k))?);
            let grad_mask = mask.as_ref().filter(|_| self.mask_gradient).map(floats).transpose()?;
            let grad_sinks = sinks.as_ref().map(floats).transpose()?;
            // SAFETY: the gradients are new tensors, all are on `q`'s device, and the rest is this function's condition.
            unsafe {
                let mut saved = Saved::new(self.out.view()?, self.lse.typed()?, self.grad_out.view()?);
                if let Some(gradient) = &self.grad_lse {
                    saved = saved.grad_lse(gradient.typed()?);
                }
                let mut gradients = Gradients::new(grad_q.view_mut()?, grad_k.view_mut()?, grad_v.view_mut()?);
                if let Some(gradient) = &grad_mask {
                    gradients = gradients.mask(gradient.typed_mut()?);
                }
                if let Some(gradient) = &grad_sinks {
                    gradients = gradients.sinks(gradient.typed_mut()?);
                }
                with_workspace(q, plan.workspace_bytes(), |workspace| {
                    q.object.py().detach(|| plan.run(device, &inputs, &saved, gradients, workspace)).map_err(raise)
                })?;
            }
            let [qk_dim, v_dim] = unpadded.map_or([None; 2], |dims| dims.map(Some));
            let mut results = vec![grad_q.cropped(qk_dim)?, grad_k.cropped(qk_dim)?, grad_v.cropped(v_dim)?];
            results.extend([grad_mask, grad_sinks].into_iter().flatten().map(|tensor| tensor.object));
            Ok(results)
        })
    }
}
