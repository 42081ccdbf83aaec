//! Which fragments make up a kernel, and what they are told.

use attn_spec::cuda::{self, Family, entry};
use attn_spec::ir::TileRule;
use attn_spec::limits::MAX_RANK;
use attn_spec::{Arg, Key, Program, dropout, status};
use serde::Serialize;

use super::expr::{self, Function, Staged};
use super::tiling::{Hopper, Pipeline, Tiling};
use crate::render::render;

pub(super) const COMMON: &[&str] =
    &["config", "types", "ptx/scalar", "operations", "expressions", "sequence", "cache", "ragged", "work", "normalise"];
pub(super) const TILED: &[&str] = &["ptx/fragment", "blocks", "score", "softmax", "epilogue"];
const HOPPER: &[&str] = &["ptx/sm90", "ptx/wgmma", "hopper/shared", "hopper/schedule", "hopper/producer"];
const CONSUMER: &[&str] = &["hopper/consumer", "hopper/main"];
const AMPERE: &[&str] = &["ptx/sm80", "ampere"];

/// The kernel's source, as the name and the text of each fragment.
pub fn pieces(name: &str, key: &Key, program: &Program, tiling: &Tiling) -> Vec<(&'static str, String)> {
    let context = Context::new(name, key, program, tiling);
    let map: &[&str] = if context.has_map { &["block_map"] } else { &[] };
    let recompute: &[&str] = if context.optimistic { &["hopper/recompute"] } else { &[] };
    let fragments = match tiling.launch().family {
        Family::Hopper => [COMMON, TILED, map, HOPPER, recompute, CONSUMER].concat(),
        Family::Ampere => [COMMON, TILED, map, AMPERE].concat(),
        _ => [COMMON, &["simple"]].concat(),
    };
    fragments.into_iter().map(|fragment| (fragment, render(&format!("cuda/{fragment}.j2"), &context) + "\n")).collect()
}

