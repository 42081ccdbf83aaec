//! The descriptions of Q, K and V that TMA reads.

use std::ptr::without_provenance_mut;

use attn_spec::cuda::{PANEL, Strided};
use cudarc::driver::sys::{
    self, CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};

use super::During;
use crate::Result;

const ELEMENT_BYTES: u64 = 2;

/// A map for boxes of `height` rows of a `[batch, heads, rows, channels]` tensor.
///
/// The rows are two axes with one stride, so that a kernel can start the tensor at any row. It then gets zeros for the
/// missing rows of a sequence's last block, instead of rows that are not in use and may hold NaN. The zeros have to come
/// first: for them to come last the map's address would lie before the tensor, and TMA faults on that.
pub fn encode(tensor: &Strided, [batch, heads, rows, channels]: [usize; 4], height: u32) -> Result<CUtensorMap> {
    let [row, head, sequence] = [tensor.row, tensor.head, tensor.batch].map(|stride| stride as u64 * ELEMENT_BYTES);
    let sizes = [channels, rows, rows, heads, batch].map(|size| size.max(1) as u64);
    let (strides, box_sizes, steps) = ([row, row, head, sequence], [PANEL, height, 1, 1, 1], [1; 5]);
    let mut map = CUtensorMap { opaque: [0; 16] };
    // SAFETY: the arrays have the lengths that five axes need, and the driver doesn't read the tensor.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            sizes.len() as u32,
            without_provenance_mut(tensor.address as usize),
            sizes.as_ptr(),
            strides.as_ptr(),
            box_sizes.as_ptr(),
            steps.as_ptr(),
            CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    status.result().during("describing a tensor for TMA").map(|()| map)
}
