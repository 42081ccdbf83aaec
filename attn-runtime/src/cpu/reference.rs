//! `Implementation::Reference`: the definition of attention as plain loops in f32.

use attn_spec::DType;
use attn_spec::ir::Value;
use attn_spec::limits::{MAX_HEAD_DIM, MAX_NODES};

use super::job::{Job, read, row_address, write};
use super::stage::{ScoreRow, Site};
use super::team::{Queue, Team};
use crate::indices::Sequence;

/// A custom expression together with the built-in features, which take far fewer nodes.
const MOST_NODES: usize = 2 * MAX_NODES;

pub fn run(job: &Job<'_>, team: Team) {
    let shape = &job.problem.shape;
    let heads = Queue::new(shape.batch * shape.q_heads);
    team.run(shape.batch * shape.q_heads, &|| {
        while let Some(index) = heads.take() {
            let (batch, head) = (index / shape.q_heads, index % shape.q_heads);
            let sequence = job.sequence(batch);
            for q_idx in 0..sequence.q_len {
                // SAFETY: the query is in its sequence, and this is the only visit to it.
                unsafe { Query { job, sequence, batch, head, q_idx }.attend() };
            }
        }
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
        let row = ScoreRow::new(self.job, self.batch, &self.sequence, [self.head, self.q_idx, key]);
        let mut element = Site { row, score: 0.0, queries: 1, keys: 1 };
        if problem.program.mask.as_ref().is_some_and(|mask| !mask.evaluate(&element, scratch).is_true()) {
            return f32::NEG_INFINITY;
        }
        element.score = problem.scale * dot();
        problem.program.score.as_ref().map_or(element.score, |score| score.evaluate(&element, scratch).float())
    }
}
