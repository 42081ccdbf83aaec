use std::arch::x86_64::*;

use attn_spec::DType;

use super::{Avx2, E4M3_OVER_F16, MAX_LANES, Vector};
use crate::Element;

/// Sixteen lanes. It needs AVX-512 F, BW, DQ and VL, and what [`Avx2`] needs.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(__m512);

impl Avx512 {
    /// As `mul_add` where each lane of `self` and of `factor` holds two `bf16`s: both products are added to `term`.
    ///
    /// # Safety
    /// It needs AVX-512 BF16.
    #[inline(always)]
    pub unsafe fn dot_pairs(self, factor: Self, term: Self) -> Self {
        let a = std::mem::transmute::<__m512, __m512bh>(self.0);
        let b = std::mem::transmute::<__m512, __m512bh>(factor.0);
        Self(_mm512_dpbf16_ps(term.0, a, b))
    }

    /// As `mul_add` where each lane holds four `i8`s in `self`, four `u8`s in `factor`, and an `i32` in `term`.
    ///
    /// # Safety
    /// It needs AVX-512 VNNI.
    #[inline(always)]
    pub unsafe fn dot_bytes(self, factor: Self, term: Self) -> Self {
        let (signed, unsigned) = (_mm512_castps_si512(self.0), _mm512_castps_si512(factor.0));
        Self(_mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(term.0), unsigned, signed)))
    }

    /// The lanes of `self` and then those of `next`, rounded to `bf16`, two to a lane.
    ///
    /// # Safety
    /// It needs AVX-512 BF16.
    #[inline(always)]
    pub unsafe fn round_to_pairs(self, next: Self) -> Self {
        Self(std::mem::transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(next.0, self.0)))
    }

    /// Joins two vectors whose values are `bf16`s into pairs, with `self` first.
    ///
    /// # Safety
    /// It needs AVX-512 F.
    #[inline(always)]
    pub unsafe fn pair_with(self, second: Self) -> Self {
        let first = _mm512_srli_epi32::<16>(_mm512_castps_si512(self.0));
        Self(_mm512_castsi512_ps(_mm512_or_si512(first, _mm512_castps_si512(second.0))))
    }

    /// `self`, with 0 from lane `count` on.
    ///
    /// # Safety
    /// It needs AVX-512 F.
    #[inline(always)]
    pub unsafe fn first_lanes(self, count: usize) -> Self {
        Self(_mm512_maskz_mov_ps(((1u32 << count.min(Self::LANES)) - 1) as u16, self.0))
    }

    #[inline(always)]
    unsafe fn add_halves(self) -> Avx2 {
        Avx2(_mm256_add_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0)))
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm512_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn load<T: Element>(from: *const T) -> Self {
        Self(match T::DTYPE {
            DType::F16 => _mm512_cvtph_ps(from.cast::<__m256i>().read_unaligned()),
            DType::Bf16 => {
                let bits = _mm512_cvtepu16_epi32(from.cast::<__m256i>().read_unaligned());
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))
            }
            DType::E4M3 => {
                let bits = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(from.cast::<__m128i>().read_unaligned()));
                // The exponent's top bit holds a copy of the sign. Adding one flips that for NaN alone.
                let flipped =
                    _mm256_and_si256(_mm256_add_epi16(bits, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
                _mm512_mul_ps(_mm512_cvtph_ps(_mm256_xor_si256(bits, flipped)), _mm512_set1_ps(E4M3_OVER_F16))
            }
            DType::E5M2 => {
                _mm512_cvtph_ps(_mm256_slli_epi16::<8>(_mm256_cvtepu8_epi16(from.cast::<__m128i>().read_unaligned())))
            }
            _ => _mm512_loadu_ps(from.cast()),
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm512_storeu_ps(to, self.0);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(_mm512_add_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(_mm512_sub_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(_mm512_mul_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(_mm512_fmadd_ps(self.0, factor.0, term.0))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Self(_mm512_max_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn zero_below(self, value: Self, limit: Self) -> Self {
        Self(_mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(value.0, limit.0), self.0))
    }

    #[inline(always)]
    unsafe fn shift_to_exponent(self) -> Self {
        Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
    }

    #[inline(always)]
    unsafe fn exponent_only(self) -> Self {
        Self(_mm512_and_ps(self.0, _mm512_set1_ps(f32::INFINITY)))
    }

    #[inline(always)]
    unsafe fn quick_exp2(self) -> Option<Self> {
        /// A minimax fit on [0, 1], from the highest power down, with a relative error of 3e-6.
        const EXP2: [f32; 5] = [1.342_668_4e-2, 5.224_242e-2, 2.412_802_1e-1, 6.930_448_4e-1, 1.0];
        let fraction = Self(_mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0));
        let mut power = Self::splat(EXP2[0]);
        for &coefficient in &EXP2[1..] {
            power = power.mul_add(fraction, Self::splat(coefficient));
        }
        // Masked lanes aren't computed, so none takes the slow way to a subnormal result.
        let counts = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(self.0, _mm512_set1_ps(-100.0));
        Some(Self(_mm512_maskz_scalef_ps(counts, power.0, self.0)))
    }

    #[inline(always)]
    unsafe fn add_integers(self, other: Self) -> Self {
        Self(_mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(self.0), _mm512_castps_si512(other.0))))
    }

    #[inline(always)]
    unsafe fn add_shorts(self, other: Self) -> Self {
        Self(_mm512_castsi512_ps(_mm512_add_epi16(_mm512_castps_si512(self.0), _mm512_castps_si512(other.0))))
    }

    #[inline(always)]
    unsafe fn mul_shorts(self, other: Self) -> Self {
        Self(_mm512_castsi512_ps(_mm512_madd_epi16(_mm512_castps_si512(self.0), _mm512_castps_si512(other.0))))
    }

    #[inline(always)]
    unsafe fn integers_to_floats(self) -> Self {
        Self(_mm512_cvtepi32_ps(_mm512_castps_si512(self.0)))
    }

    #[inline(always)]
    unsafe fn largest(self) -> f32 {
        Avx2(_mm256_max_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0))).largest()
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        self.add_halves().sum()
    }

    #[inline(always)]
    unsafe fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
        let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
        let abcd = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
        let Avx2(eight) = Self(abcd).add_halves();
        bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight)))
    }

    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        // A perfect shuffle rotates each element's eight-bit index by one, so four exchange its row and its column.
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        for _ in 0..4 {
            let before = *rows;
            for row in 0..8 {
                rows[2 * row] = Self(_mm512_permutex2var_ps(before[row].0, low, before[row + 8].0));
                rows[2 * row + 1] = Self(_mm512_permutex2var_ps(before[row].0, high, before[row + 8].0));
            }
        }
    }
}
