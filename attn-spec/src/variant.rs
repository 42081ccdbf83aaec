//! What is computed, apart from types and dims.

use std::sync::Arc;

use crate::DType;
use crate::ir::{Expr, Type};

/// The built-in modifications that a kernel has. Their values (window sizes, the cap) are given at run time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Features {
    /// Hides keys after the query.
    pub causal: bool,
    /// Hides keys too far before the query.
    pub window_left: bool,
    /// Hides keys too far after the query.
    pub window_right: bool,
    /// Bounds scores by `cap * tanh(score / cap)`.
    pub softcap: bool,
    /// Subtracts a slope per head times the distance.
    pub alibi: bool,
    /// Adds one logit per head to the denominator.
    pub sinks: bool,
    /// Has a `[batch, kv_len]` boolean mask.
    pub key_padding: bool,
    /// Has a query-by-key mask of this type: boolean, or additive if it is a float.
    pub mask: Option<DType>,
    /// True hides a key in the key padding and in a boolean mask.
    pub true_hides: bool,
    /// The queries are the last keys, and a mask says which of those each one sees.
    pub tree_mask: bool,
    /// Drops weights at random.
    pub dropout: bool,
}

impl Features {
    /// The features that a spec turns on with `name = true`.
    pub fn switches(self) -> [(&'static str, bool); 9] {
        [
            ("causal", self.causal),
            ("window_left", self.window_left),
            ("window_right", self.window_right),
            ("softcap", self.softcap),
            ("alibi", self.alibi),
            ("sinks", self.sinks),
            ("true_hides", self.true_hides),
            ("tree_mask", self.tree_mask),
            ("dropout", self.dropout),
        ]
    }
}

/// The shape of a custom parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ParamKind {
    /// One `f32`, `i32` or `bool`.
    Scalar(Type),
    /// A tensor, indexed on every axis.
    Tensor {
        /// Of its elements.
        dtype: DType,
        /// Its number of axes.
        rank: usize,
    },
}

/// A scalar or tensor that custom expressions read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Param {
    /// A checked identifier.
    pub name: String,
    /// Its shape.
    pub kind: ParamKind,
}

/// A user's own score and mask.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Custom {
    /// What the expressions refer to, by position.
    pub params: Vec<Param>,
    /// The new score, as a float. It applies after the soft cap and ALiBi, and before an additive mask.
    pub score: Option<Expr>,
    /// Whether the key is visible, as a bool. It can't read the score.
    pub mask: Option<Expr>,
}

/// Everything that changes scores or visibility.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The built-in part.
    pub features: Features,
    /// The user's part.
    pub custom: Option<Arc<Custom>>,
}

impl Variant {
    /// One word for each modification, as in kernel names. A custom part is a short hash.
    pub fn words(&self) -> Vec<String> {
        let f = self.features;
        let flags = [
            (f.causal, "causal"),
            (f.window_left, "window_left"),
            (f.window_right, "window_right"),
            (f.softcap, "softcap"),
            (f.alibi, "alibi"),
            (f.sinks, "sinks"),
            (f.key_padding, "key_padding"),
            (f.tree_mask, "tree_mask"),
            (f.dropout, "dropout"),
        ];
        let mut words: Vec<String> = flags.iter().filter(|(on, _)| *on).map(|(_, word)| (*word).to_owned()).collect();
        words.extend(f.mask.map(|dtype| format!("mask_{dtype}")));
        words.extend(f.true_hides.then(|| "true_hides".to_owned()));
        words.extend(self.custom.as_ref().map(|custom| format!("custom_{:08x}", fingerprint(custom))));
        words
    }
}

/// FNV-1a of the expressions. It only labels a kernel, and unlike `DefaultHasher` it is the same in every build.
fn fingerprint(custom: &Custom) -> u32 {
    let text = format!("{:?}", [&custom.score, &custom.mask].map(|expr| expr.as_ref().map(Expr::nodes)));
    text.bytes().fold(0x811c_9dc5, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
