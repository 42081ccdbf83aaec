//! The vector vocabulary that generated loops and the runtime's own routines are written in.
//!
//! Every operation is forced inline, and compiles to its instruction only inside a function that enables the
//! instruction set. A closure is not such a function, so vector code uses loops.

#![allow(unsafe_op_in_unsafe_fn, reason = "each body is one operation, under the conditions that `Vector` states")]

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use crate::Element;

/// The lanes of the widest vector. Scratch rows are padded to a multiple of it.
pub const MAX_LANES: usize = 16;

/// An E4M3 is this times the `f16` that has its sign, exponent and fraction.
const E4M3_OVER_F16: f32 = 256.0;

/// A register of `f32`s.
///
/// # Safety
/// Every method needs the implementer's instruction set. A pointer must be valid for `LANES` elements, and need not
/// be aligned.
#[allow(clippy::missing_safety_doc, reason = "the methods share the conditions above")]
pub trait Vector: Copy {
    /// The elements in one register.
    const LANES: usize;

    /// `value` in every lane.
    unsafe fn splat(value: f32) -> Self;
    /// Reads `f32`s, or widens floats of 16 or 8 bits.
    unsafe fn load<T: Element>(from: *const T) -> Self;
    /// Writes every lane.
    unsafe fn store(self, to: *mut f32);
    /// `self + other`.
    unsafe fn add(self, other: Self) -> Self;
    /// `self - other`.
    unsafe fn sub(self, other: Self) -> Self;
    /// `self * other`.
    unsafe fn mul(self, other: Self) -> Self;
    /// `self * factor + term`, fused where the hardware has that.
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The larger, or `other` where either is NaN.
    unsafe fn max(self, other: Self) -> Self;
    /// `self`, with 0 where `value < limit`.
    unsafe fn zero_below(self, value: Self, limit: Self) -> Self;
    /// The low nine bits of each lane, moved to the sign and the exponent.
    unsafe fn shift_to_exponent(self) -> Self;
    /// `self` without its sign and its fraction.
    unsafe fn exponent_only(self) -> Self;
    /// The wrapping sum, where each lane holds an `i32`.
    unsafe fn add_integers(self, other: Self) -> Self;
    /// The wrapping sums, where each lane holds two `i16`s.
    unsafe fn add_shorts(self, other: Self) -> Self;
    /// Both products of each lane's two `i16`s, summed in an `i32`.
    unsafe fn mul_shorts(self, other: Self) -> Self;
    /// The values of lanes that hold `i32`s.
    unsafe fn integers_to_floats(self) -> Self;
    /// The largest lane. None may be NaN.
    unsafe fn largest(self) -> f32;
    /// The sum of the lanes.
    unsafe fn sum(self) -> f32;
    /// The sum of each vector's lanes.
    unsafe fn sums(vectors: [Self; 4]) -> [f32; 4];
    /// Transposes the first `LANES` rows.
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]);

    /// `2^self` for `self <= 0` to five digits, if the instruction set has a short way to that.
    #[inline(always)]
    unsafe fn quick_exp2(self) -> Option<Self> {
        None
    }

    /// Asks for the cache line at `address`, which may be any address at all.
    #[inline(always)]
    unsafe fn prefetch<T>(_address: *const T) {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }

    /// Winograd's inner product, on `i16`s: one multiplication adds `a·b + c·d` to the `i32`s of `term`, and with them
    /// `a·c + b·d`, which the caller knows beforehand. Some cores add three times as fast as they multiply.
    #[inline(always)]
    unsafe fn dot_crossed(a: Self, b: Self, c: Self, d: Self, term: Self) -> Self {
        a.add_shorts(d).mul_shorts(c.add_shorts(b)).add_integers(term)
    }

    /// The magnitude, or NaN.
    #[inline(always)]
    unsafe fn abs(self) -> Self {
        self.max(Self::splat(0.0).sub(self))
    }

    /// As [`load`](Self::load) for the first `count` lanes, if there are as many, and 0 in the others.
    #[inline(always)]
    unsafe fn load_first<T: Element>(from: *const T, count: usize) -> Self {
        if count >= Self::LANES {
            return Self::load(from);
        }
        Self::load(padded(from.cast(), count * size_of::<T>()).as_ptr().cast::<T>())
    }
}

/// A copy of fewer bytes than a vector has, and then zeros. Out of line, so that loops keep their registers.
#[cold]
#[inline(never)]
unsafe fn padded(from: *const u8, bytes: usize) -> [u32; MAX_LANES] {
    let mut copy = [0; MAX_LANES];
    from.copy_to_nonoverlapping(copy.as_mut_ptr().cast(), bytes);
    copy
}
