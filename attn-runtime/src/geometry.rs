//! The checks that make a view safe to index.

use attn_spec::DType;
use attn_spec::limits::MAX_RANK;

use crate::Result;
use crate::error::{ensure, fail};

/// Where a tensor's elements are. Every index inside the shape addresses one of `capacity` aligned elements.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub address: usize,
    pub dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    capacity: usize,
}

impl Geometry {
    /// A row-major tensor of exactly `len` elements.
    pub fn contiguous(address: usize, len: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        let needed = element_count(dtype, shape)?;
        ensure!(needed == len, "shape {shape:?} has {needed} elements, but the data has {len}; make them agree");
        let mut strides = [1; MAX_RANK];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = shape[axis].saturating_mul(strides[axis]);
        }
        Self::strided(address, Some(len), dtype, shape, &strides[..shape.len()])
    }

    /// A tensor within `capacity` elements, or within as many as it spans.
    pub fn strided(
        address: usize,
        capacity: Option<usize>,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        check_rank(shape)?;
        ensure!(shape.len() == strides.len(), "shape {shape:?} and strides {strides:?} need one entry for each axis");
        let Some(span) = span(shape, strides).filter(|&span| fits_in_memory(dtype, span)) else {
            fail!(Invalid, "shape {shape:?} with strides {strides:?} spans more bytes than an address can reach");
        };
        let capacity = capacity.unwrap_or(span);
        ensure!(
            span <= capacity,
            "shape {shape:?} with strides {strides:?} spans {span} elements, but the data has {capacity}"
        );
        ensure!(
            span == 0 || (address != 0 && address.is_multiple_of(dtype.size())),
            "address {address:#x} is null, or is not aligned to a {dtype} element"
        );
        let padded = |values: &[usize]| std::array::from_fn(|axis| values.get(axis).copied().unwrap_or(0));
        Ok(Self { address, dtype, rank: shape.len(), shape: padded(shape), strides: padded(strides), capacity })
    }

    /// Another tensor in the same memory, `offset` elements further on.
    pub fn restride(&self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let capacity = self.capacity;
        ensure!(offset <= capacity, "offset {offset} is past the end of the data, which has {capacity} elements");
        Self::strided(self.address + offset * self.dtype.size(), Some(capacity - offset), self.dtype, shape, strides)
    }

    /// The same tensor with two axes exchanged.
    pub fn transpose(mut self, a: usize, b: usize) -> Result<Self> {
        ensure!(a.max(b) < self.rank, "can't exchange axes {a} and {b} of a tensor of shape {:?}", self.shape());
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        Ok(self)
    }

    /// Refuses a tensor in which two indices might share an element, since threads write it side by side.
    pub fn writable(self) -> Result<Self> {
        let mut axes: [(usize, usize); MAX_RANK] = std::array::from_fn(|axis| (self.strides[axis], self.shape[axis]));
        axes.sort_unstable();
        let mut span = 1;
        for (stride, len) in axes.into_iter().filter(|&(_, len)| len > 1 && !self.is_empty()) {
            ensure!(
                stride >= span,
                "an output of shape {:?} with strides {:?} overlaps itself; give each element its own place",
                self.shape(),
                self.strides()
            );
            span += stride * (len - 1);
        }
        Ok(self)
    }

    /// Refuses another element type.
    pub fn expect(self, dtype: DType) -> Result<Self> {
        ensure!(self.dtype == dtype, "the tensor holds {}, not {dtype}", self.dtype);
        Ok(self)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// An axis's stride, or 0 where it is never used and so may be anything.
    pub fn step(&self, axis: usize) -> usize {
        if self.shape[axis] > 1 && !self.is_empty() { self.strides[axis] } else { 0 }
    }

    /// Elements from the first to the last.
    pub fn span(&self) -> usize {
        span(self.shape(), self.strides()).expect("it was computed when the tensor was made")
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Refuses another shape, and gaps along the last axis.
    pub fn require_rows(&self, name: &str, dims: &[usize]) -> Result<()> {
        ensure!(self.shape() == dims, "`{name}` has shape {:?}, but this call needs {dims:?}", self.shape());
        self.require_dense_rows(name)
    }

    /// Refuses gaps along the last axis, which kernels read as vectors.
    pub fn require_dense_rows(&self, name: &str) -> Result<()> {
        ensure!(
            self.is_empty() || self.shape().last().is_none_or(|&len| len == 1) || self.strides().last() == Some(&1),
            "`{name}` has strides {:?}, but its last axis must have stride 1; copy it to a contiguous tensor",
            self.strides()
        );
        Ok(())
    }
}

/// The number of elements of a row-major tensor.
pub fn element_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    check_rank(shape)?;
    let count = if shape.contains(&0) { Some(0) } else { shape.iter().try_fold(1usize, |n, &len| n.checked_mul(len)) };
    match count.filter(|&count| fits_in_memory(dtype, count)) {
        Some(count) => Ok(count),
        None => fail!(Invalid, "shape {shape:?} has more bytes than an address can reach"),
    }
}

fn check_rank(shape: &[usize]) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, "shape {shape:?} has {} axes, but a tensor has at most {MAX_RANK}", shape.len());
    Ok(())
}

fn fits_in_memory(dtype: DType, elements: usize) -> bool {
    elements <= isize::MAX as usize / dtype.size()
}

/// One more than the largest offset.
fn span(shape: &[usize], strides: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().zip(strides).try_fold(1usize, |span, (&len, &stride)| span.checked_add(stride.checked_mul(len - 1)?))
}
