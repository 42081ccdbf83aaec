//! How keys and values are kept and found.

use crate::DType;

/// Where a kernel finds a sequence's keys and values. The default is strided tensors of the queries' type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Storage {
    /// A table gives each sequence's pages.
    pub paged: bool,
    /// Each query has its own list of keys.
    pub sparse: bool,
    /// The values are the first `v_dim` channels of the keys, and are read once for both.
    pub latent: bool,
    /// The type of K and V, if they are stored in FP8.
    pub fp8: Option<DType>,
}

impl Storage {
    /// Whether a kernel has to find or convert each row by itself.
    pub fn is_gathered(self) -> bool {
        self != Self::default()
    }

    /// The parts that a spec turns on with `name = true`.
    pub fn switches(self) -> [(&'static str, bool); 3] {
        [("paged", self.paged), ("sparse", self.sparse), ("latent", self.latent)]
    }

    /// One word for each part that is not the default, as in kernel names.
    pub fn words(self) -> impl Iterator<Item = String> {
        let switches = self.switches().into_iter().filter(|(_, on)| *on).map(|(word, _)| word.to_owned());
        switches.chain(self.fp8.map(|dtype| format!("kv_{dtype}")))
    }
}
