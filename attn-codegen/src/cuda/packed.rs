//! Tilings of the kernels that pack a group's heads and split the keys.

use attn_spec::Key;
use attn_spec::cuda::{PANEL, SHARED_SM86, fits_latent_kernel};

use super::tiling::{Cost, Pipeline, Tiling};

/// The rows' factors, the deal, the pieces of work and the barriers, rounded up to the tiles' alignment.
const LATENT_BOOKKEEPING: u32 = 3072;
/// The addresses that a kernel keeps if it gathers every key.
const LATENT_ADDRESSES: u32 = 4096;

/// The pipeline of a warp of a decode kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decode {
    /// Of a thread block.
    pub warps: u32,
    /// Blocks of keys that a warp has room for.
    pub stages: u32,
    /// Bytes from one row of K to the next, and of V.
    pub pitches: [u32; 2],
    /// Of one stage.
    pub stage_bytes: u32,
    /// Past the last one.
    pub spare_bytes: u32,
}

/// The pipeline of a latent kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Latent {
    /// Blocks of keys that it has room for.
    pub stages: u32,
    /// Channels of Q that stay in registers.
    pub held_dim: u32,
    /// Whether TMA loads the keys that lie together.
    pub boxed: bool,
}

impl Decode {
    pub(super) fn shared_bytes(self) -> u32 {
        self.warps * self.stages * self.stage_bytes + self.spare_bytes
    }
}

impl Latent {
    pub(super) fn shared_bytes(self, tiling: &Tiling) -> u32 {
        let channels = 2 * tiling.v_dim + PANEL;
        let bookkeeping = LATENT_BOOKKEEPING + if self.boxed { 0 } else { LATENT_ADDRESSES };
        2 * (tiling.rows * (channels - self.held_dim) + self.stages * tiling.keys * channels) + bookkeeping
    }
}

/// For a latent cache the kernel on `wgmma`, if there is one. Then the one that every card has room for.
pub fn tilings(key: &Key) -> impl Iterator<Item = Tiling> {
    fits_latent_kernel(key).then(|| latent(key)).into_iter().chain([decode(key)])
}

fn latent(key: &Key) -> Tiling {
    let (qk_dim, v_dim) = (key.qk_dim as u32, key.v_dim as u32);
    let boxed = !key.storage.sparse && key.storage.fp8.is_none();
    // Longer blocks leave the scorer more slack. They fit only if Q's latent channels all stay in registers, which a
    // heavier variant needs for itself.
    let is_light = boxed && Cost::of(&key.variant.program()) <= Cost::Masked;
    let (keys, stages, held_dim) = if is_light { (48, 4, v_dim) } else { (32, 5, v_dim.min(448)) };
    let pipeline = Pipeline::Latent(Latent { stages, held_dim, boxed });
    Tiling { qk_dim, v_dim: v_dim / 2, slices: 2, rows: 64, keys, pipeline }
}

fn decode(key: &Key) -> Tiling {
    // The queries stay in registers, so wide ones leave fewer for the totals.
    let dims = Tiling::sliced(key.qk_dim, key.v_dim, if key.qk_dim > 256 { 128 } else { 256 });
    // Whole lines are swizzled. Other rows take an odd number of sectors, which also spreads them over the banks.
    let pitch = |channels: u32| match channels * key.kv_dtype().size() as u32 {
        bytes if bytes % 128 == 0 => bytes,
        bytes => (bytes.div_ceil(32) | 1) * 32,
    };
    let pitches = [dims.qk_dim, dims.v_dim].map(pitch);
    let row = pitches[0] + if key.storage.latent { 0 } else { pitches[1] };
    // About 8 KiB a stage. Two of those for each of eight warps keep memory busy, and a third gained nothing on Hopper.
    let keys = if row <= 320 { 32 } else { 16 };
    let stage_bytes = (keys * row + 8 + if key.storage.sparse { 4 * keys } else { 0 }).next_multiple_of(128);
    let spare_bytes = if key.storage.latent { 256 } else { 0 };
    let mut pipelines =
        [(2, 2), (1, 2)].map(|(warps, stages)| Decode { warps, stages, pitches, stage_bytes, spare_bytes }).into_iter();
    let pipeline = pipelines.find(|pipeline| pipeline.shared_bytes() <= SHARED_SM86).expect("the last fits at any dim");
    Tiling { rows: 16, keys, pipeline: Pipeline::Decode(pipeline), ..dims }
}
