//! How a problem is divided among the cores, and the workspace that this takes. Both follow from the shapes alone.

use attn_spec::npu::{FAULT_BYTES, FRACTAL, Launch};

use crate::Result;
use crate::error::fail;
use crate::plan::Problem;

/// The fewest blocks of keys that are worth a split of their own.
const BLOCKS_IN_SPLIT: usize = 2;

/// Offsets count bytes from the workspace's start, where the faults are. All from `q_sums` on starts as zeros.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub blocks: usize,
    pub splits: usize,
    pub stages: usize,
    pub partials: usize,
    pub q_sums: usize,
    pub k_sums: usize,
    pub v_sums: usize,
    pub sink_terms: usize,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(problem: &Problem, launch: Launch, cores: usize) -> Result<Self> {
        let (shape, backward) = (&problem.shape, problem.key.backward);
        let product =
            |factors: &[usize]| factors.iter().fold(1usize, |product, &factor| product.saturating_mul(factor));
        let (entries, group) = (if shape.is_ragged() { 1 } else { shape.batch }, shape.group());
        // Each sequence of a ragged batch, and the rows after the last, may end in a tile that isn't full.
        let (tiles, ends) = match shape.top_k {
            Some(_) => (product(&[entries, shape.q_len, group.div_ceil(launch.rows)]), 0),
            None if shape.is_ragged() => ((shape.q_len * group).div_ceil(launch.rows), shape.batch),
            None => (product(&[entries, (shape.q_len * group).div_ceil(launch.rows)]), 0),
        };
        let most_works = product(&[tiles.saturating_add(ends), shape.kv_heads]);
        let likely_works = product(&[tiles.max(ends), shape.kv_heads]).max(1);
        let keys = shape.top_k.map_or(shape.kv_len, |top_k| top_k * problem.index_block);
        let splits = (cores / likely_works).min(keys / (BLOCKS_IN_SPLIT * launch.keys)).max(1);
        let splits = if backward || problem.invariant { 1 } else { splits };
        // The backward pass's last kernel has work even without a query.
        let blocks = if backward { cores } else { product(&[most_works, splits]).clamp(1, cores) };

        let sums =
            |heads, len, dim: usize| product(&[backward.into(), entries, heads, len, dim.next_multiple_of(FRACTAL), 4]);
        let sizes = [
            blocks * FAULT_BYTES,
            blocks * 2 * launch.stage_bytes,
            product(&[(splits > 1).into(), most_works, splits, 2, launch.partial_bytes]),
            sums(shape.q_heads, shape.q_len, shape.qk_dim),
            sums(shape.kv_heads, shape.kv_len, shape.qk_dim),
            sums(shape.kv_heads, shape.kv_len, shape.v_dim),
            product(&[(backward && problem.program.sinks).into(), entries, shape.q_heads, shape.q_len, 4]),
        ];
        // Copies are fastest from 512-byte boundaries.
        let mut end = 0usize;
        let [stages, partials, q_sums, k_sums, v_sums, sink_terms, bytes] = sizes.map(|size| {
            end = end.saturating_add(size).checked_next_multiple_of(512).unwrap_or(usize::MAX);
            end
        });
        if bytes > isize::MAX as usize {
            fail!(Unsupported, "the workspace for {shape:?} has more bytes than an address can reach");
        }
        Ok(Self { blocks, splits, stages, partials, q_sums, k_sums, v_sums, sink_terms, bytes })
    }
}
