//! The tiled forward pass.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use attn_spec::PvAccum;

use super::block::Block;
use super::dropout::Dropout;
use super::job::Job;
use super::kernel::Kernel;
use super::loops::{BAND_ROWS, SCORE_STRIDE};
use super::mass::Mass;
use super::product::{Method, Mixer};
use super::quant::Store;
use super::schedule::{self, Entry, MAX_SPREAD, Schedule, Spread, Task};
use super::scorer::{Context, Scorer, Visit};
use super::scratch::{Arena, slice_at};
use super::state::State;
use super::team::{Queue, Team};
use super::visibility::{Span, Visibility};
use super::{epilogue, softmax};
use crate::plan::Problem;

/// Of one worker's buffers, and of the whole workspace.
pub fn bytes(kernel: &Kernel, problem: &Problem) -> [usize; 2] {
    let worker = Arena::measure(|arena| Worker::new(arena, kernel, problem));
    [worker, Arena::measure(|arena| Shared::new(arena, kernel, problem, worker))]
}

/// # Safety
/// `kernel` must have been selected on this machine for the job's problem, and the job have its workspace.
pub unsafe fn run(kernel: &Kernel, job: &Job<'_>, team: Team) {
    let Job { problem, call, .. } = *job;
    // SAFETY: this function's own conditions. Each queue gives a number to one thread only, and a step ends before the
    // next begins.
    unsafe {
        let (memory, entries, cells) =
            Shared::new(&mut Arena::at(call.workspace), kernel, problem, kernel.worker_bytes);
        let context = Context {
            kernel,
            job,
            visibility: Visibility::new(kernel.isa, job, kernel.rule.as_ref(), cells),
            store: memory.store,
        };
        let schedule = Schedule::new(job, &kernel.limits, entries);
        let step = |tasks: usize, most_workers: usize, perform: &(dyn Fn(&mut Worker<'_>, usize) + Sync)| {
            let (workers, tasks) = (tasks.min(most_workers), Queue::new(tasks));
            let seats = Queue::new(workers);
            team.run(workers, &|| {
                let Some(seat) = seats.take() else { return };
                let _entered = kernel.isa.enter();
                let mut worker =
                    Worker::new(&mut Arena::at(memory.workers + seat * kernel.worker_bytes), kernel, problem);
                std::iter::from_fn(|| tasks.take()).for_each(|task| perform(&mut worker, task));
            });
        };

        if memory.store.is_some() {
            let (kv_heads, heads) = (problem.shape.kv_heads, problem.shape.batch * problem.shape.kv_heads);
            let visit = |head: usize| Visit::new(&context, Block::whole(job, head / kv_heads, head % kv_heads));
            step(heads, schedule.workers, &|worker, head| {
                worker.scorer.quantiser.iter_mut().for_each(|quantiser| quantiser.survey(&visit(head)));
            });
            let parts = schedule.workers;
            step(heads * parts, schedule.workers, &|worker, task| {
                let visit = visit(task / parts);
                worker.scorer.encode_keys(&visit, schedule::share(&visit.cache.live, parts, task % parts));
            });
        }
        let finished = [const { AtomicUsize::new(0) }; MAX_SPREAD];
        step(schedule.tasks, schedule.workers, &|worker, task| {
            worker.perform(&context, schedule.task(task), &memory, &finished);
        });
        if let Some(mass) = &memory.mass {
            step(mass.tasks(job), kernel.limits.workers, &|worker, task| {
                mass.sum(&context, task, &mut worker.scorer, worker.scores);
            });
        }
    }
}

/// The addresses of the workspace's parts that workers divide.
struct Shared {
    workers: usize,
    spread_states: usize,
    store: Option<Store>,
    mass: Option<Mass>,
}

impl Shared {
    /// With the memory of the schedule and of the block map.
    fn new<'a>(
        arena: &mut Arena<'a>,
        kernel: &Kernel,
        problem: &Problem,
        worker_bytes: usize,
    ) -> (Self, &'a mut [Entry], &'a mut [AtomicU8]) {
        let shared = Self {
            workers: arena.reserve::<u8>(kernel.limits.workers * worker_bytes),
            spread_states: arena.reserve::<f32>(kernel.limits.spread_floats),
            store: Store::new(arena, kernel, problem),
            mass: Mass::new(arena, problem),
        };
        (shared, Schedule::entries(arena, problem), kernel.needs.map(arena))
    }
}

/// One thread's buffers. Its unsafe methods have the conditions of a [`Scorer`]'s.
struct Worker<'a> {
    scorer: Scorer<'a>,
    mixer: Mixer<'a>,
    dropout: Option<Dropout<'a>>,
    scores: &'a mut [f32],
    /// Of a block, and of one of its splits.
    states: [&'a mut [f32]; 2],
}

impl<'a> Worker<'a> {
    fn new(arena: &mut Arena<'a>, kernel: &Kernel, problem: &Problem) -> Self {
        let mut mixer = Mixer::new(arena, Method::Packed(kernel.loops.packed[1]), problem.shape.v_dim);
        mixer.carries = problem.key.quant.map_or(mixer.carries, |quant| quant.pv_accum == PvAccum::Single);
        let state = State::floats(kernel.limits.block_rows, problem.shape.v_dim);
        Self {
            scorer: Scorer::new(arena, kernel, problem),
            mixer,
            dropout: Dropout::new(arena, kernel, problem),
            scores: arena.take(BAND_ROWS * SCORE_STRIDE),
            states: [arena.take(state), arena.take(state)],
        }
    }

