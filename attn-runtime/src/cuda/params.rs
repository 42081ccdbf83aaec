//! A call as the kernels' parameters.

use attn_spec::cuda::{Divisor, Params, Strided};
use attn_spec::limits::MAX_LEN;
use attn_spec::{Align, Arg, ParamKind};

use crate::call::{Call, Operand};
use crate::plan::Problem;

pub fn strided(tensor: Operand) -> Strided {
    tensor.into()
}

/// Without keys, K, V and the parameters may be empty. A tiled kernel still takes one step, with all of it hidden.
pub fn with_readable_addresses(problem: &Problem, call: &Call) -> Call {
    let mut call = *call;
    if problem.shape.kv_len == 0 {
        let stand_in = Operand { address: call.q.address, ..Operand::default() };
        (call.k, call.k_tail, call.v) = (stand_in, stand_in, stand_in);
        let slots = call.args.iter_mut().zip(&problem.program.slots);
        for (arg, _) in slots.filter(|(_, slot)| matches!(slot.param.kind, ParamKind::Tensor { .. })) {
            *arg = Arg { bits: stand_in.address as u64, ..Arg::default() };
        }
    }
    call
}

/// All that doesn't depend on how the work is cut: see [`Scratch::schedule`](super::scratch::Scratch::schedule).
pub fn params(problem: &Problem, call: &Call) -> Params {
    let (shape, arrays) = (&problem.shape, &call.arrays);
    let optional = |tensor: Option<Operand>| tensor.map(strided).unwrap_or_default();
    let address = |address: Option<usize>| address.unwrap_or(0) as u64;
    let [k_scale, v_scale] = call.kv_scales.unwrap_or_default().map(strided);
    Params {
        q: strided(call.q),
        k: strided(call.k),
        k_tail: strided(call.k_tail),
        v: strided(call.v),
        out: strided(call.out),
        lse: optional(call.lse),
        probs: optional(call.probs),
        mass: optional(call.key_mass),
        page_table: optional(arrays.page_table),
        indices: optional(arrays.indices),
        k_scale,
        v_scale,
        q_offsets: address(arrays.q_offsets),
        kv_offsets: address(arrays.kv_offsets),
        kv_lens: address(arrays.kv_lens),
        sinks: address(call.sinks),
        rng: address(call.rng),
        status: address(call.status),
        page_size: Divisor::new(shape.paging.map_or(1, |paging| paging.size)),
        index_block: Divisor::new(problem.index_block),
        group: shape.group() as i32,
        q_heads: shape.q_heads as i32,
        batch: shape.batch as i32,
        q_len: shape.q_len as i32,
        kv_len: shape.kv_len as i32,
        qk_dim: shape.qk_dim as i32,
        v_dim: shape.v_dim as i32,
        pages: shape.paging.map_or(0, |paging| paging.pages as u32),
        listed: (shape.top_k.unwrap_or(0) * problem.index_block) as i32,
        window_left: problem.window_left.unwrap_or(usize::MAX).min(MAX_LEN) as i32,
        mass_queries: problem.key_mass.unwrap_or(0) as i32,
        bottom_right: (problem.align == Align::BottomRight).into(),
        first_pos: problem.align.first(0, 0),
        out_aligned: call.out.is_aligned(shape.dtype.size()).into(),
        scale: problem.scale,
        threshold: problem.dropout.map_or(0, |rate| rate.threshold),
        boost: problem.dropout.map_or(1.0, |rate| rate.boost),
        ..Params::default()
    }
}
