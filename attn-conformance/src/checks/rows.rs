//! Every row of the key table, at sizes around its tile's edges.

use anyhow::Result;
use attnsmith::{Device, Kernels, Layout};

use super::Check;
use crate::Rig;
use crate::case::Case;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let kernels = Kernels::builtin();
    let keys = kernels.table().rows().map(|(key, _)| key.clone());
    keys.map(|key| {
        Check::new(format!("row::{}", key.words().join("_")), move |rig| at_tile_edges(rig, &Case::of_key(&key)?))
    })
    .collect()
}

/// One whole tile, one short of and one past its edges, several tiles, a single query, and a ragged batch of those.
pub fn at_tile_edges<D: Device>(rig: &Rig<D>, base: &Case) -> Result<()> {
    let around = |(rows, keys): (usize, usize)| {
        [
            base.heads(1, 1).dense(1, rows, keys),
            base.heads(1, 1).dense(1, rows - 1, keys + 1),
            Case { layout: Layout::Bsnd, ..base.heads(2, 2).dense(1, rows + 1, keys - 1) },
            base.dense(2, 2 * rows + 1, 4 * keys + 1),
            base.heads(4, 2).dense(3, 1, 2 * keys + 1),
            base.ragged(&[(rows + 1, 2 * keys), (0, 5), (1, keys + 1), (3, 0), (rows - 1, keys - 1)]),
        ]
    };
    rig.verify(rig.tiles(base)?.into_iter().flat_map(around))
}
