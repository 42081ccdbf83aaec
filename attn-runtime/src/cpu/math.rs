//! The IR's costly operations without branches or library calls, so that loops over them vectorise.
//!
//! Nothing here is fused, so every instruction set gives the same bits.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// Adding it to a small `f32` leaves the nearest integer, plus the exponent's bias, in the low bits.
pub(super) const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
/// The same for an `f64`.
const WIDE_ROUNDER: f64 = (3u64 << 51) as f64 + 1023.0;

/// A polynomial, with its coefficients from the highest power down.
macro_rules! horner {
    ($x:expr; $first:expr $(, $next:expr)+) => {{
        let value = $first;
        $(let value = value * $x + $next;)+
        value
    }};
}

/// The `f16` with these bits.
#[inline(always)]
pub const fn widen_f16(bits: u16) -> f32 {
    const REBIAS: u32 = (127 - 15) << 23;
    let (sign, rest) = ((bits as u32 & 0x8000) << 16, bits as u32 & 0x7fff);
    let subnormal = (rest as i32 as f32 / (1 << 24) as f32).to_bits();
    let normal = (rest << 13) + if rest >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    f32::from_bits(sign | if rest < 0x400 { subnormal } else { normal })
}

/// The `bf16` with these bits.
#[inline(always)]
pub fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// `a / b`, which wraps, and is 0 if `b` is.
#[inline(always)]
pub fn div(a: i32, b: i32) -> i32 {
    // A quotient of `i32`s that is no integer is too far from one for an `f64` to round to it.
    let quotient = f64::from(a) / f64::from(b);
    let wrapped = if quotient.abs() < -f64::from(i32::MIN) { quotient } else { i32::MIN.into() };
    // SAFETY: the value is finite, and its whole part is an `i32`. `as` would saturate, which doesn't vectorise.
    if b == 0 { 0 } else { unsafe { wrapped.to_int_unchecked() } }
}

/// `a % b`, which wraps, and is `a` if `b` is 0.
#[inline(always)]
pub fn rem(a: i32, b: i32) -> i32 {
    a.wrapping_sub(div(a, b).wrapping_mul(b))
}

/// `e^x`. It is computed in `f64`, so that it nearly always is the nearest `f32`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = f64::from(x.clamp(-110.0, 90.0));
    let rounded = x * LOG2_E + WIDE_ROUNDER;
    let r = x - (rounded - WIDE_ROUNDER) * LN_2;
    let series = horner!(r; 1.0 / 3_628_800.0, 1.0 / 362_880.0, 1.0 / 40_320.0, 1.0 / 5_040.0, 1.0 / 720.0, 1.0 / 120.0,
        1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0);
    (series * f64::from_bits(rounded.to_bits() << 52)) as f32
}

/// The natural log. It is computed in `f64`, because bucket edges such as T5's depend on its last bit.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    // x = 2^exponent * m with m between the roots of 1/2 and 2, and ln m = 2 atanh((m - 1) / (m + 1)).
    let bits = f64::from(x).to_bits();
    let exponent = (bits.wrapping_sub(FRAC_1_SQRT_2.to_bits()) >> 32) as i32 >> 20;
    let m = f64::from_bits(bits.wrapping_sub((exponent as u64) << 52));
    let z = (m - 1.0) / (m + 1.0);
    let series = horner!(z * z; 2.0 / 15.0, 2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0);
    let log = (f64::from(exponent) * LN_2 + z * series) as f32;
    let at_edge = if x == 0.0 { f32::NEG_INFINITY } else { x + f32::INFINITY };
    let special = if x < 0.0 { f32::NAN } else { at_edge };
    if (x > 0.0) & (x < f32::INFINITY) { log } else { special }
}

/// The hyperbolic tangent, within three units in the last place.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // ln 2 in two parts, the first so short that its small multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (LN_2 - LN_2_HIGH as f64) as f32;
    // tanh x = g / (g + 2) with g = e^2x - 1, which is found without cancellation. Past 10 the result rounds to 1.
    let y = 2.0 * if x.abs() > 10.0 { 10.0 } else { x.abs() };
    let rounded = y * LOG2_E as f32 + ROUNDER;
    let (halvings, power) = (rounded - ROUNDER, f32::from_bits(rounded.to_bits() << 23));
    let r = y - halvings * LN_2_HIGH - halvings * LN_2_LOW;
    let small = r + r * r * horner!(r; 1.0 / 5_040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5);
    let growth = power * small + (power - 1.0);
    (growth / (growth + 2.0)).copysign(x)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_within(steps: u32, ours: fn(f32) -> f32, exact: fn(f64) -> f64) {
        let special = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, f32::NAN];
        for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(special) {
            let (got, expected) = (ours(x), exact(x.into()) as f32);
            let near = got.to_bits().abs_diff(expected.to_bits()) <= steps;
            assert!(if expected.is_nan() { got.is_nan() } else { near }, "at {x:e}: {got:e}, not {expected:e}");
        }
    }

    #[test]
    fn functions_are_accurate_everywhere() {
        assert_within(1, exp, f64::exp);
        assert_within(1, ln, f64::ln);
        assert_within(3, tanh, f64::tanh);
    }

    #[test]
    fn the_log_of_a_distance_is_the_nearest_float() {
        for distance in 1..100_000 {
            let x = distance as f32 / 8.0;
            assert_eq!(ln(x), f64::from(x).ln() as f32, "at {x}");
        }
    }

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (got, expected) = (widen_f16(bits), half::f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan()), "{bits:#x}");
        }
    }

    #[test]
    fn division_is_total_and_exact() {
        let values = [i32::MIN, i32::MIN + 1, -1000, -7, -1, 0, 1, 2, 3, 7, 49, 46_341, i32::MAX - 1, i32::MAX];
        for (a, b) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
            let expected = if b == 0 { (0, a) } else { (a.wrapping_div(b), a.wrapping_rem(b)) };
            assert_eq!((div(a, b), rem(a, b)), expected, "{a} by {b}");
        }
    }
}
