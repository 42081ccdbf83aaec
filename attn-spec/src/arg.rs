use crate::limits::MAX_RANK;

/// The value of one parameter of a [`Program`](crate::Program), as every kernel receives it.
///
/// A tensor's element is at `sum(clamp(index[axis], 0, last[axis]) * strides[axis])`. Clamping keeps every load in
/// bounds, and broadcasts an axis of length 1.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Arg {
    /// A tensor's address, or a scalar's bits in the low half.
    pub bits: u64,
    /// In elements; 0 on an axis of length 1.
    pub strides: [i64; MAX_RANK],
    /// The largest index on each axis.
    pub last: [i32; MAX_RANK],
}

impl Arg {
    /// A scalar with these bits: an `f32`'s, an `i32`'s, or 0 or 1.
    pub fn scalar(bits: u32) -> Self {
        Self { bits: bits.into(), ..Self::default() }
    }

    /// The offset, in elements, of a tensor's element.
    #[inline(always)]
    pub fn offset(&self, index: &[i32]) -> usize {
        let axes = index.iter().zip(&self.last).zip(&self.strides);
        axes.map(|((&at, &last), &stride)| at.min(last).max(0) as usize * stride as usize).sum()
    }
}
