//! How a forward pass is cut into tasks. A plan sets the limits, and each run follows its own lengths.
//!
//! A task is a block of rows with all their keys, or with one split of them. Of all that is chosen here, only the number
//! of a sequence's splits changes its bits. The height of blocks doesn't, nor whether splits are tasks of their own.

use std::ops::Range;

use attn_spec::PvAccum;

use super::block::Block;
use super::job::{Job, all_rows};
use super::loops::{BAND_ROWS, TILE_KEYS};
use super::scratch::Arena;
use super::state::State;
use crate::plan::Problem;

/// Block heights. Lower ones copy K and V more often, and are for problems that would leave threads idle.
const BLOCK_ROWS: [usize; 4] = [16 * BAND_ROWS, 8 * BAND_ROWS, 4 * BAND_ROWS, LOWEST];
const LOWEST: usize = 2 * BAND_ROWS;
/// The highest blocks are for head dims that sum to this at most, so that their rows stay in a 512 KB cache.
const NARROW_DIMS: usize = 128;
/// The same where the products are in AMX's tiles, whose cores have 2 MB.
const NARROW_DIMS_IN_TILES: usize = 512;
/// With this many tasks a thread, waiting for the last costs less than smaller blocks would.
const TASKS_PER_THREAD: usize = 6;
/// The same for tiles, beside whose products the copies of K and V weigh more.
const TASKS_PER_THREAD_IN_TILES: usize = 3;
/// Keys are split until there are this many tasks. It ignores the thread count, so that results do too.
const SPLIT_TASKS: usize = 64;
/// The most blocks whose splits are tasks, and the most of the lowest blocks' states that those tasks leave.
pub const MAX_SPREAD: usize = 3 * SPLIT_TASKS;
const MIN_SPLIT_KEYS: usize = 2 * TILE_KEYS;
/// A split also has this many keys for each row that shares it, so that prefill keeps its higher blocks.
const MIN_SPLIT_KEYS_PER_ROW: usize = 4;
/// The multiply-adds that pay for waking a thread.
const WORK_PER_THREAD: f64 = (1 << 18) as f64;

/// What a plan reserves memory for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// Whole bands.
    pub block_rows: usize,
    pub workers: usize,
    pub tasks_per_thread: usize,
    /// The states of splits that are tasks.
    pub spread_floats: usize,
}

impl Limits {
    pub fn new(problem: &Problem, threads: usize, in_tiles: bool) -> Self {
        let shape = &problem.shape;
        let rows = shape.group().saturating_mul(if shape.top_k.is_some() { 1 } else { shape.q_len }).max(1);
        let keys = shape.top_k.map_or(shape.kv_len, |top_k| top_k * problem.index_block);
        // Codes take less of the cache than floats.
        let dims = shape.v_dim + if problem.key.quant.is_some() { shape.qk_dim / 2 } else { shape.qk_dim };
        let is_narrow = dims <= if in_tiles { NARROW_DIMS_IN_TILES } else { NARROW_DIMS };
        let workers = workers(problem, threads, all_rows(shape) as f64 * keys.max(TILE_KEYS) as f64);
        let fewest_rows = if shape.is_ragged() { shape.group() } else { rows };
        let splits = if workers > 1 { most_splits(problem, fewest_rows, keys) } else { 1 };
        let states = if splits > 1 { all_rows(shape).saturating_mul(splits).min(MAX_SPREAD) } else { 0 };
        Self {
            block_rows: BLOCK_ROWS[usize::from(!is_narrow)].min(rows.min(BLOCK_ROWS[0]).next_multiple_of(BAND_ROWS)),
            workers,
            tasks_per_thread: if in_tiles { TASKS_PER_THREAD_IN_TILES } else { TASKS_PER_THREAD },
            spread_floats: states * State::floats(rows.min(LOWEST), shape.v_dim),
        }
    }
}

