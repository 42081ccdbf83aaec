//! CUDA kernels.

mod embed;
mod expr;
mod source;
mod tiling;

use attn_spec::Key;
use attn_spec::cuda::{Family, Launch, SHARED_SM86};
pub use embed::{Embedding, Precompile, embed};
pub use tiling::{Hopper, Pipeline, Tiling};

/// A generated kernel.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// For people and for file names.
    pub name: String,
    /// Self-contained CUDA C++.
    pub source: String,
    /// How to launch it.
    pub launch: Launch,
    /// The architectures that CI compiles it for.
    pub archs: &'static [&'static str],
    /// Whether it must not spill registers.
    pub tuned: bool,
    /// The parts of `source`, each with the name of its template.
    pieces: Vec<(&'static str, String)>,
}

impl Kernel {
    /// The kernel for `key` with this tiling.
    pub fn new(key: &Key, tiling: &Tiling) -> Self {
        let launch = tiling.launch();
        let (family, archs): (_, &[_]) = match launch.family {
            Family::Hopper => ("sm90", &["90a"]),
            Family::Ampere if launch.shared_bytes > SHARED_SM86 => ("sm80", &["80"]),
            Family::Ampere => ("sm80", &["80", "86", "89", "120"]),
            Family::Simple => ("simple", &["80"]),
        };
        let tile = (launch.family != Family::Simple).then(|| format!("_{}x{}", launch.rows, launch.keys));
        let name = format!("fwd_{family}_{}{}", key.words().join("_"), tile.unwrap_or_default());
        let pieces = source::pieces(&name, key, &key.variant.program(), tiling);
        let source = pieces.iter().map(|(_, text)| text.as_str()).collect();
        Self { name, source, launch, archs, tuned: launch.family == Family::Hopper, pieces }
    }

    /// The parts of the source in order, each with the name of its template.
    pub fn fragments(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.pieces.iter().map(|(name, text)| (*name, text.as_str()))
    }
}

/// Every tiling that some GPU might use for `key`, fastest first.
pub fn tilings(key: &Key) -> Vec<Tiling> {
    Tiling::all(key, &key.variant.program())
}

/// The key whose kernels serve `key`. A spec and the JIT both go through it, so they share entries of the disk cache.
pub fn rounded(key: &Key) -> Key {
    let [qk_dim, v_dim] = [key.qk_dim, key.v_dim].map(|dim| dim.next_multiple_of(16));
    Key { qk_dim, v_dim, ..key.clone() }
}

/// Every kernel that some GPU might run for `key`, fastest first.
pub fn kernels(key: &Key) -> Vec<Kernel> {
    let key = &rounded(key);
    tilings(key).iter().map(|tiling| Kernel::new(key, tiling)).collect()
}
