//! Shape classes. Stored tables name them, so their bounds never change.

use attn_spec::cuda::Family;

/// Calls that share a schedule. It follows from the tensors' shapes, and never from their contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// A tiled kernel, with up to 2048 keys for a query.
    Short,
    /// Up to 8192.
    Medium,
    /// More.
    Long,
    /// The decode kernel, over up to 16 MiB of K and V.
    Small,
    /// Up to 256 MiB.
    Large,
    /// More.
    Huge,
}

impl Class {
    /// Those of a family's kernels.
    pub fn all(family: Family) -> &'static [Self] {
        match family {
            Family::Hopper | Family::Ampere => &[Self::Short, Self::Medium, Self::Long],
            Family::Decode => &[Self::Small, Self::Large, Self::Huge],
            _ => &[],
        }
    }

    /// Of a call of a tiled kernel with `queries` rows in all its heads and sequences, each of which reaches `keys`.
    ///
    /// With fewer than two usual tiles for each multiprocessor, what counts is whether the tiles happen to divide
    /// evenly among them. No other shape predicts that, so such a call has no class.
    pub fn of_tiled(queries: usize, keys: usize, multiprocessors: u32) -> Option<Self> {
        (queries >= 256 * multiprocessors as usize).then_some(match keys {
            ..=2048 => Self::Short,
            2049..=8192 => Self::Medium,
            _ => Self::Long,
        })
    }

    /// Of a call of the decode kernel that can read this much of K and V.
    pub fn of_decode(bytes: usize) -> Self {
        match bytes.div_ceil(1 << 20) {
            ..=16 => Self::Small,
            17..=256 => Self::Large,
            _ => Self::Huge,
        }
    }

    /// As in a table.
    pub fn name(self) -> &'static str {
        match self {
            Self::Short => "short",
            Self::Medium => "medium",
            Self::Long => "long",
            Self::Small => "small",
            Self::Large => "large",
            Self::Huge => "huge",
        }
    }
}
