use std::arch::x86_64::*;

use attn_spec::DType;

use super::{E4M3_OVER_F16, MAX_LANES, Vector};
use crate::Element;

/// Eight lanes. It needs AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(pub(super) __m256);

impl Avx2 {
    /// As [`Avx512::dot_bytes`](super::Avx512::dot_bytes).
    ///
    /// # Safety
    /// It needs AVX-VNNI.
    #[inline(always)]
    pub unsafe fn dot_bytes(self, factor: Self, term: Self) -> Self {
        let (signed, unsigned) = (_mm256_castps_si256(self.0), _mm256_castps_si256(factor.0));
        Self(_mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(_mm256_castps_si256(term.0), unsigned, signed)))
    }

    #[inline(always)]
    unsafe fn halves(self) -> (__m128, __m128) {
        (_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0))
    }

    /// Transposes the low halves of four rows, and their high halves.
    #[inline(always)]
    unsafe fn transpose_halves(a: Self, b: Self, c: Self, d: Self) -> [__m256; 4] {
        let (ab_low, ab_high) = (_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
        let (cd_low, cd_high) = (_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
        [
            _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
            _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
            _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
            _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
        ]
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm256_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn load<T: Element>(from: *const T) -> Self {
        Self(match T::DTYPE {
            DType::F16 => _mm256_cvtph_ps(from.cast::<__m128i>().read_unaligned()),
            DType::Bf16 => {
                let bits = _mm256_cvtepu16_epi32(from.cast::<__m128i>().read_unaligned());
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits))
            }
            DType::E4M3 => {
                let bits =
                    _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(from.cast::<i64>().read_unaligned())));
                // As for `Avx512`.
                let flipped = _mm_and_si128(_mm_add_epi16(bits, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
                _mm256_mul_ps(_mm256_cvtph_ps(_mm_xor_si128(bits, flipped)), _mm256_set1_ps(E4M3_OVER_F16))
            }
            DType::E5M2 => {
                let bytes = _mm_cvtsi64_si128(from.cast::<i64>().read_unaligned());
                _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), bytes))
            }
            _ => _mm256_loadu_ps(from.cast()),
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm256_storeu_ps(to, self.0);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(_mm256_add_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(_mm256_sub_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(_mm256_mul_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(_mm256_fmadd_ps(self.0, factor.0, term.0))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Self(_mm256_max_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn zero_below(self, value: Self, limit: Self) -> Self {
        Self(_mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(value.0, limit.0), self.0))
    }

    #[inline(always)]
    unsafe fn shift_to_exponent(self) -> Self {
        Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
    }

    #[inline(always)]
    unsafe fn exponent_only(self) -> Self {
        Self(_mm256_and_ps(self.0, _mm256_set1_ps(f32::INFINITY)))
    }

    #[inline(always)]
    unsafe fn add_integers(self, other: Self) -> Self {
        Self(_mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(self.0), _mm256_castps_si256(other.0))))
    }

    #[inline(always)]
    unsafe fn add_shorts(self, other: Self) -> Self {
        Self(_mm256_castsi256_ps(_mm256_add_epi16(_mm256_castps_si256(self.0), _mm256_castps_si256(other.0))))
    }

    #[inline(always)]
    unsafe fn mul_shorts(self, other: Self) -> Self {
        Self(_mm256_castsi256_ps(_mm256_madd_epi16(_mm256_castps_si256(self.0), _mm256_castps_si256(other.0))))
    }

    #[inline(always)]
    unsafe fn integers_to_floats(self) -> Self {
        Self(_mm256_cvtepi32_ps(_mm256_castps_si256(self.0)))
    }

    #[inline(always)]
    unsafe fn largest(self) -> f32 {
        let (low, high) = self.halves();
        let four = _mm_max_ps(low, high);
        let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let (low, high) = self.halves();
        let four = _mm_add_ps(low, high);
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        let ab = _mm256_add_ps(_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
        let cd = _mm256_add_ps(_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
        let abcd = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
        let (low, high) = Self(abcd).halves();
        bytemuck::cast(_mm_add_ps(low, high))
    }

    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        let top = Self::transpose_halves(rows[0], rows[1], rows[2], rows[3]);
        let bottom = Self::transpose_halves(rows[4], rows[5], rows[6], rows[7]);
        for column in 0..4 {
            rows[column] = Self(_mm256_permute2f128_ps::<0x20>(top[column], bottom[column]));
            rows[column + 4] = Self(_mm256_permute2f128_ps::<0x31>(top[column], bottom[column]));
        }
    }
}
