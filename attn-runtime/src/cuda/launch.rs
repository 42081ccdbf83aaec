//! Fills in the kernels' parameters and enqueues them.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use attn_spec::cuda::{Family, Launch, MAP_THREADS, PREPARE_THREADS, Params, Strided};
use attn_spec::{Align, Arg, ParamKind};
use cudarc::driver::sys::{self, CUtensorMap};

use super::scratch::{Extent, ORDER_OFFSET, Scratch};
use super::select::Kernels;
use super::{Cuda, During, tensor_map};
use crate::Result;
use crate::call::{Call, Operand};
use crate::error::ensure;
use crate::plan::Problem;

/// # Safety
/// As for `Backend::launch`, and the context must be current.
pub unsafe fn launch(cuda: &Cuda, kernels: &Kernels, problem: &Problem, call: &Call) -> Result<()> {
    let (shape, card, module) = (&problem.shape, &cuda.card, &kernels.module);
    let (launch, Extent { works, .. }) = (module.launch, kernels.scratch.extent);
    ensure!(module.is_in(&card.context), "the plan was made for another GPU or context; plan again");
    ensure!(
        call.is_aligned(shape) || launch.family == Family::Simple,
        "the plan is for rows of `q`, `k` and `v` that start on 16-byte boundaries, but these don't; plan again"
    );
    let call = &with_readable_addresses(problem, call);
    let mut params = params(cuda, problem, call, launch, &kernels.scratch);
    let map = module.map.as_ref().map(|(function, reads)| (function, kernels.scratch.map(reads, shape, call)));
    params.map = map.map_or_else(Strided::default, |(_, (map, _))| map);
    let persistent = launch.family == Family::Hopper;
    let maps = persistent.then(|| tensor_maps(problem, &params, launch)).transpose()?;
    let probs = kernels.probs.as_ref().and_then(|simple| Some((simple.probs.as_ref()?, simple.launch)));
    let probs = probs.map(|(probs, launch)| Ok((probs, launch.threads, Extent::of(shape, launch)?))).transpose()?;
    // A kernel takes as many of the arguments, and as many of the slots, as it declares.
    let arguments = |params: &Params| [pointer(params), pointer(&call.args), maps.as_ref().map_or(null_mut(), pointer)];
    let (stream, multiprocessors) = (&*cuda.stream, card.multiprocessors);
    // SAFETY: the arguments have the layouts that the kernels assert, and the caller vouches for the addresses in them.
    // The kernels stay inside the shapes and the workspace, whatever the index arrays hold.
    unsafe {
        if shape.is_ragged() {
            module.prepare.launch(stream, [multiprocessors, PREPARE_THREADS, 0], &mut arguments(&params))?;
        } else if params.counter != 0 {
            sys::cuMemsetD32Async(params.counter, 0, 1, stream.cu_stream()).result().during("clearing a counter")?;
        }
        if let Some((map, (_, entries @ 1..))) = map {
            let blocks = entries.div_ceil(MAP_THREADS as usize / 32).min(64 * multiprocessors as usize);
            map.launch(stream, [blocks as u32, MAP_THREADS, 0], &mut arguments(&params))?;
        }
        if works > 0 {
            let blocks = if persistent { works.min(multiprocessors) } else { works };
            module.main.launch(stream, [blocks, launch.threads, launch.shared_bytes], &mut arguments(&params))?;
        }
        if let Some((probs, threads, Extent { tiles, works })) = probs {
            let params = Params { tiles, works, ..params };
            probs.launch(stream, [works, threads, 0], &mut arguments(&params))?;
        }
    }
    Ok(())
}

fn pointer<T>(argument: &T) -> *mut c_void {
    from_ref(argument).cast_mut().cast()
}

/// Without keys, K, V and the parameters may be empty. A tiled kernel still takes one step, with all of it hidden.
fn with_readable_addresses(problem: &Problem, call: &Call) -> Call {
    let mut call = *call;
    if problem.shape.kv_len == 0 {
        let stand_in = Operand { address: call.q.address, ..Operand::default() };
        (call.k, call.v) = (stand_in, stand_in);
        let slots = call.args.iter_mut().zip(&problem.program.slots);
        for (arg, _) in slots.filter(|(_, slot)| matches!(slot.param.kind, ParamKind::Tensor { .. })) {
            *arg = Arg { bits: stand_in.address as u64, ..Arg::default() };
        }
    }
    call
}

fn params(cuda: &Cuda, problem: &Problem, call: &Call, launch: Launch, scratch: &Scratch) -> Params {
    let (shape, card) = (&problem.shape, &cuda.card);
    let strided = |tensor: Operand| {
        let [batch, head, row] = [tensor.batch, tensor.head, tensor.row].map(|stride| stride as i64);
        Strided { address: tensor.address as u64, batch, head, row }
    };
    let [q_offsets, kv_offsets] =
        [call.arrays.q_offsets, call.arrays.kv_offsets].map(|address| address.unwrap_or(0) as u64);
    let persistent = launch.family == Family::Hopper;
    let masked = problem.program.mask.is_some();
    let uneven = masked || shape.is_ragged() || call.arrays.kv_lens.is_some();
    Params {
        q: strided(call.q),
        k: strided(call.k),
        v: strided(call.v),
        out: strided(call.out),
        lse: call.lse.map(strided).unwrap_or_default(),
        probs: call.probs.map(strided).unwrap_or_default(),
        map: Strided::default(),
        q_offsets,
        kv_offsets,
        kv_lens: call.arrays.kv_lens.unwrap_or(0) as u64,
        sinks: call.sinks.unwrap_or(0) as u64,
        counter: if scratch.has_counter && uneven { call.workspace as u64 } else { 0 },
        order: if shape.is_ragged() { (call.workspace + ORDER_OFFSET) as u64 } else { 0 },
        group: (shape.q_heads / shape.kv_heads) as i32,
        q_heads: shape.q_heads as i32,
        batch: shape.batch as i32,
        q_len: shape.q_len as i32,
        kv_len: shape.kv_len as i32,
        qk_dim: shape.qk_dim as i32,
        v_dim: shape.v_dim as i32,
        bottom_right: (problem.align == Align::BottomRight).into(),
        first_pos: problem.align.first(0, 0),
        out_aligned: call.out.is_aligned(shape.dtype.size()).into(),
        scale: problem.scale,
        tiles: scratch.extent.tiles,
        // Twice the resident thread blocks: on average a tile is half as long as the longest.
        tail: if masked { if persistent { 2 } else { 4 } } else { 0 } * card.multiprocessors,
        works: scratch.extent.works,
    }
}

fn tensor_maps(problem: &Problem, params: &Params, launch: Launch) -> Result<[CUtensorMap; 3]> {
    let shape = &problem.shape;
    let batch = if shape.is_ragged() { 1 } else { shape.batch };
    Ok([
        tensor_map::encode(&params.q, [batch, shape.q_heads, shape.q_len, shape.qk_dim], launch.rows)?,
        tensor_map::encode(&params.k, [batch, shape.kv_heads, shape.kv_len, shape.qk_dim], launch.keys)?,
        tensor_map::encode(&params.v, [batch, shape.kv_heads, shape.kv_len, shape.v_dim], launch.keys)?,
    ])
}
