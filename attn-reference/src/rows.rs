/// Q, K or V. Values of any narrower type are exact as `f32`.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    data: &'a [f32],
    /// Of the batch, the heads and the rows.
    strides: [usize; 3],
    pub(crate) batch: usize,
    pub(crate) heads: usize,
    pub(crate) len: usize,
    pub(crate) dim: usize,
}

impl<'a> Rows<'a> {
    /// A row-major tensor of shape `[batch, heads, len, dim]`.
    pub fn bnsd(data: &'a [f32], [batch, heads, len, dim]: [usize; 4]) -> Self {
        assert_eq!(data.len(), batch * heads * len * dim, "the data doesn't have the shape's size");
        Self { data, strides: [heads * len * dim, len * dim, dim], batch, heads, len, dim }
    }

    /// A row-major tensor of shape `[batch, len, heads, dim]`.
    pub fn bsnd(data: &'a [f32], [batch, len, heads, dim]: [usize; 4]) -> Self {
        Self { strides: [len * heads * dim, dim, heads * dim], ..Self::bnsd(data, [batch, heads, len, dim]) }
    }

    /// A row-major tensor of shape `[tokens, heads, dim]`, which all sequences share.
    pub fn tnd(data: &'a [f32], [tokens, heads, dim]: [usize; 3]) -> Self {
        Self { strides: [0, dim, heads * dim], ..Self::bnsd(data, [1, heads, tokens, dim]) }
    }

    /// Where a row starts in the data.
    pub fn offset(&self, batch: usize, head: usize, row: usize) -> usize {
        batch * self.strides[0] + head * self.strides[1] + row * self.strides[2]
    }

    pub(crate) fn row(&self, batch: usize, head: usize, row: usize) -> &'a [f32] {
        &self.data[self.offset(batch, head, row)..][..self.dim]
    }
}
