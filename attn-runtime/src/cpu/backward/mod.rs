//! The tiled backward pass.
//!
//! A task takes a block of rows through its keys as the forward pass does, and finds each tile's weights again from the
//! LSE. It has dQ to itself, and adds to dK and dV [in its turn](turns).

mod tile;
mod turns;
mod worker;

use std::sync::atomic::AtomicU8;

use self::turns::Turns;
use self::worker::Worker;
use super::job::{Job, all_rows, in_all_sequences};
use super::kernel::Kernel;
use super::loops::{BAND_ROWS, TILE_KEYS};
use super::schedule::{self, Limits};
use super::scorer::Context;
use super::scratch::Arena;
use super::team::{Queue, Team};
use super::visibility::Visibility;
use crate::backward::GradientCall;
use crate::plan::Problem;

/// The whole bands in a tile's depth: a block's rows take the place of keys in the products for dK and dV.
pub const BLOCK_ROWS: usize = TILE_KEYS / BAND_ROWS * BAND_ROWS;

pub fn limits(problem: &Problem, threads: usize) -> Limits {
    let scores = all_rows(&problem.shape) as f64 * problem.shape.kv_len as f64;
    Limits { block_rows: BLOCK_ROWS, workers: schedule::workers(problem, threads, scores), ..Limits::default() }
}

/// Of one worker's buffers, and of the whole workspace.
pub fn bytes(kernel: &Kernel, problem: &Problem) -> [usize; 2] {
    let worker = Arena::measure(|arena| Worker::new(arena, kernel, problem));
    [worker, Arena::measure(|arena| Shared::new(arena, kernel, problem, worker))]
}

struct Shared<'a> {
    workers: usize,
    /// The address of dK and dV in `f32`s, side by side for each key of each chain.
    sums: usize,
    turns: Turns<'a>,
    cells: &'a mut [AtomicU8],
}

impl<'a> Shared<'a> {
    fn new(arena: &mut Arena<'a>, kernel: &Kernel, problem: &Problem, worker_bytes: usize) -> Self {
        let shape = &problem.shape;
        let keys = in_all_sequences(shape, shape.kv_len).saturating_mul(shape.kv_heads);
        Self {
            workers: arena.reserve::<u8>(kernel.limits.workers * worker_bytes),
            sums: arena.reserve::<f32>(keys.saturating_mul(shape.qk_dim + shape.v_dim)),
            turns: Turns::new(arena, shape),
            cells: kernel.needs.map(arena),
        }
    }
}

/// # Safety
/// `kernel` must have been selected on this machine for the job's problem, and the job have its workspace.
pub unsafe fn run(kernel: &Kernel, job: &Job<'_>, gradients: &GradientCall, team: Team) {
    let (problem, call, shape) = (job.problem, job.call, &job.problem.shape);
    let mask = gradients.mask.map(|(_, dims)| dims);
    // Chains that share elements of the mask's gradient take turns too. Turns go by key, so keys can't share any.
    let chains_share = mask.is_some_and(|dims| dims[0] < shape.batch || dims[1] < shape.q_heads);
    let keys_share = mask.is_some_and(|dims| dims[3] == 1);
    // SAFETY: this function's own conditions. A seat and a block each go to one thread.
    unsafe {
        let Shared { workers, sums, turns, cells } =
            Shared::new(&mut Arena::at(call.workspace), kernel, problem, kernel.worker_bytes);
        let context = Context {
            kernel,
            job,
            visibility: Visibility::new(kernel.isa, job, kernel.rule.as_ref(), cells),
            store: None,
        };
        let threads = turns.reset(job).min(if keys_share { 1 } else { kernel.limits.workers });
        let (chains, seats) = (turns.chains(), Queue::new(threads));
        let unclaimed = Queue::new(if chains_share { 0 } else { chains });
        team.run(threads, &|| {
            let Some(seat) = seats.take() else { return };
            let _entered = kernel.isa.enter();
            let mut worker = Worker::new(&mut Arena::at(workers + seat * kernel.worker_bytes), kernel, problem);
            // A thread has chains of its own while there are any, so that it seldom waits, and then helps with all.
            let first = if chains_share { 0 } else { seat * chains / threads };
            for chain in std::iter::from_fn(|| unclaimed.take()).chain(first..chains).chain(0..first) {
                while let Some(turn) = turns.start(job, chain, chains_share) {
                    worker.perform(&context, gradients, turn, sums);
                }
            }
        });
    }
}
