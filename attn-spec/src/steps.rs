//! The steps around attention, as every back end receives them: addresses, strides and sizes that have been checked.
//!
//! The contents of the index arrays have not been. A device that meets a bad value stays in bounds, does what the
//! step's comment says, and ORs a [bit](crate::status) into the `i32` at `status`, unless that address is 0.
//! Arithmetic is in f32, with one rounding at the end.

pub mod cuda;

use crate::DType;
use crate::cuda::shared_structs;

/// The types that an [`Array`] can have. Its `code` is the place in this list.
pub const DTYPES: [DType; 8] =
    [DType::F32, DType::F16, DType::Bf16, DType::E4M3, DType::E5M2, DType::U8, DType::I32, DType::I64];

/// The weights that share a scale in INT4.
pub const INT4_BLOCKS: [usize; 2] = [32, 64];
/// What is added to an INT4 weight to make its code.
pub const INT4_ZERO: u8 = 8;

shared_structs! {
    /// A tensor with dense rows of `dim` elements. Strides count elements. One that is left out is all zeros.
    ///
    /// A list of integers is `I32` or `I64`, and its elements are `row` apart. A table has a `row` of them.
    Array {
        address: u64,
        /// Between pages, or between sequences.
        outer: i64,
        /// Between tokens.
        row: i64,
        head: i64,
        code: i32,
        dim: i32,
    }

    /// Turns the first `cos.dim` pairs of a head: `(x, y)` becomes `(x cos - y sin, y cos + x sin)`.
    ///
    /// Pair `i` is the channels `2 i` and `2 i + 1` if `interleaved`, and otherwise `i` and `i + cos.dim`. A position
    /// outside `0..table_len` turns nothing, stores nothing and is `BAD_POSITION`, unless the token is padding.
    Rotation {
        cos: Array,
        sin: Array,
        positions: Array,
        table_len: i32,
        interleaved: i32,
    }

    /// Where keys and values go: slot `s` is row `s % page_size` of page `s / page_size`.
    ///
    /// A negative slot is padding, and one past the end is `BAD_SLOT`. Neither is stored. FP8 holds the value divided
    /// by its head's scale, rounded to even and saturated. `pages * page_size` fits an `i32`.
    Destination {
        k: Array,
        v: Array,
        /// f32. Only `head` is a stride.
        k_scale: Array,
        v_scale: Array,
        slots: Array,
        pages: i32,
        page_size: i32,
    }

    /// Turns Q into `q_out`, which may be `q` itself, turns K, and stores K and V. Either head count may be 0.
    Append {
        q: Array,
        q_out: Array,
        k: Array,
        v: Array,
        rope: Rotation,
        cache: Destination,
        status: u64,
        tokens: i32,
        q_heads: i32,
        kv_heads: i32,
        /// Only fills the struct to a multiple of 8 bytes.
        unused: i32,
    }

    /// Multiplies each token's hidden state by the weights, adds the bias, and goes on as [`Append`].
    ///
    /// The weights' rows are Q's heads, then K's, then V's. A plain projection is one long head of Q, with no rotation.
    Project {
        /// `dim` is a multiple of 32, and of `block`.
        hidden: Array,
        /// `U8`: byte `j` has the codes of weights `2 j`, in its low half, and `2 j + 1`. Or `E5M2`. Rows start on
        /// 16-byte boundaries.
        weights: Array,
        /// For INT4, f16 with one for each block of a row. For E5M2, a list of f32 or nothing.
        scales: Array,
        /// A list of any float type, or nothing.
        bias: Array,
        q_out: Array,
        rope: Rotation,
        cache: Destination,
        status: u64,
        tokens: i32,
        q_heads: i32,
        kv_heads: i32,
        /// One of [`INT4_BLOCKS`], or 0 for E5M2.
        block: i32,
    }

    /// Reads slots of one tensor of a cache, times their scale. Without `slots`, token `t` is slot `t`.
    ///
    /// Padding and bad slots give zeros.
    Restore {
        cache: Array,
        scale: Array,
        slots: Array,
        out: Array,
        status: u64,
        pages: i32,
        page_size: i32,
        tokens: i32,
        heads: i32,
    }

    /// Finds the slots and positions of new tokens, which are the last of their sequences' `kv_lens` keys.
    ///
    /// Without `q_offsets` each sequence has `tokens / batch`, and without a table its one page is its own index.
    /// A token of no sequence, or of one whose length is 0, gets slot -1 and position 0. So does each token of a
    /// sequence whose length is less than its new tokens or more than its pages hold (`BAD_LENGTH`), or whose offsets
    /// are bad (`BAD_OFFSET`), and a token whose page is not in `0..pages` (`BAD_PAGE`).
    Locate {
        page_table: Array,
        kv_lens: Array,
        q_offsets: Array,
        slots: Array,
        /// May be left out.
        positions: Array,
        status: u64,
        pages: i32,
        page_size: i32,
        tokens: i32,
        batch: i32,
    }

    /// `out[b, p] = token_slots[requests[b], p * page_size] / page_size`, and -1 past `kv_lens[b]` or for a negative slot.
    ///
    /// A bad request (`BAD_INDEX`; not read if the length is 0) or a length that either table has no room for
    /// (`BAD_LENGTH`) gives a row of -1. A slot that is not the first of a page (`BAD_SLOT`) gives -1.
    PageTable {
        token_slots: Array,
        requests: Array,
        kv_lens: Array,
        out: Array,
        status: u64,
        request_count: i32,
        batch: i32,
        page_size: i64,
    }

    /// Attention over some of the keys. `out` may have any float type, and `lse` is f32.
    Part {
        out: Array,
        lse: Array,
    }

    /// Weighs two parts by their LSEs. A part whose LSE is -inf is not read, and two such give 0 and -inf.
    ///
    /// `merged` may be `first` itself.
    Merge {
        first: Part,
        second: Part,
        merged: Part,
        batch: i32,
        rows: i32,
        heads: i32,
        /// Only fills the struct to a multiple of 8 bytes.
        unused: i32,
    }

    /// For each head of each sequence, lists at most `kept.dim` keys in rising order, and then -1.
    ///
    /// They are the last `recent` keys, and those of the others with the largest pooled mass, the earlier of equals
    /// first. That is the largest, or with `average` the f32 sum from left to right, of the masses of those others
    /// within `reach`. A negative mass or NaN counts as 0. A bad length (`BAD_LENGTH`) counts as 0.
    SelectKeys {
        mass: Array,
        /// Without it every sequence has `mass.dim` keys.
        kv_lens: Array,
        kept: Array,
        /// May be left out.
        kept_lens: Array,
        status: u64,
        batch: i32,
        heads: i32,
        recent: i32,
        reach: i32,
        average: i64,
    }

    /// In each head of each sequence, moves key `kept[i]` to position `i`, in place, and likewise the values.
    ///
    /// Without a table a sequence's one page is its own index. -1 moves nothing, nor does an index that is below `i`
    /// or past the table (`BAD_INDEX`), or a move from or to a bad page (`BAD_PAGE`).
    Compact {
        k: Array,
        v: Array,
        page_table: Array,
        kept: Array,
        status: u64,
        pages: i32,
        page_size: i32,
        batch: i32,
        heads: i32,
    }

    /// Adds to the second of two `i64`s, wrapping.
    AdvanceRng {
        state: u64,
        by: u64,
    }
}

