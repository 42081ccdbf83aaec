//! The parts of a case that say how its keys are kept, and which arithmetic and which pass it asks for.

use attn_spec::{DType, PvAccum, QkQuant};

/// A paged cache. Its pages are shuffled, and every slot that no sequence uses holds NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages {
    pub size: usize,
    /// Pages of the cache, and entries of each row of the table, beyond those that the longest lengths need.
    pub spare: usize,
}

/// K and V in FP8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fp8 {
    pub dtype: DType,
    pub scales: Scales,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    None,
    One,
    PerHead,
}

/// How a latent cache holds its rotary channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Latent {
    Joined,
    Apart,
}

/// Each query's list of keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sparse {
    pub top_k: usize,
    /// Keys that an index names.
    pub block: usize,
    pub per_head: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Int8 {
    pub qk: QkQuant,
    pub pv: DType,
    pub accum: PvAccum,
    pub smooth_k: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    pub probability: f32,
    /// The seed and the offset. An f32 holds each exactly.
    pub state: [f32; 2],
}

impl Dropout {
    /// With bits in both halves of both words.
    pub fn new(probability: f32) -> Self {
        Self { probability, state: [(0xab_cdef_u64 << 20) as f32, (0x12_3457_u64 << 16) as f32] }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backward {
    pub grad_lse: bool,
    pub mask_gradient: bool,
    pub deterministic: bool,
}
