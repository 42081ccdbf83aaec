//! The types and head dims that CUDA's tensor-core kernels take.

use crate::DType;
use crate::cuda::backward::WIDEST_TILED;

/// What keeps a call off them, in any pass.
pub fn obstacle(dtype: DType, kv_dtype: DType, qk_dim: usize, v_dim: usize) -> Option<&'static str> {
    if dtype == DType::F32 {
        Some("the tensor-core kernels take f16 and bf16")
    } else if !((qk_dim | v_dim) * kv_dtype.size()).is_multiple_of(16) {
        Some("the tensor-core kernels need head dims that are multiples of 8, or of 16 for a cache in FP8")
    } else {
        None
    }
}

/// What keeps a backward pass off them.
pub fn backward_obstacle(dtype: DType, qk_dim: usize, v_dim: usize) -> Option<&'static str> {
    let is_wide = qk_dim.max(v_dim) > WIDEST_TILED;
    obstacle(dtype, dtype, qk_dim, v_dim)
        .or(is_wide.then_some("the tensor-core kernels of the backward pass take head dims up to 256"))
}
