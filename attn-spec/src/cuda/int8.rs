//! What the 8-bit kernels and their launcher agree on.
//!
//! Two passes turn K and V into blocks in the workspace, laid out as the tensor cores read them. The attention kernel
//! loads those, and rounds its own queries.

use std::ffi::CStr;

use super::params::shared_structs;
use crate::{DType, Key};

/// The first pass. It sums the channels of K, and finds the largest magnitude of each channel of V.
pub const MEASURE: &CStr = c"measure_channels";
/// The second pass. It writes the blocks.
pub const QUANTISE: &CStr = c"quantise_blocks";

/// The largest head dim. The totals of more channels don't fit in registers.
pub const MAX_DIM: usize = 256;

shared_structs! {
    /// The quantised form of a call's K and V.
    Quantised {
        /// The blocks of every sequence, one key head after another.
        blocks: u64,
        /// K's means and V's scales, for each sequence and key head.
        channels: u64,
        /// What the first pass found in each part of those.
        channels_of_parts: u64,
        blocks_of_head: u64,
        /// Unless offsets divide the keys.
        blocks_of_sequence: u32,
        kv_heads: u32,
        /// Thread blocks of a pass that share one head of one sequence.
        parts: u32,
        smooth_k: i32,
    }
}

/// Whether there are kernels for the type and the head dims of `key`.
pub fn serves(key: &Key) -> bool {
    matches!(key.dtype, DType::F16 | DType::Bf16) && key.qk_dim.max(key.v_dim) <= MAX_DIM
}

/// The sizes of one block of quantised keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// Keys of a block.
    pub keys: u32,
    /// Channels of Q and K, filled up with zeros to whole products.
    pub qk_dim: u32,
    /// Channels of V, likewise.
    pub v_dim: u32,
    /// Of an element of V.
    pub value_bytes: u32,
}

impl Format {
    /// For the kernels of an 8-bit `key`.
    pub fn new(key: &Key, keys: u32) -> Self {
        let [qk_dim, v_dim] = [key.qk_dim, key.v_dim].map(|dim| dim.next_multiple_of(32) as u32);
        let value_bytes = key.quant.map_or(key.dtype, |quant| quant.pv_dtype).size() as u32;
        Self { keys, qk_dim, v_dim, value_bytes }
    }

    /// Of its keys and values.
    pub fn tile_bytes(self) -> u32 {
        self.keys * (self.qk_dim + self.v_dim * self.value_bytes)
    }

    /// With its scales, which take a cache line.
    pub fn block_bytes(self) -> u32 {
        self.tile_bytes() + 128
    }

    /// Of a number for each channel, and a count.
    pub fn channels_bytes(self) -> u32 {
        4 * (self.qk_dim + self.v_dim) + 16
    }

    /// Of a thread block of either pass: a warp for every 16 keys.
    pub fn pass_threads(self) -> u32 {
        2 * self.keys
    }
}
