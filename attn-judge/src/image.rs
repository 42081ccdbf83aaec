//! The bytes of a buffer that holds tensors, with NaN in every gap and on both sides.

use anyhow::{Result, bail};
use attn_spec::DType;

use crate::host::{Host, decode, encode};

/// A byte that makes a NaN of every float type.
pub const FILLER: u8 = 0xff;
/// Elements of filler before and after a tensor. It keeps the alignment.
const GUARD: usize = 128;
/// The stride that puts the third entry of an axis past element 2^31.
const FAR_STRIDE: usize = (1 << 30) + 64;

/// How a tensor lies in its buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strides {
    #[default]
    Compact,
    /// With gaps on every axis, of whole vectors.
    Gapped,
    /// With gaps of one element.
    OddGaps,
    /// Compact, one element past an aligned address.
    OffByOne,
    /// With these two axes exchanged in memory.
    Exchanged(usize, usize),
    /// With this axis first in memory, and the others in their order.
    Outermost(usize),
    /// With stride 0 on this axis.
    Shared(usize),
    /// With this axis, which must have three entries, reaching past element 2^31.
    Far(usize),
    /// In the even (0) or odd (1) rows of a buffer with twice as many.
    Interleaved(usize),
    /// A compact paged cache in Ascend's NZ format: each page is `[heads * dim / 16, page_size, 16]`.
    Nz,
}

#[derive(Clone, Debug)]
pub struct Place {
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    is_nz: bool,
}

impl Place {
    pub fn new(host: &Host, kind: Strides) -> Self {
        let (shape, vector) = (&host.shape[..], if host.dtype.is_fp8() { 16 } else { 8 });
        let mut order: Vec<usize> = (0..shape.len()).collect();
        match kind {
            Strides::Exchanged(a, b) => order.swap(a, b),
            Strides::Outermost(axis) => order[..=axis].rotate_right(1),
            _ => {}
        }
        let (mut strides, mut span) = (vec![0; shape.len()], 1);
        for (depth, &axis) in order.iter().rev().enumerate() {
            (strides[axis], span) = match kind {
                Strides::Gapped => (span, span * shape[axis] + vector),
                Strides::OddGaps => (span, span * shape[axis] + 1),
                Strides::Shared(shared) if shared == axis => (0, span),
                Strides::Far(far) if far == axis => (FAR_STRIDE, span),
                Strides::Interleaved(_) if depth == 0 => (span, 2 * shape[axis]),
                _ => (span, span * shape[axis]),
            };
        }
        let shift = match kind {
            Strides::OffByOne => 1,
            Strides::Interleaved(row) => row * shape[shape.len() - 1],
            _ => 0,
        };
        Self { offset: GUARD + shift, shape: shape.to_vec(), strides, is_nz: kind == Strides::Nz }
    }

    pub fn buffer_len(&self) -> usize {
        let reach = self.shape.iter().zip(&self.strides).map(|(len, stride)| len.saturating_sub(1) * stride);
        self.offset + reach.sum::<usize>() + 1 + GUARD
    }

    /// Each element's position in the buffer, in row-major order.
    fn positions(&self) -> Vec<usize> {
        let axes: Vec<(usize, usize)> = match self.shape[..] {
            [pages, rows, heads, dim] if self.is_nz => {
                vec![(pages, self.strides[0]), (rows, 16), (heads * dim / 16, rows * 16), (16, 1)]
            }
            _ => self.shape.iter().copied().zip(self.strides.iter().copied()).collect(),
        };
        axes.into_iter().fold(vec![self.offset], |outer, (len, stride)| {
            outer.into_iter().flat_map(|start| (0..len).map(move |at| start + at * stride)).collect()
        })
    }

    /// An output's values in a buffer's bytes, if nothing around them was written.
    pub fn read(&self, dtype: DType, mut bytes: Vec<u8>, name: &str) -> Result<Host> {
        let size = dtype.size();
        let take = |at: usize| {
            let element = &mut bytes[at * size..][..size];
            let value = decode(dtype, element);
            element.fill(FILLER);
            value
        };
        let values = self.positions().into_iter().map(take).collect();
        if let Some(at) = bytes.iter().position(|&byte| byte != FILLER) {
            let (at, Self { shape, strides, .. }) = ((at / size) as isize - self.offset as isize, self);
            bail!("wrote outside `{name}` {shape:?} with strides {strides:?}, first at element {at}");
        }
        Ok(Host { dtype, shape: self.shape.clone(), values })
    }
}

/// The places and the bytes of tensors of one type, whose strides keep them apart.
pub fn lay_out(parts: &[(&Host, Strides)]) -> (Vec<Place>, Vec<u8>) {
    let (dtype, size) = (parts[0].0.dtype, parts[0].0.dtype.size());
    let places: Vec<Place> = parts.iter().map(|(host, strides)| Place::new(host, *strides)).collect();
    let len = places.iter().map(Place::buffer_len).max().unwrap_or(0);
    let mut image = vec![FILLER; len * size];
    for ((host, _), place) in parts.iter().zip(&places) {
        for (at, &value) in place.positions().into_iter().zip(&host.values) {
            encode(dtype, value, &mut image[at * size..][..size]);
        }
    }
    (places, image)
}
