//! Tile sizes and pipelines: pure functions of the head dims and of what the variant costs.

use attn_spec::cuda::{Bias, Family, Launch, PANEL, SHARED_SM80, SHARED_SM86, SHARED_SM90};
use attn_spec::ir::{Expr, Node, TileRule};
use attn_spec::{DType, Key, Program};

use super::packed::{self, Decode, Latent};

/// Barriers and the scheduler's history, rounded up to the tiles' alignment.
const HOPPER_BOOKKEEPING: u32 = 2048;
/// The totals of more channels than this leave too few registers for the scores.
const WIDEST_SLICE: u32 = 256;
/// Of K or V. The scheduler's history covers no more.
const MOST_STAGES: u32 = 8;

/// How one kernel is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Channels of Q and K that it multiplies.
    pub qk_dim: u32,
    /// Channels of one slice of V.
    pub v_dim: u32,
    /// Slices of V.
    pub slices: u32,
    /// Queries of a tile.
    pub rows: u32,
    /// Keys of a block.
    pub keys: u32,
    /// What is particular to the family.
    pub pipeline: Pipeline,
}

/// What is particular to a family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pipeline {
    /// One consumer warpgroup for every 64 rows and every side.
    Hopper(Hopper),
    /// One warp for every `16 * bands` rows.
    Ampere {
        /// Bands of a warp, which share each matrix of K and V that it loads.
        bands: u32,
    },
    /// A scorer and two mixers.
    Latent(Latent),
    /// Warps that each have a tile of their own.
    Decode(Decode),
    /// One warp a row.
    Simple,
}

/// The pipeline of a Hopper kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hopper {
    /// Buffers for Q, K and V.
    pub stages: [u32; 3],
    /// Buffers for a 16-bit tensor that the score reads by query and key. With none it goes straight to registers.
    pub bias_stages: u32,
    /// Channels of a buffer for K. With fewer than `qk_dim`, a block passes through several buffers.
    pub part_dim: u32,
    /// Consumers that share their rows, each with a slice of V. More than one needs a tile of 64 rows.
    pub sides: u32,
    /// Channels of Q that move to registers, so that products read less of shared memory.
    pub held_dim: u32,
    /// Keys whose exponentials are computed before the wait for the last step's values.
    pub early_keys: u32,
    /// Whether the consumers use the tensor cores in a fixed order.
    pub take_turns: bool,
    /// Whether most blocks skip the search for their largest score.
    pub optimistic: bool,
    /// Whether the output leaves through shared memory and TMA.
    pub stages_out: bool,
    /// Thread blocks of a cluster. Two share their loads of K and V wherever they need the same.
    pub cluster: u32,
}

impl Tiling {
    /// Every tiling that some GPU might use for `key`, fastest first.
    pub fn all(key: &Key, program: &Program) -> Vec<Self> {
        let (qk_dim, v_dim) = (key.qk_dim as u32, key.v_dim as u32);
        let simple = Self { qk_dim, v_dim, slices: 1, rows: 4, keys: 32, pipeline: Pipeline::Simple };
        if key.dtype == DType::F32 {
            return vec![simple];
        }
        let (dims, cost) = (Self::of_dims(key.qk_dim, key.v_dim), Cost::of(program));
        let mut all = Vec::new();
        if !key.storage.latent && !key.storage.sparse {
            let hopper = dims.hopper(key, program);
            all.extend([hopper, dims.ampere(cost, SHARED_SM80), dims.ampere(cost, SHARED_SM86)]);
        }
        if !program.dropout {
            all.extend(packed::tilings(key));
        }
        all.push(simple);
        all.dedup();
        all
    }

    /// The channels of a tensor-core kernel for these head dims. The rest is for the caller to fill in.
    pub fn of_dims(qk_dim: usize, v_dim: usize) -> Self {
        Self::sliced(qk_dim, v_dim, WIDEST_SLICE)
    }

    pub(super) fn sliced(qk_dim: usize, v_dim: usize, widest: u32) -> Self {
        let (qk_dim, slices) = (qk_dim.next_multiple_of(16) as u32, (v_dim as u32).div_ceil(widest));
        // Slices that lie side by side in shared memory must be whole panels.
        let v_dim = (v_dim as u32).div_ceil(slices).next_multiple_of(if slices > 1 { PANEL } else { 16 });
        Self { qk_dim, v_dim, slices, rows: 0, keys: 0, pipeline: Pipeline::Simple }
    }

