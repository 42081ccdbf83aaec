//! Which fragments make up a kernel, and what they are told.

use attn_spec::cuda::backward::{ADDERS, PASS_THREADS, STRUCTS, pass};
use attn_spec::cuda::{Family, PANEL};
use attn_spec::{Key, Program};
use serde::Serialize;

use super::tiling::{OUT_STAGES, Pipeline, Tiling, has_bias};
use crate::cuda::source::{self as forward, Product};
use crate::render::render;

const COMMON: &[&str] = &["config", "types", "ptx/scalar", "operations", "expressions", "sequence"];
const TILED: &[&str] = &["ptx/fragment", "backward/work", "backward/band", "backward/results"];
const HOPPER: &[&str] = &[
    "ptx/sm90",
    "ptx/wgmma",
    "hopper/tiles",
    "backward/hopper/shared",
    "backward/hopper/producer",
    "backward/hopper/consumer",
    "backward/hopper/main",
];
const AMPERE: &[&str] = &["ptx/sm80", "padded_tile", "backward/ampere"];

/// The kernel's source, as the name and the text of each fragment.
pub fn pieces(name: &str, key: &Key, program: &Program, tiling: &Tiling) -> Vec<(&'static str, String)> {
    let (context, family) = (Context::new(name, key, program, tiling), tiling.launch().family);
    let (tiled, mapped) = (family != Family::Simple, family.mapped_part(program).is_some());
    let groups: [(bool, &[&str]); _] = [
        (true, COMMON),
        (program.dropout, &["dropout"]),
        (true, &["backward/slots", "backward/record", "backward/pair"]),
        (tiled, &["backward/sums"]),
        (true, &["backward/prepare"]),
        (program.sinks, &["backward/sinks"]),
        (context.has_bias, &["backward/mask"]),
        (mapped, &["survey"]),
        (tiled, TILED),
        (mapped, &["backward/block_map"]),
        (family == Family::Hopper, HOPPER),
        (family == Family::Ampere, AMPERE),
        (!tiled, &["backward/simple"]),
    ];
    let fragments = groups.into_iter().filter(|(wanted, _)| *wanted).flat_map(|(_, fragments)| fragments);
    fragments.map(|&fragment| (fragment, render(&format!("cuda/{fragment}.j2"), &context) + "\n")).collect()
}

#[derive(Serialize)]
struct Context {
    #[serde(flatten)]
    common: forward::Context,
    pass: Passes,
    refined: bool,
    /// Whether the score grows with the scaled product at another rate than 1.
    has_slope: bool,
    has_bias: bool,
    hopper: bool,
    stages_sums: bool,
    take_turns: bool,
    holds_v: bool,
}

#[derive(Serialize)]
struct Passes {
    prepare: &'static str,
    queries: &'static str,
    keys: &'static str,
    sinks: &'static str,
    mask: &'static str,
}

impl Context {
    fn new(name: &str, key: &Key, program: &Program, tiling: &Tiling) -> Self {
        let mut common = forward::Context::of_launch(name, key, program, tiling.launch(), tiling.dims);
        let ([k_share, v_share], [k_width, v_width]) = (tiling.shares(), tiling.widths());
        common.declare(STRUCTS);
        common.constants.extend([("SIDES", tiling.sides), ("K_SHARE", k_share), ("V_SHARE", v_share)]);
        common.constants.extend([("K_WIDTH", k_width), ("V_WIDTH", v_width), ("RECORD_BYTES", tiling.record_bytes())]);
        common.constants.extend([("PASS_THREADS", PASS_THREADS), ("ADDERS", ADDERS)]);
        let read_ahead = if let Pipeline::Hopper { read_ahead, .. } = tiling.pipeline { read_ahead } else { 0 };
        common.constants.push(("READ_AHEAD", read_ahead));
        if let Pipeline::Hopper { q_stages, holds_v, .. } = tiling.pipeline {
            common.constants.extend([("Q_STAGES", q_stages), ("OUT_STAGES", OUT_STAGES)]);
            let adds =
                |name, columns| Product { name, columns, from_registers: true, transposed: true, ..Product::default() };
            common.products = vec![
                Product { name: "multiply_rows", columns: tiling.rows, ..Product::default() },
                Product { from_registers: false, left_transposed: true, ..adds("multiply_columns", PANEL) },
                adds("add_to_k", k_share),
                adds("add_to_v", v_share),
            ];
            common
                .products
                .extend(holds_v.then(|| Product { transposed: false, ..adds("multiply_rows", tiling.rows) }));
        }
        let symbols = [pass::PREPARE, pass::QUERIES, pass::KEYS, pass::SINKS, pass::MASK];
        let [prepare, queries, keys, sinks, mask] = symbols.map(|symbol| symbol.to_str().expect("they are ASCII"));
        Self {
            common,
            pass: Passes { prepare, queries, keys, sinks, mask },
            refined: tiling.refined,
            has_slope: program.derivative.is_some(),
            has_bias: has_bias(key),
            hopper: matches!(tiling.pipeline, Pipeline::Hopper { .. }),
            stages_sums: matches!(tiling.pipeline, Pipeline::Hopper { stages_sums: true, .. }),
            take_turns: matches!(tiling.pipeline, Pipeline::Hopper { take_turns: true, .. }),
            holds_v: matches!(tiling.pipeline, Pipeline::Hopper { holds_v: true, .. }),
        }
    }
}
