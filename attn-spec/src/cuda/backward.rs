//! What the backward pass's kernels and their launcher agree on.

use super::{Strided, shared_structs};

/// The symbols of a module, besides [`MAIN`](super::entry::MAIN) and [`MAP`](super::entry::MAP).
pub mod pass {
    use std::ffi::CStr;

    /// Writes the records, and clears the sums and the rows that belong to no sequence.
    pub const PREPARE: &CStr = c"prepare_records";
    /// Writes the gradient of Q.
    pub const QUERIES: &CStr = c"finish_queries";
    /// Adds up the parts of the gradients of K and V. The tiled families have it.
    pub const KEYS: &CStr = c"finish_keys";
    /// Writes the gradient of the sinks, if there are any.
    pub const SINKS: &CStr = c"sum_sinks";
    /// Writes the gradient of the additive mask, if there is one, in a fixed order.
    pub const MASK: &CStr = c"sum_mask";
}

/// Threads of a block of each [`pass`].
pub const PASS_THREADS: u32 = 256;
/// The most channels that the tiled families take.
pub const WIDEST_TILED: usize = 256;
/// How many warps of a thread block may add to a record's sums, each in a turn of its own.
pub const ADDERS: u32 = 2;

/// Of the record of a tile of `rows` queries. It has the LSE and the output times its gradient; if it is `refined`, what
/// rounding took from the LSE; and with `dropout`, the hashes.
pub const fn record_bytes(rows: u32, refined: bool, dropout: bool) -> u32 {
    4 * rows * (2 + refined as u32) + if dropout { 8 * rows + 16 } else { 0 }
}

shared_structs! {
    /// A row-major tensor of `f32`s. A size of 1 broadcasts.
    MaskGradient {
        address: u64,
        batch: i32,
        heads: i32,
        queries: i32,
        keys: i32,
    }

    /// What a run takes besides [`Params`](super::Params). An address is 0 if the call has no such tensor.
    Backward {
        grad_out: Strided,
        /// Either `grad_out`, or room for a copy whose rows start on 16-byte boundaries.
        aligned_grad_out: Strided,
        grad_lse: Strided,
        grad_q: Strided,
        grad_k: Strided,
        grad_v: Strided,
        grad_sinks: u64,
        grad_mask: MaskGradient,
        header: u64,
        /// One for each tile of queries of each head.
        records: u64,
        /// For each record, [`ADDERS`] counters.
        turns: u64,
        /// For each record, the gradient of Q in `f32`.
        sums: u64,
        /// For each piece of work, the gradients of K and V in `f32`, if there are several parts.
        partials: u64,
        /// A sequence whose pieces of work are all among this many first ones is taken from its last block of keys.
        mirrored: u32,
        /// If it isn't 0, each sequence cuts a section further, so that its heads have about this many tiles of queries.
        section_tiles: u32,
        record_count: u32,
        work_count: u32,
        /// Blocks of keys in a sequence, or slots for those of a whole ragged batch.
        blocks: u32,
        /// Pieces of work that share a block's tiles of queries. Where work is ordered, each counts as a head.
        parts: u32,
        /// Heads whose work is interleaved.
        section: u32,
        /// The first head of the last section, which takes all that are left.
        tail: u32,
        /// Panels of channels in a record's sums.
        panels: u32,
        deterministic: u32,
    }
}
