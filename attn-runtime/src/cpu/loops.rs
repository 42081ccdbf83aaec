//! What the generated matrix loops are given, and the table that holds them.
//!
//! A *row* is one query of one head. A *word* is what one lane multiplies: see [`Word`].

use attn_spec::DType;

use super::Isa;
use super::simd::{MAX_LANES, Vector};

/// The keys that are scored between two updates of the softmax.
pub const TILE_KEYS: usize = 128;
/// A tile is trimmed in steps of this many keys. Every panel's width divides it.
pub const KEY_STEP: usize = 32;
/// The width of a panel of packed keys or values.
pub const PANEL_VECTORS: usize = 2;
/// The rows whose scores are kept at once. Every strip's height divides it.
pub const BAND_ROWS: usize = 24;
/// The most rows that a direct loop takes.
pub const DIRECT_ROWS: usize = 4;
/// How far ahead the direct loops prefetch: about a memory latency's worth of work.
pub const KEYS_AHEAD: usize = 16;
/// From one row of scores or weights to the next.
pub const SCORE_STRIDE: usize = row_stride(TILE_KEYS);

/// From one scratch row of `words` to the next. The spare cache line keeps a strip's rows in different cache sets.
#[inline(always)]
pub const fn row_stride(words: usize) -> usize {
    words.next_multiple_of(KEY_STEP) + MAX_LANES
}

/// From one panel of packed keys to the next, for each key in a panel.
#[inline(always)]
pub const fn panel_depth(words: usize) -> usize {
    words.next_multiple_of(MAX_LANES)
}

/// The 32 bits that a lane of a packed loop multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// An `f32`.
    Float,
    /// Two `bf16`s.
    Pair,
    /// Four `i8`s. This and the next two are INT8 codes, which only the QK loop takes.
    Bytes,
    /// Four `i8`s of a query, or four of a key with 128 added, as VNNI wants one side unsigned.
    BiasedBytes,
    /// Two `i16`s. Words come in twos, for [`Vector::dot_crossed`].
    Shorts,
}

impl Word {
    /// The words that hold so many channels.
    pub(super) fn depth(self, channels: usize) -> usize {
        match self {
            Self::Float => channels,
            Self::Pair => channels / 2,
            Self::Bytes | Self::BiasedBytes => channels.div_ceil(4),
            Self::Shorts => 2 * channels.div_ceil(4),
        }
    }
}

/// A query's part in a score of codes, which is `dot * the key's scale * scale + offset`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct QueryScale {
    /// The bits of an `i32` that undoes what this query adds to a sum beside the dot product.
    pub(super) start: f32,
    pub(super) scale: f32,
    /// The product with the keys' mean.
    pub(super) offset: f32,
}

/// What makes scores of the products of INT8 codes.
///
/// # Safety
/// Each method needs `V`'s instruction set, and a row and a vector of keys that its loop may touch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Codes {
    pub(super) queries: *const QueryScale,
    pub(super) key_scales: *const f32,
    /// As a query's.
    pub(super) key_starts: *const f32,
}

#[allow(clippy::missing_safety_doc, reason = "the methods share the conditions above")]
impl Codes {
    /// The `i32`s that sums start from.
    #[inline(always)]
    pub unsafe fn start<V: Vector>(self, row: usize, key: usize) -> V {
        // SAFETY: the type's conditions.
        unsafe { V::splat((*self.queries.add(row)).start).add_integers(V::load(self.key_starts.add(key))) }
    }

    /// The scaled dot products that these `i32`s stand for.
    #[inline(always)]
    pub unsafe fn decode<V: Vector>(self, sums: V, row: usize, key: usize) -> V {
        // SAFETY: the type's conditions.
        unsafe {
            let (query, dots) = (&*self.queries.add(row), sums.integers_to_floats());
            dots.mul(V::load(self.key_scales.add(key))).mul_add(V::splat(query.scale), V::splat(query.offset))
        }
    }
}

