//! A call's options and sizes, checked against each other.

use attn_spec::dropout::Rate;
use attn_spec::ir::Var;
use attn_spec::limits::MAX_LEN;
use attn_spec::{Align, DType, Features, Implementation, Key, Program, Storage, Variant};

use crate::call::Operands;
use crate::device::Uses;
use crate::error::{ensure, fail};
use crate::shape::Shape;
use crate::{Device, Inputs, Options, Result, View};

/// A validated call without its addresses: all that a back end needs to choose kernels.
///
/// A field without a comment is the option of the same name.
#[derive(Clone, Debug)]
pub struct Problem {
    pub shape: Shape,
    pub key: Key,
    /// The key's variant, lowered.
    pub program: Program,
    pub scale: f32,
    pub align: Align,
    pub return_probs: bool,
    pub implementation: Implementation,
    /// Whether every row of Q, K and V starts on a 16-byte boundary.
    pub aligned: bool,
    pub invariant: bool,
    pub key_mass: Option<usize>,
    /// With `top_k`, it makes at most `MAX_LEN` keys.
    pub index_block: usize,
    pub smooth_k: bool,
    pub dropout: Option<Rate>,
    pub deterministic: bool,
    pub mask_gradient: bool,
    pub window_left: Option<usize>,
    pub(crate) softcap: Option<f32>,
    pub(crate) window_right: Option<usize>,
    pub(crate) coordinate_axes: Vec<(usize, usize, Var)>,
}

impl Problem {
    pub(crate) fn new<D: Device>(options: &Options, inputs: &Inputs<'_, D>, backward: bool) -> Result<Self> {
        options.check()?;
        let shape = Shape::of(options.layout, inputs)?;
        let variant = Variant { features: features(options, inputs)?, custom: options.custom.clone() };
        let program = variant.program();
        let coordinate_axes = program.score.iter().chain(&program.mask).flat_map(|e| e.coordinate_axes()).collect();
        let plain = Key::new(shape.dtype, shape.qk_dim, shape.v_dim, variant);
        let problem = Self {
            shape,
            key: Key { storage: storage(&shape, inputs), quant: options.quant(), backward, ..plain },
            scale: options.scale.unwrap_or((shape.qk_dim as f64).sqrt().recip() as f32),
            align: options.align,
            return_probs: options.return_probs,
            implementation: options.implementation,
            aligned: Operands::of(&shape, inputs).are_aligned(&shape),
            invariant: options.invariant,
            key_mass: options.key_mass,
            index_block: options.index_block.unwrap_or(1),
            smooth_k: options.smooth_k.unwrap_or(true),
            dropout: program.dropout.then(|| Rate::new(options.dropout)),
            deterministic: options.deterministic,
            mask_gradient: options.mask_gradient,
            softcap: options.softcap,
            window_left: options.window_left,
            window_right: options.window_right,
            program,
            coordinate_axes,
        };
        ensure!(
            options.index_block.is_none() || shape.top_k.is_some(),
            "`index_block` is set, but there are no `indices`"
        );
        problem.check_together()?;
        problem.bind_args(inputs, &mut Uses::default())?;
        Ok(problem)
    }

