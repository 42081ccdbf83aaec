//! What the steps' CUDA kernels and their launcher agree on. They are all in one module.

use super::{Array, Work};
use crate::DType;

/// The module's name, for people and for file names.
pub const MODULE: &str = "steps";
/// Threads of a block, where each thread has its own piece of work.
pub const THREADS: u32 = 128;
/// Threads of a block that takes a whole head of a sequence.
pub const HEAD_THREADS: u32 = 512;
/// Threads that merge one row.
pub const MERGE_LANES: u32 = 16;
/// Pairs of rows that a thread block projects.
pub const PROJECT_PAIRS: u32 = 4;
/// Its threads that multiply. They take 4096 INT4 weights of a row in one round.
pub const PROJECT_THREADS: u32 = 128;
/// Elements that a thread moves at once, where dims and addresses allow it.
const RUN: u32 = 8;
/// The same in bytes, for moves that don't convert.
const BYTE_RUN: u32 = 16;

/// A kernel of the module. A number is how many elements a thread moves at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each runs the step of the same name")]
pub enum Entry {
    Append(u32),
    ProjectInt4(DType),
    ProjectE5m2(DType),
    Restore(u32),
    Locate,
    PageTable,
    Merge(u32),
    SelectKeys,
    Compact(u32),
    AdvanceRng,
}

impl Entry {
    /// Every kernel.
    pub fn all() -> impl Iterator<Item = Self> {
        let runs = [Self::Append, Self::Restore, Self::Merge].into_iter().flat_map(|entry| [1, RUN].map(entry));
        let projections = [Self::ProjectInt4, Self::ProjectE5m2].into_iter();
        let projections = projections.flat_map(|entry| [DType::F32, DType::F16, DType::Bf16].map(entry));
        let others = [Self::Locate, Self::PageTable, Self::SelectKeys, Self::AdvanceRng];
        runs.chain(projections).chain([1, BYTE_RUN].map(Self::Compact)).chain(others)
    }

    /// The kernel for some work, and its number of thread blocks.
    pub fn of(work: &Work) -> (Self, u128) {
        let count = |counts: &[i32]| counts.iter().map(|&count| count as u128).product::<u128>();
        let blocks = |threads: u128| threads.div_ceil(THREADS.into());
        // The pieces of a token, when each has this many pairs of one head.
        let pieces = |pairs: u32, heads: [(i32, &Array); 3]| -> u128 {
            heads.map(|(heads, array)| count(&[heads]) * count(&[array.dim]).div_ceil((2 * pairs).into())).iter().sum()
        };
        match work {
            Work::Append(step) => {
                let (cache, rope) = (&step.cache, &step.rope);
                let run = run_of(&[step.q, step.q_out, step.k, step.v, cache.k, cache.v, rope.cos, rope.sin]);
                let heads = [(step.q_heads, &step.q), (step.kv_heads, &step.k), (step.kv_heads, &step.v)];
                (Self::Append(run), count(&[step.tokens]) * blocks(pieces(run, heads)))
            }
            Work::Project(step) => {
                let entry = if step.block == 0 { Self::ProjectE5m2 } else { Self::ProjectInt4 };
                let heads =
                    [(step.q_heads, &step.q_out), (step.kv_heads, &step.cache.k), (step.kv_heads, &step.cache.v)];
                (entry(step.hidden.dtype()), count(&[step.tokens]) * pieces(PROJECT_PAIRS, heads))
            }
            Work::Restore(step) => {
                let run = run_of(&[step.cache, step.out]);
                (Self::Restore(run), blocks(count(&[step.tokens, step.heads, step.out.dim / run as i32])))
            }
            Work::Locate(step) => (Self::Locate, blocks(count(&[step.tokens.max(step.batch + 1)]))),
            Work::PageTable(step) => (Self::PageTable, blocks(count(&[step.batch, step.out.dim]))),
            Work::Merge(step) => {
                let run = run_of(&[step.first.out, step.second.out, step.merged.out]);
                (Self::Merge(run), blocks(count(&[step.batch, step.rows, step.heads, MERGE_LANES as i32])))
            }
            Work::SelectKeys(step) => (Self::SelectKeys, count(&[step.batch, step.heads])),
            Work::Compact(step) => {
                let bytes = |array: &Array| array.dim as usize * array.dtype().size();
                let fits = |array: &Array| {
                    array.is_aligned(BYTE_RUN as usize) && bytes(array).is_multiple_of(BYTE_RUN as usize)
                };
                (
                    Self::Compact(if fits(&step.k) && fits(&step.v) { BYTE_RUN } else { 1 }),
                    count(&[2, step.batch, step.heads]),
                )
            }
            Work::AdvanceRng(_) => (Self::AdvanceRng, 1),
        }
    }

    /// Its name in the module.
    pub fn symbol(self) -> String {
        match self {
            Self::Append(run) => format!("append_by_{run}"),
            Self::ProjectInt4(dtype) => format!("project_int4_{dtype}"),
            Self::ProjectE5m2(dtype) => format!("project_e5m2_{dtype}"),
            Self::Restore(run) => format!("restore_by_{run}"),
            Self::Locate => "locate_tokens".to_owned(),
            Self::PageTable => "fill_page_table".to_owned(),
            Self::Merge(run) => format!("merge_by_{run}"),
            Self::SelectKeys => "select_kept_keys".to_owned(),
            Self::Compact(run) => format!("compact_by_{run}"),
            Self::AdvanceRng => "advance_rng_offset".to_owned(),
        }
    }

    /// Whether it starts while the kernel before it runs, and fetches its weights into L2 meanwhile.
    ///
    /// On an H200 that saves E5M2 1.4 us after a kernel that admits it early, and costs nothing after one that doesn't.
    /// INT4 would lose 1 us there.
    pub fn starts_early(self) -> bool {
        matches!(self, Self::ProjectE5m2(_))
    }

    /// Threads of a block. A projection's has one more warp, which finishes its rows.
    pub fn threads(self) -> u32 {
        match self {
            Self::ProjectInt4(_) | Self::ProjectE5m2(_) => PROJECT_THREADS + 32,
            Self::SelectKeys | Self::Compact(_) => HEAD_THREADS,
            Self::AdvanceRng => 1,
            _ => THREADS,
        }
    }
}

fn run_of(arrays: &[Array]) -> u32 {
    let fits = |array: &Array| {
        array.dim.cast_unsigned().is_multiple_of(RUN) && array.is_aligned((RUN as usize * array.dtype().size()).min(16))
    };
    if arrays.iter().all(fits) { RUN } else { 1 }
}
