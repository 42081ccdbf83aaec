//! Which fragments make up a kernel, and what they are told.

use attn_spec::cuda::{self, CStruct, Family, Launch, entry};
use attn_spec::ir::{TileRule, Var};
use attn_spec::limits::MAX_RANK;
use attn_spec::{Arg, DType, Key, Program, dropout, status};
use serde::Serialize;

use super::expr::{self, Function, Staged};
use super::packed::{Decode, Latent};
use super::tiling::{Hopper, Pipeline, Tiling};
use crate::render::{Struct, render};

/// What every kernel starts with.
const PRELUDE: &[&str] =
    &["config", "types", "ptx/scalar", "operations", "expressions", "sequence", "cache", "normalise"];
/// The prelude, and the work of kernels whose tiles hold one head.
pub(super) const COMMON: &[&str] = &[
    "config",
    "types",
    "ptx/scalar",
    "operations",
    "expressions",
    "sequence",
    "cache",
    "normalise",
    "dropout",
    "ragged",
    "work",
];
pub(super) const TILED: &[&str] = &["ptx/fragment", "blocks", "score", "softmax", "epilogue"];
pub(super) const MAP: &[&str] = &["survey", "block_map"];
const GATHER: &[&str] = &["ptx/gather", "gather"];
const WGMMA: &[&str] = &["ptx/sm90", "ptx/wgmma", "hopper/tiles"];
const PIPELINE: &[&str] = &["hopper/shared", "hopper/schedule", "hopper/loader"];
const ROLES: &[&str] = &["hopper/producer", "hopper/consumer", "hopper/main"];
const LATENT: &[&str] = &["packed/latent/shared", "packed/latent/scorer", "packed/latent/opening"];
const PIECES: &[&str] = &["packed/deal", "packed/epilogue", "packed/combine"];

/// The kernel's source, as the name and the text of each fragment.
pub fn pieces(name: &str, key: &Key, program: &Program, tiling: &Tiling) -> Vec<(&'static str, String)> {
    let context = Context::new(name, key, program, tiling);
    let only = |wanted: bool, fragments: &'static [&'static str]| if wanted { fragments } else { &[] };
    let tiled = [COMMON, TILED, only(context.has_map, MAP), only(context.gathered, GATHER)].concat();
    let packed = [PRELUDE, &["packed/work"], TILED, GATHER, PIECES].concat();
    let fragments = match tiling.launch().family {
        Family::Hopper => [
            &tiled,
            WGMMA,
            only(context.clustered, &["hopper/twin"]),
            PIPELINE,
            only(context.boxed_bias, &["hopper/bias"]),
            only(context.stages_out, &["hopper/output"]),
            only(context.optimistic, &["hopper/recompute"]),
            ROLES,
        ]
        .concat(),
        Family::Ampere => [&tiled[..], &["ptx/sm80", "padded_tile", "ampere"]].concat(),
        Family::Latent => {
            let loader = if context.boxed { "packed/latent/boxes" } else { "packed/latent/rows" };
            [&packed, WGMMA, LATENT, &[loader, "packed/latent/main"]].concat()
        }
        Family::Decode => [&packed[..], &["ptx/sm80", "packed/decode"]].concat(),
        Family::Simple => {
            [COMMON, &["simple"], only(context.dropout.is_none() && !context.sparse, &["weights"])].concat()
        }
    };
    fragments.into_iter().map(|fragment| (fragment, render(&format!("cuda/{fragment}.j2"), &context) + "\n")).collect()
}

