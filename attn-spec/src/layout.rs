//! The choices of a call that select no other kernel source.

use crate::names::named;
use crate::{UnknownName, parse_name};

/// The order of the axes of Q, K, V and the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// `[batch, heads, len, dim]`, as in PyTorch.
    #[default]
    Bnsd,
    /// `[batch, len, heads, dim]`, as in FlashAttention.
    Bsnd,
    /// `[tokens, heads, dim]`: sequences end to end, divided by offsets.
    Tnd,
}

named!(Layout, "layout", { Bnsd => "BNSD", Bsnd => "BSND", Tnd => "TND" });

/// Where the queries sit among the keys. Causal masks, windows, ALiBi and `q_pos` all follow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Align {
    /// The last query is at the last key, as in decoding and FlashAttention.
    #[default]
    BottomRight,
    /// The first query is at the first key, as in PyTorch's `is_causal`.
    TopLeft,
    /// The first query is at this position.
    Offset(i32),
}

impl Align {
    /// The position of a sequence's first query.
    pub const fn first(self, q_len: i32, kv_len: i32) -> i32 {
        match self {
            Self::BottomRight => kv_len - q_len,
            Self::TopLeft => 0,
            Self::Offset(first) => first,
        }
    }
}

impl std::str::FromStr for Align {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        let names = [("bottom_right", Self::BottomRight), ("top_left", Self::TopLeft)];
        text.trim().parse().map(Self::Offset).or_else(|_| parse_name("align (a name or an integer)", text, &names))
    }
}

/// Which of a device's kernel families serves a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Implementation {
    /// The fastest that can serve the call.
    #[default]
    Auto,
    /// Plain loops in f32, for any shape and alignment. Slow.
    Reference,
    /// The tiled kernel that every device of the kind runs: no `std::arch` on a CPU, `mma.sync` on a GPU.
    Portable,
    /// The kernel made for this device: AVX2 or AVX-512 on a CPU, `wgmma` on Hopper, `mma.sync` on other GPUs.
    Tuned,
}

named!(Implementation, "implementation", {
    Auto => "auto",
    Reference => "reference",
    Portable => "portable",
    Tuned => "tuned",
});
