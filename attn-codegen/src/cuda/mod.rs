//! CUDA kernels.

mod backward;
mod embed;
pub(crate) mod expr;
#[doc(hidden)]
pub mod int8;
mod packed;
pub mod schedule;
mod source;
pub mod steps;
mod tiling;

use attn_spec::Key;
use attn_spec::cuda::{Family, Launch, SHARED_SM86};
pub use embed::{Precompile, embed, embed_rows};
pub use packed::{Decode, Latent};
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
        Self::assemble(key, launch, |name| source::pieces(name, key, &key.variant.program(), tiling))
    }

    /// A kernel of any pass, from the function that prints its fragments given its name.
    fn assemble(key: &Key, launch: Launch, print: impl FnOnce(&str) -> Vec<(&'static str, String)>) -> Self {
        let family = match launch.family {
            Family::Hopper => "sm90",
            Family::Ampere => "sm80",
            Family::Latent => "packed_sm90",
            Family::Decode => "packed_sm80",
            Family::Simple => "simple",
        };
        let archs: &[_] = match launch.family {
            family if family.needs_wgmma() => &["90a"],
            Family::Simple => &["80"],
            _ if launch.shared_bytes > SHARED_SM86 => &["80"],
            _ => &["80", "86", "89", "120"],
        };
        let tile = (launch.family != Family::Simple).then(|| format!("_{}x{}", launch.rows, launch.keys));
        let (pass, words) = (if key.backward { "bwd" } else { "fwd" }, Key { backward: false, ..key.clone() }.words());
        let name = format!("{pass}_{family}_{}{}", words.join("_"), tile.unwrap_or_default());
        let pieces = print(&name);
        let source = pieces.iter().map(|(_, text)| text.as_str()).collect();
        Self { name, source, launch, archs, tuned: launch.family.needs_wgmma(), pieces }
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
    Key { qk_dim, v_dim: if key.storage.latent { key.v_dim } else { v_dim }, ..key.clone() }
}

/// Every kernel that some GPU might run for `key`, fastest first.
pub fn kernels(key: &Key) -> Vec<Kernel> {
    let key = &rounded(key);
    if key.backward {
        return backward::kernels(key);
    }
    if key.quant.is_some() {
        return int8::tilings(key).iter().map(|tiling| int8::kernel(key, tiling)).collect();
    }
    tilings(key).iter().map(|tiling| Kernel::new(key, tiling)).collect()
}

/// Of each of the [`kernels`], without printing them.
pub fn launches(key: &Key) -> Vec<Launch> {
    let key = &rounded(key);
    match (key.backward, key.quant) {
        (true, _) => backward::launches(key),
        (_, Some(_)) => int8::tilings(key).iter().map(int8::Tiling::launch).collect(),
        _ => tilings(key).iter().map(Tiling::launch).collect(),
    }
}
