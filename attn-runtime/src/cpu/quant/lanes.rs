//! The vector loops of 8-bit attention. Rows of floats have zeros, or anything that isn't used, up to whole vectors.

use super::rounding::Precision;
use crate::cpu::isa::{per_isa, with_float};
use crate::cpu::loops::{KEY_STEP, SCORE_STRIDE, Word};
use crate::cpu::rows::Rows;

/// Adding it to a small float leaves the nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

per_isa! {
    /// Adds `share` of each finite element to `mean`, and raises `largest` to its magnitude.
    ///
    /// # Safety
    /// `from` must be readable.
    pub unsafe fn survey<V>(from: &Rows, share: f32, mean: &mut [f32], largest: &mut [f32]) {
        let columns = from.columns;
        assert!(columns.next_multiple_of(V::LANES) <= mean.len().min(largest.len()));
        // SAFETY: this function's own conditions.
        unsafe {
            with_float!(from.dtype, T => for column in (0..columns).step_by(V::LANES) {
                let (mean, largest) = (mean.as_mut_ptr().add(column), largest.as_mut_ptr().add(column));
                let (mut sum, mut most) = (V::splat(0.0), V::load(largest));
                for row in 0..from.count {
                    let values = V::load_first(from.row::<T>(row).add(column), columns - column);
                    // Only NaN and the infinities have an infinite power of two.
                    let values = values.zero_below(V::splat(f32::MAX), values.exponent_only());
                    (sum, most) = (values.mul_add(V::splat(share), sum), values.abs().max(most));
                }
                V::load(mean).add(sum).store(mean);
                most.store(largest);
            })
        }
    }
}

per_isa! {
    /// Copies each row less `mean`, and finds its largest magnitude, which is NaN unless all is finite.
    ///
    /// # Safety
    /// `from` must be readable, and `mean` have its columns in whole vectors.
    pub unsafe fn centre<V>(from: &Rows, mean: *const f32, to: &mut [f32], stride: usize, largest: &mut [f32]) {
        let columns = from.columns;
        assert!(columns.next_multiple_of(V::LANES) <= stride && from.count * stride <= to.len());
        // SAFETY: this function's own conditions.
        unsafe {
            with_float!(from.dtype, T => for (row, largest) in largest[..from.count].iter_mut().enumerate() {
                let (start, to, zero) = (from.row::<T>(row), to.as_mut_ptr().add(row * stride), V::splat(0.0));
                let (mut most, mut probe) = (zero, zero);
                for column in (0..columns).step_by(V::LANES) {
                    let values = V::load_first(start.add(column), columns - column).sub(V::load(mean.add(column)));
                    values.store(to.add(column));
                    (most, probe) = (values.abs().max(most), values.mul_add(zero, probe));
                }
                *largest = most.largest() + probe.sum();
            })
        }
    }
}

per_isa! {
    /// Writes the codes of a row's multiples of `scale`, whose channels come in fours. Returns the bits of what its
    /// sums [start](crate::cpu::loops::Codes::start) from.
    ///
    /// # Safety
    /// Only the instruction set.
    pub unsafe fn encode<V>(row: &[f32], scale: f32, word: Word, is_key: bool, to: &mut [f32]) -> f32 {
        const BIAS: i32 = 128;
        let (factor, mut excess) = (scale.recip(), 0i32);
        let code = |value: f32| (value * factor + ROUNDER).to_bits() as i8;
        if word == Word::Shorts {
            let to = &mut bytemuck::cast_slice_mut::<f32, i16>(to)[..row.len()];
            for (to, &value) in to.iter_mut().zip(row) {
                *to = code(value).into();
            }
            for four in to.as_chunks::<4>().0 {
                excess += i32::from(four[0] * four[2]) + i32::from(four[1] * four[3]);
            }
        } else {
            let to = &mut bytemuck::cast_slice_mut::<f32, i8>(to)[..row.len()];
            let bias = if word == Word::BiasedBytes && is_key { BIAS as i8 } else { 0 };
            for (to, &value) in to.iter_mut().zip(row) {
                *to = code(value).wrapping_add(bias);
            }
            for &code in if word == Word::BiasedBytes && !is_key { &*to } else { &[] } {
                excess += BIAS * i32::from(code);
            }
        }
        f32::from_bits((-excess).cast_unsigned())
    }
}

per_isa! {
    /// Copies each row, with every channel times its factor and rounded.
    ///
    /// # Safety
    /// `from` must be readable.
    pub unsafe fn round_values<V>(from: &Rows, factors: &[f32], precision: Precision, to: &mut [f32], stride: usize) {
        let columns = from.columns;
        assert!(columns.next_multiple_of(V::LANES) <= stride.min(factors.len()) && from.count * stride <= to.len());
        // SAFETY: this function's own conditions.
        unsafe {
            with_float!(from.dtype, T => for row in 0..from.count {
                let (start, to) = (from.row::<T>(row), to.as_mut_ptr().add(row * stride));
                for column in (0..columns).step_by(V::LANES) {
                    let values = V::load_first(start.add(column), columns - column);
                    precision.round_lanes(values.mul(V::load(factors.as_ptr().add(column)))).store(to.add(column));
                }
            })
        }
    }
}

per_isa! {
    /// Multiplies a band's weights by `boost`, and rounds them.
    ///
    /// # Safety
    /// Only the instruction set.
    pub unsafe fn round_weights<V>(weights: &mut [f32], keys: usize, boost: f32, precision: Precision) {
        for row in weights.chunks_mut(SCORE_STRIDE) {
            for chunk in row[..keys.next_multiple_of(KEY_STEP)].chunks_exact_mut(V::LANES) {
                // SAFETY: the chunk is a whole vector.
                unsafe { precision.round_lanes(V::load(chunk.as_ptr()).mul(V::splat(boost))).store(chunk.as_mut_ptr()) };
            }
        }
    }
}
