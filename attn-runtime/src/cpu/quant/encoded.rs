//! What an 8-bit call prepares once for all blocks: each KV head's statistics, and its keys as codes.

use std::ops::Range;
use std::ptr::with_exposed_provenance;

use crate::cpu::block::Block;
use crate::cpu::job::in_all_sequences;
use crate::cpu::kernel::Kernel;
use crate::cpu::loops::{TILE_KEYS, panel_depth};
use crate::cpu::scratch::{Arena, slice_at};
use crate::cpu::simd::MAX_LANES;
use crate::plan::Problem;
use crate::shape::Shape;

/// The addresses of every KV head's.
#[derive(Clone, Copy)]
pub struct Store {
    statistics: usize,
    tiles: usize,
    tile_words: usize,
}

impl Store {
    /// If the problem is an 8-bit one.
    pub fn new(arena: &mut Arena<'_>, kernel: &Kernel, problem: &Problem) -> Option<Self> {
        let shape = problem.key.quant.map(|_| &problem.shape)?;
        let tile_words = (2 + panel_depth(kernel.loops.packed[0].word.depth(shape.qk_dim))) * TILE_KEYS;
        let tiles = tiles_before(shape, shape.batch, in_all_sequences(shape, shape.kv_len));
        Some(Self {
            statistics: arena.reserve::<f32>(shape.batch.saturating_mul(shape.kv_heads * 2 * widest(shape))),
            tiles: arena.reserve::<f32>(tiles.saturating_mul(shape.kv_heads).saturating_mul(tile_words)),
            tile_words,
        })
    }

    pub fn of(self, shape: &Shape, block: &Block) -> Encoded {
        let (channels, tile_bytes) = (widest(shape), self.tile_words * size_of::<f32>());
        let first_tile = tiles_before(shape, block.batch, block.sequence.kv_start) * shape.kv_heads
            + block.kv_head * block.sequence.kv_len.div_ceil(TILE_KEYS);
        let head = block.batch * shape.kv_heads + block.kv_head;
        let statistics = self.statistics + head * 2 * channels * size_of::<f32>();
        Encoded { store: Self { statistics, tiles: self.tiles + first_tile * tile_bytes, ..self }, channels }
    }
}

/// Room for one KV head of the sequences before `batch`, which have these `keys` if they lie end to end.
fn tiles_before(shape: &Shape, batch: usize, keys: usize) -> usize {
    if shape.is_ragged() && shape.paging.is_none() {
        keys / TILE_KEYS + batch
    } else {
        batch.saturating_mul(shape.kv_len.div_ceil(TILE_KEYS))
    }
}

/// The larger head dim, in whole vectors.
pub fn widest(shape: &Shape) -> usize {
    shape.qk_dim.max(shape.v_dim).next_multiple_of(MAX_LANES)
}

/// Those of one KV head of one sequence. One thread writes a part, in a step of the run that ends before any reads it,
/// and that is the condition of every unsafe method.
#[derive(Clone, Copy)]
pub struct Encoded {
    store: Store,
    channels: usize,
}

impl Encoded {
    /// For each channel: the keys' mean, or 0 if they aren't smoothed, and what the values are multiplied by.
    pub unsafe fn statistics<'a>(self) -> [&'a [f32]; 2] {
        let start = with_exposed_provenance::<f32>(self.store.statistics);
        // SAFETY: the type's conditions.
        [0, self.channels].map(|at| unsafe { std::slice::from_raw_parts(start.add(at), self.channels) })
    }

    pub unsafe fn statistics_mut<'a>(self) -> (&'a mut [f32], &'a mut [f32]) {
        // SAFETY: the type's conditions.
        unsafe { slice_at(self.store.statistics, 2 * self.channels) }.split_at_mut(self.channels)
    }

    /// The scales, the starts and the panels of some keys of one tile, which begin with a panel.
    pub fn keys(self, keys: &Range<usize>) -> [*const f32; 3] {
        let (tile, within) = (with_exposed_provenance::<f32>(self.tile(keys.start)), keys.start % TILE_KEYS);
        let depth = self.store.tile_words / TILE_KEYS - 2;
        [within, TILE_KEYS + within, 2 * TILE_KEYS + within * depth].map(|at| tile.wrapping_add(at))
    }

    /// The same for the whole tile of a key.
    pub unsafe fn tile_mut<'a>(self, key: usize) -> [&'a mut [f32]; 3] {
        // SAFETY: the type's conditions.
        let (scales, rest) = unsafe { slice_at(self.tile(key), self.store.tile_words) }.split_at_mut(TILE_KEYS);
        let (starts, panels) = rest.split_at_mut(TILE_KEYS);
        [scales, starts, panels]
    }

    fn tile(self, key: usize) -> usize {
        self.store.tiles + key / TILE_KEYS * self.store.tile_words * size_of::<f32>()
    }
}