/// The threads that this many scores keep busy.
pub fn workers(problem: &Problem, threads: usize, scores: f64) -> usize {
    let work = scores * (problem.shape.qk_dim + problem.shape.v_dim) as f64;
    threads.min((work / WORK_PER_THREAD) as usize).max(1)
}

fn most_splits(problem: &Problem, rows: usize, keys: usize) -> usize {
    let is_one_sum = problem.key.quant.is_some_and(|quant| quant.pv_accum == PvAccum::Single);
    let fewest_keys = MIN_SPLIT_KEYS.max(rows.saturating_mul(MIN_SPLIT_KEYS_PER_ROW));
    if problem.return_probs || is_one_sum { 1 } else { (keys / fewest_keys).max(1) }
}

/// One sequence's part of a run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    batch: usize,
    /// Of one KV head: the sets of rows that read the same keys, and the rows in each.
    sets: usize,
    sharers: usize,
    keys: usize,
    splits: usize,
    first_task: usize,
    /// If each split is a task: the number of the first block among all such, and where the first state is.
    spread: Option<[usize; 2]>,
}

impl Entry {
    fn new(job: &Job<'_>, batch: usize) -> Self {
        let (problem, sequence, group) = (job.problem, job.sequence(batch), job.problem.shape.group());
        let (sets, sharers, keys) = if problem.key.storage.sparse {
            // Padding is left out, so that the lists' width changes no bit.
            let rows = sequence.q_start..sequence.q_start + sequence.q_len;
            let lists_of =
                |row| (0..problem.shape.kv_heads).filter_map(move |head| job.indices.selected(batch, head, row));
            let last = rows.flat_map(lists_of).filter_map(|list| list.iter().rposition(|&index| index >= 0)).max();
            (sequence.q_len, group, last.map_or(0, |last| (last + 1) * problem.index_block))
        } else {
            (sequence.q_len.min(1), (sequence.q_len * group).max(1), sequence.live_keys(problem).len())
        };
        Self { batch, sets, sharers, keys, splits: 1, ..Self::default() }
    }

    /// Of one KV head.
    fn blocks(&self, most_rows: usize) -> usize {
        self.sets * self.sharers.div_ceil(most_rows)
    }

    /// Equal heights, in whole bands unless one block has all the rows.
    fn height(&self, most_rows: usize) -> usize {
        self.sharers.div_ceil(self.sharers.div_ceil(most_rows)).next_multiple_of(BAND_ROWS).min(self.sharers)
    }

    /// Of so many rows.
    fn scores(&self, rows: usize) -> f64 {
        rows as f64 * self.keys.max(TILE_KEYS) as f64
    }
}

/// One run's tasks, the longest first.
pub struct Schedule<'a> {
    job: &'a Job<'a>,
    entries: &'a [Entry],
    most_rows: usize,
    pub tasks: usize,
    pub workers: usize,
}

/// What one worker does at a time.
pub struct Task {
    pub block: Block,
    /// Of the block's keys.
    pub splits: usize,
    /// Unless the task takes them all.
    pub spread: Option<Spread>,
}

/// One split of a block.
pub struct Spread {
    pub split: usize,
    /// Among the blocks that are spread.
    pub block: usize,
    /// Where the first split's state is, and the floats from one to the next.
    pub states: [usize; 2],
}