impl Array {
    /// Whether the step has this tensor.
    pub fn is_given(&self) -> bool {
        self.address != 0
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        DTYPES[self.code as usize]
    }

    /// The address of a row.
    pub fn at(&self, outer: usize, row: usize, head: usize) -> usize {
        let offset = outer * self.outer as usize + row * self.row as usize + head * self.head as usize;
        self.address as usize + offset * self.dtype().size()
    }

    /// Whether every row starts on a boundary of this many bytes.
    pub fn is_aligned(&self, bytes: usize) -> bool {
        let strides = (self.outer | self.row | self.head) as usize * self.dtype().size();
        (self.address as usize | strides).is_multiple_of(bytes)
    }
}

impl Project {
    /// The weights' rows.
    pub fn rows(&self) -> usize {
        let cached = (self.cache.k.dim + self.cache.v.dim) as usize;
        self.q_heads as usize * self.q_out.dim as usize + self.kv_heads as usize * cached
    }
}

macro_rules! work {
    ($($step:ident => $name:literal),+ $(,)?) => {
        /// One step. It has something to do: none of the counts that multiply to its size is 0.
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs, reason = "each is described by its struct")]
        pub enum Work {
            $($step($step)),+
        }

        impl Work {
            /// For messages and symbols.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$step(_) => $name),+ }
            }

            /// The step's struct, as a kernel takes it.
            pub fn bytes(&self) -> &[u8] {
                match self { $(Self::$step(step) => bytemuck::bytes_of(step)),+ }
            }
        }
    };
}

work! {
    Append => "append",
    Project => "project",
    Restore => "restore",
    Locate => "locate",
    PageTable => "page_table",
    Merge => "merge",
    SelectKeys => "select_keys",
    Compact => "compact",
    AdvanceRng => "advance_rng",
}
