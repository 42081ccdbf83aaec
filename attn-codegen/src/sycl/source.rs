//! Which fragments make up a kernel, and what they are told.

use std::sync::LazyLock;

use attn_spec::cuda::CStruct;
use attn_spec::ir::{TileRule, Var};
use attn_spec::limits::MAX_RANK;
use attn_spec::sycl::{self, Family, LANES};
use attn_spec::{Arg, DType, Key, Program, status};
use minijinja::value::Serde;
use minijinja::{Value, context};
use serde::Serialize;

use super::tiling::Tiling;
use crate::cuda::expr::{self, Function};
use crate::render::{Struct, render};

/// The printer of expressions, and so the operations that it names, are those of CUDA.
pub(super) static PRELUDE: LazyLock<String> = LazyLock::new(|| {
    let strided = attn_spec::cuda::STRUCTS.iter().filter(|it| it.name == "Strided");
    let context = context! {
        structs => structs(strided.chain(sycl::STRUCTS)),
        status => status::ALL.map(|(bit, name, _)| Value::from(vec![Value::from(bit), Value::from(name)])).to_vec(),
        arg_rank => MAX_RANK,
        arg_bytes => size_of::<Arg>(),
        tiled => false,
    };
    let shared = ["sycl/header", "sycl/types", "sycl/elements", "sycl/vocabulary", "cuda/operations"];
    join(shared.into_iter().chain(["sycl/group", "sycl/launch"]), &context)
});

/// The fragments between a kernel's configuration and its launcher.
pub fn fragments(family: Family) -> Vec<&'static str> {
    let own: &[&str] = match family {
        Family::Matrix16 | Family::Matrix8 => &["work", "blocks", "epilogue", "stage", "products", "matrix"],
        Family::SubGroup16 | Family::SubGroup8 => &["work", "blocks", "epilogue", "band", "sub_group"],
        Family::Weights => &["band", "weights"],
    };
    [&["cuda/expressions", "sequence", "tile", "score"], own].concat()
}

pub fn structs<'a>(all: impl IntoIterator<Item = &'a CStruct>) -> Value {
    Serde(all.into_iter().map(Struct::from).collect::<Vec<_>>()).into()
}

pub fn join<'a>(templates: impl IntoIterator<Item = &'a str>, context: &impl Serialize) -> String {
    templates.into_iter().map(|path| render(&format!("{path}.j2"), context)).collect::<Vec<_>>().join("\n")
}

