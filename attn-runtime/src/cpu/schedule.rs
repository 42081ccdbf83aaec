//! How a problem is cut into tasks.
//!
//! The rows of one KV head are its queries in order, each with all the query heads that share it, so that they share
//! every tile of K and V too. A task is a block of those rows, with all their keys or with one split of them.

use std::ops::Range;

use super::job::Job;
use super::loops::{BAND_ROWS, TILE_KEYS};
use crate::indices::Sequence;
use crate::plan::Problem;

/// Block heights. Lower ones copy K and V more often, and are for problems that would leave threads idle.
const BLOCK_ROWS: [usize; 4] = [16 * BAND_ROWS, 8 * BAND_ROWS, 4 * BAND_ROWS, 2 * BAND_ROWS];
/// The highest blocks are for head dims that sum to this at most, so that their rows stay in a 512 KB cache.
const NARROW_DIMS: usize = 128;
/// With this many tasks a thread, waiting for the last costs less than smaller blocks would.
const TASKS_PER_THREAD: usize = 6;
/// Keys are split until there are this many tasks. It ignores the thread count, so that results do too.
const SPLIT_TASKS: usize = 64;
/// A schedule that splits keys has fewer blocks than this.
pub const MAX_SPLIT_BLOCKS: usize = 2 * SPLIT_TASKS;
const MIN_SPLIT_KEYS: usize = 2 * TILE_KEYS;
/// A split also has this many keys for each row of its KV head, so that prefill keeps its higher blocks.
const MIN_SPLIT_KEYS_PER_ROW: usize = 4;
/// The multiply-adds that pay for waking a thread.
const WORK_PER_THREAD: usize = 1 << 18;

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// Whole bands.
    pub block_rows: usize,
    pub splits: usize,
    pub workers: usize,
    /// Of each KV head, in all sequences. In a ragged batch some have no rows.
    blocks: usize,
    kv_heads: usize,
}

/// Some rows of one KV head of one sequence.
#[derive(Clone, Debug)]
pub struct Block {
    pub batch: usize,
    pub sequence: Sequence,
    pub kv_head: usize,
    pub rows: Range<usize>,
    /// The query heads that share a KV head.
    pub group: usize,
}

impl Schedule {
    /// Products saturate, because a plan's inputs can be broadcast to sizes that no output could have.
    pub fn new(problem: &Problem, threads: usize) -> Self {
        let shape = &problem.shape;
        let (batch, kv_heads) = (shape.batch.max(1), shape.kv_heads);
        let rows = shape.q_len.saturating_mul(shape.q_heads / kv_heads).max(1);
        let (mean_rows, mean_keys) =
            if shape.is_ragged() { (rows.div_ceil(batch), shape.kv_len / batch) } else { (rows, shape.kv_len) };
        let with_blocks_of = |most: usize| {
            let even = rows.div_ceil(rows.div_ceil(most)).next_multiple_of(BAND_ROWS);
            let blocks =
                if shape.is_ragged() { rows / even + shape.batch } else { batch.saturating_mul(rows.div_ceil(even)) };
            Self { block_rows: even, splits: 1, workers: 1, blocks, kv_heads }
        };
        let [.., smallest] = BLOCK_ROWS.map(with_blocks_of);
        let heads = batch.saturating_mul(kv_heads);
        let dims = shape.qk_dim + shape.v_dim;
        let wanted = SPLIT_TASKS.div_ceil(heads.saturating_mul(mean_rows.div_ceil(smallest.block_rows)));
        let splits = wanted.min(mean_keys / MIN_SPLIT_KEYS.max(mean_rows.saturating_mul(MIN_SPLIT_KEYS_PER_ROW)));
        let schedule = if splits > 1 && !problem.return_probs {
            Self { splits, ..smallest }
        } else {
            let keeps_all_busy = |schedule: &Self| threads == 1 || schedule.tasks() >= TASKS_PER_THREAD * threads;
            let mut choices = BLOCK_ROWS.map(with_blocks_of).into_iter().skip(usize::from(dims > NARROW_DIMS));
            choices.find(keeps_all_busy).unwrap_or(smallest)
        };
        let work = [mean_rows, mean_keys.max(TILE_KEYS), dims].into_iter().fold(heads, usize::saturating_mul);
        Self { workers: threads.min(schedule.tasks()).min(work / WORK_PER_THREAD).max(1), ..schedule }
    }

    /// Task `n` is split `n % splits` of block `n / splits`.
    pub fn tasks(&self) -> usize {
        self.blocks.saturating_mul(self.kv_heads).saturating_mul(self.splits)
    }

    /// A block, unless it has no rows. Later queries come first: under a causal mask they take longest.
    pub fn block(&self, job: &Job<'_>, index: usize) -> Option<Block> {
        let shape = &job.problem.shape;
        let group = shape.q_heads / shape.kv_heads;
        let (kv_head, place) = (index / self.blocks, self.blocks - 1 - index % self.blocks);
        let (batch, block) = if shape.is_ragged() {
            // This leaves each sequence room for its blocks, and needs no table of running totals.
            let first_place = |batch: usize| job.sequence(batch).q_start * group / self.block_rows + batch;
            let batch = partition_point(1..shape.batch, |batch| first_place(batch) <= place) - 1;
            (batch, place - first_place(batch))
        } else {
            let per_sequence = self.blocks / shape.batch;
            (place / per_sequence, place % per_sequence)
        };
        let (sequence, first) = (job.sequence(batch), block * self.block_rows);
        let rows = first..(first + self.block_rows).min(sequence.q_len * group);
        (!rows.is_empty()).then_some(Block { batch, sequence, kv_head, rows, group })
    }

    /// One split's share of `keys`, cut between tiles. It may be empty.
    pub fn split(&self, keys: Range<usize>, split: usize) -> Range<usize> {
        let tiles = keys.start / TILE_KEYS..keys.end.div_ceil(TILE_KEYS);
        let share = tiles.len().div_ceil(self.splits) * TILE_KEYS;
        let start = tiles.start * TILE_KEYS + split * share;
        start.clamp(keys.start, keys.end)..(start + share).clamp(keys.start, keys.end)
    }
}

impl Block {
    /// A row's query head and its index in the sequence.
    pub fn query(&self, row: usize) -> (usize, usize) {
        (self.kv_head * self.group + row % self.group, row / self.group)
    }

    pub fn heads(&self) -> Range<usize> {
        self.kv_head * self.group..(self.kv_head + 1) * self.group
    }

    /// The queries that have a row here.
    pub fn queries(&self) -> Range<usize> {
        self.rows.start / self.group..self.rows.end.div_ceil(self.group)
    }

    /// Parts of at most `height` rows.
    pub fn bands(&self, height: usize) -> impl Iterator<Item = Self> {
        cut(self.rows.clone(), height).map(|rows| Self { rows, ..*self })
    }
}

/// `range`, cut at each multiple of `step`.
pub fn cut(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let pieces = if range.is_empty() { 0..0 } else { range.start / step..range.end.div_ceil(step) };
    pieces.map(move |piece| range.start.max(piece * step)..range.end.min((piece + 1) * step))
}

/// Bisects for the first number that fails `holds`. The one before the result, if it is in the range, was seen to hold.
pub fn partition_point(Range { mut start, mut end }: Range<usize>, mut holds: impl FnMut(usize) -> bool) -> usize {
    while start < end {
        let middle = start + (end - start) / 2;
        if holds(middle) { start = middle + 1 } else { end = middle }
    }
    start
}