#[derive(Default, Serialize)]
pub(super) struct Context {
    name: String,
    key: String,
    dtype: String,
    kv_dtype: String,
    /// Of the tensor cores' inputs.
    pub operand: String,
    fp8: bool,
    latent: bool,
    gathered: bool,
    /// Whether a latent kernel can copy groups of keys with TMA.
    boxed: bool,
    /// Whether K and V should leave L2 first.
    streams: bool,
    /// Whether a lane's totals are four adjacent channels of every 16, as FP8 values give them.
    interleaved: bool,
    paged: bool,
    sparse: bool,
    dropout: Option<Dropout>,
    pub constants: Vec<(&'static str, u32)>,
    structs: Vec<Struct>,
    arg_rank: usize,
    arg_bytes: usize,
    entry: Entries,
    functions: Vec<Function>,
    tiled: bool,
    has_score: bool,
    has_mask: bool,
    /// Whether a tile's corners can show it to be empty or full.
    has_intervals: bool,
    /// Whether intervals leave part of the mask undecided, and whether a block map covers that.
    has_mapped: bool,
    has_map: bool,
    has_sinks: bool,
    staged: Option<Staged>,
    pub products: Vec<Product>,
    registers: Option<Registers>,
    holds_q: bool,
    prefetch_q: bool,
    take_turns: bool,
    optimistic: bool,
    /// Whether the staged load passes through shared memory.
    boxed_bias: bool,
    /// Whether there is `sum_of`, which most blocks can use for the score.
    hides_by_bias: bool,
    stages_out: bool,
    clustered: bool,
}

#[derive(Serialize)]
struct Entries {
    main: &'static str,
    prepare: &'static str,
    map: &'static str,
    probs: &'static str,
    mass: &'static str,
    combine: &'static str,
}

impl Default for Entries {
    fn default() -> Self {
        let symbols = [entry::MAIN, entry::PREPARE, entry::MAP, entry::PROBS, entry::MASS, entry::COMBINE];
        let [main, prepare, map, probs, mass, combine] =
            symbols.map(|symbol| symbol.to_str().expect("the symbols are ASCII"));
        Self { main, prepare, map, probs, mass, combine }
    }
}

/// The generator's constants, as C literals.
#[derive(Serialize)]
struct Dropout {
    golden: String,
    wide_factors: [String; 2],
    factors: [String; 2],
}

impl Dropout {
    fn new() -> Self {
        let wide = |value: u64| format!("{value:#x}ull");
        let factors = dropout::FACTORS.map(|value| format!("{value:#x}u"));
        Self { golden: wide(dropout::GOLDEN), wide_factors: dropout::WIDE_FACTORS.map(wide), factors }
    }
}

/// One shape of `wgmma`.
#[derive(Default, Serialize)]
pub(super) struct Product {
    pub name: &'static str,
    pub columns: u32,
    pub from_registers: bool,
    pub left_transposed: bool,
    pub transposed: bool,
    /// Whether its operands have the weights' type, and not that of Q.
    pub of_weights: bool,
}

impl Product {
    fn all(tiling: &Tiling, held_dim: u32, holds_weights: bool) -> Vec<Self> {
        let keys =
            |from_registers| Self { name: "multiply_keys", columns: tiling.keys, from_registers, ..Self::default() };
        let values = Self {
            name: "multiply_values",
            columns: tiling.v_dim,
            transposed: true,
            of_weights: true,
            ..keys(holds_weights)
        };
        [keys(false)].into_iter().chain((held_dim > 0).then(|| keys(true))).chain([values]).collect()
    }
}

/// How a multiprocessor's 512 registers for each lane of a warpgroup are divided.
#[derive(Serialize)]
struct Registers {
    producer: u32,
    consumer: u32,
}

impl Context {
    pub(super) fn new(name: &str, key: &Key, program: &Program, tiling: &Tiling) -> Self {
        let mut context = Self::of_launch(name, key, program, tiling.launch(), [tiling.qk_dim, tiling.v_dim]);
        context.constants.push(("SIDES", tiling.sides()));
        match tiling.pipeline {
            Pipeline::Hopper(hopper) => context.add_hopper(program, tiling, hopper),
            Pipeline::Ampere { bands } => context.constants.push(("BANDS", bands)),
            Pipeline::Latent(latent) => context.add_latent(tiling, latent),
            Pipeline::Decode(decode) => context.add_decode(decode),
            Pipeline::Simple => {}
        }
        context
    }

    /// What the kernels of every pass are told.
    pub(super) fn of_launch(name: &str, key: &Key, program: &Program, launch: Launch, dims: [u32; 2]) -> Self {
        let interleaved = launch.family == Family::Decode && key.storage.fp8.is_some();
        let mut context = Self {
            name: name.to_owned(),
            key: key.to_string(),
            dtype: key.dtype.to_string(),
            kv_dtype: key.kv_dtype().to_string(),
            operand: if interleaved { DType::F16 } else { key.dtype }.to_string(),
            fp8: key.storage.fp8.is_some(),
            latent: key.storage.latent,
            gathered: key.storage.is_gathered(),
            streams: launch.family.is_packed() && !key.storage.sparse,
            interleaved,
            paged: key.storage.paged,
            sparse: key.storage.sparse,
            dropout: program.dropout.then(Dropout::new),
            constants: vec![
                ("QK_DIM", dims[0]),
                ("V_DIM", dims[1]),
                ("SLICES", launch.slices),
                ("ROWS", launch.rows),
                ("KEYS", launch.keys),
                ("THREADS", launch.threads),
                ("SHARED_BYTES", launch.shared_bytes),
                ("SLOTS", program.slots.len().max(1) as u32),
                ("PANEL", cuda::PANEL),
                ("PREPARE_THREADS", cuda::PREPARE_THREADS),
                ("MAP_THREADS", cuda::MAP_THREADS),
            ],
            arg_rank: MAX_RANK,
            arg_bytes: size_of::<Arg>(),
            tiled: launch.family != Family::Simple,
            has_score: program.score.is_some(),
            has_mask: program.mask.is_some(),
            has_sinks: program.sinks,
            ..Self::default()
        };
        context.constants.extend(status::ALL.map(|(bit, name, _)| (name, bit as u32)));
        context.declare(cuda::STRUCTS);
        context.add_expressions(program, launch.family, key.backward);
        if launch.family.is_packed() {
            context.constants.push(("COMBINE_THREADS", cuda::COMBINE_THREADS));
            context.constants.extend(key.storage.latent.then_some(("LATENT_DIM", key.v_dim as u32)));
        }
        context
    }

