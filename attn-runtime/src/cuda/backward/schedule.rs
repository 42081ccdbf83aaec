//! How the work is cut and ordered, and what the workspace holds.

use attn_spec::cuda::backward::{ADDERS, Backward, MaskGradient, record_bytes};
use attn_spec::cuda::{Family, Launch, PANEL, Strided};

use crate::Result;
use crate::call::Call;
use crate::cuda::params::strided;
use crate::cuda::scratch::{Extent, MapReads};
use crate::error::fail;
use crate::plan::Problem;

/// What starting a piece of work and writing its results cost, in steps.
const OVERHEAD: usize = 2;
/// What it costs on top to leave those as a part, and to add the parts up.
const PART_OVERHEAD: usize = 3;
/// Parts take memory, so they never make more pieces of work than this for each multiprocessor.
const MOST_ROUNDS: usize = 4;
/// How far a block should trail the one before it, in bytes of Q, `grad_out` and the sums. With much less it waits for
/// its turns, and with much more they have left L2 when it comes. Measured on an H100.
const LAG_BYTES: usize = 128 << 10;
/// Of each region of the workspace.
const ALIGNMENT: usize = 256;

pub struct Schedule {
    /// Without the call's tensors. Its addresses count from the start of the workspace.
    pub counts: Backward,
    /// Of a sequence, or of a whole ragged batch.
    extent: Extent,
    map: usize,
    pub bytes: usize,
}

impl Schedule {
    pub fn new(problem: &Problem, launch: Launch, map: Option<&MapReads>, multiprocessors: usize) -> Result<Self> {
        let (shape, tiled) = (&problem.shape, launch.family != Family::Simple);
        let [rows, keys] = [launch.rows, launch.keys].map(|size| size as usize);
        let slots = |len: usize, size| match shape.batch {
            _ if shape.q_len == 0 || shape.batch == 0 => 0,
            batch if shape.is_ragged() && len > 0 => len / size + batch,
            _ => len.div_ceil(size),
        };
        let (tiles, blocks) = (slots(shape.q_len, rows), slots(shape.kv_len, keys));
        let sequences = if shape.is_ragged() { 1 } else { shape.batch };
        let count = |factors: [usize; 3]| match factors.into_iter().try_fold(1, usize::checked_mul) {
            Some(count) if i32::try_from(count).is_ok() => Ok(count),
            _ => fail!(Unsupported, "the call has more than 2^31 tiles of queries or of keys; split its batch"),
        };
        let (records, whole_works) =
            (count([tiles, sequences, shape.q_heads])?, count([blocks, sequences, shape.kv_heads])?);

        // In a ragged batch these are a typical sequence's.
        let its_tiles = if shape.is_ragged() { shape.q_len.div_ceil(rows * shape.batch.max(1)) } else { tiles };
        let load = Load {
            works: whole_works,
            tiles: its_tiles,
            group: shape.group(),
            uneven: problem.program.mask.is_some() || shape.is_ragged(),
            masked: problem.program.mask.is_some(),
            multiprocessors,
        };
        let parts = if tiled { load.parts() } else { 1 };
        let (heads, works) = (sequences * shape.kv_heads * parts, whole_works * parts);
        let panels = shape.qk_dim.div_ceil(PANEL as usize);
        let query_bytes =
            (shape.qk_dim + shape.v_dim) * shape.dtype.size() + panels * PANEL as usize * size_of::<f32>();
        let order = if problem.deterministic {
            // Under a causal mask, a block has this head start on the one before it in the sequence.
            let fits = keys * load.group * query_bytes <= LAG_BYTES * parts;
            load.in_turns(parts, rows * query_bytes, fits && load.masked)
        } else {
            load.in_any_order()
        };
        // Only the device knows a ragged batch's lengths, so there it makes the sections.
        let by_sequence = problem.deterministic && shape.is_ragged();
        let order = if by_sequence { Order { section: heads.max(1), ..order } } else { order };
        let last_heads = order.last_works.div_ceil(blocks.max(1)).max(order.section);
        let tail = heads.saturating_sub(last_heads) / order.section * order.section;

        let mut bytes = ALIGNMENT;
        let mut reserve = |wanted: bool, size: usize| {
            let start = bytes;
            bytes += if wanted { size.next_multiple_of(ALIGNMENT) } else { 0 };
            start as u64
        };
        let refined = !tiled || problem.program.score.is_some();
        let (row, head) = (shape.v_dim, shape.q_len * shape.v_dim);
        // A plan doesn't see `grad_out`, so it has room for a copy.
        let address = reserve(tiled, sequences * shape.q_heads * head * shape.dtype.size());
        let batch = if shape.is_ragged() { 0 } else { shape.q_heads * head };
        let counts = Backward {
            aligned_grad_out: Strided { address, batch: batch as i64, head: head as i64, row: row as i64 },
            records: reserve(true, records * record_bytes(launch.rows, refined, problem.program.dropout) as usize),
            turns: reserve(tiled, records * ADDERS as usize * size_of::<u32>()),
            sums: reserve(tiled, records * rows * panels * PANEL as usize * size_of::<f32>()),
            partials: reserve(parts > 1, works * keys * (shape.qk_dim + shape.v_dim) * size_of::<f32>()),
            record_count: records as u32,
            work_count: works as u32,
            blocks: blocks as u32,
            parts: parts as u32,
            section: order.section as u32,
            tail: tail as u32,
            mirrored: if order.mirrors { works.saturating_sub(order.last_works) as u32 } else { 0 },
            section_tiles: if by_sequence { order.section_tiles as u32 } else { 0 },
            panels: panels as u32,
            deterministic: problem.deterministic.into(),
            ..Backward::default()
        };
        let extent = Extent { tiles: tiles as u32, works: works as u32 };
        let map = reserve(true, map.map_or(0, |map| map.bytes(shape, extent, shape.kv_len.div_ceil(keys)))) as usize;
        Ok(Self { counts, extent, map, bytes })
    }

