use std::sync::Arc;

use attn_spec::limits::MAX_LEN;
use attn_spec::{Align, Custom, Implementation, Layout};

use crate::Result;
use crate::error::ensure;

/// The choices that a plan fixes. The default is plain attention over `[batch, heads, len, dim]` tensors.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Options {
    pub(crate) layout: Layout,
    pub(crate) causal: bool,
    pub(crate) align: Align,
    pub(crate) scale: Option<f32>,
    pub(crate) softcap: Option<f32>,
    pub(crate) window_left: Option<usize>,
    pub(crate) window_right: Option<usize>,
    pub(crate) true_hides: bool,
    pub(crate) return_probs: bool,
    pub(crate) implementation: Implementation,
    pub(crate) custom: Option<Arc<Custom>>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The order of the axes of Q, K, V and the output.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Hides the keys after each query's position.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Where the queries sit among the keys. The default is bottom-right.
    pub fn align(self, align: Align) -> Self {
        Self { align, ..self }
    }

    /// The factor on each dot product: any finite number. The default is `1 / sqrt(qk_dim)`.
    pub fn scale(self, scale: impl Into<Option<f32>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// Replaces each score by `cap * tanh(score / cap)`.
    pub fn softcap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { softcap: cap.into(), ..self }
    }

    /// Hides the keys more than `keys` before each query's position. A causal window of W tokens is `W - 1`.
    pub fn window_left(self, keys: impl Into<Option<usize>>) -> Self {
        Self { window_left: keys.into(), ..self }
    }

    /// Hides the keys more than `keys` after each query's position.
    pub fn window_right(self, keys: impl Into<Option<usize>>) -> Self {
        Self { window_right: keys.into(), ..self }
    }

    /// Makes true mean "hidden" in the key padding and in a boolean mask, as on Ascend.
    pub fn true_hides(self, true_hides: bool) -> Self {
        Self { true_hides, ..self }
    }

    /// Also computes the weights, into [`Outputs::probs`](crate::Outputs::probs). They take quadratic memory.
    pub fn return_probs(self, return_probs: bool) -> Self {
        Self { return_probs, ..self }
    }

    /// Forces a kernel family. Planning fails if it can't serve the call.
    pub fn implementation(self, implementation: Implementation) -> Self {
        Self { implementation, ..self }
    }

    #[doc(hidden)]
    pub fn with_custom(self, custom: Option<Arc<Custom>>) -> Self {
        Self { custom, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some(scale) = self.scale {
            ensure!(scale.is_finite(), "`scale` is {scale}, but it must be finite");
        }
        if let Some(cap) = self.softcap {
            ensure!(
                cap > 0.0 && cap.is_normal(),
                "`softcap` is {cap}, but it must be positive and finite; leave it out for no cap"
            );
        }
        if let Align::Offset(first) = self.align {
            ensure!(first.unsigned_abs() as usize <= MAX_LEN, "`align` is {first}, but it must be within ±{MAX_LEN}");
        }
        Ok(())
    }
}

/// The standard ALiBi slopes for any number of heads.
///
/// A power of two gets a geometric series that ends at `2^-8`. Further heads get every other slope of the series
/// for twice as many heads.
pub fn alibi_slopes(heads: usize) -> Vec<f32> {
    let whole = heads.checked_ilog2().map_or(0, |bits| 1usize << bits);
    let step = |head: usize| if head < whole { head as f64 + 1.0 } else { (head - whole) as f64 + 0.5 };
    (0..heads).map(|head| (-8.0 * step(head) / whole as f64).exp2() as f32).collect()
}
