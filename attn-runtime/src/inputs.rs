//! The tensors of one call.

use arrayvec::ArrayVec;
use attn_spec::limits::MAX_CUSTOM_PARAMS;

use crate::{View, ViewMut};

/// What a call reads. Every tensor is in the memory of the device that runs it.
///
/// ```
/// use attnsmith::{Cpu, Inputs, Kernels, Options, Tensor, View, bf16};
///
/// // Two sequences, with 8 query heads on 2 key heads. The second has only 30 of its 100 keys in use.
/// let cpu = Cpu::new();
/// let (q, kv) = (Tensor::<_, bf16>::zeros(&cpu, &[2, 8, 1, 64])?, Tensor::zeros(&cpu, &[2, 2, 100, 64])?);
/// let inputs = Inputs::new(q.view(), kv.view(), kv.view()).kv_lens(View::new(&[100, 30], &[2])?);
/// assert_eq!(Kernels::builtin().plan(&cpu, &Options::new(), &inputs)?.out_shape(), [2, 8, 1, 64]);
/// # Ok::<(), attnsmith::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Inputs<'a, D> {
    pub(crate) q: View<'a, D>,
    pub(crate) k: View<'a, D>,
    pub(crate) v: View<'a, D>,
    pub(crate) latent: Option<Latent<'a, D>>,
    pub(crate) q_offsets: Option<View<'a, D>>,
    pub(crate) kv_offsets: Option<View<'a, D>>,
    pub(crate) kv_lens: Option<View<'a, D>>,
    pub(crate) mask: Option<View<'a, D>>,
    pub(crate) key_padding: Option<View<'a, D>>,
    pub(crate) sinks: Option<View<'a, D>>,
    pub(crate) alibi_slopes: Option<View<'a, D>>,
    pub(crate) tree_mask: Option<View<'a, D>>,
    pub(crate) page_table: Option<View<'a, D>>,
    pub(crate) indices: Option<View<'a, D>>,
    pub(crate) kv_scales: Option<[View<'a, D>; 2]>,
    pub(crate) rng: Option<View<'a, D>>,
    /// One place more than a variant can use, so that a surplus is kept and refused.
    pub(crate) params: ArrayVec<(&'a str, Argument<'a, D>), { MAX_CUSTOM_PARAMS + 1 }>,
}

/// How the keys extend the values, when both `k` and `v` are the latent cache.
#[derive(Clone, Debug)]
pub(crate) enum Latent<'a, D> {
    /// The cache holds whole keys, of which this many channels are the values.
    Joined(usize),
    /// The keys' further channels are in this tensor.
    Apart(View<'a, D>),
}

impl<'a, D> Inputs<'a, D> {
    /// Queries, keys and values, in the plan's layout. K and V may have fewer heads than Q, and V another dim.
    ///
    /// K and V may both be in FP8. Pass all three [untyped](View::untyped) then.
    pub fn new<T>(q: View<'a, D, T>, k: View<'a, D, T>, v: View<'a, D, T>) -> Self {
        Self {
            q: q.untyped(),
            k: k.untyped(),
            v: v.untyped(),
            latent: None,
            q_offsets: None,
            kv_offsets: None,
            kv_lens: None,
            mask: None,
            key_padding: None,
            sinks: None,
            alibi_slopes: None,
            tree_mask: None,
            page_table: None,
            indices: None,
            kv_scales: None,
            rng: None,
            params: ArrayVec::new(),
        }
    }

    /// Queries over one latent cache, as in MLA: the values are the first `v_dim` channels of the keys.
    pub fn latent<T, U>(q: View<'a, D, T>, cache: View<'a, D, U>, v_dim: usize) -> Self {
        Self { latent: Some(Latent::Joined(v_dim)), ..Self::new(q.untyped(), cache.untyped(), cache.untyped()) }
    }

    /// As [`latent`](Self::latent), for a cache in two tensors. The values are `latent`, and a key is its row of
    /// `latent` followed by its row of `rotary`.
    pub fn latent_parts<T, U>(q: View<'a, D, T>, latent: View<'a, D, U>, rotary: View<'a, D, U>) -> Self {
        Self { latent: Some(Latent::Apart(rotary.untyped())), ..Self::latent(q, latent, 0) }
    }

