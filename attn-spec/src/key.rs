use std::fmt;

use crate::{DType, Quant, Storage, Variant};

/// What a kernel is generated for.
///
/// Layout, lengths, head counts and alignment are not here: they only change strides and other run-time values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// Of Q and the output, and of K and V unless they are stored in FP8.
    pub dtype: DType,
    /// Channels of Q and K.
    pub qk_dim: usize,
    /// Channels of V and the output.
    pub v_dim: usize,
    /// Scores and visibility.
    pub variant: Variant,
    /// How K and V are kept.
    pub storage: Storage,
    /// The arithmetic, if it is 8-bit.
    pub quant: Option<Quant>,
    /// Whether the kernels compute gradients.
    pub backward: bool,
}

impl Key {
    /// The exact forward pass over strided tensors.
    pub fn new(dtype: DType, qk_dim: usize, v_dim: usize, variant: Variant) -> Self {
        Self { dtype, qk_dim, v_dim, variant, storage: Storage::default(), quant: None, backward: false }
    }

    /// Of K and V.
    pub fn kv_dtype(&self) -> DType {
        self.storage.fp8.unwrap_or(self.dtype)
    }

    /// Two parts of the key that no kernel has together, by their names in a spec.
    pub fn conflict(&self) -> Option<[&'static str; 2]> {
        let Storage { paged, sparse, latent, fp8 } = self.storage;
        let first = |parts: &[(&'static str, bool)]| parts.iter().find(|(_, on)| *on).map(|(name, _)| *name);
        let training = first(&[("backward", self.backward), ("dropout", self.variant.features.dropout)]);
        let packed = first(&[("sparse", sparse), ("latent", latent), ("kv_dtype", fp8.is_some())]);
        let quant = self.quant.map(|_| "qk_quant");
        training.zip(packed.or(paged.then_some("paged")).or(quant)).or(quant.zip(packed)).map(Into::into)
    }

    /// Whether this key's kernels serve `call`. They serve smaller head dims too, with the spare channels as zeros.
    /// In a latent key `v_dim` is also where the rotary channels start, so there it must be equal.
    pub fn covers(&self, call: &Key) -> bool {
        (self.dtype, self.storage, self.quant, self.backward) == (call.dtype, call.storage, call.quant, call.backward)
            && self.qk_dim >= call.qk_dim
            && if self.storage.latent { self.v_dim == call.v_dim } else { self.v_dim >= call.v_dim }
            && self.variant == call.variant
    }

    /// The parts of the key's name: type, dims, then the words of the rest.
    pub fn words(&self) -> Vec<String> {
        let v_dim = if self.v_dim == self.qk_dim { String::new() } else { format!("v{}", self.v_dim) };
        let mut words = vec![self.dtype.to_string(), format!("d{}{v_dim}", self.qk_dim)];
        words.extend(self.choices());
        words
    }

    /// One word for each choice but the type and the dims.
    pub fn choices(&self) -> Vec<String> {
        let mut words = self.variant.words();
        words.extend(self.storage.words());
        words.extend(self.quant.into_iter().flat_map(Quant::words));
        words.extend(self.backward.then(|| "backward".to_owned()));
        words
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.words().join(" "))
    }
}
