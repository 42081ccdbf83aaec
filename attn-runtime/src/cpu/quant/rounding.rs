//! The scales of 8-bit attention, and how a number is rounded to each of its types.

use attn_spec::DType;

use crate::cpu::simd::Vector;

/// The largest code of a query or a key.
pub const INT8_MAX: f32 = 127.0;

/// The magnitude that counts towards a scale. A hidden key may hold NaN or an infinity, which must not spread.
#[inline(always)]
pub fn magnitude(value: f32) -> f32 {
    if value.abs() < f32::INFINITY { value.abs() } else { 0.0 }
}

/// The step between the codes of a group whose largest magnitude is this. Its reciprocal is finite.
pub fn int8_scale(largest: f32) -> f32 {
    (largest / INT8_MAX).max(f32::MIN_POSITIVE)
}

/// What a channel of V is divided by. For f16 it is a power of two, which only keeps the channel in range.
pub fn value_scale(dtype: DType, largest: f32) -> f32 {
    const EXPONENT: u32 = 0xff << 23;
    let scale = match dtype {
        DType::E4M3 => largest / crate::E4M3::MAX,
        _ => f32::from_bits(largest.to_bits() & EXPONENT) / 16384.0,
    };
    scale.max(f32::MIN_POSITIVE)
}

/// What weights, which are at most 1, are multiplied by to fill their type's range.
pub fn weight_boost(dtype: DType) -> f32 {
    if dtype == DType::E4M3 { crate::E4M3::MAX } else { 1.0 }
}

/// A narrow float type, as far as rounding to it goes.
#[derive(Clone, Copy, Debug)]
pub struct Precision {
    /// The ratio of its steps to an `f32`'s.
    coarser: f32,
    smallest_normal: f32,
}

impl Precision {
    /// Of E4M3 or f16.
    pub fn of(dtype: DType) -> Self {
        let (mantissa, lowest_exponent) = if dtype == DType::E4M3 { (3, 6) } else { (10, 14) };
        Self { coarser: (1 << (23 - mantissa)) as f32, smallest_normal: 1.0 / (1 << lowest_exponent) as f32 }
    }

    /// The type's nearest value, with ties to even. `value` must be in its range, or not finite, which gives NaN.
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        // Beside a number this much larger, an `f32` has no room for the bits that are to go.
        let power = f32::from_bits(value.to_bits() & 0xff << 23);
        let large = 1.5 * self.coarser * if power > self.smallest_normal { power } else { self.smallest_normal };
        (value + large) - large
    }

    /// As [`round`](Self::round), in each lane.
    ///
    /// # Safety
    /// It needs `V`'s instruction set.
    #[inline(always)]
    pub unsafe fn round_lanes<V: Vector>(self, values: V) -> V {
        // SAFETY: this function's own conditions.
        unsafe {
            let (power, factor) = (values.exponent_only().max(V::splat(self.smallest_normal)), 1.5 * self.coarser);
            power.mul_add(V::splat(-factor), power.mul_add(V::splat(factor), values))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_gives_the_types_own_values() {
        for value in (0..448f32.to_bits()).step_by(1 << 12).map(f32::from_bits).flat_map(|value| [value, -value]) {
            assert_eq!(Precision::of(DType::E4M3).round(value), crate::E4M3::from_f32(value).to_f32(), "{value:e}");
            assert_eq!(Precision::of(DType::F16).round(value), half::f16::from_f32(value).to_f32(), "{value:e}");
        }
    }
}