    /// The parameters of a run. `aligns` says whether its kernel needs the rows of `grad_out` aligned.
    pub fn bind(&self, problem: &Problem, call: &Call, aligns: bool) -> Backward {
        let (counts, base) = (self.counts, call.workspace as u64);
        let gradients = call.gradients.expect("a backward plan binds them");
        let copies = aligns && !gradients.out.is_aligned(problem.shape.dtype.size());
        let copy = Strided { address: base + counts.aligned_grad_out.address, ..counts.aligned_grad_out };
        let (address, sizes) = gradients.mask.unwrap_or_default();
        let [batch, heads, queries, keys] = sizes.map(|size| size as i32);
        Backward {
            grad_out: strided(gradients.out),
            aligned_grad_out: if copies { copy } else { strided(gradients.out) },
            grad_lse: gradients.lse.map(strided).unwrap_or_default(),
            grad_q: strided(gradients.q),
            grad_k: strided(gradients.k),
            grad_v: strided(gradients.v),
            grad_sinks: gradients.sinks.unwrap_or(0) as u64,
            grad_mask: MaskGradient { address: address as u64, batch, heads, queries, keys },
            header: base,
            records: base + counts.records,
            turns: base + counts.turns,
            sums: base + counts.sums,
            partials: base + counts.partials,
            ..counts
        }
    }

    /// The block map of a run, and its number of entries.
    pub fn map(&self, reads: &MapReads, problem: &Problem, call: &Call, launch: Launch) -> (Strided, usize) {
        let blocks = problem.shape.kv_len.div_ceil(launch.keys as usize);
        reads.locate(&problem.shape, self.extent, blocks, call, self.map)
    }
}

