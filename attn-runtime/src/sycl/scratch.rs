//! How much work a problem is, and what its workspace holds: the parts of split rows, and the rows' norms.
//!
//! Nothing in it grows with the number of keys.

use attn_spec::Implementation;
use attn_spec::sycl::{LANES, Launch};

use crate::Result;
use crate::error::fail;
use crate::plan::Problem;

/// Hardware threads of a vector engine. Each runs one sub-group.
const BANDS_A_UNIT: usize = 8;
/// A part with fewer keys would cost more to join than it saves.
const LEAST_SPLIT_KEYS: usize = 256;
const MOST_SPLITS: usize = 64;
/// A row's largest score and its sum.
const NORM_BYTES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    /// Of a sequence and key head, or at most of a whole ragged batch.
    pub tiles: i32,
    pub splits: i32,
    /// Pieces of work of the main kernel.
    pub works: i32,
    /// Queries of all sequences and heads.
    pub rows: i32,
    /// Pieces of work of the kernel for the weights.
    pub key_blocks: i32,
    /// Offsets in the workspace, which starts with the parts' norms.
    pub parts: usize,
    pub norms: Option<usize>,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(problem: &Problem, launch: Launch, compute_units: u32) -> Result<Self> {
        let (shape, tile_rows) = (&problem.shape, launch.rows as usize);
        let batch = if shape.is_ragged() { 1 } else { shape.batch };
        let rows = count([batch, shape.q_len, shape.q_heads])?;
        let packed = count([shape.q_len, shape.group()])? as usize;
        // A ragged batch has a spare tile for each sequence, and one for the rows after the last.
        let (tiles, busy_tiles) = match shape.is_ragged() {
            true => (packed / tile_rows + shape.batch + 1, packed.div_ceil(tile_rows).max(shape.batch)),
            false => (packed.div_ceil(tile_rows), packed.div_ceil(tile_rows)),
        };
        let for_each_tile = count([batch, shape.kv_heads, launch.slices as usize])? as usize;
        let bands = if launch.family.is_matrix() { tile_rows / launch.family.lanes() as usize } else { 1 };
        let splits = splits(problem, (for_each_tile * busy_tiles).saturating_mul(bands), compute_units);

        let part_rows = if splits > 1 { splits * rows as usize } else { 0 };
        let parts = part_rows * NORM_BYTES;
        let end_of_parts = (parts + part_rows * shape.v_dim * size_of::<f32>()).next_multiple_of(NORM_BYTES);
        let norms = (problem.return_probs || problem.key_mass.is_some()).then_some(end_of_parts);
        let blocks = norms.map_or(0, |_| shape.kv_len.div_ceil(LANES as usize));
        Ok(Self {
            tiles: count([tiles])?,
            splits: splits as i32,
            works: if rows == 0 { 0 } else { count([tiles, for_each_tile, splits])? },
            rows,
            key_blocks: count([blocks, shape.batch, shape.kv_heads])?,
            parts,
            norms,
            bytes: end_of_parts + norms.map_or(0, |_| rows as usize * NORM_BYTES),
        })
    }
}

/// As many as fill the device, whose work would otherwise be `bands` sub-groups.
fn splits(problem: &Problem, bands: usize, compute_units: u32) -> usize {
    if problem.invariant || problem.implementation == Implementation::Reference || bands == 0 {
        return 1;
    }
    let shape = &problem.shape;
    let keys = problem.window_left.map_or(shape.kv_len, |reach| reach.saturating_add(shape.q_len).min(shape.kv_len));
    (compute_units as usize * BANDS_A_UNIT / bands).min(keys / LEAST_SPLIT_KEYS).clamp(1, MOST_SPLITS)
}

/// A product that a kernel keeps in an `i32`.
pub fn count<const N: usize>(factors: [usize; N]) -> Result<i32> {
    let product = factors.into_iter().fold(1, usize::saturating_mul);
    match i32::try_from(product) {
        Ok(product) => Ok(product),
        Err(_) => fail!(Unsupported, "the call has more than 2^31 rows or pieces of work; split its batch"),
    }
}
