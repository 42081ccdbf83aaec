//! The copies that only the loops over pairs of `bf16`s need.

use super::loops::{KEY_STEP, PANEL_VECTORS, SCORE_STRIDE, TILE_KEYS};
use super::pack::Matrix;
use super::simd::{Avx512, Vector};

const PANEL: usize = PANEL_VECTORS * Avx512::LANES;

/// Cuts values into panels in which a word is one channel of two neighbouring keys. Zeros fill the rest.
///
/// # Safety
/// `values` must be readable `bf16`s and at most a tile, and `to` large enough for the panels.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn pack_values(values: Matrix, to: *mut f32) {
    for key in (0..values.rows).step_by(2) {
        for first in (0..values.columns).step_by(PANEL) {
            for lane in (0..PANEL).step_by(Avx512::LANES) {
                let column = values.columns.min(first + lane);
                let left = values.columns - column;
                let (next, left_of_next) = if key + 1 < values.rows { (key + 1, left) } else { (key, 0) };
                // SAFETY: this function's own conditions.
                unsafe {
                    let even = Avx512::load_first(values.row::<half::bf16>(key).add(column), left);
                    let odd = Avx512::load_first(values.row::<half::bf16>(next).add(column), left_of_next);
                    even.pair_with(odd).store(to.add(first * TILE_KEYS + key / 2 * PANEL + lane));
                }
            }
        }
    }
}

/// Rounds rows of weights to `bf16`s, at the start of each row.
///
/// # Safety
/// The rows must be writable up to the next multiple of [`KEY_STEP`].
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn round_weights(weights: *mut f32, rows: usize, keys: usize) {
    const { assert!(KEY_STEP.is_multiple_of(2 * Avx512::LANES)) };
    for row in 0..rows {
        for key in (0..keys).step_by(2 * Avx512::LANES) {
            // SAFETY: this function's own conditions.
            unsafe {
                let row = weights.add(row * SCORE_STRIDE);
                let (first, next) = (Avx512::load(row.add(key)), Avx512::load(row.add(key + Avx512::LANES)));
                first.round_to_pairs(next).store(row.add(key / 2));
            }
        }
    }
}
