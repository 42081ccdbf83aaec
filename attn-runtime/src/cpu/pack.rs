//! Copies of Q, K and V in the forms that the matrix loops read.

use attn_spec::DType;

use super::isa::{per_isa, with_float};
use super::loops::{PANEL_VECTORS, TILE_KEYS, panel_depth};
use super::simd::MAX_LANES;

/// Some rows of a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub address: usize,
    pub dtype: DType,
    /// In bytes.
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    /// The same `bf16` memory as words, which are copied as if they were `f32`s. `columns` must be even.
    pub fn as_pairs(self) -> Self {
        Self { dtype: DType::F32, columns: self.columns / 2, ..self }
    }

    #[inline(always)]
    pub fn row<T>(&self, row: usize) -> *const T {
        std::ptr::with_exposed_provenance(self.address + row * self.stride)
    }
}

per_isa! {
    /// Widens each row to `f32`s, with zeros up to a whole vector.
    ///
    /// # Safety
    /// `from` must be readable, and `to` have as many rows, `stride` apart.
    pub unsafe fn widen<V>(from: Matrix, to: *mut f32, stride: usize) {
        with_float!(from.dtype, T => for row in 0..from.rows {
            for column in (0..from.columns).step_by(V::LANES) {
                // SAFETY: this function's own conditions.
                unsafe {
                    V::load_first(from.row::<T>(row).add(column), from.columns - column)
                        .store(to.add(row * stride + column));
                }
            }
        })
    }
}

per_isa! {
    /// Transposes keys into panels. The last key is repeated to fill its panel.
    ///
    /// # Safety
    /// `keys` must be readable and not empty, and `to` large enough for the panels.
    pub unsafe fn pack_keys<V>(keys: Matrix, to: *mut f32) {
        let (panel, depth) = (PANEL_VECTORS * V::LANES, panel_depth(keys.columns));
        with_float!(keys.dtype, T => for first in (0..keys.rows.next_multiple_of(panel)).step_by(V::LANES) {
            // SAFETY: only the rows and columns of `keys` are read, and a panel's depth is whole vectors.
            unsafe {
                let to = to.add((first - first % panel) * depth + first % panel);
                for column in (0..keys.columns).step_by(V::LANES) {
                    let (mut square, left) = ([V::splat(0.0); MAX_LANES], keys.columns - column);
                    if left >= V::LANES && first + V::LANES <= keys.rows {
                        for (key, vector) in square[..V::LANES].iter_mut().enumerate() {
                            *vector = V::load(keys.row::<T>(first + key).add(column));
                        }
                    } else {
                        let mut edge = square;
                        for (key, vector) in edge[..V::LANES].iter_mut().enumerate() {
                            *vector = V::load_first(keys.row::<T>((first + key).min(keys.rows - 1)).add(column), left);
                        }
                        square = edge;
                    }
                    V::transpose(&mut square);
                    for (channel, vector) in square[..V::LANES].iter().enumerate() {
                        vector.store(to.add((column + channel) * panel));
                    }
                }
            }
        })
    }
}

per_isa! {
    /// Cuts values into panels of channels, with zeros to fill the last.
    ///
    /// # Safety
    /// `values` must be readable and at most a tile, and `to` large enough for the panels.
    pub unsafe fn pack_values<V>(values: Matrix, to: *mut f32) {
        let panel = PANEL_VECTORS * V::LANES;
        with_float!(values.dtype, T => for key in 0..values.rows {
            for first in (0..values.columns).step_by(panel) {
                for lane in (0..panel).step_by(V::LANES) {
                    let column = values.columns.min(first + lane);
                    // SAFETY: this function's own conditions.
                    unsafe {
                        V::load_first(values.row::<T>(key).add(column), values.columns - column)
                            .store(to.add(first * TILE_KEYS + key * panel + lane));
                    }
                }
            }
        })
    }
}