/// In what order pieces of work are taken.
struct Order {
    /// Heads whose pieces are interleaved.
    section: usize,
    /// The tiles of queries that those heads should have together, at any length.
    section_tiles: usize,
    /// How many pieces at the end go longest first, so that the multiprocessors finish together.
    last_works: usize,
    /// Whether the others go from a sequence's last block of keys to its first.
    mirrors: bool,
}

/// A problem with one piece of work for each block of keys of each head.
#[derive(Clone, Copy)]
struct Load {
    works: usize,
    tiles: usize,
    group: usize,
    /// Whether the pieces may differ in length, as under a causal mask.
    uneven: bool,
    /// Whether a mask is the reason, or one of them.
    masked: bool,
    multiprocessors: usize,
}

impl Load {
    fn mean_steps(self, parts: usize) -> usize {
        (self.tiles.div_ceil(parts) * self.group / if self.uneven { 2 } else { 1 }).max(1)
    }

    fn in_any_order(self) -> Order {
        // Twice the resident thread blocks: on average a piece of work is half as long as the longest.
        let last_works = if self.uneven { 2 * self.multiprocessors } else { 1 };
        Order { section: 1, section_tiles: 0, last_works, mirrors: false }
    }

    /// For blocks that add to the sums in turn. Pieces of a section's head are taken about [`LAG_BYTES`] apart.
    fn in_turns(self, parts: usize, step_bytes: usize, mirrors: bool) -> Order {
        // A causal mask's head start makes up the rest. Under a mask that hides little, pieces are twice the mean.
        let lag = if mirrors { LAG_BYTES / 2 } else { LAG_BYTES };
        let work_bytes = self.mean_steps(parts) * step_bytes;
        let section = ((lag * self.multiprocessors + work_bytes / 2) / work_bytes).max(1);
        let share = if self.masked { 2 } else { 1 };
        let section_tiles = (lag * self.multiprocessors * parts * share).div_ceil(self.group * step_bytes);
        // A miss in L2 holds up every later turn, so the end interleaves fewer heads than it otherwise would.
        Order { section, section_tiles, last_works: if self.uneven { self.multiprocessors } else { 1 }, mirrors }
    }

    /// Among how many pieces of work to share each block's tiles. Few keys or heads would leave multiprocessors idle.
    fn parts(self) -> usize {
        let steps = |parts: usize| {
            let rounds = (self.works * parts).div_ceil(self.multiprocessors).max(if self.uneven { 2 } else { 1 });
            rounds * (self.mean_steps(parts) + OVERHEAD + if parts > 1 { PART_OVERHEAD } else { 0 })
        };
        let most = (MOST_ROUNDS * self.multiprocessors / self.works.max(1)).min(self.tiles);
        (1..=most).min_by_key(|&parts| steps(parts)).unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use super::Load;

    #[test]
    fn blocks_are_shared_only_where_multiprocessors_would_idle() {
        let parts = |works, tiles, group, uneven| {
            Load { works, tiles, group, uneven, masked: uneven, multiprocessors: 132 }.parts()
        };
        assert_eq!(
            [parts(2048, 64, 1, true), parts(128, 64, 1, false), parts(4, 1, 8, true), parts(0, 0, 1, true)],
            [1; 4]
        );
        assert_eq!([parts(16, 64, 1, false), parts(32, 32, 8, true)], [8, 8]);
    }

    #[test]
    fn fewer_heads_are_interleaved_where_their_tiles_would_leave_l2() {
        let section = |tiles, group, uneven, step_kib: usize, mirrors| {
            let load = Load { works: 2048, tiles, group, uneven, masked: uneven, multiprocessors: 132 };
            load.in_turns(1, step_kib << 10, mirrors).section
        };
        assert_eq!([section(64, 1, false, 64, false), section(64, 1, false, 128, false)], [4, 2]);
        assert_eq!([section(64, 1, true, 64, false), section(64, 1, true, 64, true)], [8, 4]);
        assert_eq!([section(128, 4, true, 64, false), section(4096, 8, true, 64, false)], [1, 1]);
    }
}
