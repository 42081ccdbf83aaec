//! Chooses the largest tiles that the cores have room for. They follow from the capacities, and are not tuned on a chip.

use attn_spec::Key;
use attn_spec::npu::Launch;

use super::buffers::{BYTE, Buffers, FLOAT, LANES, Memory, NARROW};
use super::variant::Functions;

/// The side of the products that the cube unit is given, at which two fill each part of L0.
pub const PIECE: usize = 128;
/// The most floats that a vector instruction is given.
pub const MAX_TILE: usize = 4096;

#[derive(Clone, Copy)]
pub struct Tiling<'a> {
    pub key: &'a Key,
    pub functions: &'a Functions,
    /// Of a tile. Each vector core takes half, and keeps one float for each in a single repeat.
    pub rows: usize,
    pub keys: usize,
    /// The rows that a vector core takes at once.
    pub band: usize,
    /// In L1, for a step's weights and values.
    pub value_slots: usize,
}

impl<'a> Tiling<'a> {
    /// Rows come first, since every tile reads all the keys, and then keys, since every step passes through memory.
    pub fn choose(key: &'a Key, functions: &'a Functions) -> Option<Self> {
        let shapes = [(128, 256), (128, 128), (64, 256), (64, 128), (64, 64), (32, 128), (32, 64), (16, 64)];
        let refinements = [(16, 2), (8, 2), (16, 1), (8, 1)];
        let mut tilings = shapes.into_iter().flat_map(|(rows, keys)| {
            refinements.map(|(band, value_slots)| Self { key, functions, rows, keys, band, value_slots })
        });
        tilings.find(|tiling| tiling.buffers().fit())
    }

    /// Floats in each of a vector core's working buffers: a band, and whole rows of any tensor.
    pub fn tile(&self) -> usize {
        let (qk_dim, v_dim) = (self.key.qk_dim, self.key.v_dim);
        // The backward pass reduces eight rows at a time, so that their results start on a block.
        let rows = if self.key.backward { qk_dim.max(8 * v_dim) } else { v_dim };
        (self.band * self.keys).max(rows)
    }

    pub fn buffers(&self) -> Buffers {
        let Self { key, functions, rows, keys, .. } = *self;
        let tile = self.tile();
        let mut buffers = Buffers::for_vectors(tile, self.band, functions.values);
        buffers.add(Memory::Unified, "truth", BYTE, tile / 8, Some(functions.truths));
        buffers.floats("scores", tile, None);
        ["positions", "counting"].into_iter().for_each(|name| buffers.floats(name, keys, None));
        let mut panels = vec![("k_panel", keys * key.qk_dim, Some(2))];
        if key.backward {
            ["lses", "deltas"].into_iter().for_each(|name| buffers.floats(name, LANES, None));
            buffers.floats("changes", tile, None);
            if functions.has("derivative_of") {
                buffers.floats("slopes", tile, None);
            }
            panels.extend([("q_panel", rows * key.qk_dim, Some(2)), ("grad_out_panel", rows * key.v_dim, Some(2))]);
            panels.extend([("v_panel", keys * key.v_dim, Some(2)), ("weight_panel", rows * keys, Some(1))]);
            panels.push(("change_panel", rows * keys, None));
        } else {
            ["tops", "sums", "shrinks"].into_iter().for_each(|name| buffers.floats(name, LANES, Some(2)));
            buffers.floats("totals", rows / 2 * key.v_dim, None);
            let slots = Some(self.value_slots);
            panels.extend([("q_panel", rows * key.qk_dim, None), ("weight_panel", rows * keys, slots)]);
            panels.extend((!key.storage.latent).then_some(("v_panel", keys * key.v_dim, slots)));
        }
        panels.into_iter().for_each(|(name, len, slots)| buffers.add(Memory::L1, name, NARROW, len, slots));
        buffers.add(Memory::L0A, "left_piece", NARROW, PIECE * PIECE, Some(2));
        buffers.add(Memory::L0B, "right_piece", NARROW, PIECE * PIECE, Some(2));
        buffers.add(Memory::L0C, "result_piece", FLOAT, PIECE * PIECE, Some(2));
        buffers
    }

    /// What the cores leave for each other in a step, with its size in bytes.
    pub fn stages(&self) -> Vec<(&'static str, usize)> {
        let scores = self.rows * self.keys;
        let mut stages = vec![("STAGE_SCORES", 4 * scores), ("STAGE_WEIGHTS", 2 * scores)];
        match self.key.backward {
            true => stages.extend([("STAGE_VALUES", 4 * scores), ("STAGE_CHANGES", 2 * scores)]),
            false => stages.push(("STAGE_VALUES", 4 * self.rows * self.key.v_dim)),
        }
        stages
    }

    pub fn launch(&self) -> Launch {
        let stage_bytes = self.stages().iter().map(|(_, bytes)| bytes).sum();
        let partial_bytes = 4 * (2 * LANES + self.rows / 2 * self.key.v_dim);
        Launch { rows: self.rows, keys: self.keys, stage_bytes, partial_bytes }
    }
}
