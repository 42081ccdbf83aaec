//! Copies of Q, K and V in the forms that the matrix loops read.

use crate::Element;
use crate::cpu::isa::{per_isa, with_stored};
use crate::cpu::loops::{PANEL_VECTORS, SCORE_STRIDE, TILE_KEYS};
use crate::cpu::rows::Rows;
use crate::cpu::simd::{MAX_LANES, Vector};

per_isa! {
    /// Widens each row to `f32`s, with zeros up to a whole vector.
    ///
    /// # Safety
    /// `from` must be readable, and `to` have as many rows, `stride` apart.
    pub unsafe fn widen<V>(from: &Rows, to: *mut f32, stride: usize) {
        with_stored!(from.dtype, T => for row in 0..from.count {
            let start = from.row::<T>(row);
            for column in (0..from.columns).step_by(V::LANES) {
                // SAFETY: this function's own conditions.
                unsafe {
                    V::load_first(start.add(column), from.columns - column)
                        .store(to.add(row * stride + column));
                }
            }
        })
    }
}

per_isa! {
    /// Transposes keys into panels that are `depth` words deep. The last key is repeated to fill its panel.
    ///
    /// # Safety
    /// `keys` must be readable and not empty, and `to` large enough for the panels.
    pub unsafe fn pack_keys<V>(keys: &Rows, to: *mut f32, depth: usize) {
        let (panel, columns) = (PANEL_VECTORS * V::LANES, keys.columns);
        with_stored!(keys.dtype, T => for first in (0..keys.count.next_multiple_of(panel)).step_by(V::LANES) {
            // SAFETY: only the rows and columns of `keys` are read, and as many words written for each.
            unsafe {
                let to = to.add((first - first % panel) * depth + first % panel);
                for column in (0..columns).step_by(V::LANES) {
                    let (mut square, left) = ([V::splat(0.0); MAX_LANES], columns - column);
                    if left >= V::LANES && first + V::LANES <= keys.count {
                        for (key, vector) in square[..V::LANES].iter_mut().enumerate() {
                            V::prefetch(keys.later::<T>(first + key, column));
                            *vector = V::load(keys.row::<T>(first + key).add(column));
                        }
                        V::transpose(&mut square);
                        for (channel, vector) in square[..V::LANES].iter().enumerate() {
                            vector.store(to.add((column + channel) * panel));
                        }
                    } else {
                        pack_edge::<V, T>(keys, first, column, to);
                    }
                }
            }
        })
    }
}

/// A square of [`pack_keys`] that lacks keys or columns.
#[inline(always)]
unsafe fn pack_edge<V: Vector, T: Element>(keys: &Rows, first: usize, column: usize, to: *mut f32) {
    // SAFETY: the conditions are those of `pack_keys`.
    unsafe {
        let (mut square, left) = ([V::splat(0.0); MAX_LANES], keys.columns - column);
        for (key, vector) in square[..V::LANES].iter_mut().enumerate() {
            *vector = V::load_first(keys.row::<T>((first + key).min(keys.count - 1)).add(column), left);
        }
        V::transpose(&mut square);
        for (channel, vector) in square[..V::LANES.min(left)].iter().enumerate() {
            vector.store(to.add((column + channel) * PANEL_VECTORS * V::LANES));
        }
    }
}

per_isa! {
    /// Cuts values into panels of channels, with zeros to fill the last.
    ///
    /// # Safety
    /// `values` must be readable and at most a tile, and `to` large enough for the panels.
    pub unsafe fn pack_values<V>(values: &Rows, to: *mut f32) {
        let panel = PANEL_VECTORS * V::LANES;
        with_stored!(values.dtype, T => for key in 0..values.count {
            let (start, columns) = (values.row::<T>(key), values.columns);
            for first in (0..columns).step_by(panel) {
                // SAFETY: any address will do.
                unsafe { V::prefetch(values.later::<T>(key, first)) };
                for lane in (0..panel).step_by(V::LANES) {
                    let column = columns.min(first + lane);
                    // SAFETY: this function's own conditions.
                    unsafe {
                        V::load_first(start.add(column), columns - column)
                            .store(to.add(first * TILE_KEYS + key * panel + lane));
                    }
                }
            }
        })
    }
}

per_isa! {
    /// Exchanges the rows and columns of a tile's scores, in whole squares of vectors.
    ///
    /// # Safety
    /// Only the instruction set.
    pub unsafe fn transpose<V>(from: &[f32], rows: usize, columns: usize, to: &mut [f32]) {
        assert!(rows.max(columns) <= TILE_KEYS && from.len().min(to.len()) >= TILE_KEYS * SCORE_STRIDE);
        for row in (0..rows).step_by(V::LANES) {
            for column in (0..columns).step_by(V::LANES) {
                // SAFETY: a tile is whole squares, and both sides hold one.
                unsafe {
                    let mut square = [V::splat(0.0); MAX_LANES];
                    for (step, vector) in square[..V::LANES].iter_mut().enumerate() {
                        *vector = V::load(from.as_ptr().add((row + step) * SCORE_STRIDE + column));
                    }
                    V::transpose(&mut square);
                    for (step, vector) in square[..V::LANES].iter().enumerate() {
                        vector.store(to.as_mut_ptr().add((column + step) * SCORE_STRIDE + row));
                    }
                }
            }
        }
    }
}
