//! Which fragments make up a module, and what they are told.

use std::collections::BTreeSet;

use attn_spec::cuda::CStruct;
use attn_spec::limits::MAX_RANK;
use attn_spec::{Arg, DType, cuda, dropout, npu, status, steps};
use serde::Serialize;

use super::buffers::{Buffer, Buffers};
use super::expr::Function;
use super::tiling::{MAX_TILE, PIECE, Tiling};
use crate::render::{Struct, render};

const COMMON: &[&str] = &["config", "types", "buffers", "pipes", "vector", "transfers"];
const TILED: &[&str] = &["operations", "expressions", "sequence", "work", "blocks", "cube", "addressing", "band"];
const FORWARD: &[&str] = &["forward/status", "forward/products", "forward/epilogue", "forward/softmax", "forward/main"];
const BACKWARD: &[&str] = &["backward/products", "backward/changes", "backward/main"];

type Fragments = Vec<(&'static str, String)>;

pub fn attention(name: &str, tiling: &Tiling<'_>) -> Fragments {
    let (Tiling { key, functions, .. }, launch) = (*tiling, tiling.launch());
    let program = key.variant.program();
    let mut constants = vec![
        ("ROWS", tiling.rows),
        ("KEYS", tiling.keys),
        ("BAND", tiling.band),
        ("TILE", tiling.tile()),
        ("PIECE", PIECE),
        ("SLOTS", program.slots.len().max(1)),
    ];
    let offset = |offset: &mut usize, (name, bytes)| Some((name, std::mem::replace(offset, *offset + bytes)));
    constants.extend(tiling.stages().into_iter().scan(0, offset).chain([("STAGE_BYTES", launch.stage_bytes)]));
    if !key.backward {
        let bytes = [("PARTIAL_BYTES", launch.partial_bytes), ("FAULT_BYTES", npu::FAULT_BYTES)];
        constants.extend(bytes.into_iter().chain([("VALUE_SLOTS", tiling.value_slots)]));
    }
    let has_lookup = functions.helpers.contains("lookup");
    let context = Context {
        entries: vec![Entry::new("attend", "Params", "Args"), Entry::new("finish", "Params", "")],
        clears_inbox: has_lookup,
        scalar_functions: &functions.scalar,
        vector_functions: &functions.vector,
        helpers: functions.helpers.clone(),
        has_score: program.score.is_some(),
        has_derivative: functions.has("derivative_of"),
        has_rules: functions.has("possibly_visible"),
        rules_read_head: functions.rules_read_head,
        has_sinks: program.sinks,
        paged: key.storage.paged,
        sparse: key.storage.sparse,
        latent: key.storage.latent,
        backward: key.backward,
        dropout: program.dropout.then_some(DROPOUT),
        ..Context::new(
            name,
            key.dtype,
            constants,
            tiling.buffers(),
            [(cuda::STRUCTS, &["Strided"]), (npu::STRUCTS, &["Params"])],
        )
    };
    let optional = [
        ("arithmetic", functions.helpers.len() > usize::from(has_lookup)),
        ("lookup", has_lookup),
        ("score", true),
        ("dropout", program.dropout),
    ];
    let optional: Vec<&str> = optional.into_iter().filter(|(_, is_used)| *is_used).map(|(name, _)| name).collect();
    context.render(&[COMMON, TILED, &optional, if key.backward { BACKWARD } else { FORWARD }])
}

pub fn steps() -> Fragments {
    let code = |dtype| steps::DTYPES.iter().position(|&known| known == dtype).expect("steps take these types");
    let constants =
        vec![("TILE", MAX_TILE), ("F32", code(DType::F32)), ("F16", code(DType::F16)), ("I64", code(DType::I64))];
    let structs =
        [(steps::STRUCTS, &["Array", "Rotation", "Destination", "Append", "Part", "Merge", "AdvanceRng"][..])];
    let entries = [("append", "Append", "i32"), ("merge", "Merge", ""), ("advance_rng", "AdvanceRng", "")];
    let context = Context {
        entries: entries.map(|(name, first, second)| Entry::new(name, first, second)).into(),
        clears_inbox: true,
        ..Context::new(npu::STEPS, DType::F16, constants, Buffers::for_vectors(MAX_TILE, 1, 2), structs)
    };
    context.render(&[COMMON, &["steps/append", "steps/merge"]])
}

#[derive(Default, Serialize)]
struct Context<'a> {
    name: &'a str,
    dtype: &'static str,
    constants: Vec<(&'static str, usize)>,
    structs: Vec<Struct>,
    buffers: Vec<Buffer>,
    entries: Vec<Entry>,
    arg_rank: usize,
    arg_bytes: usize,
    scalar_functions: &'a [Function],
    vector_functions: &'a [Function],
    helpers: BTreeSet<&'static str>,
    clears_inbox: bool,
    has_score: bool,
    has_derivative: bool,
    has_rules: bool,
    rules_read_head: bool,
    has_sinks: bool,
    paged: bool,
    sparse: bool,
    latent: bool,
    backward: bool,
    dropout: Option<Dropout>,
}

/// A kernel, and the types of its one or two arguments.
#[derive(Serialize)]
struct Entry {
    name: &'static str,
    first: &'static str,
    second: &'static str,
}

impl Entry {
    fn new(name: &'static str, first: &'static str, second: &'static str) -> Self {
        Self { name, first, second }
    }
}

#[derive(Serialize)]
struct Dropout {
    golden: u64,
    wide_factors: [u64; 2],
    factors: [u32; 2],
}

const DROPOUT: Dropout =
    Dropout { golden: dropout::GOLDEN, wide_factors: dropout::WIDE_FACTORS, factors: dropout::FACTORS };

impl<'a> Context<'a> {
    /// `structs` has lists of shared structs, each with the names of those that are wanted.
    fn new<const N: usize>(
        name: &'a str,
        dtype: DType,
        mut constants: Vec<(&'static str, usize)>,
        buffers: Buffers,
        structs: [(&[CStruct], &[&str]); N],
    ) -> Self {
        constants.extend(status::ALL.map(|(bit, name, _)| (name, bit as usize)));
        let structs =
            structs.into_iter().flat_map(|(all, names)| all.iter().filter(move |it| names.contains(&it.name)));
        let structs = structs.map(Struct::from).collect();
        let (dtype, buffers, arg_rank, arg_bytes) = (dtype.name(), buffers.list, MAX_RANK, size_of::<Arg>());
        Self { name, dtype, constants, structs, buffers, arg_rank, arg_bytes, ..Self::default() }
    }

    fn render(&self, groups: &[&[&'static str]]) -> Fragments {
        let fragments = groups.iter().copied().flatten().chain(&["launch"]);
        fragments.map(|&fragment| (fragment, render(&format!("ascendc/{fragment}.j2"), self) + "\n")).collect()
    }
}
