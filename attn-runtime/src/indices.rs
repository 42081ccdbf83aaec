//! Offsets, lengths, page tables and sparse indices, checked on the host.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::with_exposed_provenance;

use attn_spec::Arg;

use crate::call::Operand;
use crate::device::Uses;
use crate::error::{ensure, fail};
use crate::fp8::check_scales;
use crate::geometry::Geometry;
use crate::plan::Problem;
use crate::shape::Shape;
use crate::{Device, Inputs, Result, View};

/// Where a call's arrays of `i32`s are. They have the sizes that its shape needs, and dense rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct IndexArrays {
    pub q_offsets: Option<usize>,
    pub kv_offsets: Option<usize>,
    pub kv_lens: Option<usize>,
    /// Only `batch` is a stride.
    pub page_table: Option<Operand>,
    /// A list for each key head and each row of Q.
    pub indices: Option<Operand>,
}

impl IndexArrays {
    /// In the order of the fields.
    pub(crate) fn views<'b, 'a, D>(inputs: &'b Inputs<'a, D>) -> [Option<&'b View<'a, D>>; 5] {
        [&inputs.q_offsets, &inputs.kv_offsets, &inputs.kv_lens, &inputs.page_table, &inputs.indices]
            .map(Option::as_ref)
    }

    pub(crate) fn of(
        shape: &Shape,
        [q_offsets, kv_offsets, kv_lens, page_table, indices]: [Option<Geometry>; 5],
    ) -> Self {
        let [q_offsets, kv_offsets, kv_lens] =
            [q_offsets, kv_offsets, kv_lens].map(|list| list.map(|list| list.address));
        let page_table = page_table.map(|table| Operand::of(&table, [Some(0), None, None]));
        Self { q_offsets, kv_offsets, kv_lens, page_table, indices: indices.map(|lists| shape.indices_operand(&lists)) }
    }
}

/// Index arrays in host memory whose contents have been checked. Every [`sequence`](Self::sequence) is inside the
/// tensors, no two share a query, and every page and index in use is in range.
#[derive(Clone, Copy, Debug)]
pub struct Indices<'a> {
    problem: &'a Problem,
    arrays: IndexArrays,
    borrow: PhantomData<&'a [i32]>,
}

/// The rows of one sequence, counted from the start of its batch entry (or, for TND, of the tensor).
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    pub q_start: usize,
    pub q_len: usize,
    /// 0 with pages.
    pub kv_start: usize,
    pub kv_len: usize,
}

impl Sequence {
    /// The keys that the window lets some query see. Pages wholly before them may be gone, so none is to be read.
    pub fn live_keys(&self, problem: &Problem) -> Range<usize> {
        let first = i64::from(problem.align.first(self.q_len as i32, self.kv_len as i32));
        let start = problem.window_left.map_or(0, |reach| usize::try_from(first).unwrap_or(0).saturating_sub(reach));
        if self.q_len == 0 { 0..0 } else { start.min(self.kv_len)..self.kv_len }
    }
}

impl<'a> Indices<'a> {
    /// Names the first bad element, if there is one.
    ///
    /// # Safety
    /// The arrays must be bound to `problem`, lie in host memory, and be borrowed for `'a`.
    pub unsafe fn check(problem: &'a Problem, arrays: IndexArrays, args: &[Arg]) -> Result<Self> {
        let (indices, shape) = (Self { problem, arrays, borrow: PhantomData }, &problem.shape);
        let offsets =
            [("q_offsets", arrays.q_offsets, "q", shape.q_len), ("kv_offsets", arrays.kv_offsets, "k", shape.kv_len)];
        for (name, address, tensor, tokens) in offsets {
            address
                .iter()
                .try_for_each(|&at| check_offsets(name, indices.list(at, shape.batch + 1), tensor, tokens))?;
        }
        let (mut most_queries, mut most_keys) = (0, 0);
        for batch in 0..shape.batch {
            indices.check_length(batch)?;
            let sequence = indices.sequence(batch);
            indices.check_pages(batch, &sequence)?;
            indices.check_lists(batch, &sequence)?;
            (most_queries, most_keys) = (sequence.q_len.max(most_queries), sequence.kv_len.max(most_keys));
        }
        if shape.hides_kv_len() {
            problem.require_extents(args, if shape.is_ragged() { most_queries } else { shape.q_len }, most_keys)?;
        }
        Ok(indices)
    }

    pub fn sequence(&self, batch: usize) -> Sequence {
        let (shape, arrays) = (&self.problem.shape, &self.arrays);
        let (q_start, q_len) = self.rows(arrays.q_offsets, batch, shape.q_len);
        let (kv_start, room) = self.rows(arrays.kv_offsets, batch, shape.kv_len);
        let kv_len = arrays.kv_lens.map_or(room, |lens| self.list(lens, shape.batch)[batch] as usize);
        Sequence { q_start, q_len, kv_start, kv_len }
    }

    /// The rows of Q that follow a ragged batch's last sequence.
    pub fn unused_queries(&self) -> Range<usize> {
        let Shape { batch, q_len, .. } = self.problem.shape;
        self.arrays.q_offsets.map_or(q_len, |offsets| self.list(offsets, batch + 1)[batch] as usize)..q_len
    }

