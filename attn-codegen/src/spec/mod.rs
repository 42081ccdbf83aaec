//! Specs. A file or a macro's tokens become [`Field`]s, and one checker makes a [`Spec`] of those.

mod check;
mod custom;
mod eight_bit;
mod file;
mod tokens;
mod value;

use std::collections::HashSet;
use std::sync::Arc;

use attn_spec::{Custom, DType, Features, Key, Layout, MaskMode, Quant, Setting, Storage, Variant};

/// A checked spec. Its lists are sorted, so the same choices give the same spec in any order.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub(crate) name: String,
    pub(crate) dtypes: Vec<DType>,
    pub(crate) head_dims: Vec<usize>,
    pub(crate) v_dim: Option<usize>,
    pub(crate) layout: Layout,
    /// Query heads to a key head, if the spec fixes that.
    pub(crate) group_size: Option<usize>,
    pub(crate) causal: Setting,
    pub(crate) window_left: Setting<usize>,
    pub(crate) window_right: Setting<usize>,
    pub(crate) softcap: Setting<f32>,
    pub(crate) alibi: Setting,
    pub(crate) sinks: Setting,
    pub(crate) kv_lens: Setting,
    pub(crate) mask_modes: Vec<MaskMode>,
    pub(crate) true_hides: bool,
    pub(crate) custom: Option<Arc<Custom>>,
    pub(crate) tree_mask: Setting,
    pub(crate) dropout: Setting,
    pub(crate) paged: Setting,
    pub(crate) sparse: Setting,
    pub(crate) latent: bool,
    /// `None` is the queries' type.
    pub(crate) kv_dtypes: Vec<Option<DType>>,
    /// `None` is exact.
    pub(crate) quants: Vec<Option<Quant>>,
    pub(crate) backward: bool,
}

impl Spec {
    /// The name of its wrapper's module.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The layout that its wrapper takes.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// One key for each combination of its lists, without repeats.
    pub fn keys(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        for &dtype in &self.dtypes {
            for (qk_dim, v_dim) in self.dims() {
                let variants = self.features(dtype).into_iter();
                let variants = variants.map(|features| Variant { features, custom: self.custom.clone() });
                keys.extend(variants.map(|variant| Key::new(dtype, qk_dim, v_dim, variant)));
            }
        }
        vary(&mut keys, &self.storages(), |key, storage| Key { storage, ..key.clone() });
        vary(&mut keys, &self.quants, |key, quant| Key { quant, ..key.clone() });
        vary(&mut keys, if self.backward { &[false, true] } else { &[false] }, |key, backward| Key {
            backward,
            ..key.clone()
        });
        keys
    }

    fn storages(&self) -> Vec<Storage> {
        let mut all = vec![Storage { latent: self.latent, ..Storage::default() }];
        vary(&mut all, self.paged.states(), |&rest, paged| Storage { paged, ..rest });
        vary(&mut all, self.sparse.states(), |&rest, sparse| Storage { sparse, ..rest });
        vary(&mut all, &self.kv_dtypes, |&rest, fp8| Storage { fp8, ..rest });
        all
    }

    /// Each pair of `qk_dim` and `v_dim`.
    pub(crate) fn dims(&self) -> impl Iterator<Item = (usize, usize)> {
        self.head_dims.iter().map(|&qk_dim| (qk_dim, self.v_dim.unwrap_or(qk_dim)))
    }

    fn features(&self, dtype: DType) -> Vec<Features> {
        let mut all: Vec<Features> = self.mask_modes.iter().map(|mode| mode.features(dtype, self.true_hides)).collect();
        let mut vary =
            |states, with: fn(Features, bool) -> Features| vary(&mut all, states, |&rest, on| with(rest, on));
        vary(self.causal.states(), |rest, causal| Features { causal, ..rest });
        vary(self.window_left.states(), |rest, window_left| Features { window_left, ..rest });
        vary(self.window_right.states(), |rest, window_right| Features {
            window_right: window_right && !rest.causal,
            ..rest
        });
        vary(self.softcap.states(), |rest, softcap| Features { softcap, ..rest });
        vary(self.alibi.states(), |rest, alibi| Features { alibi, ..rest });
        vary(self.sinks.states(), |rest, sinks| Features { sinks, ..rest });
        vary(self.tree_mask.states(), |rest, tree_mask| Features { tree_mask, ..rest });
        vary(self.dropout.states(), |rest, dropout| Features { dropout, ..rest });
        // Choices can meet: for f32, `additive` and `additive_f32` are one kernel.
        let mut seen = HashSet::new();
        all.retain(|&features| seen.insert(features));
        all
    }
}

/// Replaces `all` by each of them with each of `choices`.
fn vary<T, C: Copy>(all: &mut Vec<T>, choices: &[C], with: impl Fn(&T, C) -> T) {
    let pairs = choices.iter().flat_map(|&choice| all.iter().map(move |rest| (rest, choice)));
    *all = pairs.map(|(rest, choice)| with(rest, choice)).collect();
}
