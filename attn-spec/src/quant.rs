//! The arithmetic of 8-bit attention.

use crate::DType;
use crate::names::named;

/// Which rows of Q and K share an INT8 scale. Finer groups are more accurate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum QkQuant {
    /// A tile of queries, and a block of keys.
    PerBlock,
    /// The queries of one warp, and a block of keys.
    PerWarp,
    /// The queries and the keys whose products one thread holds.
    PerThread,
}

named!(QkQuant, "granularity", { PerBlock => "per_block", PerWarp => "per_warp", PerThread => "per_thread" });

/// How 8-bit attention adds up the products of weights and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum PvAccum {
    /// Short runs of keys are summed apart and then added in f32, so that the error doesn't grow with the length.
    #[default]
    TwoLevel,
    /// One accumulator for a whole row. With FP8 on an H100 it keeps only about 13 bits.
    Single,
}

named!(PvAccum, "accumulation", { TwoLevel => "two_level", Single => "single" });

/// Q·K in INT8, and P·V as given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quant {
    /// The groups that share a scale.
    pub qk: QkQuant,
    /// Of the weights and the values: one of [`Self::PV_DTYPES`].
    pub pv_dtype: DType,
    /// Of their products.
    pub pv_accum: PvAccum,
}

impl Quant {
    /// The types that P·V can have, the default first.
    pub const PV_DTYPES: [DType; 2] = [DType::F16, DType::E4M3];

    /// As in kernel names.
    pub fn words(self) -> impl Iterator<Item = String> {
        let accum = (self.pv_accum != PvAccum::default()).then(|| self.pv_accum.to_string());
        [format!("int8_{}", self.qk), format!("pv_{}", self.pv_dtype)].into_iter().chain(accum)
    }
}