    /// `[batch, max_pages]`: each sequence's pages. K and V are then `[pages, page_size, kv_heads, dim]` in every
    /// layout, with any strides. It needs [`kv_lens`](Self::kv_lens).
    ///
    /// Entries past a sequence's length, or wholly before its window, are not read and may be anything.
    pub fn page_table(self, table: View<'a, D, i32>) -> Self {
        Self { page_table: Some(table.untyped()), ..self }
    }

    /// For TND over a paged cache: `[batch + 1]`, where each sequence's queries start, and where the last ends.
    pub fn q_offsets(self, offsets: View<'a, D, i32>) -> Self {
        Self { q_offsets: Some(offsets.untyped()), ..self }
    }

    /// For K and V in FP8: a real value is the stored one times its scale. Each is `[1]` or `[kv_heads]`, and 1 if
    /// left out. They must be finite, which on a GPU only [`check_indices`](crate::Plan::check_indices) checks.
    pub fn kv_scales(self, k: View<'a, D, f32>, v: View<'a, D, f32>) -> Self {
        Self { kv_scales: Some([k.untyped(), v.untyped()]), ..self }
    }

    /// The only keys that each query reads: distinct positions in its own sequence, in any order, and -1 for none.
    ///
    /// It is `[batch, q_len, top_k]`, or `[tokens, top_k]` for TND. An axis of `kv_heads` before the last gives each
    /// key head its own lists. See also [`Options::index_block`](crate::Options::index_block).
    pub fn indices(self, indices: View<'a, D, i32>) -> Self {
        Self { indices: Some(indices.untyped()), ..self }
    }

    /// `[batch, q_len, q_len]`, to verify a tree of drafts that are their sequence's last keys. Query `i` sees every
    /// earlier key, and draft `j` if `[i, j]` is true. For TND the last two axes cover the longest draft.
    pub fn tree_mask(self, tree: View<'a, D, bool>) -> Self {
        Self { tree_mask: Some(tree.untyped()), ..self }
    }

    /// `[2]`: the seed and the offset of [dropout](crate::Options::dropout). They are read on the device, so a
    /// replayed graph follows them. The backward pass needs the values that the forward pass had.
    pub fn rng(self, state: View<'a, D, i64>) -> Self {
        Self { rng: Some(state.untyped()), ..self }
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

/// What a call writes. Every element of each is written, but for the status word.
#[derive(Debug)]
#[must_use]
pub struct Outputs<'a, D> {
    pub(crate) out: ViewMut<'a, D>,
    pub(crate) lse: Option<ViewMut<'a, D>>,
    pub(crate) probs: Option<ViewMut<'a, D>>,
    pub(crate) key_mass: Option<ViewMut<'a, D>>,
    pub(crate) status: Option<ViewMut<'a, D>>,
}

impl<'a, D> Outputs<'a, D> {
    /// The result: the type and layout of Q, with V's dim.
    pub fn new<T>(out: ViewMut<'a, D, T>) -> Self {
        Self { out: out.untyped(), lse: None, probs: None, key_mass: None, status: None }
    }

    /// The natural log of each softmax denominator: `[batch, q_heads, q_len]`, or `[q_heads, tokens]` for TND.
    pub fn lse(self, lse: ViewMut<'a, D, f32>) -> Self {
        Self { lse: Some(lse.untyped()), ..self }
    }

    /// The weights, `[batch, q_heads, q_len, kv_len]`, for a plan with [`return_probs`](crate::Options::return_probs).
    pub fn probs(self, probs: ViewMut<'a, D, f32>) -> Self {
        Self { probs: Some(probs.untyped()), ..self }
    }

    /// `[batch, kv_heads, kv_len]`, for a plan with [`key_mass`](crate::Options::key_mass). Keys not in use get 0.
    pub fn key_mass(self, mass: ViewMut<'a, D, f32>) -> Self {
        Self { key_mass: Some(mass.untyped()), ..self }
    }

    /// `[1]`: a word in which a GPU sets bits if an offset, a length, a page or an index is out of range.
    ///
    /// No call clears it, so one word can watch a whole step. [`check_status`](crate::check_status) reads it. A CPU
    /// returns an error instead.
    pub fn status(self, word: ViewMut<'a, D, i32>) -> Self {
        Self { status: Some(word.untyped()), ..self }
    }
}
