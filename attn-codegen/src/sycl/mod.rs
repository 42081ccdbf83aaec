//! SYCL kernels.

#[cfg(feature = "sycl")]
mod compiler;
#[cfg(feature = "sycl")]
mod embed;
mod host;
#[cfg(feature = "sycl")]
mod jit;
mod source;
mod tiling;

use attn_spec::Key;
use attn_spec::sycl::{Family, Launch};
#[cfg(feature = "sycl")]
pub use compiler::{Compiler, INSTALL, watch_environment};
#[cfg(feature = "sycl")]
pub(crate) use embed::embed;
pub use host::{header, host_source};
#[cfg(feature = "sycl")]
pub use jit::Jit;
use tiling::Tiling;

/// A generated kernel.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// For people and for file names.
    pub name: String,
    /// Its launcher's. It ends in a hash of the code, since SYCL tells a process's kernels apart by name alone.
    pub symbol: String,
    /// How to launch it.
    pub launch: Launch,
    /// Its namespace, which needs the [`prelude`].
    pub code: String,
}

impl Kernel {
    /// The kernel of this family for `key`, if there is one.
    pub fn new(key: &Key, family: Family) -> Option<Self> {
        // Spare channels cost nothing below a multiple of 16, so a spec and the JIT share kernels.
        let key =
            &Key { qk_dim: key.qk_dim.next_multiple_of(16), v_dim: key.v_dim.next_multiple_of(16), ..key.clone() };
        let tiling = family.serves(key).then(|| Tiling::new(key, family))?;
        let launch = tiling.launch;
        let kind = match family {
            Family::Matrix16 => "fwd_xmx16",
            Family::Matrix8 => "fwd_xmx8",
            Family::SubGroup16 => "fwd_subgroup16",
            Family::SubGroup8 => "fwd_subgroup8",
            Family::Weights => "weights",
        };
        let name = format!("{kind}_{}_{}x{}", key.words().join("_"), launch.rows, launch.keys);
        let context = source::Context::new(key, &tiling);
        let body = context.body(source::fragments(family));
        let symbol = format!("{name}_{}", &blake3::hash(body.as_bytes()).to_hex()[..16]);
        Some(Self { code: context.wrap(&name, &symbol, body), name, symbol, launch })
    }
}

/// Every kernel that some GPU might run for `key`.
pub fn kernels(key: &Key) -> Vec<Kernel> {
    Family::ALL.into_iter().filter_map(|family| Kernel::new(key, family)).collect()
}

/// What every file starts with.
pub fn prelude() -> &'static str {
    &source::PRELUDE
}

/// One self-contained file. Most of a compilation goes into the headers, so many kernels cost little more than one.
pub fn file<'a>(kernels: impl IntoIterator<Item = &'a Kernel>) -> String {
    [prelude()].into_iter().chain(kernels.into_iter().map(|kernel| &*kernel.code)).collect::<Vec<_>>().join("\n")
}
