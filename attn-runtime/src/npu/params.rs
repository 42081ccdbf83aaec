//! A call as the kernels' parameters.

use attn_spec::Align;
use attn_spec::cuda::Strided;
use attn_spec::npu::{FRACTAL, Params};

use super::nz::Pages;
use super::scratch::Scratch;
use crate::Result;
use crate::call::{Call, Operand};
use crate::error::fail;
use crate::plan::Problem;

pub fn params(problem: &Problem, call: &Call, scratch: &Scratch, nz: bool) -> Result<Params> {
    let (shape, arrays, gradients) = (&problem.shape, &call.arrays, call.gradients);
    let strided = |tensor: Option<Operand>| tensor.map(Strided::from).unwrap_or_default();
    let address = |address: Option<usize>| address.unwrap_or(0) as u64;
    let in_workspace = |offset: usize| (call.workspace + offset) as u64;
    let (k_tail, nz) = (rotary_apart(problem, call)?, nz && shape.paging.is_some());
    if nz {
        require_nz(problem, call, k_tail)?;
    }
    let [entries, entry_rows] = if shape.is_ragged() { [1, 0] } else { [shape.batch, shape.q_len] };
    let sink_terms = Operand {
        address: call.workspace + scratch.sink_terms,
        batch: entry_rows,
        head: entries * shape.q_len,
        row: 1,
    };
    Ok(Params {
        q: call.q.into(),
        k: call.k.into(),
        k_tail: strided(k_tail),
        v: call.v.into(),
        out: call.out.into(),
        lse: strided(call.lse),
        page_table: strided(arrays.page_table),
        indices: strided(arrays.indices),
        grad_out: strided(gradients.map(|of| of.out)),
        grad_lse: strided(gradients.and_then(|of| of.lse)),
        grad_q: strided(gradients.map(|of| of.q)),
        grad_k: strided(gradients.map(|of| of.k)),
        grad_v: strided(gradients.map(|of| of.v)),
        sink_terms: sink_terms.into(),
        faults: in_workspace(0),
        stages: in_workspace(scratch.stages),
        partials: in_workspace(scratch.partials),
        q_sums: in_workspace(scratch.q_sums),
        k_sums: in_workspace(scratch.k_sums),
        v_sums: in_workspace(scratch.v_sums),
        q_offsets: address(arrays.q_offsets),
        kv_offsets: address(arrays.kv_offsets),
        kv_lens: address(arrays.kv_lens),
        sinks: address(call.sinks),
        grad_sinks: address(gradients.and_then(|of| of.sinks)),
        rng: address(call.rng),
        status: address(call.status),
        blocks: scratch.blocks as i32,
        splits: scratch.splits as i32,
        batch: shape.batch as i32,
        q_heads: shape.q_heads as i32,
        group: shape.group() as i32,
        q_len: shape.q_len as i32,
        kv_len: shape.kv_len as i32,
        qk_dim: shape.qk_dim as i32,
        v_dim: shape.v_dim as i32,
        bottom_right: (problem.align == Align::BottomRight).into(),
        first_pos: problem.align.first(0, 0),
        window_left: problem.window_left.and_then(|keys| keys.try_into().ok()).unwrap_or(i32::MAX),
        pages: shape.paging.map_or(0, |paging| paging.pages as i32),
        page_size: shape.paging.map_or(1, |paging| paging.size as i32),
        nz: nz.into(),
        top_k: shape.top_k.unwrap_or(0) as i32,
        index_block: problem.index_block as i32,
        deterministic: problem.deterministic.into(),
        scale: problem.scale,
        drop_below: problem.dropout.map_or(0, |rate| rate.threshold),
        boost: problem.dropout.map_or(1.0, |rate| rate.boost),
        unused: 0,
    })
}

/// A latent cache's rotary channels, unless one copy can take them with the others.
fn rotary_apart(problem: &Problem, call: &Call) -> Result<Option<Operand>> {
    let (shape, k, tail) = (&problem.shape, call.k, call.k_tail);
    let follows =
        (tail.address, tail.batch, tail.head, tail.row) == (k.address + 2 * shape.v_dim, k.batch, k.head, k.row);
    if !problem.key.storage.latent || shape.qk_dim == shape.v_dim || follows {
        return Ok(None);
    }
    if !shape.v_dim.is_multiple_of(FRACTAL) {
        fail!(Unsupported, "the NPU takes a latent cache in two tensors only if `v_dim` is a multiple of {FRACTAL}");
    }
    Ok(Some(tail))
}

fn require_nz(problem: &Problem, call: &Call, k_tail: Option<Operand>) -> Result<()> {
    let shape = &problem.shape;
    let Some(paging) = shape.paging.filter(|paging| paging.pages > 0) else { return Ok(()) };
    let tensors = [
        ("k", Some(call.k), if k_tail.is_some() { shape.v_dim } else { shape.qk_dim }),
        ("rotary", k_tail, shape.qk_dim.saturating_sub(shape.v_dim)),
        ("v", (!problem.key.storage.latent).then_some(call.v), shape.v_dim),
    ];
    tensors.into_iter().try_for_each(|(name, tensor, dim)| {
        let Some(Operand { row, head, .. }) = tensor else { return Ok(()) };
        Pages { page_size: paging.size, heads: shape.kv_heads, dim, row, head }.require_nz(name, dim)
    })
}
