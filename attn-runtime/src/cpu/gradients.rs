//! What every backward pass needs beside its products: each row's softmax, the sinks, the mask, and rows of zeros.

use std::ptr::with_exposed_provenance_mut;
use std::slice::from_raw_parts_mut;

use attn_spec::DType;

use super::Isa;
use super::job::{Job, clear_row, read, row_address, write};
use super::rows::dot;
use crate::backward::GradientCall;
use crate::call::Operand;
use crate::indices::Sequence;
use crate::shape::Shape;

/// From here on, an LSE is too coarse to hold the log of its row's sum.
const COARSE_LSE: f32 = 4096.0;

/// One row's softmax. A key's weight is `share * e^(score - lse)`, and its score's gradient is the weight times
/// how far the weight's own gradient is above `delta`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Softmax {
    pub lse: f32,
    pub share: f32,
    pub delta: f32,
}

impl Softmax {
    /// # Safety
    /// The machine must have `isa`, and the row be inside the tensors.
    pub unsafe fn of(isa: Isa, job: &Job<'_>, gradients: &GradientCall, [batch, head, row]: [usize; 3]) -> Self {
        let Shape { dtype, v_dim, .. } = job.problem.shape;
        let rows = [&job.call.out, &gradients.out].map(|tensor| row_address(tensor, dtype, batch, head, row));
        // SAFETY: this function's own conditions.
        unsafe {
            let scalar = |tensor: Operand| read(DType::F32, row_address(&tensor, DType::F32, batch, head, row), 0);
            let lse = scalar(job.call.lse.expect("the backward pass binds the LSE"));
            Self { lse, share: 1.0, delta: dot(isa, dtype, rows, v_dim) - gradients.lse.map_or(0.0, scalar) }
        }
    }

    /// Whether the weights have to be summed again, as for a row whose mask is the lowest float everywhere.
    pub fn is_coarse(&self) -> bool {
        self.lse.is_finite() && self.lse.abs() >= COARSE_LSE
    }

    /// Takes the sum of the weights. Less than 1 is right where the LSE covers other keys too.
    pub fn renormalise(&mut self, sum: f32) {
        self.share = sum.max(1.0).recip();
    }
}

/// Writes the sinks' gradient, and zeros for the mask's and for the rows that no sequence uses.
///
/// # Safety
/// The machine must have `isa`.
pub unsafe fn prepare(isa: Isa, job: &Job<'_>, gradients: &GradientCall) {
    let shape = &job.problem.shape;
    let clear_keys = |batch: usize, keys: std::ops::Range<usize>| {
        for (key, head) in keys.flat_map(|key| (0..shape.kv_heads).map(move |head| (key, head))) {
            for (tensor, dim) in [(&gradients.k, shape.qk_dim), (&gradients.v, shape.v_dim)] {
                // SAFETY: the row is inside the gradient.
                unsafe { clear_row(tensor, shape.dtype, [batch, head, key], dim) };
            }
        }
    };
    let mut end = 0;
    for batch in 0..shape.batch {
        let Sequence { kv_start, kv_len, .. } = job.sequence(batch);
        clear_keys(batch, if shape.is_ragged() { end..kv_start } else { kv_len..shape.kv_len });
        end = kv_start + kv_len;
    }
    if shape.is_ragged() {
        clear_keys(0, end..shape.kv_len);
    }
    // SAFETY: the rows and heads are inside the gradients, and that of the mask is contiguous.
    unsafe {
        for head in 0..shape.q_heads {
            for row in job.indices.unused_queries() {
                clear_row(&gradients.q, shape.dtype, [0, head, row], shape.qk_dim);
            }
            if let Some(sinks) = gradients.sinks {
                write(DType::F32, sinks, head, of_sink(isa, job, gradients, head));
            }
        }
        if let Some((address, dims)) = gradients.mask.filter(|(_, dims)| !dims.contains(&0)) {
            with_exposed_provenance_mut::<f32>(address).write_bytes(0, dims.iter().product());
        }
    }
}

unsafe fn of_sink(isa: Isa, job: &Job<'_>, gradients: &GradientCall, head: usize) -> f32 {
    let (sink, mut total) = (job.sink(head), 0.0);
    for batch in (0..job.problem.shape.batch).filter(|_| sink != f32::NEG_INFINITY) {
        let sequence = job.sequence(batch);
        for row in sequence.q_start..sequence.q_start + sequence.q_len {
            // SAFETY: the row is in its sequence, and `prepare` requires the instruction set.
            let Softmax { lse, delta, .. } = unsafe { Softmax::of(isa, job, gradients, [batch, head, row]) };
            total -= f64::from((sink - lse).exp() * delta);
        }
    }
    total as f32
}

/// Adds the gradients of one row's scores, from a place `[batch, head, q_idx, key]` on, to the mask's if there is one.
///
/// # Safety
/// The scores must exist, and their elements of the mask be no other thread's to write.
#[inline(always)]
pub unsafe fn add_to_mask(gradients: &GradientCall, place: [usize; 4], scores: &[f32]) {
    let Some((address, dims)) = gradients.mask else { return };
    let offset = dims.iter().zip(place).fold(0, |offset, (&len, at)| offset * len + if len == 1 { 0 } else { at });
    // SAFETY: an axis that doesn't broadcast was checked to cover every sequence.
    unsafe {
        let start = with_exposed_provenance_mut::<f32>(address).add(offset);
        if dims[3] == 1 {
            *start += scores.iter().sum::<f32>();
        } else {
            from_raw_parts_mut(start, scores.len()).iter_mut().zip(scores).for_each(|(total, score)| *total += score);
        }
    }
}
