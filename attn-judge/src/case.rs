//! The description of one call.

use anyhow::{Result, ensure};
use attn_spec::{Align, DType, Key, Layout, PvAccum, QkQuant};

use crate::custom::CustomVariant;
use crate::features::{Backward, Dropout, Fp8, Int8, Latent, Pages, Scales, Sparse};
use crate::image::Strides;
use crate::masks::{Mask, Pattern};

/// What Q, K and V hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Values {
    Random,
    /// Q is 0, so the LSE counts the visible keys, and one key too many or too few shows however many there are.
    Counting,
    /// Q is 0 and V is 1.
    Ones,
    /// Scores rise by this much from the first key to the last, so the running maximum keeps moving.
    Rising(f32),
    /// V is in [0.5, 1.5], so rounding errors in a long sum don't cancel.
    PositiveV,
    /// Key `j` has value 1 in channel `j` and 0 in the others, so the output shows the weights.
    IdentityV,
    /// A few channels of K lie far from 0 for every key, and a few of V are large, as in real models.
    Outliers,
    /// Whole rows, runs of rows and channels are 0, in all three.
    Zeros,
    /// Runs of queries and keys differ in magnitude, so that finer groups of scales are more accurate.
    Uneven,
}

/// How each tensor lies in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    pub q: Strides,
    pub k: Strides,
    pub v: Strides,
    pub out: Strides,
    pub grad_out: Strides,
    /// Of Q, K and V.
    pub grads: Strides,
    /// The LSE, its gradient, the weights and the keys' mass.
    pub stats: Strides,
    /// The mask and the key padding.
    pub mask: Strides,
}

