//! `Implementation::Reference`: the definition of attention as plain loops in f32.

use std::ptr::with_exposed_provenance;

use attn_spec::ir::{Environment, Type, Value, Var};
use attn_spec::limits::{MAX_HEAD_DIM, MAX_NODES, MAX_RANK};
use attn_spec::{Arg, DType};
use rayon::prelude::*;

use super::job::{Job, read, row_address, write};
use crate::indices::Sequence;

/// A custom expression together with the built-in features, which take far fewer nodes.
const MOST_NODES: usize = 2 * MAX_NODES;

pub fn run(job: &Job<'_>) {
    let shape = &job.problem.shape;
    (0..shape.batch).into_par_iter().for_each(|batch| {
        let sequence = job.sequence(batch);
        (0..shape.q_heads * sequence.q_len).into_par_iter().for_each(|row| {
            let query = Query { job, sequence, batch, head: row / sequence.q_len, q_idx: row % sequence.q_len };
            // SAFETY: the query is in its sequence, and this is the only visit to it.
            unsafe { query.attend() };
        });
    });
}

struct Query<'a> {
    job: &'a Job<'a>,
    sequence: Sequence,
    batch: usize,
    head: usize,
    q_idx: usize,
}

impl Query<'_> {
    /// # Safety
    /// The query must exist, and its outputs be no other thread's to write.
    unsafe fn attend(&self) {
        let Self { job, sequence, batch, head, q_idx } = *self;
        let (shape, call, dtype) = (&job.problem.shape, job.call, job.problem.shape.dtype);
        let (row, kv_head) = (sequence.q_start + q_idx, head / (shape.q_heads / shape.kv_heads));
        let q = row_address(&call.q, dtype, batch, head, row);
        let key_row = |tensor, key| row_address(tensor, dtype, batch, kv_head, sequence.kv_start + key);
        let mut scratch = [Value::Bool(false); MOST_NODES];
        let mut score = |key| {
            let k = key_row(&call.k, key);
            // SAFETY: only the sequence's keys are asked for, and both rows have `qk_dim` channels.
            let products = (0..shape.qk_dim).map(|at| unsafe { read(dtype, q, at) * read(dtype, k, at) });
            self.score(key, || products.sum(), &mut scratch)
        };
        let sink = job.sink(head);
        let max = (0..sequence.kv_len).map(&mut score).fold(sink, f32::max);
        let weight = |score: f32| if score == f32::NEG_INFINITY { 0.0 } else { (score - max).exp() };
        let (mut sum, mut totals) = (weight(sink), [0.0; MAX_HEAD_DIM]);
        let totals = &mut totals[..shape.v_dim];
        for (key, weight) in (0..sequence.kv_len).map(|key| (key, weight(score(key)))).filter(|pair| pair.1 != 0.0) {
            let v = key_row(&call.v, key);
            sum += weight;
            for (at, total) in totals.iter_mut().enumerate() {
                // SAFETY: the row is in the sequence and has `v_dim` channels.
                *total += weight * unsafe { read(dtype, v, at) };
            }
        }
        let normalised = |value: f32| if sum == 0.0 { 0.0 } else { value / sum };
        let out = row_address(&call.out, dtype, batch, head, row);
        // SAFETY: these are the query's own rows of the outputs, with `v_dim` and `shape.kv_len` elements.
        unsafe {
            totals.iter().enumerate().for_each(|(at, &total)| write(dtype, out, at, normalised(total)));
            job.write_lse(batch, head, row, max + sum.ln());
            let Some(probs) = &call.probs else { return };
            for key in 0..shape.kv_len {
                let value = if key < sequence.kv_len { normalised(weight(score(key))) } else { 0.0 };
                write(DType::F32, row_address(probs, DType::F32, batch, head, row), key, value);
            }
        }
    }

    /// The final score, which is `-inf` for a hidden key.
    fn score(&self, key: usize, dot: impl FnOnce() -> f32, scratch: &mut [Value]) -> f32 {
        let problem = self.job.problem;
        let mut element = Element { query: self, key, score: 0.0 };
        if problem.program.mask.as_ref().is_some_and(|mask| !mask.evaluate(&element, scratch).is_true()) {
            return f32::NEG_INFINITY;
        }
        element.score = problem.scale * dot();
        problem.program.score.as_ref().map_or(element.score, |score| score.evaluate(&element, scratch).float())
    }
}

/// One element of the score matrix.
struct Element<'a> {
    query: &'a Query<'a>,
    key: usize,
    score: f32,
}

impl Environment for Element<'_> {
    fn var(&self, var: Var) -> Value {
        let Query { job, sequence, batch, head, q_idx } = *self.query;
        let (q_len, kv_len) = (sequence.q_len as i32, sequence.kv_len as i32);
        Value::Int(match var {
            Var::Score => return Value::Float(self.score),
            Var::Batch => batch as i32,
            Var::Head => head as i32,
            Var::QIdx | Var::LastQIdx => q_idx as i32,
            Var::QPos | Var::LastQPos => job.problem.align.first(q_len, kv_len) + q_idx as i32,
            Var::KvPos | Var::LastKvPos => self.key as i32,
            Var::QLen => q_len,
            Var::KvLen => kv_len,
        })
    }

    fn scalar(&self, slot: usize, ty: Type) -> Value {
        let bits = self.query.job.call.args[slot].bits as u32;
        match ty {
            Type::Bool => Value::Bool(bits != 0),
            Type::Float => Value::Float(f32::from_bits(bits)),
            Type::Int | Type::Wide => Value::Int(bits.cast_signed()),
        }
    }

    fn load(&self, slot: usize, dtype: DType, index: [i32; MAX_RANK]) -> Value {
        let arg: &Arg = &self.query.job.call.args[slot];
        let (address, at) = (arg.bits as usize, arg.offset(&index));
        // SAFETY: the slot is bound to a tensor of this type, which isn't empty if there is a score; `offset` clamps.
        unsafe {
            match dtype {
                DType::Bool => Value::Bool(*with_exposed_provenance::<u8>(address).add(at) != 0),
                DType::I32 => Value::Int(*with_exposed_provenance::<i32>(address).add(at)),
                _ => Value::Float(read(dtype, address, at)),
            }
        }
    }
}