#[derive(Default, Serialize)]
pub struct Context {
    constants: Vec<(&'static str, u32)>,
    types: Vec<(&'static str, String)>,
    slots: usize,
    dtype: String,
    functions: Vec<Function>,
    key_tiles: u32,
    totals: Vec<Total>,
    is_step: bool,
    has_local: bool,
    matrix: bool,
    in_parts: bool,
    fetches_ahead: bool,
    sums_apart: bool,
    paged: bool,
    fp8: bool,
    has_score: bool,
    has_mask: bool,
    has_map: bool,
    mask_reads_head: bool,
    has_sinks: bool,
}

/// One `joint_matrix` of a sub-group's output: 8 rows, and a channel for each lane.
#[derive(Serialize)]
struct Total {
    name: String,
    row: u32,
    column: u32,
    /// The 16 channels that it is exchanged with, and its run of 8 among them.
    channel: u32,
    run: u32,
}

impl Total {
    /// Those that need the same values are neighbours.
    fn all(lanes: u32, v_dim: u32) -> Vec<Self> {
        let tile = |row, column| Self {
            name: format!("sum{row}_{column}"),
            row,
            column,
            channel: column / 16 * 16,
            run: column % 16 / 8,
        };
        let columns = (0..v_dim).step_by(lanes as usize);
        columns.flat_map(|column| (0..lanes).step_by(8).map(move |row| tile(row, column))).collect()
    }
}

impl Context {
    pub fn new(key: &Key, tiling: &Tiling) -> Self {
        let &Tiling { launch, qk_dim, part_dim, v_dim } = tiling;
        let (program, family) = (key.variant.program(), launch.family);
        let mut context = Self {
            types: vec![("Element", key.dtype.to_string()), ("Stored", key.kv_dtype().to_string())],
            slots: program.slots.len(),
            dtype: key.dtype.to_string(),
            matrix: family.is_matrix(),
            in_parts: part_dim < qk_dim,
            sums_apart: key.dtype == DType::F32,
            paged: key.storage.paged,
            fp8: key.storage.fp8.is_some(),
            has_score: program.score.is_some(),
            has_mask: program.mask.is_some(),
            has_sinks: program.sinks,
            ..Self::group(family.lanes(), launch.threads / family.lanes(), Some(launch.local_bytes))
        };
        context.constants.extend([("QK_DIM", qk_dim), ("V_DIM", v_dim), ("SLICES", launch.slices)]);
        context.constants.extend([("ROWS", launch.rows), ("KEYS", launch.keys)]);
        if family.is_matrix() {
            context.constants.push(("PART_DIM", part_dim));
            context.fetches_ahead = tiling.fetches_ahead();
            (context.key_tiles, context.totals) = (launch.keys / 8, Total::all(family.lanes(), v_dim));
        } else {
            context.constants.extend([
                // The neighbouring channels of V that a lane takes.
                ("RUN", 1 << (v_dim / family.lanes()).trailing_zeros().min(3)),
                ("RUNS_AT_ONCE", tiling.runs_at_once(key.kv_dtype())),
                ("KEYS_AT_ONCE", tiling.keys_at_once(key.kv_dtype())),
            ]);
        }
        context.add_expressions(&program, family != Family::Weights);
        context
    }

    /// For a kernel without a variant. `alias` names its one type.
    pub fn plain(bands: u32, local_bytes: Option<u32>, alias: (&'static str, String)) -> Self {
        Self { is_step: alias.0 == "Step", types: vec![alias], ..Self::group(LANES, bands, local_bytes) }
    }

    /// A kernel that needs no local memory has one word of it, so that all are launched alike.
    fn group(lanes: u32, bands: u32, local_bytes: Option<u32>) -> Self {
        let sizes = [("LANES", lanes), ("BANDS", bands), ("THREADS", lanes * bands)];
        let constants = [&sizes[..], &[("LOCAL_BYTES", local_bytes.unwrap_or(4))]].concat();
        Self { constants, has_local: local_bytes.is_some(), ..Self::default() }
    }

    fn add_expressions(&mut self, program: &Program, skips_blocks: bool) {
        self.functions.extend(program.score.iter().map(|score| expr::score(score, None)));
        let Some(mask) = &program.mask else { return };
        self.functions.push(expr::predicate("visible", mask));
        if skips_blocks {
            let rule = TileRule::new(mask);
            let rules = [("possibly_visible", &rule.possibly), ("always_visible", &rule.always)];
            self.functions.extend(rules.map(|(name, rule)| expr::predicate(name, rule)));
            self.mask_reads_head = rules.iter().any(|(_, rule)| rule.reads(Var::Head));
            self.has_map = rule.mapped.is_some();
        }
    }

    /// A name is a template of SYCL's, unless it starts with `cuda/`.
    pub fn body<'a>(&self, fragments: impl IntoIterator<Item = &'a str>) -> String {
        let path = |name: &str| if name.starts_with("cuda/") { name.to_owned() } else { format!("sycl/{name}") };
        let paths: Vec<String> = ["config"].into_iter().chain(fragments).map(path).collect();
        join(paths.iter().map(String::as_str), self)
    }

    /// The body in its namespace, with its launcher.
    pub fn wrap(&self, name: &str, symbol: &str, body: String) -> String {
        render("sycl/kernel.j2", &context! { name, symbol, body, matrix => self.matrix, is_step => self.is_step })
    }
}