impl Memory {
    pub fn all(strides: Strides) -> Self {
        Self {
            q: strides,
            k: strides,
            v: strides,
            out: strides,
            grad_out: strides,
            grads: strides,
            stats: strides,
            mask: strides,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    pub dtype: DType,
    pub qk_dim: usize,
    pub v_dim: usize,
    pub layout: Layout,
    pub q_heads: usize,
    pub kv_heads: usize,
    /// Each sequence's queries and keys. Only in TND may they differ.
    pub lens: Vec<(usize, usize)>,
    /// For TND: tokens after the last sequence.
    pub spare_tokens: usize,
    pub kv_lens: Option<Vec<usize>>,
    pub causal: bool,
    pub align: Align,
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    pub window_left: Option<usize>,
    pub window_right: Option<usize>,
    pub alibi: bool,
    pub sinks: bool,
    pub key_padding: Option<Pattern>,
    pub mask: Option<Mask>,
    pub true_hides: bool,
    pub custom: Option<&'static CustomVariant>,
    pub tree: bool,
    pub pages: Option<Pages>,
    pub fp8: Option<Fp8>,
    pub latent: Option<Latent>,
    pub sparse: Option<Sparse>,
    pub int8: Option<Int8>,
    pub dropout: Option<Dropout>,
    pub backward: Option<Backward>,
    pub invariant: bool,
    pub key_mass: Option<usize>,
    /// Whether the outputs have the LSE, and the status word.
    pub lse: bool,
    pub probs: bool,
    pub values: Values,
    pub memory: Memory,
}

impl Case {
    /// Plain attention, with two query heads on one key head and lengths that end inside a tile.
    pub fn new(dtype: DType, dim: usize) -> Self {
        Self {
            dtype,
            qk_dim: dim,
            v_dim: dim,
            layout: Layout::Bnsd,
            q_heads: 2,
            kv_heads: 1,
            lens: vec![(200, 333); 2],
            spare_tokens: 0,
            kv_lens: None,
            causal: false,
            align: Align::BottomRight,
            scale: None,
            softcap: None,
            window_left: None,
            window_right: None,
            alibi: false,
            sinks: false,
            key_padding: None,
            mask: None,
            true_hides: false,
            custom: None,
            tree: false,
            pages: None,
            fp8: None,
            latent: None,
            sparse: None,
            int8: None,
            dropout: None,
            backward: None,
            invariant: false,
            key_mass: None,
            lse: true,
            probs: false,
            values: Values::Random,
            memory: Memory::default(),
        }
    }

    /// A call that the key's kernels serve.
    pub fn of_key(key: &Key) -> Result<Self> {
        ensure!(key.variant.custom.is_none(), "the reference has no closure for the expressions of `{key}`");
        let (features, storage) = (key.variant.features, key.storage);
        Ok(Self {
            v_dim: key.v_dim,
            causal: features.causal,
            softcap: features.softcap.then_some(3.0),
            window_left: features.window_left.then_some(150),
            window_right: features.window_right.then_some(37),
            alibi: features.alibi,
            sinks: features.sinks,
            key_padding: features.key_padding.then_some(Pattern::Scattered),
            mask: features.mask.map(|dtype| Mask::new(dtype, Pattern::Scattered, "b1qk")),
            true_hides: features.true_hides,
            tree: features.tree_mask,
            pages: storage.paged.then_some(Pages { size: 16, spare: 1 }),
            fp8: storage.fp8.map(|dtype| Fp8 { dtype, scales: Scales::One }),
            latent: storage.latent.then_some(Latent::Joined),
            sparse: storage.sparse.then_some(Sparse { top_k: 70, block: 1, per_head: false }),
            int8: key.quant.map(|it| Int8 { qk: it.qk, pv: it.pv_dtype, accum: it.pv_accum, smooth_k: true }),
            dropout: features.dropout.then(|| Dropout::new(0.2)),
            backward: key.backward.then(Backward::default),
            ..Self::new(key.dtype, key.qk_dim)
        })
    }

    pub fn dense(&self, batch: usize, q_len: usize, kv_len: usize) -> Self {
        Self { lens: vec![(q_len, kv_len); batch], ..self.clone() }
    }

    pub fn ragged(&self, lens: &[(usize, usize)]) -> Self {
        Self { layout: Layout::Tnd, lens: lens.to_vec(), ..self.clone() }
    }

    pub fn heads(&self, q_heads: usize, kv_heads: usize) -> Self {
        Self { q_heads, kv_heads, ..self.clone() }
    }

    pub fn causal(&self) -> Self {
        Self { causal: true, ..self.clone() }
    }

    pub fn kv_lens(&self, lens: &[usize]) -> Self {
        Self { kv_lens: Some(lens.to_vec()), ..self.clone() }
    }

    pub fn values(&self, values: Values) -> Self {
        Self { values, ..self.clone() }
    }

    pub fn memory(&self, memory: Memory) -> Self {
        Self { memory, ..self.clone() }
    }

    pub fn layout(&self, layout: Layout) -> Self {
        Self { layout, ..self.clone() }
    }

    pub fn window(&self, keys: usize) -> Self {
        Self { window_left: Some(keys), ..self.clone() }
    }

    pub fn paged(&self, size: usize) -> Self {
        Self { pages: Some(Pages { size, spare: 2 }), ..self.clone() }
    }

    pub fn fp8(&self, dtype: DType, scales: Scales) -> Self {
        Self { fp8: Some(Fp8 { dtype, scales }), ..self.clone() }
    }

    pub fn latent(&self, v_dim: usize, latent: Latent) -> Self {
        Self { v_dim, latent: Some(latent), ..self.clone() }
    }

    pub fn sparse(&self, top_k: usize, block: usize) -> Self {
        Self { sparse: Some(Sparse { top_k, block, per_head: false }), ..self.clone() }
    }

    pub fn int8(&self, qk: QkQuant, pv: DType) -> Self {
        Self { int8: Some(Int8 { qk, pv, accum: PvAccum::default(), smooth_k: true }), ..self.clone() }
    }

    pub fn dropout(&self, probability: f32) -> Self {
        Self { dropout: Some(Dropout::new(probability)), ..self.clone() }
    }

    pub fn backward(&self) -> Self {
        Self { backward: Some(Backward::default()), ..self.clone() }
    }

    /// The forward pass of the same call.
    pub fn forward(&self) -> Self {
        Self { backward: None, ..self.clone() }
    }

    pub fn is_ragged(&self) -> bool {
        self.layout == Layout::Tnd
    }

    /// Batch, query heads, and the most queries and keys in a sequence.
    pub fn score_shape(&self) -> [usize; 4] {
        let (q_len, kv_len) =
            self.lens.iter().fold((0, 0), |(q, kv), &(next_q, next_kv)| (next_q.max(q), next_kv.max(kv)));
        [self.lens.len(), self.q_heads, q_len, kv_len]
    }

    /// The multiplications that its forward pass takes without a mask.
    pub fn work(&self) -> usize {
        let scores: usize = self.lens.iter().map(|(q_len, kv_len)| q_len * kv_len).sum();
        scores * self.q_heads * (self.qk_dim + self.v_dim)
    }

    /// Whether the tiled kernels of every device must accept it.
    pub fn suits_tiles(&self) -> bool {
        let Memory { q, k, v, out, grad_out, grads, .. } = self.memory;
        let is_plain = self.pages.is_none() && self.fp8.is_none() && self.int8.is_none() && self.backward.is_none();
        let suits = |dim: &usize| if is_plain { dim.is_multiple_of(8) } else { [64, 128].contains(dim) };
        self.dtype != DType::F32
            && self.latent.is_none()
            && self.sparse.is_none()
            && [self.qk_dim, self.v_dim].iter().all(suits)
            && [q, k, v, out, grad_out, grads]
                .iter()
                .all(|strides| !matches!(strides, Strides::OddGaps | Strides::OffByOne))
    }

    /// The position of the first of `q_len` queries among `kv_len` keys.
    pub fn first_position(&self, q_len: usize, kv_len: usize) -> i64 {
        match self.align {
            Align::TopLeft => 0,
            Align::Offset(first) => first.into(),
            _ => kv_len as i64 - q_len as i64,
        }
    }
}