    /// Measured on an H100 with `attnsmith tune`. The consumers' registers bound the keys, and then shared memory does.
    fn hopper(self, key: &Key, program: &Program) -> Self {
        let (cost, gathers, fp8) = (Cost::of(program), key.storage.is_gathered(), key.storage.fp8.is_some());
        let light = cost <= Cost::Mapped;
        let sizes: &[(u32, u32)] = match self.v_dim {
            // A producer that gathers needs the registers that a third consumer would take.
            ..=64 if cost <= Cost::Masked && !gathers => &[(192, 128), (128, 128), (128, 64)],
            ..=96 if light && !gathers => &[(192, 96), (128, 128), (128, 64)],
            ..=128 if cost == Cost::Gathering => &[(128, 96), (128, 64)],
            ..=128 => &[(128, 128), (128, 64)],
            ..=192 if light => &[(128, 96), (128, 64)],
            _ => &[(128, 64)],
        };
        let cut = |(rows, keys): (u32, u32), stages, bias_stages, part_dim, sides| {
            let (narrow, whole) = (self.v_dim <= 128, part_dim == self.qk_dim);
            let holds = light && narrow && whole && rows == 128 && (cost != Cost::Plain || stages != [2, 2, 2]);
            // Wide totals leave registers for one panel of Q, which gains about 1% under a mask.
            let holds_panel = cost == Cost::Masked && !gathers && whole && self.v_dim > 192 && self.qk_dim >= PANEL;
            let pipeline = Pipeline::Hopper(Hopper {
                stages,
                bias_stages,
                part_dim,
                sides,
                held_dim: if holds {
                    self.qk_dim.min(128)
                } else if holds_panel {
                    PANEL
                } else {
                    0
                },
                // With three consumers the values are ready almost at once.
                early_keys: if rows > 128 { 16 } else { keys / 2 },
                take_turns: whole && rows > 64,
                optimistic: whole && !fp8 && (light || (bias_stages > 0 && narrow && only_adds_bias(program))),
                stages_out: false,
                cluster: 1,
            });
            Self { rows, keys, pipeline, ..self }
        };
        let depths: &[[u32; 3]] = match (fp8, sizes[0].0, cost) {
            // Codes are widened in their buffer, which keeps it for longer.
            (true, ..) => &[[2, 4, 4], [1, 3, 3], [1, 3, 2], [1, 2, 2]],
            // A mask makes tiles short, and then the output has more use for the room than a second Q.
            (_, 192, Cost::Masked | Cost::Mapped) => &[[2, 4, 4], [1, 2, 2]],
            _ => &[[2, 4, 4], [2, 2, 2], [1, 2, 2]],
        };
        let whole = |bias_stages| {
            let sizes = sizes.iter().filter(move |(_, keys)| bias_stages == 0 || keys.is_multiple_of(PANEL));
            sizes
                .flat_map(move |&size| depths.iter().map(move |&stages| cut(size, stages, bias_stages, self.qk_dim, 1)))
        };
        // Wide heads leave so little room beside Q that K has to pass through in parts.
        let in_parts = [cut((128, 64), [1, 4, 1], 0, 128, 1), cut((64, 32), [1, 4, 1], 0, 256, self.slices.min(2))];
        let mut candidates = whole(2).filter(|_| has_boxed_bias(program)).chain(whole(0)).chain(in_parts);
        let found = candidates.find(|tiling| tiling.shared_bytes() <= SHARED_SM90);
        let found = found.expect("the last fits at the largest head dim");
        // The output gets what room is left.
        let mut staging = found;
        if let Pipeline::Hopper(hopper) = &mut staging.pipeline {
            hopper.stages_out = true;
        }
        if staging.is_legal(key, program) { staging } else { found }
    }

