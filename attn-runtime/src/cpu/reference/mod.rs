//! `Implementation::Reference`: the definition of attention as plain loops in f32.

mod backward;
mod forward;
mod quantised;

use attn_spec::dropout::draw;
use attn_spec::ir::{Expr, Value};
use attn_spec::limits::MAX_NODES;

use super::cache::Cache;
use super::job::{Job, read, row_address};
use super::stage::{ScoreRow, Site};
use super::team::{Queue, Team};
use crate::call::Operand;
use crate::device::Selection;
use crate::indices::Sequence;
use crate::plan::Problem;

/// A custom expression together with the built-in features, and the few nodes that each adds to a derivative.
const MOST_NODES: usize = 8 * MAX_NODES;

pub fn select<K>(problem: &Problem) -> Selection<Option<K>> {
    let (pass, workspace_bytes) = if problem.key.backward { ("bwd", backward::bytes(problem)) } else { ("fwd", 0) };
    Selection { kernels: None, name: format!("{pass}_cpu_reference"), fallback: None, workspace_bytes }
}

/// # Safety
/// The job must have the workspace that [`select`] asked for.
pub unsafe fn run(job: &Job<'_>, team: Team) {
    let shape = &job.problem.shape;
    let heads = Queue::new(shape.batch * shape.kv_heads);
    // Heads and sequences may share elements of a mask's gradient.
    team.run(if job.problem.mask_gradient { 1 } else { shape.batch * shape.kv_heads }, &|| {
        let scratch = &mut [Value::Bool(false); MOST_NODES];
        while let Some(index) = heads.take() {
            let (batch, kv_head) = (index / shape.kv_heads, index % shape.kv_heads);
            let sequence = job.sequence(batch);
            let group = Group { job, sequence, batch, kv_head, cache: Cache::new(job, batch, &sequence, kv_head) };
            // SAFETY: this is the only visit to the group, and a mask's gradient has one thread.
            unsafe {
                match &job.call.gradients {
                    Some(gradients) => backward::differentiate(&group, gradients, scratch),
                    None => forward::attend(&group, scratch),
                }
            }
        }
    });
}

/// One KV head of one sequence, with the query heads that share it.
struct Group<'a> {
    job: &'a Job<'a>,
    sequence: Sequence,
    batch: usize,
    kv_head: usize,
    cache: Cache<'a>,
}

impl Group<'_> {
    fn queries(&self) -> impl Iterator<Item = Query<'_>> {
        let size = self.job.problem.shape.group();
        let heads = self.kv_head * size..(self.kv_head + 1) * size;
        heads.flat_map(move |head| (0..self.sequence.q_len).map(move |q_idx| Query { group: self, head, q_idx }))
    }
}

/// A query that its sequence has.
#[derive(Clone, Copy)]
struct Query<'a> {
    group: &'a Group<'a>,
    head: usize,
    q_idx: usize,
}

impl Query<'_> {
    /// In the tensors.
    fn row(&self) -> usize {
        self.group.sequence.q_start + self.q_idx
    }

    /// Of its row in Q, the output or their gradients.
    fn address(&self, tensor: &Operand) -> usize {
        row_address(tensor, self.group.job.problem.shape.dtype, self.group.batch, self.head, self.row())
    }

    fn channels(&self) -> impl Iterator<Item = f32> + use<> {
        let Job { problem, call, .. } = self.group.job;
        let (dtype, q) = (problem.shape.dtype, self.address(&call.q));
        // SAFETY: the query exists, and has `qk_dim` channels.
        (0..problem.shape.qk_dim).map(move |at| unsafe { read(dtype, q, at) })
    }

    /// The keys that it may see: all that are live, or those of them on its list.
    fn keys(&self) -> impl Iterator<Item = usize> {
        let Group { job, batch, kv_head, cache, .. } = self.group;
        let list = job.indices.selected(*batch, *kv_head, self.row());
        let (block, indices) = (job.problem.index_block, list.into_iter().flatten().filter(|&&index| index >= 0));
        let firsts = indices.map(move |&index| index as usize * block);
        let listed = firsts.map(move |first| first.max(cache.live.start)..cache.live.end.min(first + block));
        listed.chain(list.is_none().then(|| cache.live.clone())).flatten()
    }

    /// The product with a key, before the scale.
    fn dot(&self, key: usize) -> f32 {
        self.group.cache.scales[0] * dot(self.channels(), self.group.cache.key(key))
    }

    /// The scaled dot product with a key, unless the mask hides that.
    fn logit(&self, key: usize, dot: impl FnOnce() -> f32, scratch: &mut [Value]) -> Option<f32> {
        let problem = self.group.job.problem;
        let is_visible = problem.program.mask.as_ref().is_none_or(|mask| self.at(mask, key, 0.0, scratch).is_true());
        is_visible.then(|| problem.scale * dot())
    }

    /// The final score, which is `-inf` for a hidden key.
    fn score(&self, key: usize, logit: Option<f32>, scratch: &mut [Value]) -> f32 {
        let (Some(logit), score) = (logit, &self.group.job.problem.program.score) else { return f32::NEG_INFINITY };
        score.as_ref().map_or(logit, |score| self.at(score, key, logit, scratch).float())
    }

    fn at(&self, expr: &Expr, key: usize, score: f32, scratch: &mut [Value]) -> Value {
        let Group { job, batch, sequence, .. } = self.group;
        let row = ScoreRow::new(job, *batch, sequence, [self.head, self.q_idx, key]);
        expr.evaluate(&Site { row, score, queries: 1, keys: 1 }, scratch)
    }

    /// What dropout multiplies a key's weight by.
    fn kept(&self, key: usize) -> f32 {
        let Some(rate) = self.group.job.problem.dropout else { return 1.0 };
        let stream = self.group.job.draws(self.group.batch, self.head);
        if draw(stream.row(self.q_idx as u32), stream.column(key as u32)) >= rate.threshold { rate.boost } else { 0.0 }
    }
}

fn dot(a: impl Iterator<Item = f32>, b: impl Iterator<Item = f32>) -> f32 {
    a.zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(totals: &mut [f32], factor: f32, row: impl Iterator<Item = f32>) {
    totals.iter_mut().zip(row).for_each(|(total, value)| *total += factor * value);
}

/// `e^(score - shift)`, and 0 for a hidden key whatever the shift.
fn weight(score: f32, shift: f32) -> f32 {
    if score == f32::NEG_INFINITY { 0.0 } else { (score - shift).exp() }
}