#[derive(Default, Serialize)]
pub(super) struct Context {
    name: String,
    key: String,
    dtype: String,
    kv_dtype: String,
    paged: bool,
    sparse: bool,
    dropout: Option<Dropout>,
    constants: Vec<(&'static str, u32)>,
    structs: Vec<Struct>,
    arg_rank: usize,
    arg_bytes: usize,
    entry: Entries,
    functions: Vec<Function>,
    tiled: bool,
    has_score: bool,
    has_mask: bool,
    has_map: bool,
    has_sinks: bool,
    staged: Option<Staged>,
    products: Vec<Product>,
    registers: Option<Registers>,
    holds_q: bool,
    prefetch_q: bool,
    take_turns: bool,
    optimistic: bool,
}

#[derive(Serialize)]
struct Struct {
    name: &'static str,
    fields: &'static [(&'static str, &'static str)],
    bytes: usize,
}

#[derive(Serialize)]
struct Entries {
    main: &'static str,
    prepare: &'static str,
    map: &'static str,
    probs: &'static str,
}

impl Default for Entries {
    fn default() -> Self {
        let symbols = [entry::MAIN, entry::PREPARE, entry::MAP, entry::PROBS];
        let [main, prepare, map, probs] = symbols.map(|symbol| symbol.to_str().expect("the symbols are ASCII"));
        Self { main, prepare, map, probs }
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
#[derive(Serialize)]
struct Product {
    name: &'static str,
    columns: u32,
    from_registers: bool,
    transposed: bool,
}

/// How a multiprocessor's 512 registers for each lane of a warpgroup are divided.
#[derive(Serialize)]
struct Registers {
    producer: u32,
    consumer: u32,
}

impl Context {
    pub(super) fn new(name: &str, key: &Key, program: &Program, tiling: &Tiling) -> Self {
        let launch = tiling.launch();
        let mut context = Self {
            name: name.to_owned(),
            key: key.to_string(),
            dtype: key.dtype.to_string(),
            kv_dtype: key.kv_dtype().to_string(),
            paged: key.storage.paged,
            sparse: key.storage.sparse,
            dropout: program.dropout.then(Dropout::new),
            constants: vec![
                ("QK_DIM", tiling.qk_dim),
                ("V_DIM", tiling.v_dim),
                ("SLICES", launch.slices),
                ("SIDES", tiling.sides()),
                ("ROWS", tiling.rows),
                ("KEYS", tiling.keys),
                ("THREADS", launch.threads),
                ("SHARED_BYTES", launch.shared_bytes),
                ("SLOTS", program.slots.len().max(1) as u32),
                ("PANEL", cuda::PANEL),
                ("PREPARE_THREADS", cuda::PREPARE_THREADS),
                ("MAP_THREADS", cuda::MAP_THREADS),
            ],
            structs: cuda::STRUCTS.iter().map(|s| Struct { name: s.name, fields: s.fields, bytes: s.bytes }).collect(),
            arg_rank: MAX_RANK,
            arg_bytes: size_of::<Arg>(),
            tiled: launch.family != Family::Simple,
            has_score: program.score.is_some(),
            has_mask: program.mask.is_some(),
            has_sinks: program.sinks,
            ..Self::default()
        };
        context.constants.extend(status::ALL.map(|(bit, name, _)| (name, bit as u32)));
        context.add_expressions(program);
        match tiling.pipeline {
            Pipeline::Hopper(hopper) => context.add_hopper(tiling, hopper),
            Pipeline::Ampere { bands } => context.constants.push(("BANDS", bands)),
            Pipeline::Simple => {}
        }
        context
    }

    fn add_expressions(&mut self, program: &Program) {
        if let Some(score) = &program.score {
            self.staged = Staged::find(score).filter(|_| self.tiled);
            self.functions.extend(self.staged.as_ref().map(|staged| staged.row(score)));
            self.functions.push(expr::score(score, self.staged.as_ref()));
        }
        let Some(mask) = &program.mask else { return };
        if !self.tiled {
            return self.functions.push(expr::predicate("visible", mask));
        }
        let rule = TileRule::new(mask);
        let rules =
            [("possibly_visible", &rule.possibly), ("always_visible", &rule.always), ("ruled_visible", &rule.ruled)];
        self.functions.extend(rules.map(|(name, rule)| expr::predicate(name, rule)));
        self.functions.extend(rule.mapped.as_ref().map(|mapped| expr::predicate("mapped_visible", mapped)));
        self.has_map = rule.mapped.is_some();
    }

    fn add_hopper(&mut self, tiling: &Tiling, hopper: Hopper) {
        let Hopper { stages: [q, k, v], part_dim, sides, held_dim, early_keys, take_turns, optimistic } = hopper;
        assert!(!(optimistic && self.has_score), "scores that a variant changes can jump too often for optimism");
        let consumers = sides * tiling.rows / 64;
        self.constants.extend([("CONSUMERS", consumers), ("Q_STAGES", q), ("K_STAGES", k), ("V_STAGES", v)]);
        self.constants.extend([("PART_DIM", part_dim), ("HELD_DIM", held_dim), ("EARLY_KEYS", early_keys)]);
        let keys =
            |from_registers| Product { name: "multiply_keys", columns: tiling.keys, from_registers, transposed: false };
        let values = Product { name: "multiply_values", columns: tiling.v_dim, from_registers: true, transposed: true };
        self.products = [keys(false)].into_iter().chain((held_dim > 0).then(|| keys(true))).chain([values]).collect();
        self.registers = match consumers {
            2 => Some(Registers { producer: 40, consumer: 232 }),
            3 => Some(Registers { producer: 32, consumer: 160 }),
            _ => None,
        };
        (self.holds_q, self.take_turns, self.optimistic) = (held_dim > 0, take_turns, optimistic);
        self.prefetch_q = q == 1 && held_dim < tiling.qk_dim;
    }
}
