//! The two 8-bit floats that a cache can hold, and their scales.

use crate::Result;
use crate::error::ensure;

/// Names the first scale that is NaN or infinite.
pub fn check_scales(name: &str, scales: impl IntoIterator<Item = f32>) -> Result<()> {
    for (at, scale) in scales.into_iter().enumerate() {
        ensure!(scale.is_finite(), "{name}[{at}] is {scale:?}, but a scale must be finite");
    }
    Ok(())
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident, $inner:ty, $max:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The largest finite value.
            pub const MAX: f32 = $max;

            /// The value with this code.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its code.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest value, with ties to even. Larger magnitudes become [`MAX`](Self::MAX), and NaN stays NaN.
            pub fn from_f32(value: f32) -> Self {
                Self(<$inner>::from_f32(value.clamp(-Self::MAX, Self::MAX)).to_bits())
            }

            /// Its exact value.
            pub fn to_f32(self) -> f32 {
                <$inner>::from_bits(self.0).to_f32()
            }
        }
    };
}

fp8!(
    /// FP8 with 4 exponent bits and no infinity: torch's `float8_e4m3fn`.
    E4M3, float8::F8E4M3, 448.0
);
fp8!(
    /// FP8 with 5 exponent bits: the upper half of an f16.
    E5M2, float8::F8E5M2, 57344.0
);

#[cfg(test)]
mod tests {
    use super::{E4M3, E5M2};

    #[test]
    fn every_code_has_its_value_and_comes_back() {
        for code in 0..=255u8 {
            let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
            let magnitude = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) };
            let (narrow, wide) = (E4M3::from_bits(code).to_f32(), E5M2::from_bits(code).to_f32());
            if code & 127 == 127 {
                assert!(narrow.is_nan());
            } else {
                assert_eq!(narrow, if code < 128 { magnitude } else { -magnitude });
                assert_eq!(E4M3::from_f32(narrow).to_bits(), code);
            }
            let half = half::f16::from_bits(u16::from(code) << 8).to_f32();
            assert!(wide == half || (wide.is_nan() && half.is_nan()), "{code:#x} is {wide}, not {half}");
            assert!(!wide.is_finite() || E5M2::from_f32(wide).to_bits() == code);
        }
    }

    #[test]
    fn rounding_saturates_and_ties_go_to_even() {
        assert_eq!(
            [1e9, f32::NEG_INFINITY, 17.0, 19.0].map(|x| E4M3::from_f32(x).to_f32()),
            [448.0, -448.0, 16.0, 20.0]
        );
        assert_eq!([f32::INFINITY, 9.0, 11.0].map(|x| E5M2::from_f32(x).to_f32()), [57344.0, 8.0, 12.0]);
        assert!(E4M3::from_f32(f32::NAN).to_f32().is_nan() && E5M2::from_f32(f32::NAN).to_f32().is_nan());
    }
}
