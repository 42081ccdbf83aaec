//! A tile's rows as a list of addresses, so that strided, paged and listed keys look alike to every loop.

use std::ptr::with_exposed_provenance;

use attn_spec::DType;
use attn_spec::limits::MAX_HEAD_DIM;

use super::isa::{per_isa, with_float, with_stored};
use super::loops::{KEYS_AHEAD, TILE_KEYS};

/// Zeros in every type.
static ZEROS: [u32; MAX_HEAD_DIM] = [0; _];

/// Up to a tile of dense rows.
#[derive(Clone, Debug)]
pub struct Rows {
    /// Those after the first `count` may be anything, and are only prefetched.
    pub addresses: [usize; TILE_KEYS + KEYS_AHEAD],
    pub count: usize,
    pub dtype: DType,
    pub columns: usize,
}

impl Rows {
    pub fn new() -> Self {
        Self { addresses: [Self::zeros::<u8>().expose_provenance(); _], count: 0, dtype: DType::F32, columns: 0 }
    }

    /// A row of zeros that is as long as any.
    pub fn zeros<T>() -> *const T {
        ZEROS.as_ptr().cast()
    }

    pub fn set(&mut self, dtype: DType, columns: usize, addresses: impl Iterator<Item = usize>) {
        let filled = self.addresses[..TILE_KEYS].iter_mut().zip(addresses).map(|(to, address)| *to = address);
        (self.count, self.dtype, self.columns) = (filled.count(), dtype, columns);
    }

    /// Moves to a copy of the rows, in which they are `stride` words apart.
    pub fn follow(&mut self, copy: &[f32], stride: usize, dtype: DType, columns: usize) {
        assert!(self.count * stride <= copy.len());
        fill_evenly(&mut self.addresses, copy.as_ptr().expose_provenance(), stride * size_of::<f32>());
        (self.dtype, self.columns) = (dtype, columns);
    }

    /// Takes `bf16`s as words, which are copied as if they were `f32`s. `columns` must be even.
    pub fn pair_up(&mut self) {
        (self.dtype, self.columns) = (DType::F32, self.columns / 2);
    }

    pub fn make_zero(&mut self, row: usize) {
        self.addresses[row] = Self::zeros::<u8>().expose_provenance();
    }

    #[inline(always)]
    pub fn row<T>(&self, row: usize) -> *const T {
        with_exposed_provenance(self.addresses[row])
    }

    /// What to prefetch while an element is read.
    #[inline(always)]
    pub fn later<T>(&self, row: usize, column: usize) -> *const T {
        self.row::<T>(row + KEYS_AHEAD).wrapping_add(column)
    }
}

#[inline(always)]
pub fn fill_evenly(addresses: &mut [usize], first: usize, step: usize) {
    let mut next = first;
    for address in addresses {
        (*address, next) = (next, next.wrapping_add(step));
    }
}

per_isa! {
    /// # Safety
    /// `len` elements at `row` must be readable.
    pub unsafe fn is_finite<V>(dtype: DType, row: usize, len: usize) -> bool {
        // SAFETY: this function's own conditions.
        unsafe {
            let (zero, mut probe) = (V::splat(0.0), V::splat(0.0));
            with_stored!(dtype, T => for at in (0..len).step_by(V::LANES) {
                probe = V::load_first(with_exposed_provenance::<T>(row).add(at), len - at).mul_add(zero, probe);
            });
            probe.sum() == 0.0
        }
    }
}

per_isa! {
    /// # Safety
    /// `len` elements of each row must be readable.
    pub unsafe fn dot<V>(dtype: DType, rows: [usize; 2], len: usize) -> f32 {
        // SAFETY: this function's own conditions.
        unsafe {
            let mut total = V::splat(0.0);
            with_float!(dtype, T => for at in (0..len).step_by(V::LANES) {
                let a = V::load_first(with_exposed_provenance::<T>(rows[0]).add(at), len - at);
                total = a.mul_add(V::load_first(with_exposed_provenance::<T>(rows[1]).add(at), len - at), total);
            });
            total.sum()
        }
    }
}

per_isa! {
    /// # Safety
    /// Only the instruction set.
    pub unsafe fn add<V>(totals: &mut [f32], more: &[f32]) {
        for (total, more) in totals.iter_mut().zip(more) {
            *total += more;
        }
    }
}
