use std::sync::Arc;

use attn_spec::limits::MAX_LEN;
use attn_spec::{Align, Custom, DType, Implementation, Layout, PvAccum, QkQuant, Quant};

use crate::Result;
use crate::error::ensure;

/// The choices that a plan fixes. The default is plain attention over `[batch, heads, len, dim]` tensors.
///
/// ```
/// use attnsmith::{Cpu, Inputs, Kernels, Layout, Options, Outputs, View, ViewMut, Workspace};
///
/// // Each query sees its own key and the one before it.
/// let options = Options::new().layout(Layout::Bsnd).causal(true).window_left(1);
/// let (cpu, shape, mut out) = (Cpu::new(), [1, 3, 1, 1], [0f32; 3]);
/// let (zeros, v) = (View::new(&[0f32; 3], &shape)?, View::new(&[1.0, 3.0, 7.0], &shape)?);
/// let inputs = Inputs::new(zeros, zeros, v);
/// let plan = Kernels::builtin().plan(&cpu, &options, &inputs)?;
/// let mut workspace = Workspace::new(&cpu, plan.workspace_bytes())?;
/// plan.run(&cpu, &inputs, Outputs::new(ViewMut::new(&mut out, &shape)?), &mut workspace)?;
/// assert_eq!(out, [1.0, 2.0, 5.0]);
/// # Ok::<(), attnsmith::Error>(())
/// ```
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
    pub(crate) invariant: bool,
    pub(crate) key_mass: Option<usize>,
    pub(crate) index_block: Option<usize>,
    pub(crate) qk_quant: Option<QkQuant>,
    pub(crate) pv_dtype: Option<DType>,
    pub(crate) pv_accum: Option<PvAccum>,
    pub(crate) smooth_k: Option<bool>,
    pub(crate) dropout: f32,
    pub(crate) deterministic: bool,
    pub(crate) mask_gradient: bool,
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

    /// Gives each sequence the same bits whatever else is in the batch, and whatever room the cache has.
    pub fn invariant(self, invariant: bool) -> Self {
        Self { invariant, ..self }
    }

    /// Also sums, for each key, the weights that it gets from each sequence's last `queries` queries and from every
    /// query head of its group, into [`Outputs::key_mass`](crate::Outputs::key_mass). Memory stays linear.
    pub fn key_mass(self, queries: impl Into<Option<usize>>) -> Self {
        Self { key_mass: queries.into(), ..self }
    }

    /// Makes each of the [indices](crate::Inputs::indices) name a block: `i` is the keys from `i * keys` on.
    pub fn index_block(self, keys: usize) -> Self {
        Self { index_block: Some(keys), ..self }
    }

    /// Computes Q·K in INT8, with one scale for each group of this size. The result is approximate.
    pub fn qk_quant(self, granularity: impl Into<Option<QkQuant>>) -> Self {
        Self { qk_quant: granularity.into(), ..self }
    }

    /// With `qk_quant`, the type of P·V: `F16` (the default), or `E4M3` with a scale for each channel of V.
    pub fn pv_dtype(self, dtype: DType) -> Self {
        Self { pv_dtype: Some(dtype), ..self }
    }

    /// With `qk_quant`, how P·V is added up.
    pub fn pv_accum(self, accumulation: PvAccum) -> Self {
        Self { pv_accum: Some(accumulation), ..self }
    }

    /// With `qk_quant`, whether K loses its mean over the sequence before it is rounded. The default is true.
    pub fn smooth_k(self, smooth: bool) -> Self {
        Self { smooth_k: Some(smooth), ..self }
    }

    /// Drops each weight with this probability, and scales up the others. It needs [`Inputs::rng`](crate::Inputs::rng).
    pub fn dropout(self, probability: f32) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Makes the backward pass give the same bits on every run. The forward pass always does.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Makes the backward pass also compute [the gradient of the additive mask](crate::Gradients::mask).
    pub fn mask_gradient(self, mask_gradient: bool) -> Self {
        Self { mask_gradient, ..self }
    }

    pub(crate) fn quant(&self) -> Option<Quant> {
        let (pv_dtype, pv_accum) = (self.pv_dtype.unwrap_or(Quant::PV_DTYPES[0]), self.pv_accum.unwrap_or_default());
        self.qk_quant.map(|qk| Quant { qk, pv_dtype, pv_accum })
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
        for (name, count) in [("key_mass", self.key_mass), ("index_block", self.index_block)] {
            let count = count.unwrap_or(1);
            ensure!((1..=MAX_LEN).contains(&count), "`{name}` is {count}, but it must be 1 to {MAX_LEN}");
        }
        ensure!((0.0..=1.0).contains(&self.dropout), "`dropout` is {}, but it must be 0 to 1", self.dropout);
        let refinements = [
            ("pv_dtype", self.pv_dtype.is_some()),
            ("pv_accum", self.pv_accum.is_some()),
            ("smooth_k", self.smooth_k.is_some()),
        ];
        for (name, given) in refinements {
            ensure!(!given || self.qk_quant.is_some(), "`{name}` belongs to 8-bit attention; set `qk_quant` too");
        }
        if let Some(dtype) = self.pv_dtype {
            ensure!(Quant::PV_DTYPES.contains(&dtype), "`pv_dtype` is {dtype}, but it must be f16 or e4m3");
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