    pub(super) fn declare(&mut self, structs: &[CStruct]) {
        self.structs.extend(structs.iter().map(Struct::from));
    }

    fn add_expressions(&mut self, program: &Program, family: Family, backward: bool) {
        self.functions.extend(program.derivative.as_ref().filter(|_| backward).map(expr::slope));
        if let Some(score) = &program.score {
            self.staged = Staged::find(score).filter(|_| self.tiled && !family.is_packed() && !backward);
            self.functions.extend(self.staged.as_ref().map(|staged| staged.row(score)));
            self.functions.push(expr::score(score, self.staged.as_ref()));
        }
        let Some(mask) = &program.mask else { return };
        if !self.tiled {
            return self.functions.push(expr::predicate("visible", mask));
        }
        let rule = TileRule::new(mask);
        // A packed tile has no one head.
        self.has_intervals = !(family.is_packed() && rule.ruled.reads(Var::Head));
        if self.has_intervals {
            let rules = [("possibly_visible", &rule.possibly), ("always_visible", &rule.always)];
            self.functions.extend(rules.map(|(name, rule)| expr::predicate(name, rule)));
        }
        self.functions.push(expr::predicate("ruled_visible", &rule.ruled));
        self.functions.extend(rule.mapped.as_ref().map(|mapped| expr::predicate("mapped_visible", mapped)));
        (self.has_mapped, self.has_map) = (rule.mapped.is_some(), family.mapped_part(program).is_some());
    }

    fn add_decode(&mut self, Decode { stages, pitches: [k, v], .. }: Decode) {
        self.constants.extend([("STAGES", stages), ("K_PITCH", k), ("V_PITCH", v)]);
        self.constants.push(("MOST_THREADS", cuda::MOST_DECODE_THREADS));
    }

    fn add_latent(&mut self, tiling: &Tiling, Latent { stages, held_dim, boxed }: Latent) {
        self.constants.extend([("STAGES", stages), ("HELD_DIM", held_dim)]);
        self.boxed = boxed;
        // The mixers have no registers to spare for the weights.
        self.products = Product::all(tiling, held_dim, false);
        self.constants.extend([("SCORER_REGISTERS", 184), ("MIXER_REGISTERS", 160)]);
    }

    fn add_hopper(&mut self, program: &Program, tiling: &Tiling, hopper: Hopper) {
        let Hopper { stages: [q, k, v], part_dim, sides, held_dim, early_keys, take_turns, optimistic, .. } = hopper;
        let consumers = sides * tiling.rows / 64;
        self.constants.extend([("CONSUMERS", consumers), ("Q_STAGES", q), ("K_STAGES", k), ("V_STAGES", v)]);
        self.constants.extend([("PART_DIM", part_dim), ("HELD_DIM", held_dim), ("EARLY_KEYS", early_keys)]);
        self.products = Product::all(tiling, held_dim, true);
        self.registers = match consumers {
            2 if self.fp8 && held_dim == 0 => Some(Registers { producer: 56, consumer: 224 }),
            2 => Some(Registers { producer: 40, consumer: 232 }),
            3 => Some(Registers { producer: 32, consumer: 160 }),
            _ => None,
        };
        (self.holds_q, self.take_turns, self.optimistic) = (held_dim > 0, take_turns, optimistic);
        self.constants.push(("OUT_DIM", tiling.out_dim(hopper)));
        (self.stages_out, self.clustered) = (hopper.stages_out, hopper.cluster > 1);
        if let Some((bias, score)) = self.staged.as_ref().zip(program.score.as_ref()).filter(|_| hopper.bias_stages > 0)
        {
            let sum = bias.sum(score).filter(|_| optimistic);
            self.hides_by_bias = sum.is_some();
            self.functions.extend(bias.corner(score).into_iter().chain(sum));
            self.constants.push(("BIAS_STAGES", hopper.bias_stages));
            self.boxed_bias = true;
        }
        // FP8 becomes f16 in a quarter of the instructions that bf16 takes, and the weights can have either type.
        if self.fp8 {
            self.operand = DType::F16.to_string();
        }
        self.prefetch_q = q == 1 && held_dim < tiling.qk_dim;
    }
}