/// `scores = scale * queries * keys^T`.
#[derive(Debug)]
pub struct Scores {
    /// Rows of `depth` words.
    pub queries: *const f32,
    /// From one of them to the next. For packed loops it is `row_stride(depth)`.
    pub query_stride: usize,
    /// Packed loops round it up to whole strips.
    pub rows: usize,
    /// The words in a query or a key.
    pub depth: usize,
    /// For packed loops, `[panel][panel_depth(depth)][key in the panel]` words. For direct ones, a pointer to each
    /// key, and then any pointers up to [`KEYS_AHEAD`] past a multiple of [`KEY_STEP`], which are only prefetched.
    pub keys: *const (),
    /// At least 1. The scores after it, up to a multiple of [`KEY_STEP`], may be overwritten.
    pub key_count: usize,
    /// The factor on each dot product.
    pub scale: f32,
    /// What loops over codes take instead.
    pub codes: Codes,
    /// Rows that are [`SCORE_STRIDE`] apart.
    pub scores: *mut f32,
}

/// `totals = rescale * totals + weights * values`.
#[derive(Debug)]
pub struct Mix {
    /// Rows of `depth` words, [`SCORE_STRIDE`] apart.
    pub weights: *const f32,
    /// Packed loops round it up to whole strips.
    pub rows: usize,
    /// Keys, or pairs of keys.
    pub depth: usize,
    /// For packed loops, `[panel][TILE_KEYS][channel in the panel]` words. For direct ones, as [`Scores::keys`].
    pub values: *const (),
    /// Packed loops round it up to whole panels.
    pub channels: usize,
    /// One factor a row.
    pub rescale: *const f32,
    /// Rows that are `row_stride(channels)` apart.
    pub totals: *mut f32,
    /// Whether a packed loop starts its sums from `totals`, and not from zero. They are then rescaled already.
    pub carries: bool,
}

/// Loops for many rows, over a tile of K and V that has been copied into panels.
#[derive(Debug)]
pub struct Packed {
    /// What they need.
    pub isa: Isa,
    /// What they multiply.
    pub word: Word,
    /// The only `qk_dim` that they serve, if they are specialised.
    pub qk_dim: Option<usize>,
    /// The keys or channels in a panel.
    pub panel: usize,
    /// The QK loop.
    pub scores: unsafe fn(&Scores),
    /// The PV loop.
    pub mix: unsafe fn(&Mix),
}

/// Loops for a few rows, which read K and V where they are. Head dims must be whole vectors.
#[derive(Debug)]
pub struct Direct {
    /// What they need.
    pub isa: Isa,
    /// Of K and V.
    pub dtype: DType,
    /// The elements in a vector.
    pub lanes: usize,
    /// The QK loop for one row, for two, and so on.
    pub scores: [unsafe fn(&Scores); DIRECT_ROWS],
    /// The PV loops, likewise.
    pub mix: [unsafe fn(&Mix); DIRECT_ROWS],
}

/// The loops of one instruction set. Specialised loops come before those for any dim.
#[derive(Debug)]
pub struct Family {
    /// For prefill.
    pub packed: &'static [Packed],
    /// For decoding.
    pub direct: &'static [Direct],
}

/// The matrix loops of every instruction set that the target can have.
#[derive(Debug)]
pub struct Loops(pub &'static [Family]);

impl Loops {
    pub(super) fn packed(&self, isa: Isa, word: Word, qk_dim: usize) -> &'static Packed {
        let has_own = word == Word::Pair || (word, isa) == (Word::Bytes, Isa::Amx);
        let isa = if has_own { isa } else { isa.min(Isa::Avx512) };
        let mut all = self.0.iter().flat_map(|family| family.packed).filter(|loops| loops.word == word);
        let found = all.find(|loops| loops.isa == isa && loops.qk_dim.is_none_or(|dim| dim == qk_dim));
        found.expect("each instruction set has packed loops for its words and any dim")
    }

    /// For rows whose parts have these lengths. Unless they are whole vectors, the loops take padded `f32`s.
    pub(super) fn direct(&self, isa: Isa, dtype: DType, parts: [usize; 2]) -> &'static Direct {
        let all = self.0.iter().flat_map(|family| family.direct).filter(|loops| loops.isa == isa.min(Isa::Avx512));
        let mut fitting = all.filter(|loops| loops.dtype == if loops.fits(parts) { dtype } else { DType::F32 });
        fitting.next().expect("each vector type has direct loops for any type")
    }
}

impl Direct {
    /// Whether they can read rows with parts of these lengths where those lie.
    pub(super) fn fits(&self, [head, tail]: [usize; 2]) -> bool {
        (head | tail) & (self.lanes - 1) == 0
    }
}
