//! One run, with its index arrays checked: where each row of each tensor is.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use attn_spec::DType;
use half::{bf16, f16};

use crate::Result;
use crate::call::{Call, Operand};
use crate::indices::{Indices, Sequence};
use crate::plan::Problem;

/// A call whose sequences all lie inside its tensors.
pub struct Job<'a> {
    pub problem: &'a Problem,
    pub call: &'a Call,
    indices: Indices<'a>,
}

impl<'a> Job<'a> {
    /// # Safety
    /// `call` must be bound to `problem`, and its memory borrowed for `'a`.
    pub unsafe fn new(problem: &'a Problem, call: &'a Call) -> Result<Self> {
        // SAFETY: these are this function's own conditions.
        let indices = unsafe { Indices::check(problem, call.arrays, &call.args)? };
        Ok(Self { problem, call, indices })
    }

    pub fn sequence(&self, batch: usize) -> Sequence {
        self.indices.sequence(batch)
    }

    /// The head's sink logit, or `-inf`, which is the same as none.
    pub fn sink(&self, head: usize) -> f32 {
        assert!(head < self.problem.shape.q_heads);
        // SAFETY: the sinks are a dense list with one `f32` a head.
        self.call.sinks.map_or(f32::NEG_INFINITY, |sinks| unsafe { read(DType::F32, sinks, head) })
    }

    /// Writes zeros, and an LSE of `-inf`, for the rows of a ragged batch that follow its last sequence.
    pub fn clear_unused_rows(&self) {
        let shape = &self.problem.shape;
        for row in self.indices.unused_queries() {
            for head in 0..shape.q_heads {
                let out = row_address(&self.call.out, shape.dtype, 0, head, row);
                // SAFETY: the row is inside the outputs, and belongs to no sequence.
                unsafe {
                    with_exposed_provenance_mut::<u8>(out).write_bytes(0, shape.v_dim * shape.dtype.size());
                    self.write_lse(0, head, row, f32::NEG_INFINITY);
                }
            }
        }
    }

    /// # Safety
    /// The row must be inside the tensors, and no other thread's to write.
    pub unsafe fn write_lse(&self, batch: usize, head: usize, row: usize, value: f32) {
        if let Some(lse) = &self.call.lse {
            // SAFETY: this function's own conditions.
            unsafe { write(DType::F32, row_address(lse, DType::F32, batch, head, row), 0, value) };
        }
    }
}

pub fn row_address(tensor: &Operand, dtype: DType, batch: usize, head: usize, row: usize) -> usize {
    tensor.address + (batch * tensor.batch + head * tensor.head + row * tensor.row) * dtype.size()
}

/// The float at `index` after `address`.
///
/// # Safety
/// It must be a readable element of the float type `dtype`.
#[inline(always)]
pub unsafe fn read(dtype: DType, address: usize, index: usize) -> f32 {
    // SAFETY: this function's own conditions.
    unsafe {
        match dtype {
            DType::F16 => (*with_exposed_provenance::<f16>(address).add(index)).to_f32(),
            DType::Bf16 => (*with_exposed_provenance::<bf16>(address).add(index)).to_f32(),
            _ => *with_exposed_provenance::<f32>(address).add(index),
        }
    }
}

/// Rounds `value` into the element at `index` after `address`.
///
/// # Safety
/// It must be a writable element of the float type `dtype`.
#[inline(always)]
pub unsafe fn write(dtype: DType, address: usize, index: usize, value: f32) {
    // SAFETY: this function's own conditions.
    unsafe {
        match dtype {
            DType::F16 => *with_exposed_provenance_mut::<f16>(address).add(index) = f16::from_f32(value),
            DType::Bf16 => *with_exposed_provenance_mut::<bf16>(address).add(index) = bf16::from_f32(value),
            _ => *with_exposed_provenance_mut::<f32>(address).add(index) = value,
        }
    }
}
