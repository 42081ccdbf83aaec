//! Fills in the kernels' parameters and enqueues them.

use attn_spec::Align;
use attn_spec::cuda::Strided;
use attn_spec::sycl::{BANDS, Params};

use super::During;
use super::card::Card;
use super::scratch::Scratch;
use super::select::Kernels;
use crate::Result;
use crate::call::{Call, Operand};
use crate::error::ensure;
use crate::plan::Problem;

/// # Safety
/// As for `Backend::launch`.
pub unsafe fn launch(card: &Card, kernels: &Kernels, problem: &Problem, call: &Call) -> Result<()> {
    let Kernels { home, main, combine, weights, scratch } = kernels;
    ensure!(card.shares_memory_with(home)?, "the plan was made for {}, not {}; plan again", home.name, card.name);
    let params = params(problem, call, scratch);
    let passes = [
        (Some(main.kernel), scratch.works, if main.launch.family.is_matrix() { 1 } else { BANDS }),
        (*combine, scratch.rows, BANDS),
        (weights.as_ref().map(|module| module.kernel), scratch.key_blocks, BANDS),
    ];
    for (kernel, works, works_a_group) in passes {
        let Some(kernel) = kernel.filter(|_| works > 0) else { continue };
        let (params, groups) = (Params { works, ..params }, works.cast_unsigned().div_ceil(works_a_group));
        // SAFETY: the arguments have the layouts that the kernels assert, and the caller vouches for the addresses in
        // them. The kernels stay inside the shapes and the workspace, whatever the index arrays hold.
        unsafe { card.queue.launch(kernel, bytemuck::bytes_of(&params), bytemuck::bytes_of(&call.args), groups) }
            .during("launching a kernel")?;
    }
    Ok(())
}

fn params(problem: &Problem, call: &Call, scratch: &Scratch) -> Params {
    let (shape, arrays) = (&problem.shape, &call.arrays);
    let optional = |tensor: Option<Operand>| tensor.map(Strided::from).unwrap_or_default();
    let address = |array: Option<usize>| array.unwrap_or(0) as u64;
    let [k_scale, v_scale] = [0, 1].map(|at| optional(call.kv_scales.map(|both| both[at])));
    let (pages, page_size) = shape.paging.map_or((0, 0), |paging| (paging.pages as i32, paging.size as i32));
    Params {
        q: call.q.into(),
        k: call.k.into(),
        v: call.v.into(),
        out: call.out.into(),
        lse: optional(call.lse),
        probs: optional(call.probs),
        key_mass: optional(call.key_mass),
        page_table: optional(arrays.page_table),
        k_scale,
        v_scale,
        q_offsets: address(arrays.q_offsets),
        kv_offsets: address(arrays.kv_offsets),
        kv_lens: address(arrays.kv_lens),
        sinks: address(call.sinks),
        status: address(call.status),
        part_norms: call.workspace as u64,
        parts: (call.workspace + scratch.parts) as u64,
        norms: address(scratch.norms.map(|offset| call.workspace + offset)),
        rows: scratch.rows.into(),
        works: 0,
        tiles: scratch.tiles,
        splits: scratch.splits,
        group: shape.group() as i32,
        kv_heads: shape.kv_heads as i32,
        batch: shape.batch as i32,
        q_len: shape.q_len as i32,
        kv_len: shape.kv_len as i32,
        qk_dim: shape.qk_dim as i32,
        v_dim: shape.v_dim as i32,
        pages,
        page_size,
        bottom_right: (problem.align == Align::BottomRight).into(),
        first_pos: problem.align.first(0, 0),
        window_left: problem.window_left.and_then(|keys| keys.try_into().ok()).unwrap_or(i32::MAX),
        mass_queries: problem.key_mass.unwrap_or(0) as i32,
        aligned: (call.is_aligned(shape) && call.out.is_aligned(shape.dtype.size())).into(),
        scale: problem.scale,
    }
}
