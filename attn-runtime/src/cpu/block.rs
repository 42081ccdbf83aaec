//! Rows that go through their keys together.
//!
//! The rows of one KV head are its queries in order, each with all the query heads that share it, so that they share
//! every tile of K and V too.

use std::ops::Range;

use super::job::{Job, row_address};
use super::rows::Rows;
use crate::call::Operand;
use crate::indices::Sequence;

/// Some rows of one KV head of one sequence.
#[derive(Clone, Debug)]
pub struct Block {
    pub batch: usize,
    pub sequence: Sequence,
    pub kv_head: usize,
    pub rows: Range<usize>,
    /// The query heads that share a KV head.
    pub group: usize,
    /// In a sparse call, where the rows are one query's: the most keys that a list of this sequence names.
    pub listed: Option<usize>,
}

impl Block {
    /// All rows of a KV head, in a call that is not sparse.
    pub fn whole(job: &Job<'_>, batch: usize, kv_head: usize) -> Self {
        let (sequence, group) = (job.sequence(batch), job.problem.shape.group());
        Self { batch, sequence, kv_head, rows: 0..sequence.q_len * group, group, listed: None }
    }

    /// A row's query head and its index in the sequence.
    pub fn query(&self, row: usize) -> (usize, usize) {
        (self.kv_head * self.group + row % self.group, row / self.group)
    }

    /// A row's batch, head and row in the tensors.
    pub fn place(&self, row: usize) -> [usize; 3] {
        let (head, q_idx) = self.query(row);
        [self.batch, head, self.sequence.q_start + q_idx]
    }

    pub fn heads(&self) -> Range<usize> {
        self.kv_head * self.group..(self.kv_head + 1) * self.group
    }

    /// The queries that have a row here.
    pub fn queries(&self) -> Range<usize> {
        self.rows.start / self.group..self.rows.end.div_ceil(self.group)
    }

    /// The rows of the sequence that have the same keys to read as these.
    pub fn sharers(&self) -> usize {
        if self.listed.is_some() { self.group } else { self.sequence.q_len * self.group }
    }

    /// Parts of at most `height` rows, each with its rows as counted from this block's first.
    pub fn bands(&self, height: usize) -> impl Iterator<Item = (Range<usize>, Self)> {
        let Range { start, end } = self.rows;
        (start..end).step_by(height).map(move |first| {
            let rows = first..end.min(first + height);
            (rows.start - start..rows.end - start, Self { rows, ..*self })
        })
    }

    /// Makes `rows` these, which are at most a tile, in Q or a tensor like it.
    pub fn locate(&self, job: &Job<'_>, (tensor, columns): (&Operand, usize), rows: &mut Rows) {
        let (dtype, heads, [batch, mut head, mut row]) =
            (job.problem.shape.dtype, self.heads(), self.place(self.rows.start));
        let next = |_| {
            let address = row_address(tensor, dtype, batch, head, row);
            (head, row) = if head + 1 < heads.end { (head + 1, row) } else { (heads.start, row + 1) };
            address
        };
        rows.set(dtype, columns, self.rows.clone().map(next));
    }
}

/// `range`, cut at each multiple of `step`.
pub fn cut(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let pieces = if range.is_empty() { 0..0 } else { range.start / step..range.end.div_ceil(step) };
    pieces.map(move |piece| range.start.max(piece * step)..range.end.min((piece + 1) * step))
}

/// Bisects for the first number that fails `holds`. The one before the result, if it is in the range, was seen to hold.
pub fn partition_point(Range { mut start, mut end }: Range<usize>, mut holds: impl FnMut(usize) -> bool) -> usize {
    while start < end {
        let middle = start + (end - start) / 2;
        if holds(middle) { start = middle + 1 } else { end = middle }
    }
    start
}
