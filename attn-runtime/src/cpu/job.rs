//! One run, with its index arrays checked: where each row of each tensor is.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use attn_spec::dropout::Stream;
use attn_spec::{Builtin, DType};
use half::{bf16, f16};

use crate::call::{Call, Operand};
use crate::fp8::check_scales;
use crate::indices::{Indices, Sequence};
use crate::plan::Problem;
use crate::shape::Shape;
use crate::{E4M3, E5M2, Result};

/// A call whose sequences all lie inside its tensors.
pub struct Job<'a> {
    pub problem: &'a Problem,
    pub call: &'a Call,
    pub indices: Indices<'a>,
    /// The slot of the key padding.
    padding: Option<usize>,
}

impl<'a> Job<'a> {
    /// # Safety
    /// `call` must be bound to `problem`, and its memory borrowed for `'a`.
    pub unsafe fn new(problem: &'a Problem, call: &'a Call) -> Result<Self> {
        // SAFETY: these are this function's own conditions.
        let indices = unsafe { Indices::check(problem, call.arrays, &call.args)? };
        for (name, scales) in ["k_scale", "v_scale"].into_iter().zip(call.kv_scales.iter().flatten()) {
            let first = std::ptr::with_exposed_provenance::<f32>(scales.address);
            // SAFETY: the call has a scale for each key head, or one with a stride of 0.
            let scale = |head: usize| unsafe { first.add(head * scales.head).read() };
            check_scales(name, (0..problem.shape.kv_heads).map(scale))?;
        }
        let padding = problem.program.slots.iter().position(|slot| slot.builtin == Some(Builtin::KeyPadding));
        Ok(Self { problem, call, indices, padding })
    }

    pub fn sequence(&self, batch: usize) -> Sequence {
        self.indices.sequence(batch)
    }

    /// The queries and the keys that come before a sequence's, [in all sequences](in_all_sequences).
    pub fn rows_before(&self, batch: usize) -> [usize; 2] {
        let shape = &self.problem.shape;
        if !shape.is_ragged() {
            return [batch * shape.q_len, batch * shape.kv_len];
        }
        let Sequence { q_start, kv_start, .. } = self.sequence(batch);
        [q_start, kv_start]
    }

    /// Where those of one KV head of one sequence start, among [all rows](all_rows).
    pub fn first_row(&self, batch: usize, kv_head: usize) -> usize {
        let shape = &self.problem.shape;
        self.rows_before(batch)[0] * shape.q_heads + kv_head * shape.group() * self.sequence(batch).q_len
    }

    /// The head's sink logit, or `-inf`, which is the same as none.
    pub fn sink(&self, head: usize) -> f32 {
        assert!(head < self.problem.shape.q_heads);
        // SAFETY: the sinks are a dense list with one `f32` a head.
        self.call.sinks.map_or(f32::NEG_INFINITY, |sinks| unsafe { read(DType::F32, sinks, head) })
    }

    /// Whether the key padding hides one of a sequence's keys.
    pub fn is_padding(&self, batch: usize, key: usize) -> bool {
        self.padding.is_some_and(|slot| {
            let arg = &self.call.args[slot];
            let flag = with_exposed_provenance::<u8>(arg.bits as usize + arg.offset(&[batch as i32, key as i32, 0, 0]));
            // SAFETY: the offset of a clamped index is an element's, and there is one since there is a score.
            (unsafe { *flag } != 0) == self.problem.key.variant.features.true_hides
        })
    }

    /// One head's draws, in a call with dropout.
    pub fn draws(&self, batch: usize, head: usize) -> Stream {
        let rng = self.call.rng.expect("dropout requires a state");
        // SAFETY: the state is two `i64`s side by side.
        Stream::new(unsafe { *with_exposed_provenance::<[u64; 2]>(rng) }, batch as u32, head as u32)
    }

    /// Some keys' mass for one KV head, if the call has that.
    ///
    /// # Safety
    /// They must exist, and be borrowed nowhere else.
    pub unsafe fn key_mass(&self, batch: usize, kv_head: usize, keys: Range<usize>) -> Option<&'a mut [f32]> {
        let mass = self.call.key_mass.as_ref().filter(|_| !keys.is_empty())?;
        let start = with_exposed_provenance_mut::<f32>(row_address(mass, DType::F32, batch, kv_head, 0));
        // SAFETY: this function's own conditions, and the rows are dense.
        Some(unsafe { std::slice::from_raw_parts_mut(start.add(keys.start), keys.len()) })
    }

    /// Writes zeros, and an LSE of `-inf`, for the rows of a ragged batch that follow its last sequence.
    pub fn clear_unused_rows(&self) {
        let shape = &self.problem.shape;
        for row in self.indices.unused_queries() {
            for head in 0..shape.q_heads {
                // SAFETY: the row is inside the outputs, and belongs to no sequence.
                unsafe {
                    clear_row(&self.call.out, shape.dtype, [0, head, row], shape.v_dim);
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

/// The total of the shape's `q_len` or `kv_len`. It saturates, because a plan's inputs can be broadcast to sizes that no
/// output could have.
pub fn in_all_sequences(shape: &Shape, len: usize) -> usize {
    if shape.is_ragged() { len } else { shape.batch.saturating_mul(len) }
}

/// The queries of all heads and sequences.
pub fn all_rows(shape: &Shape) -> usize {
    in_all_sequences(shape, shape.q_len).saturating_mul(shape.q_heads)
}

pub fn row_address(tensor: &Operand, dtype: DType, batch: usize, head: usize, row: usize) -> usize {
    tensor.address + (batch * tensor.batch + head * tensor.head + row * tensor.row) * dtype.size()
}

/// # Safety
/// The row must be writable, and have `len` elements.
pub unsafe fn clear_row(tensor: &Operand, dtype: DType, [batch, head, row]: [usize; 3], len: usize) {
    let start = with_exposed_provenance_mut::<u8>(row_address(tensor, dtype, batch, head, row));
    // SAFETY: this function's own conditions.
    unsafe { start.write_bytes(0, len * dtype.size()) };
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
            DType::E4M3 => (*with_exposed_provenance::<E4M3>(address).add(index)).to_f32(),
            DType::E5M2 => (*with_exposed_provenance::<E5M2>(address).add(index)).to_f32(),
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