    fn check_together(&self) -> Result<()> {
        let Self { shape, key, .. } = self;
        if let Some([one, other]) = key.conflict() {
            fail!(Unsupported, "there is no kernel with both `{one}` and `{other}`, as `{key}` asks; leave one out");
        }
        let listed = shape.top_k.unwrap_or(0).saturating_mul(self.index_block);
        ensure!(listed <= MAX_LEN, "`indices` and `index_block` list {listed} keys a query, but the most is {MAX_LEN}");
        ensure!(
            !self.mask_gradient || key.variant.features.mask.is_some_and(DType::is_float),
            "`mask_gradient` is set, but there is no additive `mask`"
        );
        if self.return_probs && shape.is_ragged() {
            fail!(Unsupported, "`return_probs` doesn't support layout TND; it supports BNSD and BSND");
        }
        if self.key_mass.is_some() && shape.is_ragged() && !key.storage.paged {
            fail!(Unsupported, "`key_mass` supports layout TND only over a paged cache; use that, BNSD or BSND");
        }
        let of_weights = [("return_probs", self.return_probs), ("key_mass", self.key_mass.is_some())];
        let obstacles = [
            ("`indices`", key.storage.sparse),
            ("`qk_quant`", key.quant.is_some()),
            ("`dropout`", self.dropout.is_some()),
            ("the backward pass", key.backward),
        ];
        let first = |parts: &[(&'static str, bool)]| parts.iter().find(|(_, on)| *on).map(|(name, _)| *name);
        if let Some((output, obstacle)) = first(&of_weights).zip(first(&obstacles)) {
            fail!(Unsupported, "`{output}` doesn't support {obstacle}; leave one out");
        }
        Ok(())
    }

    /// For a back end to refuse what it has no kernel for: `serves` says whether it has one for a word of the key, or
    /// for `key_mass` or `invariant`.
    pub fn require(&self, device: &str, serves: impl Fn(&str) -> bool) -> Result<()> {
        let options = [("key_mass", self.key_mass.is_some()), ("invariant", self.invariant)];
        let options = options.into_iter().filter(|(_, on)| *on).map(|(name, _)| name.to_owned());
        match self.key.choices().into_iter().chain(options).find(|word| !serves(word)) {
            Some(word) => fail!(Unsupported, "{device} has no kernel with `{word}`, which `{}` needs", self.key),
            None => Ok(()),
        }
    }

    /// Refuses inputs with other sizes, types or optional tensors than those planned for.
    pub(crate) fn require_same<D>(&self, inputs: &Inputs<'_, D>) -> Result<()> {
        let shape = Shape::of(self.shape.layout, inputs)?;
        ensure!(shape == self.shape, "the plan is for {:?}, but the inputs have {shape:?}; plan again", self.shape);
        let planned = &self.key;
        let (features, storage) = (with_tensors(planned.variant.features, inputs)?, storage(&shape, inputs));
        ensure!(
            (features, storage) == (planned.variant.features, planned.storage),
            "the plan is for the variant {:?}, but the inputs make it {:?}; plan again",
            planned.choices(),
            Key { variant: Variant { features, ..planned.variant.clone() }, storage, ..*planned }.choices()
        );
        Ok(())
    }
}

fn storage<D>(shape: &Shape, inputs: &Inputs<'_, D>) -> Storage {
    Storage {
        paged: shape.paging.is_some(),
        sparse: shape.top_k.is_some(),
        latent: inputs.latent.is_some(),
        fp8: shape.kv_dtype.is_fp8().then_some(shape.kv_dtype),
    }
}

fn features<D>(options: &Options, inputs: &Inputs<'_, D>) -> Result<Features> {
    let features = Features {
        causal: options.causal,
        window_left: options.window_left.is_some(),
        // A causal mask already hides every later key.
        window_right: options.window_right.is_some() && !options.causal,
        softcap: options.softcap.is_some(),
        true_hides: options.true_hides,
        dropout: options.dropout > 0.0,
        ..Features::default()
    };
    let features = with_tensors(features, inputs)?;
    if let Some(dtype) = features.mask.filter(|&dtype| dtype != DType::Bool && !dtype.is_float()) {
        fail!(Invalid, "`mask` is {dtype}, but it must be bool, or a float type to be added");
    }
    ensure!(
        !features.true_hides || features.key_padding || features.mask == Some(DType::Bool),
        "`true_hides` is set, but there is neither a boolean `mask` nor `key_padding` for it to apply to"
    );
    Ok(features)
}

/// `features`, with those that follow from which tensors are given.
fn with_tensors<D>(features: Features, inputs: &Inputs<'_, D>) -> Result<Features> {
    ensure!(!features.dropout || inputs.rng.is_some(), "`dropout` needs `rng`, a seed and an offset on the device");
    if let Some(shape) = inputs.tree_mask.as_ref().map(View::shape) {
        let is_square = matches!(shape, [_, queries, drafts] if queries == drafts);
        ensure!(is_square, "`tree_mask` has shape {shape:?}, but it must be [batch, q_len, q_len]");
    }
    Ok(Features {
        alibi: inputs.alibi_slopes.is_some(),
        sinks: inputs.sinks.is_some(),
        key_padding: inputs.key_padding.is_some(),
        mask: inputs.mask.as_ref().map(View::dtype),
        tree_mask: inputs.tree_mask.is_some(),
        ..features
    })
}
