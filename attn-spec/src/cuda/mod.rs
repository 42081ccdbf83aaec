//! What a generated CUDA kernel and its launcher agree on.

pub mod backward;
mod bias;
pub mod int8;
mod params;

pub use bias::Bias;
pub(crate) use params::shared_structs;
pub use params::{CStruct, Deal, Divisor, Params, STRUCTS, Strided};

use crate::ir::{Expr, TileRule};
use crate::{Key, Program};

/// The symbols of a module. Every module has `MAIN`.
pub mod entry {
    use std::ffi::CStr;

    /// Attention itself.
    pub const MAIN: &CStr = c"attend";
    /// Numbers the tiles of a ragged batch, and clears the rows that belong to no sequence.
    pub const PREPARE: &CStr = c"prepare_ragged";
    /// Builds the block map. The tiled families have it, if intervals can't decide the mask.
    pub const MAP: &CStr = c"map_blocks";
    /// Writes the weights. Only the simple family has it.
    pub const PROBS: &CStr = c"write_probs";
    /// Sums each key's weights. Only the simple family has it.
    pub const MASS: &CStr = c"sum_mass";
    /// Joins the pieces of split rows. The packed families have it.
    pub const COMBINE: &CStr = c"combine_pieces";
}

/// Threads of a block of [`entry::PREPARE`].
pub const PREPARE_THREADS: u32 = 256;
/// Threads of a block of [`entry::MAP`].
pub const MAP_THREADS: u32 = 256;
/// Threads of a block of [`entry::COMBINE`].
pub const COMBINE_THREADS: u32 = 128;
/// Of a thread block of [`Family::Decode`], which may be launched as large as several.
pub const MOST_DECODE_THREADS: u32 = 256;
/// Up to this many queries, a sequence's keys are read less often with its heads packed than with a tile for each.
pub const SHORT_QUERIES: usize = 16;
/// Channels in a 128-byte panel of shared memory, which is also the width of a TMA box.
pub const PANEL: u32 = 64;

/// A way to write the kernel, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// TMA and `wgmma`, for compute capability 9.0 alone.
    Hopper,
    /// `cp.async` and `mma.sync`, for 8.0 and later.
    Ampere,
    /// Packed heads and split keys on `wgmma`, for a latent cache.
    Latent,
    /// Packed heads and split keys on `mma.sync`, for few queries and for sparse lists.
    Decode,
    /// One warp a query in f32, for any type, head dim and alignment.
    Simple,
}

impl Family {
    /// Every one.
    pub const ALL: [Self; 5] = [Self::Hopper, Self::Ampere, Self::Latent, Self::Decode, Self::Simple];

    /// Whether it runs on compute capability 9.0 alone.
    pub fn needs_wgmma(self) -> bool {
        matches!(self, Self::Hopper | Self::Latent)
    }

    /// Whether its tiles hold the heads of a group together.
    pub fn is_packed(self) -> bool {
        matches!(self, Self::Latent | Self::Decode)
    }

    /// The part of the mask for which it builds a block map, if it builds one.
    pub fn mapped_part(self, program: &Program) -> Option<Expr> {
        TileRule::new(program.mask.as_ref().filter(|_| matches!(self, Self::Hopper | Self::Ampere))?).mapped
    }
}

/// Whether [`Family::Latent`] has a kernel for a key: two warpgroups halve its values by whole panels, and the rest of
/// its keys is one panel at most.
pub fn fits_latent_kernel(key: &Key) -> bool {
    let halves = key.v_dim.is_multiple_of(2 * PANEL as usize) && key.v_dim <= 512;
    key.storage.latent && halves && key.qk_dim <= key.v_dim + PANEL as usize
}

/// What the host must know to launch a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// How it is written.
    pub family: Family,
    /// Queries of a tile.
    pub rows: u32,
    /// Keys of a block.
    pub keys: u32,
    /// Into how many parts V's channels are cut. Each is a piece of work of its own.
    pub slices: u32,
    /// Of a thread block.
    pub threads: u32,
    /// Dynamic shared memory of a thread block.
    pub shared_bytes: u32,
    /// Thread blocks of a cluster.
    pub cluster: u32,
}

/// A kernel that was generated at build time.
#[derive(Debug)]
pub struct Embedded {
    /// For people and for file names.
    pub name: &'static str,
    /// How to launch it.
    pub launch: Launch,
    /// Its source, in pieces that kernels share.
    pub source: &'static [&'static str],
    /// Machine code by architecture, as in `90a`.
    pub cubins: &'static [(&'static str, &'static [u8])],
}

/// Shared memory that one thread block can have on an H100.
pub const SHARED_SM90: u32 = 232_448;
/// On an A100.
pub const SHARED_SM80: u32 = 166_912;
/// On compute capability 8.6, 8.9 and 12.0.
pub const SHARED_SM86: u32 = 101_376;

/// Shared memory that one thread block can have on the cards of an architecture, as in `90a`.
pub fn shared_bytes_of(arch: &str) -> u32 {
    match arch {
        "80" | "87" => SHARED_SM80,
        "90a" | "100" | "103" | "110" => SHARED_SM90,
        _ => SHARED_SM86,
    }
}

/// Whether machine code for `arch`, as in `80` or `90a`, runs on a card of this compute capability.
pub fn runs_on(arch: &str, major: u32, minor: u32) -> bool {
    let Ok(number) = arch.trim_end_matches('a').parse::<u32>() else { return false };
    number / 10 == major && if arch.ends_with('a') { number % 10 == minor } else { number % 10 <= minor }
}

#[cfg(test)]
mod tests {
    use super::runs_on;

    #[test]
    fn machine_code_runs_on_later_minor_versions_only() {
        assert!(runs_on("80", 8, 6) && runs_on("90a", 9, 0) && runs_on("120", 12, 1));
        assert!(!runs_on("86", 8, 0) && !runs_on("80", 9, 0) && !runs_on("120a", 12, 1));
    }
}
