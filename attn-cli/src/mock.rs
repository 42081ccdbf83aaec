//! A made-up call that has a given key.

use attn_spec::ir::Type;
use attn_spec::{Key, Param, ParamKind};
use attnsmith::{Argument, DType, Device, Inputs, Layout, Options, Result, View};
use serde::{Deserialize, Serialize};

/// What a key leaves open.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sizes {
    pub batch: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub q_len: usize,
    pub kv_len: usize,
    pub page_size: usize,
    /// Keys to each side that has a window.
    pub window: usize,
}

/// Which of a call's tensors one is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Q,
    K,
    V,
    PageTable,
    KvLens,
    Mask,
    Indices,
    KeyPadding,
    TreeMask,
    AlibiSlopes,
    Sinks,
    Rng,
    /// A custom one, by its position among the parameters.
    Param(usize),
}

#[derive(Clone, Copy)]
pub struct Mock<'a> {
    pub key: &'a Key,
    pub sizes: Sizes,
    /// BNSD or BSND.
    pub layout: Layout,
}

impl<'a> Mock<'a> {
    /// The type and the shape of each tensor that it takes. A custom tensor has one element.
    pub fn tensors(&self) -> Vec<(Role, DType, Vec<usize>)> {
        let Sizes { batch, q_heads, kv_heads, q_len, kv_len, page_size, .. } = self.sizes;
        let (key, features, pages) = (self.key, self.key.variant.features, kv_len.div_ceil(page_size));
        let rows = |heads, len, dim| match self.layout {
            Layout::Bnsd => vec![batch, heads, len, dim],
            _ => vec![batch, len, heads, dim],
        };
        let cached = |dim| match key.storage.paged {
            true => vec![batch * pages, page_size, kv_heads, dim],
            false => rows(kv_heads, kv_len, dim),
        };
        let keys = if key.storage.paged { pages * page_size } else { kv_len };
        let built_in = [
            (true, Role::Q, key.dtype, rows(q_heads, q_len, key.qk_dim)),
            (true, Role::K, key.kv_dtype(), cached(key.qk_dim)),
            (!key.storage.latent, Role::V, key.kv_dtype(), cached(key.v_dim)),
            (key.storage.paged, Role::PageTable, DType::I32, vec![batch, pages]),
            (key.storage.paged, Role::KvLens, DType::I32, vec![batch]),
            (features.mask.is_some(), Role::Mask, features.mask.unwrap_or(DType::Bool), vec![batch, 1, q_len, keys]),
            (key.storage.sparse, Role::Indices, DType::I32, vec![batch, q_len, 1]),
            (features.key_padding, Role::KeyPadding, DType::Bool, vec![batch, keys]),
            (features.tree_mask, Role::TreeMask, DType::Bool, vec![batch, q_len, q_len]),
            (features.alibi, Role::AlibiSlopes, DType::F32, vec![q_heads]),
            (features.sinks, Role::Sinks, DType::F32, vec![q_heads]),
            (features.dropout, Role::Rng, DType::I64, vec![2]),
        ];
        let built_in = built_in.into_iter().filter(|it| it.0).map(|(_, role, dtype, shape)| (role, dtype, shape));
        let custom = params(key).iter().enumerate().filter_map(|(at, param)| match param.kind {
            ParamKind::Tensor { dtype, rank } => Some((Role::Param(at), dtype, vec![1; rank])),
            ParamKind::Scalar(_) => None,
        });
        built_in.chain(custom).collect()
    }

    /// `views` are the [`tensors`](Self::tensors). A custom scalar that `scalar` has no value for is 1, or true.
    pub fn inputs<D: Device>(
        &self,
        views: &[(Role, View<'a, D>)],
        scalar: impl Fn(&Param) -> Option<f64>,
    ) -> Result<Inputs<'a, D>> {
        let mut inputs = match *views {
            [(_, q), (_, k), (Role::V, v), ..] => Inputs::new(q, k, v),
            _ => Inputs::latent(views[0].1, views[1].1, self.key.v_dim),
        };
        for &(role, view) in views {
            inputs = match role {
                Role::Q | Role::K | Role::V => inputs,
                Role::PageTable => inputs.page_table(view.typed()?),
                Role::KvLens => inputs.kv_lens(view.typed()?),
                Role::Mask => inputs.mask(view),
                Role::Indices => inputs.indices(view.typed()?),
                Role::KeyPadding => inputs.key_padding(view.typed()?),
                Role::TreeMask => inputs.tree_mask(view.typed()?),
                Role::AlibiSlopes => inputs.alibi_slopes(view.typed()?),
                Role::Sinks => inputs.sinks(view.typed()?),
                Role::Rng => inputs.rng(view.typed()?),
                Role::Param(at) => inputs.param(&params(self.key)[at].name, view),
            };
        }
        for param in params(self.key) {
            let value = scalar(param).unwrap_or(1.0);
            let value = match param.kind {
                ParamKind::Tensor { .. } => continue,
                ParamKind::Scalar(Type::Float) => Argument::F32(value as f32),
                ParamKind::Scalar(Type::Bool) => Argument::Bool(value != 0.0),
                ParamKind::Scalar(_) => Argument::I32(value as i32),
            };
            inputs = inputs.param(&param.name, value);
        }
        Ok(inputs)
    }

    pub fn options(&self) -> Options {
        let features = self.key.variant.features;
        let options = Options::new()
            .layout(self.layout)
            .causal(features.causal)
            .window_left(features.window_left.then_some(self.sizes.window))
            .window_right(features.window_right.then_some(self.sizes.window))
            .softcap(features.softcap.then_some(30.0))
            .true_hides(features.true_hides)
            .dropout(if features.dropout { 0.1 } else { 0.0 })
            .with_custom(self.key.variant.custom.clone());
        match self.key.quant {
            Some(quant) => options.qk_quant(quant.qk).pv_dtype(quant.pv_dtype).pv_accum(quant.pv_accum),
            None => options,
        }
    }
}

/// A key's custom parameters.
pub fn params(key: &Key) -> &[Param] {
    key.variant.custom.as_deref().map_or(&[], |custom| &custom.params)
}