    fn ampere(self, cost: Cost, shared_bytes: u32) -> Self {
        let sizes: &[(u32, u32, u32)] = match (self.v_dim, cost) {
            (..=64, Cost::Plain | Cost::Masked | Cost::Mapped) => &[(128, 64, 2)],
            (..=128, Cost::Plain | Cost::Masked | Cost::Mapped) => &[(128, 32, 2)],
            (..=128, _) => &[(64, 64, 1)],
            (_, Cost::Plain | Cost::Masked | Cost::Mapped) => &[(128, 64, 1), (64, 64, 1)],
            _ => &[],
        };
        let narrow = [(64, 32, 1), (64, 16, 1), (32, 16, 1), (16, 16, 1)];
        let tiling = |&(rows, keys, bands)| Self { rows, keys, pipeline: Pipeline::Ampere { bands }, ..self };
        let mut candidates = sizes.iter().chain(&narrow).map(tiling);
        candidates.find(|tiling| tiling.shared_bytes() <= shared_bytes).expect("16 by 16 fits at the largest head dim")
    }

    /// The rows and channels of a buffer for each of Q, K and V.
    fn tiles(&self, k_dim: u32, v_dim: u32) -> impl Iterator<Item = (u32, u32)> {
        [(self.rows, self.qk_dim), (self.keys, k_dim), (self.keys, v_dim)].into_iter()
    }

    /// Shared memory without the output's buffers.
    fn input_bytes(&self, Hopper { stages, bias_stages, part_dim, sides, .. }: Hopper) -> u32 {
        let buffers =
            self.tiles(part_dim, sides * self.v_dim).zip(stages).chain([((self.rows, self.keys), bias_stages)]);
        let bytes = buffers.map(|((rows, dim), count)| count * rows * dim.next_multiple_of(PANEL) * 2);
        bytes.sum::<u32>() + HOPPER_BOOKKEEPING
    }

    /// Channels of the output's buffers. Where all don't fit, the output passes through in halves.
    pub(super) fn out_dim(&self, hopper: Hopper) -> u32 {
        let all = if hopper.stages_out { self.v_dim.next_multiple_of(PANEL) } else { 0 };
        let fits = self.input_bytes(hopper) + self.rows * all * 2 <= SHARED_SM90;
        if fits { all } else { (all / 2).next_multiple_of(PANEL) }
    }

    fn shared_bytes(&self) -> u32 {
        match self.pipeline {
            Pipeline::Hopper(hopper) => self.input_bytes(hopper) + self.rows * self.out_dim(hopper) * 2,
            Pipeline::Ampere { .. } => {
                self.tiles(self.qk_dim, self.v_dim).map(|(rows, dim)| rows * (dim * 2 + 16)).sum()
            }
            Pipeline::Latent(latent) => latent.shared_bytes(self),
            Pipeline::Decode(decode) => decode.shared_bytes(),
            Pipeline::Simple => 0,
        }
    }

    /// Slices of V that one thread block works on.
    pub fn sides(&self) -> u32 {
        match self.pipeline {
            Pipeline::Hopper(hopper) => hopper.sides,
            Pipeline::Latent(_) => 2,
            _ => 1,
        }
    }

    /// What the host needs to know of it.
    pub fn launch(&self) -> Launch {
        let (family, warps) = match self.pipeline {
            Pipeline::Hopper(_) => (Family::Hopper, 4 + self.sides() * self.rows / 16),
            Pipeline::Ampere { bands } => (Family::Ampere, self.rows / 16 / bands),
            Pipeline::Latent(_) => (Family::Latent, 12),
            Pipeline::Decode(decode) => (Family::Decode, decode.warps),
            Pipeline::Simple => (Family::Simple, self.rows),
        };
        let (rows, keys, slices) = (self.rows, self.keys, self.slices.div_ceil(self.sides()));
        let cluster = if let Pipeline::Hopper(hopper) = self.pipeline { hopper.cluster } else { 1 };
        Launch { family, rows, keys, slices, threads: 32 * warps, shared_bytes: self.shared_bytes(), cluster }
    }

