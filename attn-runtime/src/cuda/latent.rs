//! What the latent kernel's TMA knows of the cache.

use attn_spec::Storage;
use attn_spec::cuda::{PANEL, Params, Strided};
use cudarc::driver::sys::CUtensorMap;

use super::tensor_map::{BLANK, ELEMENT_BYTES, SWIZZLE_ROWS, encode_axes};
use crate::Result;
use crate::plan::Problem;

/// As in `packed/latent/shared.j2`.
#[repr(C)]
pub struct CacheMaps {
    /// Of the latent channels and of the rest.
    parts: [CUtensorMap; 2],
    usable: u32,
}

impl CacheMaps {
    pub fn new(problem: &Problem, params: &Params) -> Result<Self> {
        let (shape, Storage { sparse, fp8, .. }) = (&problem.shape, problem.key.storage);
        let unpaged = (if params.k.batch == 0 { 1 } else { shape.batch }, shape.kv_len);
        let (pages, rows) = shape.paging.map_or(unpaged, |paging| (paging.pages, paging.size));
        let is_empty = shape.kv_len == 0 || pages == 0;
        if sparse
            || fp8.is_some()
            || is_empty
            || (shape.paging.is_some() && !rows.is_multiple_of(SWIZZLE_ROWS as usize))
        {
            return Ok(Self { parts: [BLANK; 2], usable: 0 });
        }
        let panel = PANEL as usize;
        let map = |tensor: &Strided, channels: usize, panels: usize| {
            let sizes = [channels, rows, panels, shape.kv_heads, pages].map(|size| size.max(1) as u64);
            let strides =
                [tensor.row, PANEL.into(), tensor.head, tensor.batch].map(|stride| stride as u64 * ELEMENT_BYTES);
            encode_axes(tensor.address, sizes, strides, [SWIZZLE_ROWS, panels as u32])
        };
        let parts = [map(&params.k, panel, shape.v_dim / panel)?, map(&params.k_tail, shape.qk_dim - shape.v_dim, 1)?];
        Ok(Self { parts, usable: 1 })
    }
}
