//! The kernels of the backward pass.

mod source;
mod tiling;

use attn_spec::Key;
use attn_spec::cuda::Launch;

use self::tiling::Tiling;
use super::Kernel;

/// Of each of the [`kernels`].
pub fn launches(key: &Key) -> Vec<Launch> {
    Tiling::all(key, &key.variant.program()).iter().map(Tiling::launch).collect()
}

/// Every kernel that some GPU might run for `key`, fastest first.
pub fn kernels(key: &Key) -> Vec<Kernel> {
    let program = key.variant.program();
    let print =
        |tiling: &Tiling| Kernel::assemble(key, tiling.launch(), |name| source::pieces(name, key, &program, tiling));
    Tiling::all(key, &program).iter().map(print).collect()
}