    /// Whether the fragments make a right kernel of it for `key`. It may still spill registers. Only the Hopper
    /// family has rules; another's tiling must be one of [`all`](Self::all).
    pub fn is_legal(&self, key: &Key, program: &Program) -> bool {
        let Pipeline::Hopper(hopper) = self.pipeline else { return Self::all(key, program).contains(self) };
        let Hopper { stages: [q, k, v], bias_stages, part_dim, sides, held_dim, early_keys, .. } = hopper;
        let (dims, storage) = (Self::of_dims(key.qk_dim, key.v_dim), key.storage);
        let sixteens = |number: u32, least, most| number.is_multiple_of(16) && (least..=most).contains(&number);
        let (whole, has_map) = (part_dim == self.qk_dim, Family::Hopper.mapped_part(program).is_some());
        let rules = [
            key.dtype != DType::F32 && !storage.latent && !storage.sparse,
            [self.qk_dim, self.v_dim, self.slices] == [dims.qk_dim, dims.v_dim, dims.slices],
            matches!((self.rows, sides), (64 | 128 | 192, 1) | (64, 2)) && sides <= self.slices,
            // A lane has 64 bits for what the mapped part of a mask hides, and fills 16 at a time.
            sixteens(self.keys, 16, 256) && (!has_map || (self.keys <= 128 && self.keys.is_multiple_of(32))),
            (1..=2).contains(&q) && (2..=MOST_STAGES).contains(&k) && (1..=MOST_STAGES).contains(&v),
            bias_stages == 0 || (bias_stages <= 2 && has_boxed_bias(program) && self.keys.is_multiple_of(PANEL)),
            !hopper.stages_out || sides == 1,
            whole || (part_dim.is_multiple_of(PANEL) && (PANEL..self.qk_dim).contains(&part_dim)),
            sixteens(held_dim, 0, self.qk_dim) && sixteens(early_keys, 0, self.keys),
            // A consumer that waited for its turn would hold up the parts that the other needs.
            !hopper.take_turns || (whole && self.rows > 64),
            // A second attempt reads K as it is stored, and takes the bias again.
            !hopper.optimistic || (storage.fp8.is_none() && (bias_stages > 0 || bias_of(program).is_none())),
            hopper.cluster == 1 || (hopper.cluster == 2 && !storage.is_gathered()),
        ];
        rules.into_iter().all(|holds| holds) && self.shared_bytes() <= SHARED_SM90
    }
}

fn bias_of(program: &Program) -> Option<Bias> {
    program.score.as_ref().and_then(Bias::find)
}

fn has_boxed_bias(program: &Program) -> bool {
    bias_of(program).is_some_and(|bias| bias.box_axes.is_some())
}

/// Whether the variant is no more than an additive mask, and perhaps a simple one beside it.
fn only_adds_bias(program: &Program) -> bool {
    let short = |score: &Expr| score.variation().iter().filter(|varies| varies.key).count() <= 6;
    program.score.as_ref().is_some_and(short) && !program.dropout && Cost::of_mask(program) <= Cost::Masked
}

/// What a variant asks of a tiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cost {
    /// It changes no score and hides no key.
    Plain,
    /// It has a simple mask.
    Masked,
    /// Its mask is simple but for loads by the query or by the key, as for padding or documents.
    Mapped,
    /// Its expressions need registers of their own.
    Heavy,
    /// Its score loads a value for every element, and so needs still more.
    Gathering,
}

impl Cost {
    pub(super) fn of(program: &Program) -> Self {
        let score = program.score.as_ref();
        let staged = usize::from(bias_of(program).is_some());
        if score.map_or(0, loads_by_element) > staged {
            Self::Gathering
        } else if score.is_some() || program.dropout {
            Self::Heavy
        } else {
            Self::of_mask(program)
        }
    }

    fn of_mask(program: &Program) -> Self {
        let Some(mask) = &program.mask else { return Self::Plain };
        if mask.variation().iter().filter(|varies| varies.key).count() > 12 || loads_by_element(mask) > 0 {
            Self::Heavy
        } else if TileRule::new(mask).mapped.is_some() {
            Self::Mapped
        } else {
            Self::Masked
        }
    }
}

fn loads_by_element(expr: &Expr) -> usize {
    let nodes = expr.nodes().iter().zip(expr.variation());
    nodes.filter(|(node, varies)| matches!(node, Node::Load(..)) && varies.query && varies.key).count()
}
