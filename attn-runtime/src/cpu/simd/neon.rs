use std::arch::aarch64::*;
use std::arch::asm;

use attn_spec::DType;

use super::{E4M3_OVER_F16, MAX_LANES, Vector};
use crate::Element;

/// Four lanes. It needs NEON.
#[derive(Clone, Copy, Debug)]
pub struct Neon(float32x4_t);

impl Neon {
    /// As `mul_add` where each lane holds four `i8`s in `self` and in `factor`, and an `i32` in `term`.
    ///
    /// # Safety
    /// It needs the dot product extension.
    #[inline]
    #[target_feature(enable = "dotprod")]
    pub unsafe fn dot_bytes(self, factor: Self, Self(mut term): Self) -> Self {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) term, in(vreg) self.0, in(vreg) factor.0,
            options(pure, nomem, nostack, preserves_flags),
        );
        Self(term)
    }

    #[inline(always)]
    unsafe fn of_bits(bits: uint32x4_t) -> Self {
        Self(vreinterpretq_f32_u32(bits))
    }

    #[inline(always)]
    unsafe fn bits(self) -> uint32x4_t {
        vreinterpretq_u32_f32(self.0)
    }

    #[inline(always)]
    unsafe fn of_f16s(bits: uint16x4_t) -> Self {
        let wide;
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) bits, options(pure, nomem, nostack, preserves_flags));
        Self(wide)
    }
}

/// Four bytes, each at the top of an `i16`.
#[inline(always)]
unsafe fn high_bytes(from: *const u32) -> int16x4_t {
    vget_low_s16(vshll_n_s8::<8>(vcreate_s8(from.read_unaligned().into())))
}

impl Vector for Neon {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(vdupq_n_f32(value))
    }

    #[inline(always)]
    unsafe fn load<T: Element>(from: *const T) -> Self {
        match T::DTYPE {
            DType::F16 => Self::of_f16s(from.cast::<uint16x4_t>().read_unaligned()),
            DType::Bf16 => Self::of_bits(vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned())),
            DType::E4M3 => {
                let bits = vreinterpret_u16_s16(vshr_n_s16::<1>(high_bytes(from.cast())));
                // The exponent's top bit holds a copy of the sign. Adding one flips that for NaN alone.
                let flipped = vand_u16(vadd_u16(bits, vdup_n_u16(0x80)), vdup_n_u16(0x4000));
                Self::of_f16s(veor_u16(bits, flipped)).mul(Self::splat(E4M3_OVER_F16))
            }
            DType::E5M2 => Self::of_f16s(vreinterpret_u16_s16(high_bytes(from.cast()))),
            _ => Self(from.cast::<float32x4_t>().read_unaligned()),
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<float32x4_t>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(vaddq_f32(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(vsubq_f32(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(vmulq_f32(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(vfmaq_f32(term.0, self.0, factor.0))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        // Neither of NEON's maxima takes a side at NaN.
        Self(vbslq_f32(vcgtq_f32(self.0, other.0), self.0, other.0))
    }

    #[inline(always)]
    unsafe fn zero_below(self, value: Self, limit: Self) -> Self {
        Self::of_bits(vbicq_u32(self.bits(), vcltq_f32(value.0, limit.0)))
    }

    #[inline(always)]
    unsafe fn shift_to_exponent(self) -> Self {
        Self::of_bits(vshlq_n_u32::<23>(self.bits()))
    }

    #[inline(always)]
    unsafe fn exponent_only(self) -> Self {
        Self::of_bits(vandq_u32(self.bits(), vdupq_n_u32(f32::INFINITY.to_bits())))
    }

    #[inline(always)]
    unsafe fn add_integers(self, other: Self) -> Self {
        Self::of_bits(vaddq_u32(self.bits(), other.bits()))
    }

    #[inline(always)]
    unsafe fn add_shorts(self, other: Self) -> Self {
        Self(vreinterpretq_f32_s16(vaddq_s16(vreinterpretq_s16_f32(self.0), vreinterpretq_s16_f32(other.0))))
    }

    #[inline(always)]
    unsafe fn mul_shorts(self, other: Self) -> Self {
        let (a, b) = (vreinterpretq_s16_f32(self.0), vreinterpretq_s16_f32(other.0));
        Self(vreinterpretq_f32_s32(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))))
    }

    #[inline(always)]
    unsafe fn integers_to_floats(self) -> Self {
        Self(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0)))
    }

    #[inline(always)]
    unsafe fn largest(self) -> f32 {
        vmaxvq_f32(self.0)
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        vaddvq_f32(self.0)
    }

    #[inline(always)]
    unsafe fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        let mut sums = [0.0; 4];
        vst1q_f32(sums.as_mut_ptr(), vpaddq_f32(vpaddq_f32(a.0, b.0), vpaddq_f32(c.0, d.0)));
        sums
    }

    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        let (even, odd) = (vzipq_f32(rows[0].0, rows[2].0), vzipq_f32(rows[1].0, rows[3].0));
        let (low, high) = (vzipq_f32(even.0, odd.0), vzipq_f32(even.1, odd.1));
        [rows[0], rows[1], rows[2], rows[3]] = [Self(low.0), Self(low.1), Self(high.0), Self(high.1)];
    }

    #[inline(always)]
    unsafe fn prefetch<T>(address: *const T) {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}
