//! AMX's tile registers. Stable Rust has neither intrinsics nor detection for them, so this is `asm!` and CPUID.
//!
//! A register block is two strips of rows by two vectors of columns. Tiles 0 to 3 hold its sums, 4 and 5 the strips of
//! the left operand, and 6 and 7 the vectors of the right one.
//!
//! # Safety
//! Every operation needs a [`Session`] on its thread, and a pointer must be valid for its tile's rows of one vector.

#![allow(clippy::missing_safety_doc, reason = "the operations share the conditions above")]

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;
use std::sync::LazyLock;

use super::MAX_LANES;
use crate::cpu::loops::BAND_ROWS;

/// The rows in a tile of sums, or of the left operand.
pub const STRIP_ROWS: usize = BAND_ROWS / 2;

/// Whether the processor has tiles for `bf16`s and bytes, and this process may use them.
pub fn is_usable() -> bool {
    const BF16_TILE_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    static USABLE: LazyLock<bool> =
        LazyLock::new(|| __cpuid_count(7, 0).edx & BF16_TILE_INT8 == BF16_TILE_INT8 && is_permitted());
    *USABLE
}

/// Whether the processor has tiles for `bf16`s, usable or not.
pub fn is_built_in() -> bool {
    __cpuid_count(7, 0).edx & 1 << 22 != 0
}

/// Tiles make signal frames larger, so Linux wants to be asked. It refuses if a thread's signal stack is too small.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    use std::ffi::c_long;
    const ARCH_PRCTL: c_long = 158;
    const ARCH_REQ_XCOMP_PERM: c_long = 0x1023;
    const XFEATURE_XTILEDATA: c_long = 18;
    unsafe extern "C" {
        fn syscall(number: c_long, ...) -> c_long;
    }
    // SAFETY: the request takes no pointer, and changes only what the process may execute.
    unsafe { syscall(ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Shapes {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

static SHAPES: Shapes = {
    let (mut shapes, mut tile) = (Shapes { palette: 1, reserved: [0; _], row_bytes: [0; _], rows: [0; _] }, 0);
    while tile < 8 {
        shapes.row_bytes[tile] = size_of::<[f32; MAX_LANES]>() as u16;
        shapes.rows[tile] = if tile < 6 { STRIP_ROWS } else { MAX_LANES } as u8;
        tile += 1;
    }
    shapes
};

/// One thread's use of the tiles. The thread may be another library's, so their shapes are set every time.
pub struct Session(PhantomData<*const ()>);

impl Session {
    /// # Safety
    /// AMX must be [usable](is_usable), and nothing else on this thread use it while the session lasts.
    pub unsafe fn begin() -> Self {
        asm!("ldtilecfg [{}]", in(reg) &raw const SHAPES, options(nostack, readonly, preserves_flags));
        Self(PhantomData)
    }
}

impl Drop for Session {
    /// Tiles that are in use slow every context switch.
    fn drop(&mut self) {
        // SAFETY: the machine has AMX, since the session began.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

/// Clears a tile.
#[inline(always)]
pub unsafe fn zero<const TILE: u8>() {
    asm!("tilezero tmm{}", const TILE, options(nostack, nomem, preserves_flags));
}

/// Reads rows that are `stride` words apart.
#[inline(always)]
pub unsafe fn load<const TILE: u8>(from: *const f32, stride: usize) {
    asm!("tileloadd tmm{}, [{} + {} * 4]", const TILE, in(reg) from, in(reg) stride, options(nostack, readonly, preserves_flags));
}

/// Writes rows that are `stride` words apart.
#[inline(always)]
pub unsafe fn store<const TILE: u8>(to: *mut f32, stride: usize) {
    asm!("tilestored [{} + {} * 4], tmm{}", in(reg) to, in(reg) stride, const TILE, options(nostack, preserves_flags));
}

/// Adds the product of two tiles whose words are pairs of `bf16`s to one of `f32`s.
#[inline(always)]
pub unsafe fn dot_pairs<const SUMS: u8, const LEFT: u8, const RIGHT: u8>() {
    asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT, options(nostack, nomem, preserves_flags));
}

/// Adds the product of two tiles of `i8`s to one of `i32`s.
#[inline(always)]
pub unsafe fn dot_bytes<const SUMS: u8, const LEFT: u8, const RIGHT: u8>() {
    asm!("tdpbssd tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT, options(nostack, nomem, preserves_flags));
}
