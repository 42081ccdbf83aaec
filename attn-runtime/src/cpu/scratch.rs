//! The workspace. The code that takes its buffers from an [`Arena`] also measures them, so the two can't disagree.

use std::marker::PhantomData;
use std::ptr::with_exposed_provenance_mut;
use std::slice::from_raw_parts_mut;
use std::sync::atomic::AtomicU8;

use attn_spec::ir::Value;
use bytemuck::Pod;

use super::evaluator::Register;

/// Every buffer starts on a cache line.
pub const ALIGNMENT: usize = 64;

/// Hands out one buffer after another.
pub struct Arena<'a> {
    /// While measuring there is none, and every buffer is empty.
    start: Option<usize>,
    used: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Arena<'a> {
    /// The bytes that `carve` takes.
    pub fn measure<T>(carve: impl FnOnce(&mut Self) -> T) -> usize {
        let mut arena = Self { start: None, used: 0, memory: PhantomData };
        carve(&mut arena);
        arena.used
    }

    /// # Safety
    /// `address` must be aligned. As many bytes as are taken must be initialised, and used by nothing else for `'a`.
    pub unsafe fn at(address: usize) -> Self {
        Self { start: Some(address), used: 0, memory: PhantomData }
    }

    /// The address of memory for `len` elements, to be divided between threads.
    pub fn reserve<T>(&mut self, len: usize) -> usize {
        let address = self.start.map_or(0, |start| start + self.used);
        let end = self.used.saturating_add(len.saturating_mul(size_of::<T>()));
        self.used = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        address
    }

    /// Elements with whatever bits the memory has.
    pub fn take<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        let address = self.reserve::<T>(len);
        // SAFETY: `at` vouches for the memory, no part is given twice, and any bits are a `T`.
        if self.start.is_some() { unsafe { slice_at(address, len) } } else { &mut [] }
    }

    pub fn take_with<T>(&mut self, len: usize, mut element: impl FnMut(usize) -> T) -> &'a mut [T] {
        let (address, len) = (self.reserve::<T>(len), self.start.map_or(0, |_| len));
        // SAFETY: as for `take`, and every element is written first.
        unsafe {
            (0..len).for_each(|at| with_exposed_provenance_mut::<T>(address).add(at).write(element(at)));
            if len == 0 { &mut [] } else { slice_at(address, len) }
        }
    }
}

/// # Safety
/// The memory must hold `len` valid elements, and be used by nothing else for `'a`.
pub unsafe fn slice_at<'a, T>(address: usize, len: usize) -> &'a mut [T] {
    // SAFETY: this function's own conditions.
    unsafe { from_raw_parts_mut(with_exposed_provenance_mut(address), len) }
}

/// What a variant's expressions need room for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    pub registers: usize,
    pub values: usize,
    pub map_cells: usize,
}

impl Needs {
    /// The block map's memory, which a run shares.
    pub fn map<'a>(&self, arena: &mut Arena<'a>) -> &'a mut [AtomicU8] {
        let cells = arena.take::<u8>(self.map_cells);
        // SAFETY: an `AtomicU8` has the layout of a `u8`, and the borrow is unique.
        unsafe { from_raw_parts_mut(cells.as_mut_ptr().cast(), cells.len()) }
    }
}

/// One worker's buffers to evaluate expressions in.
pub struct Evaluation<'a> {
    pub registers: &'a mut [Register],
    pub values: &'a mut [Value],
}

impl<'a> Evaluation<'a> {
    pub fn new(arena: &mut Arena<'a>, needs: &Needs) -> Self {
        Self { registers: arena.take(needs.registers), values: arena.take_with(needs.values, |_| Value::Int(0)) }
    }
}
