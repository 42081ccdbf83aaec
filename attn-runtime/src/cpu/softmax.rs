//! The running softmax: each row keeps its largest score so far, and its sum of weights relative to that.

use std::f32::consts::{LN_2, LOG2_E};

use super::isa::per_isa;
use super::loops::{BAND_ROWS, KEY_STEP, SCORE_STRIDE};
use super::math::ROUNDER;
use super::simd::{MAX_LANES, Vector};

/// For each row of a band, the factor on what it has summed so far.
pub type Rescale = [f32; BAND_ROWS.next_multiple_of(MAX_LANES)];

/// Weights below `e` to this power are 0. They change no sum, and their products would be subnormal, which is slow.
const NEGLIGIBLE: f32 = -70.0;

/// A minimax fit of `2^x` on [-1/2, 1/2], from the highest power down, with a relative error of 2e-9.
const EXP2: [f32; 7] = [1.535_334_4e-4, 1.339_887_4e-3, 9.618_438e-3, 5.550_332_4e-2, 2.402_264_8e-1, LN_2, 1.0];
/// The same with an error of 3e-6, for weights of 16 bits.
const COARSE_EXP2: [f32; 5] = [9.582_853e-3, 5.590_642_5e-2, 2.402_409_9e-1, 6.931_242e-1, 1.0];

/// What is subtracted from a row's scores. With nothing visible yet, subtracting the maximum would give NaN.
#[inline(always)]
pub fn shift(max: f32) -> f32 {
    if max == f32::NEG_INFINITY { 0.0 } else { max }
}

/// `e^x` for `x <= 0`. It is exactly 1 at 0 and exactly 0 at `-inf`, and keeps NaN.
///
/// # Safety
/// It needs `V`'s instruction set.
#[inline(always)]
pub unsafe fn exp<V: Vector>(x: V) -> V {
    // SAFETY: this function's own conditions.
    unsafe { exp_by(x, EXP2) }
}

#[inline(always)]
unsafe fn exp_by<V: Vector, const TERMS: usize>(x: V, fit: [f32; TERMS]) -> V {
    // SAFETY: this function's own conditions.
    unsafe {
        let rounded = x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER));
        let fraction = x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER).sub(rounded));
        let mut power = V::splat(fit[0]);
        for &coefficient in &fit[1..] {
            power = power.mul_add(fraction, V::splat(coefficient));
        }
        power.mul(rounded.shift_to_exponent()).zero_below(x, V::splat(NEGLIGIBLE))
    }
}

/// As [`exp`], with five digits if it is `coarse`.
#[inline(always)]
unsafe fn weight<V: Vector>(x: V, coarse: bool) -> V {
    // SAFETY: the conditions are those of `exp`.
    unsafe {
        if !coarse {
            return exp(x);
        }
        if let Some(quick) = x.mul(V::splat(LOG2_E)).quick_exp2() { quick } else { exp_by(x, COARSE_EXP2) }
    }
}

per_isa! {
    /// Turns a band's scores into weights, with zeros up to a multiple of [`KEY_STEP`], and updates each row's
    /// maximum and sum.
    ///
    /// The maximum is subtracted before the change of base, so that the lowest float is a score like any other.
    ///
    /// Weights that are `coarse` serve results of 16 bits or fewer, and need fewer digits.
    ///
    /// # Safety
    /// Only the instruction set.
    pub unsafe fn weigh<V>(scores: &mut [f32], keys: usize, maxima: &mut [f32], sums: &mut [f32], coarse: bool) -> Rescale {
        let (mut rescale, width): (Rescale, _) = ([0.0; _], keys.next_multiple_of(KEY_STEP));
        // SAFETY: each pointer is to a chunk of whole vectors.
        unsafe {
            for ((row, max), rescale) in scores.chunks_mut(SCORE_STRIDE).zip(&mut *maxima).zip(&mut rescale) {
                row[keys..width].fill(f32::NEG_INFINITY);
                let mut largest = [V::splat(f32::NEG_INFINITY); 2];
                for chunk in row[..width].chunks_exact(2 * V::LANES) {
                    largest[0] = V::load(chunk.as_ptr()).max(largest[0]);
                    largest[1] = V::load(chunk.as_ptr().add(V::LANES)).max(largest[1]);
                }
                let (before, largest) = (*max, largest[0].max(largest[1]).largest());
                *max = if largest > before { largest } else { before };
                *rescale = before - shift(*max);
            }
            for chunk in rescale[..maxima.len().next_multiple_of(V::LANES)].chunks_exact_mut(V::LANES) {
                exp(V::load(chunk.as_ptr())).store(chunk.as_mut_ptr());
            }
            for (((row, max), sum), rescale) in scores.chunks_mut(SCORE_STRIDE).zip(&*maxima).zip(sums).zip(&rescale) {
                let (shift, mut added) = (V::splat(shift(*max)), V::splat(0.0));
                for chunk in row[..width].chunks_exact_mut(V::LANES) {
                    let weights = weight(V::load(chunk.as_ptr()).sub(shift), coarse);
                    weights.store(chunk.as_mut_ptr());
                    added = added.add(weights);
                }
                *sum = *sum * rescale + added.sum();
            }
        }
        rescale
    }
}

per_isa! {
    /// Turns one row's scores into weights, from a softmax that is known, with zeros up to a multiple of [`KEY_STEP`].
    ///
    /// # Safety
    /// Only the instruction set.
    pub unsafe fn recover<V>(row: &mut [f32], keys: usize, lse: f32, share: f32) {
        let row = &mut row[..keys.next_multiple_of(KEY_STEP)];
        row[keys..].fill(f32::NEG_INFINITY);
        // SAFETY: each pointer is to a whole vector.
        unsafe {
            let (shift, share, zero) = (V::splat(shift(lse)), V::splat(share), V::splat(0.0));
            for chunk in row.chunks_exact_mut(V::LANES) {
                // Rounding can put a huge score far above its LSE.
                let below = zero.max(shift.sub(V::load(chunk.as_ptr())));
                exp(zero.sub(below)).mul(share).store(chunk.as_mut_ptr());
            }
        }
    }
}
