//! The descriptions of tensors that TMA reads and writes.

use std::ptr::without_provenance_mut;

use attn_spec::Arg;
use attn_spec::cuda::{PANEL, Params, Strided};
use attn_spec::limits::{MAX_LEN, MAX_RANK};
use cudarc::driver::sys::{
    self, CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};

use super::During;
use super::tiled::Tiled;
use crate::Result;
use crate::call::Call;
use crate::plan::Problem;

pub const ELEMENT_BYTES: u64 = 2;
/// The rows of one consumer, and of one of its warps.
const GROUP_ROWS: u32 = 64;
const BAND_ROWS: u32 = 16;
/// The swizzle repeats after this many rows, so a box must start at a multiple.
pub const SWIZZLE_ROWS: u32 = 8;
/// For a map that the kernel doesn't use.
pub const BLANK: CUtensorMap = CUtensorMap { opaque: [0; 16] };

/// The third argument of the forward Hopper kernel. `templates/cuda/hopper/shared.j2` declares it too.
#[repr(C)]
pub struct TensorMaps {
    q: CUtensorMap,
    k: CUtensorMap,
    v: CUtensorMap,
    out: CUtensorMap,
    bias: CUtensorMap,
    /// Of a box of a paged cache. With 0 the kernel gathers every row.
    page_rows: u32,
    has_bias: u32,
}

impl TensorMaps {
    pub fn new(tiled: &Tiled, problem: &Problem, call: &Call, params: &Params) -> Result<Self> {
        let (shape, launch) = (&problem.shape, tiled.module.launch);
        let batch = if shape.is_ragged() { 1 } else { shape.batch };
        let queries = |tensor, dim, height| encode(tensor, [batch, shape.q_heads, shape.q_len, dim], height);
        let ([outer, rows], height) = match shape.paging {
            Some(paging) if paging.pages == 0 || shape.kv_len == 0 => ([0; 2], 0),
            Some(paging) => ([paging.pages, paging.size], page_rows(paging.size, launch.keys)),
            None => ([batch, shape.kv_len], launch.keys),
        };
        let size = shape.kv_dtype.size() as u64;
        let cached = |tensor, dim| {
            if height == 0 { Ok(BLANK) } else { encode_rows(tensor, size, [outer, shape.kv_heads, rows, dim], height) }
        };
        let bias = tiled.bias.and_then(|bias| encode_bias(&call.args[bias.slot], bias.box_axes?, launch.rows));
        Ok(Self {
            q: queries(&params.q, shape.qk_dim, GROUP_ROWS)?,
            k: cached(&params.k, shape.qk_dim)?,
            v: cached(&params.v, shape.v_dim)?,
            out: if params.out_aligned == 0 { BLANK } else { queries(&params.out, shape.v_dim, BAND_ROWS)? },
            has_bias: bias.is_some().into(),
            bias: bias.transpose()?.unwrap_or(BLANK),
            page_rows: height,
        })
    }
}

/// The tallest box that divides both a page and a block, or 0.
fn page_rows(page_size: usize, keys: u32) -> u32 {
    let mut heights = (0..=keys).rev().step_by(SWIZZLE_ROWS as usize);
    heights.find(|&height| keys.is_multiple_of(height) && page_size.is_multiple_of(height as usize)).unwrap_or(0)
}

/// A map whose axes are the tensor's `axes`, keys and queries first, if TMA can take its strides.
fn encode_bias(tensor: &Arg, axes: [usize; MAX_RANK], height: u32) -> Option<Result<CUtensorMap>> {
    let [key, row, c, d] = axes.map(|axis| tensor.strides[axis] as u64 * ELEMENT_BYTES);
    let [keys, rows, c_len, d_len] = axes.map(|axis| tensor.last[axis] as u64 + 1);
    // Queries that share one row read it with a stride of 0.
    let sizes = [keys, if rows == 1 { MAX_LEN as u64 } else { rows }, c_len, d_len, 1];
    let suits = key == ELEMENT_BYTES && (tensor.bits | row | c | d).is_multiple_of(16);
    suits.then(|| encode_axes(tensor.bits, sizes, [row, c, d, 0], [height, 1]))
}

/// A map for boxes of `height` rows of a `[batch, heads, rows, channels]` tensor.
///
/// The rows are two axes with one stride, so that a kernel can start the tensor at any row. It then gets zeros for the
/// missing rows of a sequence's last block, instead of rows that are not in use and may hold NaN. The zeros have to come
/// first: for them to come last the map's address would lie before the tensor, and TMA faults on that.
pub fn encode(tensor: &Strided, dims: [usize; 4], height: u32) -> Result<CUtensorMap> {
    encode_rows(tensor, ELEMENT_BYTES, dims, height)
}

/// As [`encode`], for elements of `size` bytes. The map takes two FP8 codes for one element.
fn encode_rows(
    tensor: &Strided,
    size: u64,
    [batch, heads, rows, channels]: [usize; 4],
    height: u32,
) -> Result<CUtensorMap> {
    let [row, head, sequence] = [tensor.row, tensor.head, tensor.batch].map(|stride| stride as u64 * size);
    let packing = (ELEMENT_BYTES / size) as u32;
    let sizes = [channels / packing as usize, rows, rows, heads, batch].map(|size| size.max(1) as u64);
    encode_box(tensor.address, sizes, [row, row, head, sequence], [PANEL / packing, height, 1])
}

/// The innermost axis comes first, and has no stride. The others' count bytes. A box spans the first three.
pub fn encode_axes(address: u64, sizes: [u64; 5], strides: [u64; 4], [height, depth]: [u32; 2]) -> Result<CUtensorMap> {
    encode_box(address, sizes, strides, [PANEL, height, depth])
}

/// Only boxes as wide as a panel are swizzled.
fn encode_box(
    address: u64,
    sizes: [u64; 5],
    strides: [u64; 4],
    [width, height, depth]: [u32; 3],
) -> Result<CUtensorMap> {
    use CUtensorMapSwizzle::{CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_SWIZZLE_NONE};
    let (box_sizes, steps, mut map) = ([width, height, depth, 1, 1], [1; 5], BLANK);
    // SAFETY: the arrays have the lengths that five axes need, and the driver doesn't read the tensor.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            sizes.len() as u32,
            without_provenance_mut(address as usize),
            sizes.as_ptr(),
            strides.as_ptr(),
            box_sizes.as_ptr(),
            steps.as_ptr(),
            CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            if width == PANEL { CU_TENSOR_MAP_SWIZZLE_128B } else { CU_TENSOR_MAP_SWIZZLE_NONE },
            CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    status.result().during("describing a tensor for TMA").map(|()| map)
}
