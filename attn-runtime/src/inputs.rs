//! The tensors of one call.

use arrayvec::ArrayVec;
use attn_spec::limits::MAX_CUSTOM_PARAMS;

use crate::{View, ViewMut};

/// What a call reads. Every tensor is in the memory of the device that runs it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Inputs<'a, D> {
    pub(crate) q: View<'a, D>,
    pub(crate) k: View<'a, D>,
    pub(crate) v: View<'a, D>,
    pub(crate) q_offsets: Option<View<'a, D>>,
    pub(crate) kv_offsets: Option<View<'a, D>>,
    pub(crate) kv_lens: Option<View<'a, D>>,
    pub(crate) mask: Option<View<'a, D>>,
    pub(crate) key_padding: Option<View<'a, D>>,
    pub(crate) sinks: Option<View<'a, D>>,
    pub(crate) alibi_slopes: Option<View<'a, D>>,
    /// One place more than a variant can use, so that a surplus is kept and refused.
    pub(crate) params: ArrayVec<(&'a str, Argument<'a, D>), { MAX_CUSTOM_PARAMS + 1 }>,
}

impl<'a, D> Inputs<'a, D> {
    /// Queries, keys and values, in the plan's layout. K and V may have fewer heads than Q, and V another dim.
    pub fn new<T>(q: View<'a, D, T>, k: View<'a, D, T>, v: View<'a, D, T>) -> Self {
        Self {
            q: q.untyped(),
            k: k.untyped(),
            v: v.untyped(),
            q_offsets: None,
            kv_offsets: None,
            kv_lens: None,
            mask: None,
            key_padding: None,
            sinks: None,
            alibi_slopes: None,
            params: ArrayVec::new(),
        }
    }

    /// For TND: where each sequence's queries and keys start, and where the last ends. Each is `[batch + 1]`.
    pub fn offsets(self, q: View<'a, D, i32>, kv: View<'a, D, i32>) -> Self {
        Self { q_offsets: Some(q.untyped()), kv_offsets: Some(kv.untyped()), ..self }
    }

    /// `[batch]`: the keys in use in each sequence. What lies past them may be anything, NaN included.
    pub fn kv_lens(self, lens: View<'a, D, i32>) -> Self {
        Self { kv_lens: Some(lens.untyped()), ..self }
    }

    /// A mask that broadcasts, right-aligned, to `[batch, q_heads, q_len, kv_len]`: bool (true attends) or additive.
    pub fn mask<T>(self, mask: View<'a, D, T>) -> Self {
        Self { mask: Some(mask.untyped()), ..self }
    }

    /// `[batch, kv_len]`: true for the keys to attend to.
    pub fn key_padding(self, padding: View<'a, D, bool>) -> Self {
        Self { key_padding: Some(padding.untyped()), ..self }
    }

    /// `[q_heads]`: a logit for each head that joins the softmax and has no value.
    pub fn sinks(self, sinks: View<'a, D, f32>) -> Self {
        Self { sinks: Some(sinks.untyped()), ..self }
    }

    /// `[q_heads]`: each score loses its head's slope times the distance. See [`alibi_slopes`](crate::alibi_slopes).
    pub fn alibi_slopes(self, slopes: View<'a, D, f32>) -> Self {
        Self { alibi_slopes: Some(slopes.untyped()), ..self }
    }

    /// The value of a custom variant's parameter. It replaces an earlier value of the same name.
    pub fn param(mut self, name: &'a str, value: impl Into<Argument<'a, D>>) -> Self {
        self.params.retain(|(earlier, _)| *earlier != name);
        self.params.truncate(MAX_CUSTOM_PARAMS);
        self.params.push((name, value.into()));
        self
    }
}

/// The value of a custom variant's parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Argument<'a, D> {
    /// For an `f32` parameter.
    F32(f32),
    /// For an `i32` parameter.
    I32(i32),
    /// For a `bool` parameter.
    Bool(bool),
    /// For a tensor parameter.
    Tensor(View<'a, D>),
}

macro_rules! scalar_arguments {
    ($($type:ty => $case:ident),+) => {$(
        impl<D> From<$type> for Argument<'_, D> {
            fn from(value: $type) -> Self {
                Self::$case(value)
            }
        }
    )+};
}

scalar_arguments!(f32 => F32, i32 => I32, bool => Bool);

impl<'a, D, T> From<View<'a, D, T>> for Argument<'a, D> {
    fn from(view: View<'a, D, T>) -> Self {
        Self::Tensor(view.untyped())
    }
}

/// What a call writes. Every element of each is written.
#[derive(Debug)]
#[must_use]
pub struct Outputs<'a, D> {
    pub(crate) out: ViewMut<'a, D>,
    pub(crate) lse: Option<ViewMut<'a, D>>,
    pub(crate) probs: Option<ViewMut<'a, D>>,
}

impl<'a, D> Outputs<'a, D> {
    /// The result: the type and layout of Q, with V's dim.
    pub fn new<T>(out: ViewMut<'a, D, T>) -> Self {
        Self { out: out.untyped(), lse: None, probs: None }
    }

    /// The natural log of each softmax denominator: `[batch, q_heads, q_len]`, or `[q_heads, tokens]` for TND.
    pub fn lse(self, lse: ViewMut<'a, D, f32>) -> Self {
        Self { lse: Some(lse.untyped()), ..self }
    }

    /// The weights, `[batch, q_heads, q_len, kv_len]`, for a plan with [`return_probs`](crate::Options::return_probs).
    pub fn probs(self, probs: ViewMut<'a, D, f32>) -> Self {
        Self { probs: Some(probs.untyped()), ..self }
    }
}
