use std::array::from_fn;

use attn_spec::DType;

use super::{E4M3_OVER_F16, MAX_LANES, Vector};
use crate::Element;
use crate::cpu::math::{widen_bf16, widen_f16};

static E4M3_VALUES: [f32; 256] = fp8_values(DType::E4M3);
static E5M2_VALUES: [f32; 256] = fp8_values(DType::E5M2);

const fn fp8_values(dtype: DType) -> [f32; 256] {
    let (mut values, mut code) = ([0.0; 256], 0);
    while code < 256 {
        values[code as usize] = match dtype {
            DType::E4M3 if code & 0x7f == 0x7f => f32::NAN,
            DType::E4M3 => E4M3_OVER_F16 * widen_f16((code & 0x80) << 8 | (code & 0x7f) << 7),
            _ => widen_f16(code << 8),
        };
        code += 1;
    }
    values
}

/// Four lanes in plain Rust, which the compiler maps to the target's baseline: SSE2, say, or scalars.
#[derive(Clone, Copy, Debug)]
pub struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn shorts(self) -> [i16; 8] {
        bytemuck::cast(self.0)
    }

    #[inline(always)]
    fn zip(self, other: Self, op: impl Fn(f32, f32) -> f32) -> Self {
        let (Self(a), Self(b)) = (self, other);
        Self([op(a[0], b[0]), op(a[1], b[1]), op(a[2], b[2]), op(a[3], b[3])])
    }
}

impl Vector for Portable {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load<T: Element>(from: *const T) -> Self {
        Self(match T::DTYPE {
            DType::F16 => from.cast::<[u16; 4]>().read_unaligned().map(widen_f16),
            DType::Bf16 => from.cast::<[u16; 4]>().read_unaligned().map(widen_bf16),
            DType::E4M3 => from.cast::<[u8; 4]>().read_unaligned().map(|code| E4M3_VALUES[usize::from(code)]),
            DType::E5M2 => from.cast::<[u8; 4]>().read_unaligned().map(|code| E5M2_VALUES[usize::from(code)]),
            _ => from.cast::<[f32; 4]>().read_unaligned(),
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<[f32; 4]>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        self.zip(other, |a, b| a - b)
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        self.zip(other, |a, b| a * b)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        // Without the instruction, a fused operation is a library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            return Self(from_fn(|lane| self.0[lane].mul_add(factor.0[lane], term.0[lane])));
        }
        self.mul(factor).add(term)
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    unsafe fn zero_below(self, value: Self, limit: Self) -> Self {
        let keep = value.zip(limit, |value, limit| f32::from_bits(if value < limit { 0 } else { u32::MAX }));
        self.zip(keep, |a, keep| f32::from_bits(a.to_bits() & keep.to_bits()))
    }

    #[inline(always)]
    unsafe fn shift_to_exponent(self) -> Self {
        self.zip(self, |a, _| f32::from_bits(a.to_bits() << 23))
    }

    #[inline(always)]
    unsafe fn exponent_only(self) -> Self {
        self.zip(self, |a, _| f32::from_bits(a.to_bits() & f32::INFINITY.to_bits()))
    }

    #[inline(always)]
    unsafe fn add_integers(self, other: Self) -> Self {
        self.zip(other, |a, b| f32::from_bits(a.to_bits().wrapping_add(b.to_bits())))
    }

    #[inline(always)]
    unsafe fn add_shorts(self, other: Self) -> Self {
        let (a, b) = (self.shorts(), other.shorts());
        Self(bytemuck::cast::<[i16; 8], _>(from_fn(|at| a[at].wrapping_add(b[at]))))
    }

    #[inline(always)]
    unsafe fn mul_shorts(self, other: Self) -> Self {
        let (a, b) = (self.shorts(), other.shorts());
        let product = |at: usize| i32::from(a[at]).wrapping_mul(b[at].into());
        Self(from_fn(|lane| f32::from_bits(product(2 * lane).wrapping_add(product(2 * lane + 1)).cast_unsigned())))
    }

    #[inline(always)]
    unsafe fn integers_to_floats(self) -> Self {
        self.zip(self, |a, _| a.to_bits().cast_signed() as f32)
    }

    #[inline(always)]
    unsafe fn largest(self) -> f32 {
        self.0[0].max(self.0[2]).max(self.0[1].max(self.0[3]))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    unsafe fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        [a.sum(), b.sum(), c.sum(), d.sum()]
    }

    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        let [Self(a), Self(b), Self(c), Self(d), ..] = *rows;
        for lane in 0..Self::LANES {
            rows[lane] = Self([a[lane], b[lane], c[lane], d[lane]]);
        }
    }
}