    /// A sequence's row of the page table. Only the entries for its [live keys](Sequence::live_keys) are checked.
    pub fn pages(&self, batch: usize) -> Option<&'a [i32]> {
        let shape = &self.problem.shape;
        let (table, paging) = self.arrays.page_table.zip(shape.paging)?;
        assert!(batch < shape.batch);
        Some(self.list(table.address + 4 * batch * table.batch, shape.kv_len / paging.size))
    }

    /// The indices of a row of Q. Each is -1, or a block whose first key is one of the sequence's.
    pub fn selected(&self, batch: usize, kv_head: usize, row: usize) -> Option<&'a [i32]> {
        let shape = &self.problem.shape;
        let (lists, top_k) = self.arrays.indices.zip(shape.top_k)?;
        assert!(batch < shape.batch && kv_head < shape.kv_heads && row < shape.q_len);
        Some(self.list(lists.address + 4 * (batch * lists.batch + kv_head * lists.head + row * lists.row), top_k))
    }

    fn list(&self, address: usize, len: usize) -> &'a [i32] {
        // SAFETY: every caller names a row of one of the arrays, which `check` was promised are readable for `'a`.
        if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(with_exposed_provenance(address), len) } }
    }

    fn rows(&self, offsets: Option<usize>, batch: usize, all: usize) -> (usize, usize) {
        let Some(offsets) = offsets.map(|at| self.list(at, self.problem.shape.batch + 1)) else { return (0, all) };
        (offsets[batch] as usize, (offsets[batch + 1] - offsets[batch]) as usize)
    }

    fn check_length(&self, batch: usize) -> Result<()> {
        let shape = &self.problem.shape;
        let Some(len) = self.arrays.kv_lens.map(|lens| self.list(lens, shape.batch)[batch]) else { return Ok(()) };
        let (_, keys) = self.rows(self.arrays.kv_offsets, batch, shape.kv_len);
        let room = if shape.paging.is_some() { "its row of `page_table` has room for" } else { "the sequence has" };
        ensure!(
            usize::try_from(len).is_ok_and(|len| len <= keys),
            "kv_lens[{batch}] is {len}, but it must be 0 to {keys}, the keys that {room}"
        );
        Ok(())
    }

    fn check_pages(&self, batch: usize, sequence: &Sequence) -> Result<()> {
        let Some((table, paging)) = self.pages(batch).zip(self.problem.shape.paging) else { return Ok(()) };
        let (keys, pages) = (sequence.live_keys(self.problem), paging.pages);
        let used = if keys.is_empty() { 0..0 } else { keys.start / paging.size..keys.end.div_ceil(paging.size) };
        for (at, page) in used.map(|at| (at, table[at])) {
            let exists = usize::try_from(page).is_ok_and(|page| page < pages);
            ensure!(exists, "page_table[{batch}, {at}] is {page}, but the cache has {pages} pages, numbered from 0");
        }
        Ok(())
    }

    fn check_lists(&self, batch: usize, sequence: &Sequence) -> Result<()> {
        let (Some(lists), shape) = (self.arrays.indices, &self.problem.shape) else { return Ok(()) };
        let (heads, count) =
            (if lists.head == 0 { 1 } else { shape.kv_heads }, sequence.kv_len.div_ceil(self.problem.index_block));
        for (row, head) in
            (sequence.q_start..).take(sequence.q_len).flat_map(|row| (0..heads).map(move |head| (row, head)))
        {
            let list = self.selected(batch, head, row).unwrap_or_default();
            let Some(at) = list.iter().position(|index| !(-1..count as i32).contains(index)) else { continue };
            let place = [(!shape.is_ragged()).then_some(batch), Some(row), (heads > 1).then_some(head), Some(at)];
            let place: Vec<usize> = place.into_iter().flatten().collect();
            let (index, unit) = (list[at], if self.problem.index_block > 1 { "blocks" } else { "keys" });
            fail!(Invalid, "indices{place:?} is {index}, but its sequence has {count} {unit}; use -1 for none");
        }
        Ok(())
    }
}

/// Copies a call's index arrays and scales to the host, waiting for the device, and checks them there.
pub fn download_and_check<D: Device>(device: &D, problem: &Problem, inputs: &Inputs<'_, D>) -> Result<()> {
    problem.require_same(inputs)?;
    let args = problem.bind_args(inputs, &mut Uses::default())?;
    for (name, View { geometry, owner, .. }) in
        ["k_scale", "v_scale"].into_iter().zip(inputs.kv_scales.iter().flatten())
    {
        let mut scales = vec![0f32; geometry.span()];
        // SAFETY: a view's whole span is allocated, and `Inputs` takes only `f32`s for these.
        unsafe { device.download(geometry.address, *owner, bytemuck::cast_slice_mut(&mut scales))? };
        check_scales(name, scales.into_iter().step_by(geometry.step(0).max(1)))?;
    }
    let (mut copies, mut on_host) = (Vec::new(), [None; 5]);
    for (view, geometry) in IndexArrays::views(inputs).into_iter().zip(&mut on_host) {
        let Some(view) = view else { continue };
        let mut values = vec![0i32; view.geometry.span()];
        // SAFETY: a view's whole span is allocated, and `Inputs` takes only `i32`s for these.
        unsafe { device.download(view.geometry.address, view.owner, bytemuck::cast_slice_mut(&mut values))? };
        geometry.insert(view.geometry).address = values.as_ptr().expose_provenance();
        copies.push(values);
    }
    // SAFETY: `require_same` checked the arrays' sizes, and their copies outlive the result.
    unsafe { Indices::check(problem, IndexArrays::of(&problem.shape, on_host), &args) }.map(drop)
}

fn check_offsets(name: &str, offsets: &[i32], tensor: &str, tokens: usize) -> Result<()> {
    ensure!(offsets[0] == 0, "{name}[0] is {}, but offsets start at 0", offsets[0]);
    for (at, pair) in offsets.windows(2).enumerate() {
        let (at, before, offset) = (at + 1, pair[0], pair[1]);
        ensure!(
            offset >= before,
            "{name}[{at}] is {offset}, after {before}; offsets are running totals and can't fall"
        );
        ensure!(offset as usize <= tokens, "{name}[{at}] is {offset}, but `{tensor}` has only {tokens} tokens");
    }
    Ok(())
}
