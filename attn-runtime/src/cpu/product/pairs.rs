//! The copies that only the loops over pairs of `bf16`s need.

use crate::cpu::isa::with_stored;
use crate::cpu::loops::{KEY_STEP, PANEL_VECTORS, SCORE_STRIDE, TILE_KEYS};
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Avx512, Vector};

const PANEL: usize = PANEL_VECTORS * Avx512::LANES;

/// Cuts values into panels in which a word is one channel of two neighbouring keys. Zeros fill the rest, up to
/// a multiple of [`KEY_STEP`] keys.
///
/// # Safety
/// `values` must be readable, with nothing that a `bf16` can't hold, and `to` large enough for the panels.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn pack_values(values: &Rows, to: *mut f32) {
    with_stored!(values.dtype, T => for key in (0..values.count.next_multiple_of(KEY_STEP)).step_by(2) {
        let (even, columns) = (if key < values.count { values.row::<T>(key) } else { Rows::zeros() }, values.columns);
        let odd = if key + 1 < values.count { values.row::<T>(key + 1) } else { Rows::zeros() };
        for first in (0..columns).step_by(PANEL) {
            // SAFETY: any address will do.
            unsafe {
                Avx512::prefetch(values.later::<T>(key, first));
                Avx512::prefetch(values.later::<T>(key + 1, first));
            }
            for lane in (0..PANEL).step_by(Avx512::LANES) {
                let column = columns.min(first + lane);
                // SAFETY: this function's own conditions.
                unsafe {
                    let even = Avx512::load_first(even.add(column), columns - column);
                    let odd = Avx512::load_first(odd.add(column), columns - column);
                    even.pair_with(odd).store(to.add(first * TILE_KEYS + key / 2 * PANEL + lane));
                }
            }
        }
    })
}

/// Rounds each row to `bf16`s, with zeros up to a whole vector.
///
/// # Safety
/// `from` must be readable, and `to` have as many rows, `stride` words apart.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn round_rows(from: &Rows, to: *mut f32, stride: usize) {
    with_stored!(from.dtype, T => for row in 0..from.count {
        let (start, columns) = (from.row::<T>(row), from.columns);
        for column in (0..columns).step_by(2 * Avx512::LANES) {
            let next = columns.min(column + Avx512::LANES);
            // SAFETY: this function's own conditions.
            unsafe {
                let first = Avx512::load_first(start.add(column), columns - column);
                let next = Avx512::load_first(start.add(next), columns - next);
                first.round_to_pairs(next).store(to.add(row * stride + column / 2));
            }
        }
    })
}

/// Rounds rows of weights to `bf16`s, at the start of the same rows of `to`, with zeros up to a whole step.
///
/// # Safety
/// The rows must be valid up to the next multiple of [`KEY_STEP`].
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn round_weights(weights: *const f32, rows: usize, keys: usize, to: *mut f32) {
    const { assert!(KEY_STEP.is_multiple_of(2 * Avx512::LANES)) };
    for key in (0..keys).step_by(2 * Avx512::LANES) {
        for row in 0..rows {
            // SAFETY: this function's own conditions.
            unsafe {
                let from = weights.add(row * SCORE_STRIDE + key);
                let (mut first, mut next) = (Avx512::load(from), Avx512::load(from.add(Avx512::LANES)));
                if keys - key < 2 * Avx512::LANES {
                    first = first.first_lanes(keys - key);
                    next = next.first_lanes((keys - key).saturating_sub(Avx512::LANES));
                }
                first.round_to_pairs(next).store(to.add(row * SCORE_STRIDE + key / 2));
            }
        }
    }
}
