//! What a plan fixes for the tiled kernels.

use attn_spec::{DType, Features, Key, Variant};

use super::loops::{BAND_ROWS, TILE_KEYS, Word};
use super::modify::Modifier;
use super::product::Chosen;
use super::schedule::Limits;
use super::scratch::Needs;
use super::visibility::Rule;
use super::{Isa, backward, forward};
use crate::device::Selection;
use crate::plan::Problem;
use crate::table::Table;

/// Loops, a score stage and the size of the work for one problem.
#[derive(Debug)]
pub struct Kernel {
    pub(super) isa: Isa,
    pub(super) loops: Chosen,
    /// Whether the results have 16 bits or fewer of precision, so that the exponential may be a short one.
    pub(super) is_coarse: bool,
    pub(super) score: Option<Modifier>,
    /// Only in the backward pass.
    pub(super) derivative: Option<Modifier>,
    pub(super) mask: Option<Modifier>,
    /// None in a sparse call, whose tiles have no positions to bound.
    pub(super) rule: Option<Rule>,
    pub(super) needs: Needs,
    pub(super) limits: Limits,
    pub(super) worker_bytes: usize,
}

impl Kernel {
    pub(super) fn select(isa: Isa, threads: usize, table: &Table, problem: &Problem) -> Selection<Option<Self>> {
        let Problem { shape, program, key, .. } = problem;
        let loops = Chosen::new(table.cpu_loops, isa, problem);
        // Scores are `f32`s for every type and dim, so any row with the variant's expressions will do.
        let stage = table.rows().find(|(row_key, _)| scores_alike(row_key, key)).map(|(_, row)| row.cpu);
        let [score, derivative, mask] = Modifier::all(program, stage, key.storage.sparse);
        let derivative = derivative.filter(|_| key.backward);
        let rule = program.mask.as_ref().filter(|_| !key.storage.sparse).map(Rule::new);
        let registers = [&score, &derivative, &mask].into_iter().flatten().map(Modifier::registers).max().unwrap_or(0);
        let needs = rule.as_ref().map(|rule| rule.needs(shape)).unwrap_or_default();
        let needs = Needs { registers: needs.registers.max(registers), ..needs };
        let in_tiles = loops.packed[1].isa == Isa::Amx;
        let limits =
            if key.backward { backward::limits(problem, threads) } else { Limits::new(problem, threads, in_tiles) };
        let is_coarse = shape.dtype != DType::F32 || key.quant.is_some();
        let mut kernel = Self { isa, loops, is_coarse, score, derivative, mask, rule, needs, limits, worker_bytes: 0 };
        let workspace_bytes;
        [kernel.worker_bytes, workspace_bytes] =
            if key.backward { backward::bytes(&kernel, problem) } else { forward::bytes(&kernel, problem) };

        let (qk, is_interpreted) = (loops.packed[0], stage.is_none() && registers > 0);
        let mut words = key.words();
        words.extend((qk.word == Word::BiasedBytes).then(|| "vnni".to_owned()));
        words.extend((qk.qk_dim.is_none() && key.quant.is_none() && qk.isa != Isa::Amx).then(|| "anydim".to_owned()));
        words.extend(is_interpreted.then(|| "interpreted".to_owned()));
        let (pass, rows) = if key.backward { ("bwd", backward::BLOCK_ROWS) } else { ("fwd", BAND_ROWS) };
        Selection {
            name: format!(
                "{pass}_cpu_{}_{}_{rows}x{TILE_KEYS}",
                qk.isa.max(loops.packed[1].isa).name(),
                words.join("_")
            ),
            fallback: is_interpreted
                .then(|| "no spec has this variant, so its score and mask are interpreted".to_owned()),
            workspace_bytes,
            kernels: Some(kernel),
        }
    }
}

/// Whether two keys have the same score and mask.
fn scores_alike(one: &Key, other: &Key) -> bool {
    let scored = |variant: &Variant| Features { sinks: false, dropout: false, ..variant.features };
    scored(&one.variant) == scored(&other.variant) && one.variant.custom == other.variant.custom
}
