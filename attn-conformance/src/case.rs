//! The description of one call.

use std::fmt;

use anyhow::{Result, ensure};
use attn_spec::Key;
use attnsmith::{Align, DType, Layout, Options};

use crate::custom::CustomVariant;
use crate::masks::{Mask, Pattern};
use crate::memory::Strides;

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
}

/// How each tensor lies in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    pub q: Strides,
    pub k: Strides,
    pub v: Strides,
    pub out: Strides,
    /// The LSE and the weights.
    pub stats: Strides,
    /// The mask and the key padding.
    pub mask: Strides,
}

impl Memory {
    pub fn all(strides: Strides) -> Self {
        Self { q: strides, k: strides, v: strides, out: strides, stats: strides, mask: strides }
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
            lse: true,
            probs: false,
            values: Values::Random,
            memory: Memory::default(),
        }
    }

    /// A call that the key's kernels serve.
    pub fn of_key(key: &Key) -> Result<Self> {
        ensure!(key.variant.custom.is_none(), "the reference has no closure for the expressions of `{key}`");
        let features = key.variant.features;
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

    pub fn is_ragged(&self) -> bool {
        self.layout == Layout::Tnd
    }

    /// Batch, query heads, and the most queries and keys in a sequence.
    pub fn score_shape(&self) -> [usize; 4] {
        let (q_len, kv_len) =
            self.lens.iter().fold((0, 0), |(q, kv), &(next_q, next_kv)| (next_q.max(q), next_kv.max(kv)));
        [self.lens.len(), self.q_heads, q_len, kv_len]
    }

    /// The multiplications that it takes without a mask.
    pub fn work(&self) -> usize {
        let scores: usize = self.lens.iter().map(|(q_len, kv_len)| q_len * kv_len).sum();
        scores * self.q_heads * (self.qk_dim + self.v_dim)
    }

    /// Whether the tiled kernels of every device must accept it.
    pub fn suits_tiles(&self) -> bool {
        let Memory { q, k, v, out, .. } = self.memory;
        self.dtype != DType::F32
            && [self.qk_dim, self.v_dim].iter().all(|dim| dim.is_multiple_of(8))
            && [q, k, v, out].iter().all(|strides| !matches!(strides, Strides::OddGaps | Strides::OffByOne))
    }

    /// Without the custom variant.
    pub fn options(&self) -> Options {
        let options = Options::new().layout(self.layout).causal(self.causal).align(self.align).scale(self.scale);
        let options = options.softcap(self.softcap).window_left(self.window_left).window_right(self.window_right);
        options.true_hides(self.true_hides).return_probs(self.probs)
    }
}

/// What the kernel's name doesn't tell, as briefly as it can be said.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [batch, q_heads, q_len, kv_len] = self.score_shape();
        let Self { layout, kv_heads, qk_dim, v_dim, .. } = self;
        write!(f, "{layout} b{batch} h{q_heads}/{kv_heads} {q_len}x{kv_len} d{qk_dim}/{v_dim}")?;
        let Memory { q, k, v, out, stats, mask } = self.memory;
        let strides = [("q", q), ("k", k), ("v", v), ("out", out), ("stats", stats), ("mask", mask)];
        let strides = strides.into_iter().find(|(_, strides)| *strides != Strides::Compact);
        let details = [
            (self.is_ragged() && batch <= 8).then(|| format!("{:?}", self.lens)),
            self.kv_lens.as_ref().map(|lens| format!("kv_lens{:?}", &lens[..lens.len().min(8)])),
            (self.align != Align::BottomRight).then(|| format!("{:?}", self.align)),
            self.scale.map(|scale| format!("scale={scale}")),
            self.softcap.map(|cap| format!("cap={cap}")),
            self.window_left.map(|keys| format!("left={keys}")),
            self.window_right.map(|keys| format!("right={keys}")),
            self.key_padding.map(|pattern| format!("padding={pattern:?}")),
            self.mask.map(|mask| format!("mask={:?}[{}]", mask.pattern, mask.axes)),
            self.probs.then(|| "probs".to_owned()),
            (!self.lse).then(|| "no_lse".to_owned()),
            (self.values != Values::Random).then(|| format!("{:?}", self.values)),
            strides.map(|(name, strides)| format!("{name}={strides:?}")),
        ];
        details.into_iter().flatten().try_for_each(|detail| write!(f, " {}", detail.replace(' ', "")))
    }
}
