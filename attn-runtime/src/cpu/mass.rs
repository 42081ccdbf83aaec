//! Each key's mass: the last queries are scored again, once the forward pass has found their softmax.

use super::block::Block;
use super::epilogue::divisor;
use super::job::{Job, all_rows};
use super::loops::TILE_KEYS;
use super::scorer::{Context, Scorer, Visit};
use super::scratch::{Arena, slice_at};
use super::state::State;
use super::{rows, softmax};
use crate::plan::Problem;

/// The keys of one task.
const TASK_KEYS: usize = 8 * TILE_KEYS;

pub struct Mass {
    /// The queries that count.
    last: usize,
    /// The address of every row's largest score and sum.
    softmaxes: usize,
}

impl Mass {
    /// If the problem asks for it.
    pub fn new(arena: &mut Arena<'_>, problem: &Problem) -> Option<Self> {
        Some(Self { last: problem.key_mass?, softmaxes: arena.reserve::<[f32; 2]>(all_rows(&problem.shape)) })
    }

    /// # Safety
    /// The block's rows must be no other thread's.
    pub unsafe fn keep(&self, job: &Job<'_>, block: &Block, state: &State<'_>) {
        // SAFETY: this function's own conditions.
        let kept = unsafe { slice_at(self.address(job, block), block.rows.len()) };
        kept.iter_mut().zip(state.maxima.iter().zip(&*state.sums)).for_each(|(to, (&max, &sum))| *to = [max, sum]);
    }

    pub fn tasks(&self, job: &Job<'_>) -> usize {
        let shape = &job.problem.shape;
        shape.batch * shape.kv_heads * shape.kv_len.div_ceil(TASK_KEYS)
    }

    /// Writes one task's keys. Rows are added in order, so the bits don't depend on the schedule.
    ///
    /// # Safety
    /// As for a [`Scorer`]'s methods. Every row must have been kept, and this be the task's only call.
    pub unsafe fn sum(&self, context: &Context<'_>, task: usize, scorer: &mut Scorer<'_>, scores: &mut [f32]) {
        let Context { kernel, job, .. } = context;
        let (shape, parts) = (&job.problem.shape, job.problem.shape.kv_len.div_ceil(TASK_KEYS));
        let (head, first) = (task / parts, task % parts * TASK_KEYS);
        let own = first..shape.kv_len.min(first + TASK_KEYS);
        let mut whole = Block::whole(job, head / shape.kv_heads, head % shape.kv_heads);
        whole.rows.start = whole.sequence.q_len.saturating_sub(self.last) * whole.group;
        // SAFETY: this function's own conditions.
        unsafe {
            let mass = job.key_mass(whole.batch, whole.kv_head, own.clone()).unwrap_or_default();
            mass.fill(0.0);
            for (_, block) in whole.bands(kernel.limits.block_rows) {
                let visit = Visit::new(context, block);
                let span = scorer.keys_of(&visit, &visit.block);
                let span = span.part(own.start.max(span.keys.start)..own.end.min(span.keys.end));
                if span.keys.is_empty() {
                    continue;
                }
                let softmaxes = std::ptr::with_exposed_provenance::<[f32; 2]>(self.address(job, &visit.block));
                scorer.start(&visit);
                scorer.each_row(&visit, span, scores, &mut |index, keys, row| {
                    let [max, sum] = *softmaxes.add(index);
                    softmax::recover(kernel.isa, row, keys.len(), max, divisor(sum).recip());
                    rows::add(kernel.isa, &mut mass[keys.start - first..], &row[..keys.len()]);
                });
            }
        }
    }

    fn address(&self, job: &Job<'_>, block: &Block) -> usize {
        self.softmaxes + (job.first_row(block.batch, block.kv_head) + block.rows.start) * size_of::<[f32; 2]>()
    }
}
