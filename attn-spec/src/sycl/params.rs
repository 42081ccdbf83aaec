//! The kernels' parameters.

use crate::cuda::{Strided, shared_structs};

shared_structs! {
    /// One run. An address is 0 if the call has no such tensor.
    Params {
        q: Strided,
        k: Strided,
        v: Strided,
        out: Strided,
        lse: Strided,
        probs: Strided,
        key_mass: Strided,
        page_table: Strided,
        k_scale: Strided,
        v_scale: Strided,
        q_offsets: u64,
        kv_offsets: u64,
        kv_lens: u64,
        sinks: u64,
        status: u64,
        /// `[splits, rows, v_dim]` in f32: each part's output, if rows are split.
        parts: u64,
        /// `[splits, rows]` pairs: each part's largest score and its sum of weights.
        part_norms: u64,
        /// `[rows]` such pairs for whole rows, if the weights are needed.
        norms: u64,
        /// Queries of all sequences and heads.
        rows: i64,
        /// Pieces of work of this launch.
        works: i32,
        /// Tiles of a sequence and key head, or a bound on those of a whole ragged batch.
        tiles: i32,
        /// Into how many parts a row's keys are cut.
        splits: i32,
        /// Query heads for each key head.
        group: i32,
        kv_heads: i32,
        batch: i32,
        /// Rows of Q: of each sequence, or of a whole ragged batch.
        q_len: i32,
        kv_len: i32,
        qk_dim: i32,
        v_dim: i32,
        pages: i32,
        page_size: i32,
        /// Whether the last query is at the last key. If not, the first is at `first_pos`.
        bottom_right: i32,
        first_pos: i32,
        /// `i32::MAX` without a window.
        window_left: i32,
        /// How many of a sequence's last queries count towards the keys' mass.
        mass_queries: i32,
        /// Whether the rows of Q, K, V and the output start on 16-byte boundaries.
        aligned: i32,
        scale: f32,
    }
}
