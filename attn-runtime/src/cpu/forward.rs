//! The tiled forward pass.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::block_map::BlockMap;
use super::job::Job;
use super::kernel::Kernel;
use super::loops::{SCORE_STRIDE, TILE_KEYS};
use super::product::Product;
use super::schedule::{Block, MAX_SPLIT_BLOCKS, cut};
use super::scratch::{Evaluation, Operands, Scratch};
use super::state::State;
use super::team::{Queue, Team};
use super::visibility::{Span, Visibility};
use super::{epilogue, softmax};

/// # Safety
/// `kernel` must have been selected on this machine for the job's problem, and the job have its workspace.
pub unsafe fn run(kernel: &Kernel, job: &Job<'_>, team: Team) {
    let Kernel { isa, schedule, layout, rule, .. } = kernel;
    let (workspace, rule) = (job.call.workspace, rule.as_ref());
    let mapped = rule.and_then(|rule| rule.mapped.as_ref());
    // SAFETY: this function's own conditions.
    let map = mapped.map(|mapped| unsafe { BlockMap::new(*isa, job, mapped, layout.map_cells(workspace)) });
    let run =
        Run { kernel, job, visibility: Visibility { job, rule, map }, finished: [const { AtomicUsize::new(0) }; _] };
    let (seats, tasks) = (Queue::new(schedule.workers), Queue::new(schedule.tasks()));
    team.run(schedule.workers, &|| {
        let Some(seat) = seats.take() else { return };
        // SAFETY: each queue gives a number to one thread only.
        unsafe {
            let Scratch { operands, evaluation, scores, state } = layout.worker(workspace, seat);
            let mut worker = Worker { run: &run, operands, evaluation, scores };
            while let Some(task) = tasks.take() {
                worker.perform(task, state);
            }
        }
    });
}

/// What the workers share.
struct Run<'a> {
    kernel: &'a Kernel,
    job: &'a Job<'a>,
    visibility: Visibility<'a>,
    /// For each block, its splits that are done.
    finished: [AtomicUsize; MAX_SPLIT_BLOCKS],
}

struct Worker<'a> {
    run: &'a Run<'a>,
    operands: Operands<'a>,
    evaluation: Evaluation<'a>,
    scores: &'a mut [f32],
}

impl Worker<'_> {
    /// # Safety
    /// The task must be one of the schedule's, and this its only call.
    unsafe fn perform(&mut self, task: usize, own_state: &mut [f32]) {
        let Run { kernel: Kernel { isa, schedule, layout, .. }, job, ref finished, .. } = *self.run;
        let (index, split) = (task / schedule.splits, task % schedule.splits);
        let Some(block) = schedule.block(job, index) else { return };
        let state_in = |memory| State::over(memory, block.rows.len(), job.problem.shape.v_dim);
        let mut state = state_in(own_state);
        // SAFETY: a split's state is its task's until that is counted as finished, and then the last finisher's. So
        // are the block's outputs.
        unsafe {
            let state_of = |split| state_in(layout.split_state(job.call.workspace, index * schedule.splits + split));
            if schedule.splits == 1 {
                self.gather(&block, split, &mut state);
            } else {
                self.gather(&block, split, &mut state_of(split));
                if finished[index].fetch_add(1, Ordering::AcqRel) + 1 < schedule.splits {
                    return;
                }
                state.clear(1);
                (0..schedule.splits).for_each(|split| state.merge(&mut state_of(split)));
            }
            epilogue::finish(*isa, job, &block, &mut state);
        }
    }

    /// Computes a block's state over one split of its keys.
    unsafe fn gather(&mut self, block: &Block, split: usize, state: &mut State<'_>) {
        let Run { kernel, visibility, .. } = self.run;
        let span = visibility.of_block(block, &mut self.evaluation);
        let span = span.part(kernel.schedule.split(span.keys.clone(), split));
        // SAFETY: the conditions are those of `perform`.
        unsafe {
            self.sweep(block, &span, split == 0, false, state);
            // A hidden key's value may be anything, and 0 times NaN is NaN. That is rare, so it is looked for after.
            if (span.is_masked() || kernel.score.is_some()) && !state.is_finite() {
                self.sweep(block, &span, split == 0, true, state);
            }
        }
    }

    /// The main loop.
    unsafe fn sweep(&mut self, block: &Block, span: &Span, with_sinks: bool, guarded: bool, state: &mut State<'_>) {
        let Self { run: Run { kernel, job, visibility, .. }, operands, evaluation, scores } = self;
        // SAFETY: the kernel is for this machine and problem, spans stay inside the sequence and start at a whole
        // step, and the weights of a row's keys are one task's to write.
        unsafe {
            let mut product = Product::new(kernel.loops, job, block, operands, guarded);
            state.clear(product.band_rows());
            for (index, row) in block.rows.clone().enumerate() {
                if with_sinks && job.call.sinks.is_some() {
                    state.add_sink(index, job.sink(block.query(row).0));
                }
                epilogue::probs(job, block, row).into_iter().for_each(|probs| probs.fill(f32::NEG_INFINITY));
            }
            for keys in cut(span.keys.clone(), TILE_KEYS) {
                let Some(tile) = visibility.narrow(block, &span.part(keys), evaluation) else { continue };
                product.load_tile(tile.keys.clone());
                for band in block.bands(product.band_rows()) {
                    let is_whole = band.rows == block.rows;
                    let seen = if is_whole { Some(tile.clone()) } else { visibility.narrow(&band, &tile, evaluation) };
                    let Some(seen) = seen else { continue };
                    let (keys, rows) =
                        (&seen.keys, band.rows.start - block.rows.start..band.rows.end - block.rows.start);

                    product.scores(&rows, keys, scores);
                    for modifier in kernel.score.iter().chain(kernel.mask.iter().filter(|_| seen.is_masked())) {
                        modifier.apply(kernel.isa, job, &band, keys, scores, evaluation.registers);
                    }
                    for (row, scores) in band.rows.clone().zip(scores.chunks(SCORE_STRIDE)) {
                        let Some(probs) = epilogue::probs(job, block, row) else { break };
                        probs[keys.clone()].copy_from_slice(&scores[..keys.len()]);
                    }
                    let (maxima, sums) = (&mut state.maxima[rows.clone()], &mut state.sums[rows.clone()]);
                    let rescale = softmax::weigh(kernel.isa, scores, keys.len(), maxima, sums);
                    product.mix(rows.len(), keys, scores, &rescale, &mut state.totals[rows.start * state.stride..]);
                }
            }
        }
    }
}
