//! One run, with its index arrays checked: where each row of each tensor is.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use attn_spec::dropout::{Rate, Stream};
use attn_spec::{Builtin, DType};
use half::{bf16, f16};

use crate::call::{Call, Operand};
use crate::indices::{Indices, Sequence};
use crate::plan::Problem;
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
        let padding = problem.program.slots.iter().position(|slot| slot.builtin == Some(Builtin::KeyPadding));
        Ok(Self { problem, call, indices, padding })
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

    /// Whether the key padding hides one of a sequence's keys.
    pub fn is_padding(&self, batch: usize, key: usize) -> bool {
        self.padding.is_some_and(|slot| {
            let arg = &self.call.args[slot];
            let flag = with_exposed_provenance::<u8>(arg.bits as usize + arg.offset(&[batch as i32, key as i32, 0, 0]));
            // SAFETY: the offset of a clamped index is an element's, and there is one since there is a score.
            (unsafe { *flag } != 0) == self.problem.key.variant.features.true_hides
        })
    }

    /// The rate of dropout and one head's draws, if weights are dropped.
    pub fn dropout(&self, batch: usize, head: usize) -> Option<(Rate, Stream)> {
        let (rate, rng) = self.problem.dropout.zip(self.call.rng)?;
        // SAFETY: the state is two `i64`s side by side.
        let state = unsafe { *with_exposed_provenance::<[u64; 2]>(rng) };
        Some((rate, Stream::new(state, batch as u32, head as u32)))
    }

    /// The keys among `live` that each entry of a sparse list names.
    pub fn listed_keys(&self, list: &'a [i32], live: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let block = self.problem.index_block;
        let firsts = list.iter().filter_map(move |&index| Some(usize::try_from(index).ok()? * block));
        firsts.map(move |first| first.max(live.start)..live.end.min(first + block))
    }

    /// One KV head's row of the keys' mass, if the call has that.
    ///
    /// # Safety
    /// The row must exist, and be borrowed nowhere else.
    pub unsafe fn key_mass(&self, batch: usize, kv_head: usize) -> Option<&'a mut [f32]> {
        let mass = self.call.key_mass.as_ref().filter(|_| self.problem.shape.kv_len > 0)?;
        let start = with_exposed_provenance_mut(row_address(mass, DType::F32, batch, kv_head, 0));
        // SAFETY: this function's own conditions, and the rows are dense.
        Some(unsafe { std::slice::from_raw_parts_mut(start, self.problem.shape.kv_len) })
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
