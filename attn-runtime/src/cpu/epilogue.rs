//! From a block's final state to the outputs.

use std::ptr::with_exposed_provenance_mut;
use std::slice::from_raw_parts_mut;

use attn_spec::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::block::Block;
use super::isa::per_isa;
use super::job::{Job, row_address};
use super::softmax::shift;
use super::state::State;
use super::{Isa, math};

/// Writes the output, times `factor`, and the LSE, and turns the scores in `probs` into weights.
///
/// # Safety
/// The machine must have `isa`, and the block's rows be no other thread's to write.
pub unsafe fn finish(isa: Isa, job: &Job<'_>, block: &Block, state: &mut State<'_>, factor: f32) {
    let dtype = job.problem.shape.dtype;
    for (index, row) in block.rows.clone().enumerate() {
        let (head, q_idx) = block.query(row);
        let (at, max, sum) = (block.sequence.q_start + q_idx, state.maxima[index], state.sums[index]);
        let out = row_address(&job.call.out, dtype, block.batch, head, at);
        // SAFETY: this function's own conditions.
        unsafe {
            write_row(isa, state.row(index), [divisor(sum), factor], dtype, out);
            if job.call.lse.is_some() {
                job.write_lse(block.batch, head, at, max + sum.ln());
            }
            if let Some(scores) = probs(job, block, row) {
                normalise(isa, scores, shift(max), divisor(sum));
            }
        }
    }
}

/// What a row is divided by. One with nothing visible has zeros above the line too.
pub fn divisor(sum: f32) -> f32 {
    if sum == 0.0 { 1.0 } else { sum }
}

/// A row's weights, if the call returns them. They hold its scores until [`finish`].
///
/// # Safety
/// The row must be the block's, and borrowed nowhere else.
pub unsafe fn probs<'a>(job: &Job<'a>, block: &Block, row: usize) -> Option<&'a mut [f32]> {
    let probs = job.call.probs.as_ref().filter(|_| job.problem.shape.kv_len > 0)?;
    let (head, q_idx) = block.query(row);
    let start = with_exposed_provenance_mut(row_address(probs, DType::F32, block.batch, head, q_idx));
    // SAFETY: this function's own conditions, and the rows of `probs` are dense.
    Some(unsafe { from_raw_parts_mut(start, job.problem.shape.kv_len) })
}

per_isa! {
    /// Divides by the first of `scaling`, multiplies by the second, and rounds.
    ///
    /// # Safety
    /// `address` must be a writable row of as many elements as `totals`.
    pub unsafe fn write_row<V>(totals: &mut [f32], scaling: [f32; 2], dtype: DType, address: usize) {
        let (start, len) = (with_exposed_provenance_mut::<u8>(address), totals.len());
        if dtype == DType::F32 {
            for total in &mut *totals {
                *total = *total / scaling[0] * scaling[1];
            }
        } else {
            // A second rounding is lost in the last, and divisions are slow.
            let factor = scaling[1] / scaling[0];
            for total in &mut *totals {
                *total *= factor;
            }
        }
        // SAFETY: this function's own conditions.
        unsafe {
            match dtype {
                DType::F16 => from_raw_parts_mut(start.cast::<f16>(), len).convert_from_f32_slice(totals),
                DType::Bf16 => {
                    for (out, &total) in from_raw_parts_mut(start.cast::<bf16>(), len).iter_mut().zip(&*totals) {
                        *out = bf16::from_f32(total);
                    }
                }
                _ => from_raw_parts_mut(start.cast::<f32>(), len).copy_from_slice(totals),
            }
        }
    }
}

per_isa! {
    unsafe fn normalise<V>(scores: &mut [f32], shift: f32, divisor: f32) {
        for score in scores {
            *score = if *score == f32::NEG_INFINITY { 0.0 } else { math::exp(*score - shift) / divisor };
        }
    }
}
