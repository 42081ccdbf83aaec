//! What a generated Ascend C kernel and its launcher agree on.

use crate::cuda::{Strided, shared_structs};
use crate::ir::{Expr, Node, UnaryOp, Var};
use crate::{DType, Key, Program};

/// The name of the module that holds the steps around attention.
pub const STEPS: &str = "steps_a2";
/// The room of each cube core for its bits of the status word: one line of its data cache.
pub const FAULT_BYTES: usize = 64;
/// The side of the squares that the cube unit takes, and so the step of the rows in the workspace.
pub const FRACTAL: usize = 16;
/// The most elements between the first and the last that one row of scores gathers from a tensor.
pub const MAX_GATHER_SPAN: i64 = 1 << 30;

/// What the host must know of a kernel's tiling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    /// Of a tile. Each is one head of one query.
    pub rows: usize,
    /// Of a block of keys.
    pub keys: usize,
    /// What the cores of a block leave for each other in one step.
    pub stage_bytes: usize,
    /// What one vector core sets aside for one split of the keys.
    pub partial_bytes: usize,
}

/// A module that was generated at build time.
#[derive(Clone, Copy, Debug)]
pub struct Embedded {
    /// For people and for file names.
    pub name: &'static str,
    /// How to launch it.
    pub launch: Launch,
    /// Its source, in pieces that modules share.
    pub source: &'static [&'static str],
    /// The shared library that bisheng made of it, if CANN was configured.
    pub library: Option<&'static [u8]>,
}

shared_structs! {
    /// One run. An address is 0 if the call has no such tensor.
    Params {
        q: Strided,
        k: Strided,
        /// Only if a latent cache's rotary channels don't follow the others.
        k_tail: Strided,
        v: Strided,
        out: Strided,
        lse: Strided,
        page_table: Strided,
        indices: Strided,
        grad_out: Strided,
        grad_lse: Strided,
        grad_q: Strided,
        grad_k: Strided,
        grad_v: Strided,
        /// In the workspace, as is each address down to `v_sums`: each row's part of its sink's gradient.
        sink_terms: Strided,
        /// `FAULT_BYTES` for each block.
        faults: u64,
        /// Twice `stage_bytes` for each block.
        stages: u64,
        /// Twice `partial_bytes` for each piece of work, if the keys are split.
        partials: u64,
        /// The gradients in f32.
        q_sums: u64,
        k_sums: u64,
        v_sums: u64,
        q_offsets: u64,
        kv_offsets: u64,
        kv_lens: u64,
        sinks: u64,
        grad_sinks: u64,
        rng: u64,
        status: u64,
        /// Each is one cube core and two vector cores.
        blocks: i32,
        /// The parts that each tile's keys are cut into.
        splits: i32,
        batch: i32,
        q_heads: i32,
        /// Query heads for each key head.
        group: i32,
        /// Rows of Q: of each sequence, or of a whole ragged batch.
        q_len: i32,
        kv_len: i32,
        qk_dim: i32,
        v_dim: i32,
        /// Whether the last query is at the last key. If not, the first is at `first_pos`.
        bottom_right: i32,
        first_pos: i32,
        /// The largest `i32` if there is no window.
        window_left: i32,
        pages: i32,
        page_size: i32,
        /// Whether the pages have the NZ format.
        nz: i32,
        top_k: i32,
        index_block: i32,
        deterministic: i32,
        scale: f32,
        /// Dropout's threshold, and the factor on the weights that it keeps.
        drop_below: u32,
        boost: f32,
        /// Keeps the struct free of padding.
        unused: i32,
    }
}

/// Why no kernel is generated for `key`, whatever its dims.
pub fn obstacle(key: &Key) -> Option<String> {
    if key.dtype == DType::F32 {
        Some("its kernels take f16 and bf16, not f32".to_owned())
    } else if let Some(dtype) = key.storage.fp8 {
        Some(format!("the Atlas A2 has no FP8, and the cache is {dtype}"))
    } else {
        key.quant.map(|_| "it has no kernel with `qk_quant`".to_owned())
    }
}

/// For each node, whether it takes vector instructions: if it changes from key to key, or needs an operation that the
/// scalar unit lacks.
pub fn vector_nodes(expr: &Expr) -> Vec<bool> {
    let mut all: Vec<bool> = Vec::with_capacity(expr.nodes().len());
    for node in expr.nodes() {
        let own = match node {
            Node::Unary(op, _) => !matches!(op, UnaryOp::Not | UnaryOp::Neg | UnaryOp::Abs),
            other => matches!(other, Node::Var(Var::Score | Var::KvPos)),
        };
        all.push(own || node.operands().any(|id| all[id]));
    }
    all
}

/// For each load of a program, its slot and the axes whose indices the vector unit computes.
pub fn gathers(program: &Program) -> Vec<(usize, Vec<usize>)> {
    let mut found = Vec::new();
    for expr in program.score.iter().chain(&program.mask) {
        let is_vector = vector_nodes(expr);
        for node in expr.nodes() {
            let Node::Load(slot, ..) = *node else { continue };
            let axes = node.operands().enumerate().filter(|&(_, index)| is_vector[index]);
            found.push((slot, axes.map(|(axis, _)| axis).collect()));
        }
    }
    found
}
