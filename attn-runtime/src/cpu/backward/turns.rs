//! The order in which blocks add to the gradients of their keys and values.
//!
//! The blocks of one KV head of one sequence are a *chain*. A block adds to a tile only once every earlier block of its
//! chain has passed that, so every sum has one order, whatever the threads do. Blocks are started in order and never
//! wait for a later one, so the earliest that is running can always go on.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::BLOCK_ROWS;
use crate::cpu::block::Block;
use crate::cpu::job::{Job, all_rows};
use crate::cpu::scratch::Arena;
use crate::shape::Shape;

/// The progress of a block that has ended.
const DONE: usize = usize::MAX;
/// How often a waiting thread looks before it gives its core away.
const SPINS: usize = 1000;

#[derive(Default)]
struct Chain {
    started: AtomicUsize,
    finished: AtomicUsize,
}

pub struct Turns<'a> {
    chains: &'a [Chain],
    /// For each block, the key before which it has nothing more to add. There are gaps between chains.
    progress: &'a [AtomicUsize],
}

/// A block that has been started.
pub struct Turn<'a> {
    pub block: Block,
    pub is_first: bool,
    chain: &'a Chain,
    blocks: usize,
    /// The earlier blocks that may still be running.
    earlier: &'a [AtomicUsize],
    own: &'a AtomicUsize,
}

impl<'a> Turns<'a> {
    pub fn new(arena: &mut Arena<'a>, shape: &Shape) -> Self {
        let chains = shape.batch.saturating_mul(shape.kv_heads);
        Self {
            chains: arena.take_with(chains, |_| Chain::default()),
            progress: arena.take_with((all_rows(shape) / BLOCK_ROWS).saturating_add(chains), |_| DONE.into()),
        }
    }

    /// Returns the number of blocks.
    pub fn reset(&self, job: &Job<'_>) -> usize {
        let blocks = (0..self.chains.len()).flat_map(|chain| &self.progress[places(job, chain).1]);
        blocks.map(|progress| progress.store(0, Ordering::Relaxed)).count()
    }

    pub fn chains(&self) -> usize {
        self.chains.len()
    }

    /// Starts a chain's next block, unless all have been. Later queries come first, since they tend to take longest.
    ///
    /// With `after_all`, it also takes its turn after earlier chains, whose blocks must all have been started.
    pub fn start(&self, job: &Job<'_>, index: usize, after_all: bool) -> Option<Turn<'a>> {
        let (chain, (whole, places)) = (&self.chains[index], places(job, index));
        let number = Some(chain.started.fetch_add(1, Ordering::Relaxed)).filter(|&number| number < places.len())?;
        let (first, own) = ((places.len() - 1 - number) * BLOCK_ROWS, places.start + number);
        Some(Turn {
            block: Block { rows: first..whole.rows.end.min(first + BLOCK_ROWS), ..whole },
            is_first: number == 0,
            chain,
            blocks: places.len(),
            earlier: &self.progress[if after_all { 0 } else { places.start }..own],
            own: &self.progress[own],
        })
    }
}

/// A chain's rows, and its blocks' places. Without queries it has one block, which writes its zeros.
fn places(job: &Job<'_>, chain: usize) -> (Block, std::ops::Range<usize>) {
    let kv_heads = job.problem.shape.kv_heads;
    let whole = Block::whole(job, chain / kv_heads, chain % kv_heads);
    let first = job.first_row(whole.batch, whole.kv_head) / BLOCK_ROWS + chain;
    let blocks = whole.rows.len().div_ceil(BLOCK_ROWS).max(1);
    (whole, first..first + blocks)
}

impl Turn<'_> {
    /// Waits until no earlier block has anything to add to the keys before `end`.
    pub fn wait(&mut self, end: usize) {
        let ended = self.earlier.iter().take_while(|progress| progress.load(Ordering::Acquire) == DONE).count();
        self.earlier = &self.earlier[ended..];
        for progress in self.earlier {
            for looks in (0..).take_while(|_: &usize| progress.load(Ordering::Acquire) < end) {
                if looks < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
            }
        }
    }

    /// Tells later blocks that this one has nothing more to add to the keys before `end`.
    pub fn pass(&self, end: usize) {
        self.own.store(end, Ordering::Release);
    }

    /// Whether it is the last of its chain to end.
    pub fn end(self) -> bool {
        self.chain.finished.fetch_add(1, Ordering::AcqRel) + 1 == self.blocks
    }
}

impl Drop for Turn<'_> {
    /// Also after a panic, which would otherwise leave the other threads waiting.
    fn drop(&mut self) {
        self.pass(DONE);
    }
}