impl<'a> Schedule<'a> {
    /// The memory for [`new`](Self::new).
    pub fn entries(arena: &mut Arena<'a>, problem: &Problem) -> &'a mut [Entry] {
        arena.take_with(problem.shape.batch, |_| Entry::default())
    }

    pub fn new(job: &'a Job<'a>, limits: &Limits, entries: &'a mut [Entry]) -> Self {
        let (problem, kv_heads) = (job.problem, job.problem.shape.kv_heads);
        entries.iter_mut().enumerate().for_each(|(batch, entry)| *entry = Entry::new(job, batch));
        let scores_of = |entry: &Entry| entry.scores(kv_heads * entry.sets * entry.sharers);
        let total: f64 = entries.iter().map(scores_of).sum();
        for entry in entries.iter_mut().filter(|entry| entry.sets > 0) {
            let share = if problem.invariant { 1.0 } else { scores_of(entry) / total };
            let wanted = (share * SPLIT_TASKS as f64 / (kv_heads * entry.blocks(LOWEST)) as f64).ceil() as usize;
            entry.splits = wanted.clamp(1, most_splits(problem, entry.sharers, entry.keys));
        }

        let workers = workers(problem, limits.workers, total);
        let keeps_all_busy = |&rows: &usize| {
            let tasks = entries.iter().map(|entry| kv_heads * entry.blocks(rows) * entry.splits);
            workers == 1 || tasks.sum::<usize>() >= limits.tasks_per_thread * workers
        };
        let heights = BLOCK_ROWS.map(|rows| rows.min(limits.block_rows));
        let most_rows = heights.into_iter().find(keeps_all_busy).unwrap_or(LOWEST.min(limits.block_rows));
        let block_scores = |entry: &Entry| entry.scores(entry.sharers.min(most_rows));
        entries.sort_unstable_by(|a, b| block_scores(b).total_cmp(&block_scores(a)).then(a.batch.cmp(&b.batch)));

        let (mut tasks, mut spread) = (0, [0, 0]);
        for entry in &mut *entries {
            let blocks = kv_heads * entry.blocks(most_rows);
            if entry.splits > 1 && block_scores(entry) * (TASKS_PER_THREAD * workers) as f64 > total && workers > 1 {
                let floats = blocks * entry.splits * State::floats(entry.height(most_rows), problem.shape.v_dim);
                let after = [spread[0] + blocks, spread[1] + floats];
                let fits = after[0] <= MAX_SPREAD && after[1] <= limits.spread_floats;
                entry.spread = fits.then(|| std::mem::replace(&mut spread, after));
            }
            entry.first_task = tasks;
            tasks += blocks * if entry.spread.is_some() { entry.splits } else { 1 };
        }
        Self { job, entries, most_rows, tasks, workers: workers.min(tasks) }
    }

    /// Later queries come first: under a causal mask they take longest. KV heads go one after another, so that their keys
    /// stay in the caches, or a few at a time if one has too few blocks to end evenly.
    pub fn task(&self, index: usize) -> Task {
        let entry = &self.entries[self.entries.partition_point(|entry| entry.first_task <= index) - 1];
        let each = if entry.spread.is_some() { entry.splits } else { 1 };
        let (number, split) = ((index - entry.first_task) / each, (index - entry.first_task) % each);
        let (blocks, height) = (entry.blocks(self.most_rows), entry.height(self.most_rows));
        let together = (self.workers * TASKS_PER_THREAD).div_ceil(blocks * each);
        let (first_head, within) = (number / (together * blocks) * together, number % (together * blocks));
        let heads = together.min(self.job.problem.shape.kv_heads - first_head);
        let (place, per_set) = (blocks - 1 - within / heads, blocks / entry.sets);
        let (set, first) = (place / per_set * entry.sharers, place % per_set * height);
        let block = Block {
            rows: set + first..set + entry.sharers.min(first + height),
            listed: self.job.problem.key.storage.sparse.then_some(entry.keys),
            ..Block::whole(self.job, entry.batch, first_head + within % heads)
        };
        let spread = entry.spread.map(|[first_block, first_state]| {
            let floats = State::floats(height, self.job.problem.shape.v_dim);
            Spread { split, block: first_block + number, states: [first_state + number * each * floats, floats] }
        });
        Task { block, splits: entry.splits, spread }
    }
}

/// One split's share of `keys`, cut between tiles. It may be empty.
pub fn share(keys: &Range<usize>, splits: usize, split: usize) -> Range<usize> {
    let tiles = keys.start / TILE_KEYS..keys.end.div_ceil(TILE_KEYS);
    let each = tiles.len().div_ceil(splits) * TILE_KEYS;
    let start = tiles.start * TILE_KEYS + split * each;
    start..start + each
}
