//! Tile sizes and pipelines of the 8-bit kernels.

use attn_spec::cuda::int8::Format;
use attn_spec::cuda::{Family, Launch, SHARED_SM90};
use attn_spec::{DType, Key, Program, PvAccum, Quant};

use crate::cuda::tiling::Cost;

/// Of 64 queries, beside their image: with f16 weights, and with FP8.
const NOTES_BYTES: [u32; 2] = [272, 1296];
/// Barriers, scales and the scheduler's history.
const HOPPER_BOOKKEEPING: u32 = 2048;

/// How one 8-bit kernel is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Of a block of keys.
    pub format: Format,
    /// Groups of 64 queries in a tile. On Hopper each has a warpgroup, and otherwise they share one.
    pub groups: u32,
    /// `None` for the `mma.sync` family.
    pub hopper: Option<Hopper>,
}

/// The pipeline of a Hopper kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hopper {
    /// Buffers for K, and for V.
    pub stages: u32,
    /// Channels of V in one product. In FP8 it is half of a wide head's, to leave room for the ones and the totals.
    pub run_dim: u32,
    /// Keys whose exponentials a consumer computes in its turn. The rest cover the start of the next one's.
    pub turn_keys: u32,
    /// Whether a block's values and the next one's dots are multiplied together, which takes more registers.
    pub overlaps: bool,
}

/// Whether each block's products are summed apart. Those of f16 are summed in f32 by the tensor cores themselves.
pub fn folds(quant: Quant) -> bool {
    quant.pv_dtype == DType::E4M3 && quant.pv_accum == PvAccum::TwoLevel
}

impl Tiling {
    /// Every tiling that some GPU might use for `key`, fastest first.
    pub fn all(key: &Key, quant: Quant, program: &Program) -> [Self; 2] {
        let light = Cost::of(program) <= Cost::Mapped;
        let format = Format::new(key, 64);
        let groups = if light && format.v_dim <= 128 { 2 } else { 1 };
        [Self::hopper(key, quant, light), Self { format, groups, hopper: None }]
    }

    fn hopper(key: &Key, quant: Quant, light: bool) -> Self {
        let narrow = key.v_dim <= 128;
        let format = Format::new(key, if narrow || (light && quant.pv_dtype == DType::E4M3) { 128 } else { 64 });
        let groups = if narrow && light { 3 } else { 2 };
        let run_dim = if quant.pv_dtype == DType::E4M3 && !narrow { format.v_dim / 2 } else { format.v_dim };
        let overlaps = folds(quant) && light && format.v_dim <= 64;
        let staged = |stages| {
            let hopper = Some(Hopper { stages, run_dim, turn_keys: format.keys / 4 * 3, overlaps });
            Self { format, groups, hopper }
        };
        let fits = |tiling: &Self| tiling.launch().shared_bytes <= SHARED_SM90;
        [4, 3, 2].map(staged).into_iter().find(fits).expect("two stages fit at the largest head dim")
    }

    /// What the host needs to know of it.
    pub fn launch(&self) -> Launch {
        let Self { format, groups, hopper } = *self;
        let (family, threads, buffers) = match hopper {
            Some(hopper) => {
                let stage = format.tile_bytes() + self.ones_dim() * format.keys;
                (Family::Hopper, 128 + 128 * groups, hopper.stages * stage + HOPPER_BOOKKEEPING)
            }
            None => (Family::Ampere, 128, format.tile_bytes()),
        };
        let shared_bytes = groups * (64 * format.qk_dim + NOTES_BYTES[usize::from(format.value_bytes == 1)]) + buffers;
        Launch { family, rows: 64 * groups, keys: format.keys, slices: 1, threads, shared_bytes, cluster: 1 }
    }

    /// Channels of ones beside those of V, by which the tensor cores sum FP8 weights.
    pub fn ones_dim(&self) -> u32 {
        if self.format.value_bytes == 1 { 8 } else { 0 }
    }

    /// The registers of a producer's thread and of a consumer's. They share what the thread block starts with.
    pub fn registers(&self) -> [u32; 2] {
        match self.groups {
            ..=2 => [40, 232],
            3 => [32, 160],
            _ => [32, 112],
        }
    }
}
