//! The 8-bit kernels: Q·K in INT8, and P·V in f16 or FP8.

mod source;
#[cfg(test)]
mod tests;
mod tiling;

use attn_spec::Key;
use attn_spec::cuda::int8;
pub use tiling::{Hopper, Tiling};

use super::Kernel;

/// Every tiling that some GPU might use for `key`, fastest first. There is none unless it is an 8-bit key.
pub fn tilings(key: &Key) -> Vec<Tiling> {
    let quant = key.quant.filter(|_| int8::serves(key));
    quant.into_iter().flat_map(|quant| Tiling::all(key, quant, &key.variant.program())).collect()
}

/// The kernel for `key` with one of its [`tilings`].
pub fn kernel(key: &Key, tiling: &Tiling) -> Kernel {
    Kernel::assemble(key, tiling.launch(), |name| source::pieces(name, key, tiling))
}
