//! The module that holds the kernels of the steps around attention.

use attn_spec::cuda::{Family, Launch};
use attn_spec::steps::cuda::{self as shared, Entry};
use attn_spec::steps::{self, DTYPES, INT4_ZERO};
use attn_spec::{DType, Key, Variant, status};
use serde::Serialize;

use super::source::Context;
use super::{Kernel, tilings};
use crate::render::render;

const FRAGMENTS: &[&str] = &[
    "steps/config",
    "types",
    "ptx/scalar",
    "steps/arrays",
    "steps/heads",
    "steps/append",
    "steps/project",
    "steps/tables",
    "steps/merge",
    "steps/compress",
    "steps/entries",
];

/// Each one's type and name.
type Fields = &'static [(&'static str, &'static str)];

#[derive(Serialize)]
struct StepContext {
    #[serde(flatten)]
    vocabulary: Context,
    step_constants: Vec<(String, i32)>,
    step_structs: Vec<(&'static str, Fields, usize)>,
    entries: Vec<EntryPoint>,
}

#[derive(Serialize)]
struct EntryPoint {
    symbol: String,
    step: &'static str,
    function: String,
    threads: u32,
    /// Thread blocks that must fit on a multiprocessor together.
    resident: u32,
}

/// Every step's kernels. One source serves all types and shapes, so it is compiled once.
pub fn module() -> Kernel {
    // The fragments that are shared with attention need some key, but the steps use nothing that depends on it.
    let key = Key::new(DType::F32, 16, 16, Variant::default());
    let sizes = [
        ("SLOTS", 1),
        ("HEAD_THREADS", shared::HEAD_THREADS),
        ("MERGE_LANES", shared::MERGE_LANES),
        ("PROJECT_PAIRS", shared::PROJECT_PAIRS),
        ("PROJECT_THREADS", shared::PROJECT_THREADS),
        ("INT4_ZERO", INT4_ZERO.into()),
    ];
    let codes = DTYPES.iter().zip(0..).map(|(dtype, code)| (dtype.name().to_uppercase(), code));
    let bits = status::ALL.map(|(bit, name, _)| (name.to_owned(), bit));
    let context = StepContext {
        vocabulary: Context::new(shared::MODULE, &key, &key.variant.program(), &tilings(&key)[0]),
        step_constants: sizes
            .map(|(name, size)| (name.to_owned(), size as i32))
            .into_iter()
            .chain(codes)
            .chain(bits)
            .collect(),
        step_structs: steps::STRUCTS.iter().map(|shared| (shared.name, shared.fields, shared.bytes)).collect(),
        entries: Entry::all().map(entry_point).collect(),
    };
    let print = |&fragment: &&'static str| (fragment, render(&format!("cuda/{fragment}.j2"), &context) + "\n");
    let pieces: Vec<_> = FRAGMENTS.iter().map(print).collect();
    Kernel {
        name: shared::MODULE.to_owned(),
        source: pieces.iter().map(|(_, text)| text.as_str()).collect(),
        launch: Launch {
            family: Family::Simple,
            rows: 1,
            keys: 1,
            slices: 1,
            threads: shared::THREADS,
            shared_bytes: 0,
            cluster: 1,
        },
        archs: &["80", "90a"],
        tuned: false,
        pieces,
    }
}

fn entry_point(entry: Entry) -> EntryPoint {
    let early = entry.starts_early();
    let (step, function) = match entry {
        Entry::Append(run) => ("Append", format!("append<{run}>")),
        Entry::ProjectInt4(dtype) => ("Project", format!("project<{dtype}, Int4Chunk, {early}>")),
        Entry::ProjectE5m2(dtype) => ("Project", format!("project<{dtype}, E5m2Chunk, {early}>")),
        Entry::Restore(run) => ("Restore", format!("restore<{run}>")),
        Entry::Locate => ("Locate", "locate".to_owned()),
        Entry::PageTable => ("PageTable", "page_table".to_owned()),
        Entry::Merge(run) => ("Merge", format!("merge<{run}>")),
        Entry::SelectKeys => ("SelectKeys", "select_keys".to_owned()),
        Entry::Compact(run) => ("Compact", format!("compact<{run}>")),
        Entry::AdvanceRng => ("AdvanceRng", "advance_rng".to_owned()),
    };
    // Six leave a thread 64 registers, and give an H100 room for the 6144 rows of a Llama-8B layer at once.
    let resident = if matches!(entry, Entry::ProjectInt4(_) | Entry::ProjectE5m2(_)) { 6 } else { 1 };
    EntryPoint { symbol: entry.symbol(), step, function, threads: entry.threads(), resident }
}
