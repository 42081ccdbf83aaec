//! Tile sizes and pipelines: pure functions of the head dims and of the variant.

use attn_spec::cuda::backward::{WIDEST_TILED, record_bytes};
use attn_spec::cuda::{Family, Launch, PANEL, SHARED_SM80, SHARED_SM86, SHARED_SM90};
use attn_spec::{DType, Key, Program};

/// The steps, the work and the barriers.
const HOPPER_BOOKKEEPING: u32 = 1536;
/// The work.
const AMPERE_BOOKKEEPING: u32 = 128;
/// A warp has no registers for the gradients of more channels of both K and V.
const WIDEST_SHARE: u32 = 128;
/// What a consumer has left for reading ahead, unless its score has a slope or loads a mask.
const SPARE_REGISTERS: u32 = 16;
/// Hopper's buffers for `grad_out`. Its first and last use are both inside those of the queries, so it needs fewer.
pub const OUT_STAGES: u32 = 2;

/// How one kernel is cut. A piece of work is a block of keys, and a step is a tile of queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Channels of K and of V that it multiplies.
    pub dims: [u32; 2],
    pub rows: u32,
    pub keys: u32,
    /// Warps that have the same keys. Each computes their scores, and its share of the channels of their gradients.
    pub sides: u32,
    /// Whether records hold what rounding took from the LSE.
    pub refined: bool,
    pub dropout: bool,
    pub pipeline: Pipeline,
}

/// What is particular to a family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pipeline {
    /// Two consumer warpgroups.
    Hopper {
        /// Buffers for a step's queries and its record.
        q_stages: u32,
        /// Whether TMA adds the gradient of Q to its sums from shared memory. If not, the consumers do from registers.
        stages_sums: bool,
        /// Whether the consumers use the tensor cores in turn.
        take_turns: bool,
        /// Whether V stays in registers. Shared memory's bandwidth is what limits the kernel.
        holds_v: bool,
        /// Groups of 16 queries whose part of the record is in registers before it is needed.
        read_ahead: u32,
    },
    /// One warp for every 16 keys and every side.
    Ampere,
    /// One warp a key.
    Simple,
}

/// Whether there is an additive mask.
pub fn has_bias(key: &Key) -> bool {
    key.variant.features.mask.is_some_and(DType::is_float)
}

impl Tiling {
    /// Every tiling that some GPU might use for `key`, fastest first.
    pub fn all(key: &Key, program: &Program) -> Vec<Self> {
        let (dims, dropout) = ([key.qk_dim, key.v_dim].map(|dim| dim as u32), program.dropout);
        let simple = Self { dims, rows: 32, keys: 4, sides: 1, refined: true, dropout, pipeline: Pipeline::Simple };
        if key.dtype == DType::F32 || key.qk_dim.max(key.v_dim) > WIDEST_TILED {
            return vec![simple];
        }
        let sides = dims[0].max(dims[1]).div_ceil(WIDEST_SHARE);
        let tiled = Self { keys: 128 / sides, sides, refined: program.score.is_some(), ..simple };
        let mut all = vec![tiled.hopper(key, program), tiled.ampere(SHARED_SM80), tiled.ampere(SHARED_SM86), simple];
        all.dedup();
        all
    }

    /// Measured on an H200.
    fn hopper(self, key: &Key, program: &Program) -> Self {
        let rows = if self.dims.iter().all(|&dim| dim <= PANEL) { 128 } else { 64 };
        let stages_sums = self.dims[0] <= 2 * PANEL;
        let take_turns = stages_sums && !has_bias(key);
        // What a weight needs of its query's record.
        let words = 1 + u32::from(self.refined) + 2 * u32::from(self.dropout);
        let read_ahead = if has_bias(key) || program.derivative.is_some() { 0 } else { SPARE_REGISTERS / 4 / words };
        let holds_v = rows == 128 && words == 1 && Family::Hopper.mapped_part(program).is_none();
        let pipeline = |q_stages| Pipeline::Hopper { q_stages, stages_sums, take_turns, holds_v, read_ahead };
        let candidates = [3, 2].map(|q_stages| Self { rows, pipeline: pipeline(q_stages), ..self });
        candidates.into_iter().find(|tiling| tiling.shared_bytes() <= SHARED_SM90).expect("two stages always fit")
    }

    fn ampere(self, shared_bytes: u32) -> Self {
        let mut candidates = [64, 32, 16].into_iter().map(|rows| Self { rows, pipeline: Pipeline::Ampere, ..self });
        candidates.find(|tiling| tiling.shared_bytes() <= shared_bytes).expect("16 rows fit at the largest head dim")
    }

    /// Channels of the gradients of K and of V that a warp holds. On Hopper a side must start at a panel.
    pub fn shares(&self) -> [u32; 2] {
        let unit = if self.sides > 1 && self.pipeline != Pipeline::Ampere { PANEL } else { 16 };
        self.dims.map(|dim| dim.div_ceil(self.sides).next_multiple_of(unit))
    }

    /// Channels of the tiles of K and of V in shared memory.
    pub fn widths(&self) -> [u32; 2] {
        let [k, v] = self.shares().map(|share| share * self.sides);
        match self.pipeline {
            // The consumers halve a tile of Q's gradient: by its rows if it has 128, and otherwise by its panels.
            Pipeline::Hopper { .. } => [k.next_multiple_of(128 / self.rows * PANEL), v.next_multiple_of(PANEL)],
            _ => [k, v],
        }
    }

    pub fn record_bytes(&self) -> u32 {
        record_bytes(self.rows, self.refined, self.dropout)
    }

    fn shared_bytes(&self) -> u32 {
        let (Self { rows, keys, .. }, [k, v]) = (*self, self.widths());
        match self.pipeline {
            Pipeline::Hopper { q_stages, stages_sums, .. } => {
                let tiles = 2 * ((keys + q_stages * rows) * k + (keys + OUT_STAGES * rows) * v + 2 * keys * rows);
                let pieces = if stages_sums { 2 * 64 * PANEL * 4 } else { 0 };
                (tiles + pieces + q_stages * self.record_bytes() + HOPPER_BOOKKEEPING).next_multiple_of(1024)
            }
            Pipeline::Ampere => {
                let tiles = [(keys + rows, k), (keys + rows, v), (keys, rows)];
                let bytes: u32 = tiles.iter().map(|(height, width)| height * (2 * width + 16)).sum();
                bytes + self.record_bytes() + AMPERE_BOOKKEEPING
            }
            Pipeline::Simple => 0,
        }
    }

    /// What the host needs to know of it.
    pub fn launch(&self) -> Launch {
        let (family, warps) = match self.pipeline {
            Pipeline::Hopper { .. } => (Family::Hopper, 4 + self.sides * self.keys / 16),
            Pipeline::Ampere => (Family::Ampere, self.sides * self.keys / 16),
            Pipeline::Simple => (Family::Simple, self.keys),
        };
        let Self { rows, keys, .. } = *self;
        Launch { family, rows, keys, slices: 1, threads: 32 * warps, shared_bytes: self.shared_bytes(), cluster: 1 }
    }
}
