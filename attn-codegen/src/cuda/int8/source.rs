//! Which fragments make up an 8-bit kernel, and what they are told.

use attn_spec::cuda::int8::{MEASURE, QUANTISE, STRUCTS};
use attn_spec::ir::{BinaryOp, Builder, Expr, Node, Var};
use attn_spec::{DType, Key, Program, PvAccum};
use serde::Serialize;

use super::tiling::{Tiling, folds};
use crate::cuda::source::{COMMON, Context, MAP, TILED};
use crate::cuda::{self, expr};
use crate::render::render;

const SHARED: &[&str] = &["int8/config", "int8/band", "int8/passes", "int8/rows"];
const HOPPER: &[&str] = &["ptx/sm90", "int8/wgmma", "int8/shared", "hopper/schedule", "int8/hopper"];
const AMPERE: &[&str] = &["ptx/sm80", "int8/ampere"];

/// The kernel's source, as the name and the text of each fragment.
pub fn pieces(name: &str, key: &Key, tiling: &Tiling) -> Vec<(&'static str, String)> {
    let (program, launch) = (key.variant.program(), tiling.launch());
    // The exact kernels' fragments need only the tile.
    let tile = cuda::Tiling {
        qk_dim: tiling.format.qk_dim,
        v_dim: tiling.format.v_dim,
        slices: 1,
        rows: launch.rows,
        keys: launch.keys,
        pipeline: cuda::Pipeline::Ampere { bands: tiling.groups },
    };
    let whole = Whole { exact: Context::new(name, key, &program, &tile), int8: Int8::new(key, &program, tiling) };
    let map: &[&str] = if launch.family.mapped_part(&program).is_some() { MAP } else { &[] };
    let weights = &[if whole.int8.fp8 { "int8/e4m3" } else { "int8/f16" }];
    let family = if tiling.hopper.is_some() { HOPPER } else { AMPERE };
    let fragments = [COMMON, TILED, map, SHARED, weights, family].concat();
    fragments.into_iter().map(|fragment| (fragment, render(&format!("cuda/{fragment}.j2"), &whole) + "\n")).collect()
}

#[derive(Serialize)]
struct Whole {
    #[serde(flatten)]
    exact: Context,
    int8: Int8,
}

#[derive(Serialize)]
struct Int8 {
    constants: Vec<(&'static str, u32)>,
    fields: &'static [(&'static str, &'static str)],
    bytes: usize,
    measure: String,
    quantise: String,
    key_is_used: expr::Function,
    granularity: String,
    fp8: bool,
    folds: bool,
    sets_aside: bool,
    overlaps: bool,
    products: [Product; 2],
}

/// One shape of `wgmma` or `mma`.
#[derive(Serialize)]
struct Product {
    name: &'static str,
    columns: u32,
    /// The instruction's name from its depth on.
    types: String,
    of_values: bool,
}

impl Int8 {
    fn new(key: &Key, program: &Program, tiling: &Tiling) -> Self {
        let (quant, Tiling { format, groups, hopper }) = (key.quant.expect("the tiling is of an 8-bit key"), *tiling);
        let fp8 = quant.pv_dtype == DType::E4M3;
        let mut constants = vec![
            ("VALUE_BYTES", format.value_bytes),
            ("BLOCK_BYTES", format.block_bytes()),
            ("CHANNELS_BYTES", format.channels_bytes()),
            ("PASS_THREADS", format.pass_threads()),
            ("ATTEND_SHARED_BYTES", tiling.launch().shared_bytes),
        ];
        if let Some(hopper) = hopper {
            let [producer, consumer] = tiling.registers();
            constants.extend([("CONSUMERS", groups), ("STAGES", hopper.stages), ("RUN_DIM", hopper.run_dim)]);
            constants.extend([("PRODUCER_REGISTERS", producer), ("CONSUMER_REGISTERS", consumer)]);
            constants.extend([("TURN_KEYS", hopper.turn_keys), ("ONES_DIM", tiling.ones_dim())]);
        }
        let product = |name, columns, depth, sum, operand, of_values| {
            let types = match hopper {
                Some(_) => format!("k{depth}.{sum}.{operand}.{operand}"),
                None => format!("k{depth}.row.col.{sum}.{operand}.{operand}.{sum}"),
            };
            Product { name, columns, types, of_values }
        };
        let (values, run_dim) =
            (quant.pv_dtype.to_string(), hopper.map_or(format.v_dim, |hopper| hopper.run_dim + tiling.ones_dim()));
        let [measure, quantise] = [MEASURE, QUANTISE].map(|symbol| symbol.to_string_lossy().into_owned());
        Self {
            constants,
            fields: STRUCTS[0].fields,
            bytes: STRUCTS[0].bytes,
            measure,
            quantise,
            key_is_used: expr::predicate("key_is_used", &used_keys(program.mask.as_ref())),
            granularity: quant.qk.to_string(),
            fp8,
            folds: folds(quant),
            sets_aside: !fp8 && quant.pv_accum == PvAccum::TwoLevel,
            overlaps: hopper.is_some_and(|hopper| hopper.overlaps),
            products: [
                product("multiply_keys", format.keys, 32, "s32", "s8", false),
                product("multiply_values", run_dim, 32 / format.value_bytes, "f32", &values, true),
            ],
        }
    }
}

/// The terms of a mask that hide a key from every query and head, as padding does. Such a key must not count in a mean
/// or a scale, whatever it holds.
fn used_keys(mask: Option<&Expr>) -> Expr {
    let (mut ir, mut terms) = (Builder::default(), Vec::new());
    let mut pending: Vec<_> = mask.map(Expr::root).into_iter().collect();
    while let Some((id, mask)) = pending.pop().zip(mask) {
        if let Node::Binary(BinaryOp::And, a, b) = mask.nodes()[id] {
            pending.extend([a, b]);
        } else if let term = Expr::from_nodes(&mask.nodes()[..=id])
            && ![Var::QIdx, Var::QPos, Var::Head].into_iter().any(|var| term.reads(var))
        {
            terms.push(ir.import(&term, None));
        }
    }
    let used = ir.all(terms).unwrap_or_else(|| ir.push(Node::Bool(true)));
    ir.finish(used)
}
