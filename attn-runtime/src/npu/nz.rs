//! What the NZ format asks of a cache.

use attn_spec::npu::FRACTAL;

use crate::Result;
use crate::error::ensure;

/// One tensor of a cache. Strides count elements, and are 0 on an axis of length 1.
pub struct Pages {
    pub page_size: usize,
    pub heads: usize,
    /// Of a whole row of a head, which in a latent cache has the keys' channels after the values'.
    pub dim: usize,
    pub row: usize,
    pub head: usize,
}

impl Pages {
    /// `part` is the channels that the caller reads or writes.
    pub fn require_nz(&self, name: &str, part: usize) -> Result<()> {
        let &Self { page_size, heads, dim, row, head } = self;
        ensure!(
            (dim | part).is_multiple_of(FRACTAL),
            "`{name}` has {part} channels, but a cache in the NZ format needs a multiple of {FRACTAL}"
        );
        ensure!(page_size <= 65535, "the page size is {page_size}, but in the NZ format it can be at most 65535");
        ensure!(
            (page_size == 1 || row == heads * dim) && (heads == 1 || head == dim),
            "`{name}` has strides of {row} between rows and {head} between heads, but in the NZ format each page must \
             be contiguous"
        );
        Ok(())
    }
}
