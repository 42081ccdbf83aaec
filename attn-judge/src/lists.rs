//! Sparse indices and trees of drafts.

use attn_reference::{Sequence, Site};
use attn_spec::DType;
use fastrand::Rng;

use crate::case::Case;
use crate::features::Sparse;
use crate::host::Host;

/// Each query's list of keys.
pub struct Lists {
    /// What the device is given. The lists of tokens outside every sequence hold garbage.
    pub indices: Host,
    /// The same lists, sorted.
    sorted: Vec<Vec<usize>>,
    /// The list of each sequence's first query.
    starts: Vec<usize>,
    heads: usize,
    /// Query heads for each of those.
    group: usize,
    block: usize,
}

impl Lists {
    /// Most lists are full. Some end in -1, some have -1 anywhere, and some are empty.
    pub fn new(case: &Case, sparse: Sparse, q: &Host, sequences: &[Sequence], rng: &mut Rng) -> Self {
        let ([batch, _, q_len, _], top_k) = (case.score_shape(), sparse.top_k);
        let heads = if sparse.per_head { case.kv_heads } else { 1 };
        let mut shape = if case.is_ragged() { vec![q.shape[0]] } else { vec![batch, q_len] };
        let mut sorted = vec![Vec::new(); shape.iter().product::<usize>() * heads];
        shape.extend(sparse.per_head.then_some(heads).into_iter().chain([top_k]));
        let mut indices = Host::filled(DType::I32, &shape, i32::MAX as f32);
        let start = |(at, sequence): (usize, &Sequence)| {
            heads * if case.is_ragged() { sequence.queries.start } else { at * q_len }
        };
        let starts: Vec<usize> = sequences.iter().enumerate().map(start).collect();
        for (&start, Sequence { queries, keys }) in starts.iter().zip(sequences) {
            let mut blocks: Vec<usize> = (0..keys.len().div_ceil(sparse.block)).collect();
            for at in start..start + queries.len() * heads {
                let count = [top_k, top_k.div_ceil(2), top_k, top_k * 2 / 3, top_k, top_k, 0][at % 7].min(blocks.len());
                for place in 0..count {
                    let other = rng.usize(place..blocks.len());
                    blocks.swap(place, other);
                }
                let list = &mut indices.values[at * top_k..][..top_k];
                list.fill(-1.0);
                list.iter_mut().zip(&blocks[..count]).for_each(|(index, &block)| *index = block as f32);
                if at % 7 == 3 {
                    rng.shuffle(list);
                }
                sorted[at] = blocks[..count].to_vec();
                sorted[at].sort_unstable();
            }
        }
        Self { indices, sorted, starts, heads, group: case.q_heads / heads, block: sparse.block }
    }

    pub fn contain(&self, site: Site) -> bool {
        let at = self.starts[site.batch as usize] + site.q_idx as usize * self.heads + site.head as usize / self.group;
        self.sorted[at].binary_search(&(site.kv_pos as usize / self.block)).is_ok()
    }
}

/// `[batch, q_len, q_len]`: each draft sees itself, and what one of the earlier ones sees.
pub fn tree(case: &Case, rng: &mut Rng) -> Host {
    let [batch, _, len, _] = case.score_shape();
    let mut tree = Host::filled(DType::Bool, &[batch, len, len], 0.0);
    for (sequence, draft) in (0..batch).flat_map(|sequence| (0..len).map(move |draft| (sequence, draft))) {
        let rows = &mut tree.values[sequence * len * len..];
        if draft % 5 != 0 {
            let parent = rng.usize(..draft);
            rows.copy_within(parent * len..(parent + 1) * len, draft * len);
        }
        rows[draft * len + draft] = 1.0;
    }
    tree
}
