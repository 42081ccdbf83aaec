//! Chooses the kernels for a problem.

use std::sync::Arc;

use attn_spec::sycl::{Family, combine_symbol, is_served};
use attn_spec::{DType, Implementation};
use attn_sycl::Kernel;

use super::card::Card;
use super::loader::Module;
use super::scratch::Scratch;
use crate::Result;
use crate::device::Selection;
use crate::error::fail;
use crate::plan::Problem;
use crate::table::Table;

/// With no more rows than this for each key head of a sequence, most of an XMX tile would be idle.
const DECODE_ROWS: usize = 16;

/// What a run launches.
pub struct Kernels {
    pub(super) home: Arc<Card>,
    pub(super) main: Module,
    /// If rows are split.
    pub(super) combine: Option<Kernel>,
    /// If the plan computes the weights or the keys' mass.
    pub(super) weights: Option<Module>,
    pub(super) scratch: Scratch,
}

pub fn select(card: &Arc<Card>, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
    problem.require("SYCL", is_served)?;
    let (family, fallback) = family(card, problem)?;
    let needs_weights = problem.return_probs || problem.key_mass.is_some();
    let weights = needs_weights.then(|| card.module(table, &problem.key, Family::Weights)).transpose();
    let (main, weights) = (card.module(table, &problem.key, family)?, weights?);
    let scratch = Scratch::new(problem, main.launch, card.about.compute_units)?;
    let combine = (scratch.splits > 1).then(|| card.host_kernel(&combine_symbol(problem.shape.dtype))).transpose()?;
    Ok(Selection {
        name: main.name.clone(),
        fallback: fallback.map(str::to_owned),
        workspace_bytes: scratch.bytes,
        kernels: Kernels { home: card.clone(), main, combine, weights, scratch },
    })
}

/// With the reason, if another family would be faster.
fn family(card: &Card, problem: &Problem) -> Result<(Family, Option<&'static str>)> {
    let shape = &problem.shape;
    let rows = shape.q_len.saturating_mul(shape.group()) / if shape.is_ragged() { shape.batch.max(1) } else { 1 };
    // In the invariant mode the rest of the batch has no say.
    let decodes = rows <= DECODE_ROWS && !problem.invariant;
    let Some(matrix) = card.limits.matrix.filter(|_| !decodes) else { return Ok((card.limits.plain, None)) };
    let reason = match problem.implementation {
        Implementation::Reference => "the reference implementation was asked for",
        Implementation::Portable => "the portable implementation was asked for",
        _ if shape.dtype != DType::F32 => return Ok((matrix, None)),
        Implementation::Auto => "the XMX kernels take f16 and bf16",
        forced => fail!(
            Unsupported,
            "implementation `{forced}` can't serve this call: the XMX kernels take f16 and bf16; use `auto` or `portable`"
        ),
    };
    Ok((card.limits.plain, Some(reason)))
}
