use std::fmt;

use crate::{DType, Variant};

/// What a kernel is generated for.
///
/// Layout, lengths, head counts and alignment are not here: they only change strides and other run-time values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// Of Q, K, V and the output.
    pub dtype: DType,
    /// Channels of Q and K.
    pub qk_dim: usize,
    /// Channels of V and the output.
    pub v_dim: usize,
    /// Scores and visibility.
    pub variant: Variant,
}

impl Key {
    /// Whether this key's kernels serve `call`. They serve smaller head dims too, with the spare channels as zeros.
    pub fn covers(&self, call: &Key) -> bool {
        self.dtype == call.dtype
            && self.qk_dim >= call.qk_dim
            && self.v_dim >= call.v_dim
            && self.variant == call.variant
    }

    /// The parts of the key's name: type, dims, then the variant's words.
    pub fn words(&self) -> Vec<String> {
        let v_dim = if self.v_dim == self.qk_dim { String::new() } else { format!("v{}", self.v_dim) };
        let mut words = vec![self.dtype.to_string(), format!("d{}{v_dim}", self.qk_dim)];
        words.extend(self.variant.words());
        words
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.words().join(" "))
    }
}
