//! Tile sizes, within the limits of every GPU that runs a kernel. No GPU has timed them.

use attn_spec::sycl::{BANDS, Family, Launch};
use attn_spec::{DType, Key};

/// Keys of a block on XMX.
const MATRIX_KEYS: u32 = 32;
/// The widest slice of V on XMX. Its totals take half of a thread's 256 registers.
const MATRIX_SLICE: u32 = 128;
/// Threads that an Xe-core holds when each has 256 registers.
const RESIDENT_BANDS: u32 = 32;
/// Totals that a lane of the sub-group kernel keeps, unless one row alone has more.
const LANE_TOTALS: u32 = 32;
/// What a lane of the sub-group kernel asks for before it uses any of it: a cache line.
const LANE_BYTES_AT_ONCE: u32 = 64;
/// What a lane on XMX has registers for, of the next block.
const LANE_BYTES_AHEAD: u32 = 64;

/// The shape of one kernel.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub launch: Launch,
    /// Channels of Q and K, with the spare ones.
    pub qk_dim: u32,
    /// Those that local memory holds at a time.
    pub part_dim: u32,
    /// Channels of one slice of V.
    pub v_dim: u32,
}

impl Tiling {
    /// The key's dims must be multiples of 16.
    ///
    /// # Panics
    /// If a GPU couldn't run the result. A CPU device would, so no run there can show that.
    pub fn new(key: &Key, family: Family) -> Self {
        let (qk_dim, v_dim) = (key.qk_dim as u32, key.v_dim as u32);
        let tiling = if family.is_matrix() {
            Self::matrix(family, qk_dim, v_dim)
        } else {
            // In f32 a lane also has a block's totals.
            let totals = if key.dtype == DType::F32 { LANE_TOTALS / 2 } else { LANE_TOTALS };
            Self::sub_group(family, qk_dim, v_dim, (totals * family.lanes() / v_dim).clamp(1, 4))
        };
        for gpu in family.gpus() {
            assert!(gpu.limits.allow(tiling.launch), "{tiling:?} of `{key}` exceeds {gpu:?}");
        }
        tiling
    }

    /// On XMX, whether the next block is loaded during the products of this one.
    pub fn fetches_ahead(&self) -> bool {
        let Launch { keys, threads, .. } = self.launch;
        self.part_dim == self.qk_dim && 2 * keys * (self.qk_dim + self.v_dim) <= LANE_BYTES_AHEAD * threads
    }

    /// Without XMX, the runs of 8 channels of K that a lane has in flight. They divide a row.
    pub fn runs_at_once(&self, stored: DType) -> u32 {
        (1 << (self.qk_dim / 8).trailing_zeros()).min(LANE_BYTES_AT_ONCE / (8 * stored.size() as u32)).min(4)
    }

    /// Without XMX, the rows of V that a sub-group has in flight. They divide a block.
    pub fn keys_at_once(&self, stored: DType) -> u32 {
        1 << (LANE_BYTES_AT_ONCE * self.launch.family.lanes() / (self.v_dim * stored.size() as u32)).clamp(1, 4).ilog2()
    }

    fn sub_group(family: Family, qk_dim: u32, v_dim: u32, rows: u32) -> Self {
        let (lanes, local_bytes) = (family.lanes(), BANDS * rows * qk_dim * 4);
        let launch = Launch { family, rows, keys: lanes, slices: 1, threads: BANDS * lanes, local_bytes };
        Self { launch, qk_dim, part_dim: qk_dim, v_dim }
    }

    /// Q stays in local memory if eight bands of it fit. Among those tilings, the one that fills an Xe-core best wins.
    fn matrix(family: Family, qk_dim: u32, v_dim: u32) -> Self {
        let (lanes, keys) = (family.lanes(), MATRIX_KEYS);
        let (slices, v_dim) = divide(v_dim, MATRIX_SLICE);
        let tiling = |(parts, part_dim): (u32, u32), bands: u32| {
            let rows = bands * lanes;
            let local_bytes = 2 * (rows * part_dim + keys * (part_dim + v_dim)) + 4 * rows * keys;
            let launch = Launch { family, rows, keys, slices, threads: rows, local_bytes };
            Self { launch, qk_dim: parts * part_dim, part_dim, v_dim }
        };
        let room = family.gpus().map(|gpu| gpu.limits.local_bytes).min().unwrap_or(0);
        let resident = |it: &Self| (room / it.launch.local_bytes * it.launch.rows / lanes).min(RESIDENT_BANDS);
        let best = |parts| [8, 16].map(|bands| tiling(parts, bands)).into_iter().max_by_key(resident);
        let whole = best((1, qk_dim)).filter(|whole| resident(whole) > 0);
        whole.or_else(|| best(divide(qk_dim, MATRIX_SLICE))).expect("there are candidates")
    }
}

/// The fewest equal parts of at most `most` channels, and their width in multiples of 16.
fn divide(dim: u32, most: u32) -> (u32, u32) {
    let parts = dim.div_ceil(most);
    (parts, dim.div_ceil(parts).next_multiple_of(16))
}

#[cfg(test)]
mod tests {
    use attn_spec::Variant;
    use attn_spec::limits::MAX_HEAD_DIM;

    use super::*;

    #[test]
    fn every_pair_of_dims_fits_every_gpu_and_is_covered() {
        let dims = || (16..=MAX_HEAD_DIM).step_by(16);
        for (qk_dim, v_dim) in dims().flat_map(|qk_dim| dims().map(move |v_dim| (qk_dim, v_dim))) {
            for key in [DType::F32, DType::Bf16].map(|dtype| Key::new(dtype, qk_dim, v_dim, Variant::default())) {
                for family in Family::ALL.into_iter().filter(|family| family.serves(&key)) {
                    let tiling = Tiling::new(&key, family);
                    assert!(
                        tiling.qk_dim as usize >= qk_dim && (tiling.launch.slices * tiling.v_dim) as usize >= v_dim
                    );
                }
            }
        }
    }

    #[test]
    fn a_tiling_for_more_local_memory_is_refused() {
        let launch = Tiling::new(&Key::new(DType::F16, 128, 128, Variant::default()), Family::Matrix16).launch;
        let allowed = |launch| Family::Matrix8.gpus().all(|gpu| gpu.limits.allow(launch));
        assert!(!allowed(Launch { family: Family::Matrix8, ..launch }));
        assert!(allowed(Launch { family: Family::Matrix8, local_bytes: 64 << 10, ..launch }));
        assert!(!allowed(Launch { family: Family::Matrix8, local_bytes: 64 << 10, threads: 1024, ..launch }));
    }
}