    /// `finished` counts each spread block's splits that are done. This must be the task's only call.
    unsafe fn perform(&mut self, context: &Context<'_>, task: Task, memory: &Shared, finished: &[AtomicUsize]) {
        let (Context { kernel, job, .. }, Task { block, splits, spread }) = (context, task);
        let (rows, channels) = (block.rows.len(), job.problem.shape.v_dim);
        let [own, spare] = std::mem::take(&mut self.states);
        // SAFETY: the survey is over. A split's state is its task's until that is counted as finished, and then the last
        // finisher's. So are the block's outputs.
        unsafe {
            let visit = Visit::new(context, block);
            let mut state = State::over(own, rows, channels);
            self.scorer.start(&visit);
            self.mixer.method = visit.methods()[1];
            self.dropout.iter_mut().for_each(|dropout| dropout.start(job, &visit.block));
            let is_complete = if let Some(Spread { split, block, states: [first, floats] }) = spread {
                let at = |split: usize| memory.spread_states + (first + split * floats) * size_of::<f32>();
                let state_of = |split| State::over(slice_at(at(split), floats), rows, channels);
                self.gather(&visit, splits, split, &mut state_of(split));
                let is_last = finished[block].fetch_add(1, Ordering::AcqRel) + 1 == splits;
                if is_last {
                    state.clear(1);
                    (0..splits).for_each(|split| state.merge(&mut state_of(split)));
                }
                is_last
            } else if splits > 1 {
                let mut part = State::over(spare, rows, channels);
                state.clear(1);
                for split in 0..splits {
                    self.gather(&visit, splits, split, &mut part);
                    state.merge(&mut part);
                }
                true
            } else {
                self.gather(&visit, 1, 0, &mut state);
                true
            };
            if is_complete {
                memory.mass.iter().for_each(|mass| mass.keep(job, &visit.block, &state));
                self.scorer.quantiser.iter().for_each(|quantiser| quantiser.restore(&visit, &mut state));
                let factor = visit.cache.scales[1] * job.problem.dropout.map_or(1.0, |rate| rate.boost);
                epilogue::finish(kernel.isa, job, &visit.block, &mut state, factor);
            }
        }
        self.states = [own, spare];
    }

    /// Computes a block's state over one split of its keys.
    unsafe fn gather(&mut self, visit: &Visit<'_>, splits: usize, split: usize, state: &mut State<'_>) {
        let (kernel, block) = (visit.context.kernel, &visit.block);
        let mut span = self.scorer.keys_of(visit, block);
        if splits > 1 {
            // The cuts follow the whole sequence, so that the height of blocks changes no bit.
            let whole = Block { rows: 0..block.sequence.q_len * block.group, ..*block };
            let all = if whole.rows == block.rows { span.clone() } else { self.scorer.keys_of(visit, &whole) };
            let share = schedule::share(&all.keys, splits, split);
            span.keys = share.start.max(span.keys.start)..share.end.min(span.keys.end);
        }
        // SAFETY: the type's conditions.
        unsafe {
            self.sweep(visit, span.clone(), split == 0, false, state);
            // A hidden key's value may be anything, and 0 times NaN is NaN. That is rare, so it is looked for after.
            if (span.is_masked() || kernel.score.is_some()) && !state.is_finite(kernel.isa) {
                self.sweep(visit, span, split == 0, true, state);
            }
        }
    }

    /// The main loop.
    unsafe fn sweep(
        &mut self,
        visit: &Visit<'_>,
        mut left: Span,
        with_sinks: bool,
        guarded: bool,
        state: &mut State<'_>,
    ) {
        let (Self { scorer, mixer, dropout, scores, .. }, block) = (self, &visit.block);
        let Context { kernel, job, .. } = visit.context;
        // SAFETY: the type's conditions. Spans start at a whole step, and a row's weights are one task's to write.
        unsafe {
            state.clear(scorer.band_rows());
            for (index, row) in block.rows.clone().enumerate() {
                if with_sinks && job.call.sinks.is_some() {
                    state.add_sink(index, job.sink(block.query(row).0));
                }
                epilogue::probs(job, block, row).into_iter().for_each(|probs| probs.fill(f32::NEG_INFINITY));
            }
            while let Some(tile) = scorer.next_tile(visit, &mut left) {
                tile.locate(&visit.cache, (&job.call.v, job.problem.shape.v_dim), &mut mixer.source);
                scorer.quantiser.iter_mut().for_each(|quantiser| quantiser.round_values(visit, &mut mixer.source));
                mixer.load(guarded);
                dropout.iter_mut().for_each(|dropout| dropout.load_tile(job, block, tile.span.keys.start));
                for (rows, band) in block.bands(scorer.band_rows()) {
                    let Some(seen) = scorer.narrow(visit, &band, &tile) else { continue };
                    let keys = tile.within(&seen);

                    scorer.multiply(visit, &band, &tile, &seen, scores);
                    scorer.finish(visit, &band, &tile, &seen, scores);
                    for (row, scores) in band.rows.clone().zip(scores.chunks(SCORE_STRIDE)) {
                        let Some(probs) = epilogue::probs(job, block, row) else { break };
                        probs[seen.keys.clone()].copy_from_slice(&scores[..keys.len()]);
                    }
                    let (maxima, sums) = (&mut state.maxima[rows.clone()], &mut state.sums[rows.clone()]);
                    let rescale = softmax::weigh(kernel.isa, scores, keys.len(), maxima, sums, kernel.is_coarse);
                    dropout.iter().for_each(|dropout| dropout.apply(&rows, &keys, scores));
                    scorer
                        .quantiser
                        .iter()
                        .for_each(|quantiser| quantiser.round_weights(rows.len(), keys.len(), scores));
                    mixer.mix(rows.len(), &keys, scores, &rescale, &mut state.totals[rows.start * state.stride..]);
                }
            }
        }
    }
}
