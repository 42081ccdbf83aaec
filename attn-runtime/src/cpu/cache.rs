//! Where one KV head of one sequence has its keys and values.

use std::ops::Range;

use attn_spec::DType;

use super::job::{Job, read, row_address};
use super::loops::KEYS_AHEAD;
use super::rows::{Rows, fill_evenly};
use crate::call::Operand;
use crate::indices::Sequence;
use crate::shape::Shape;

/// The rows of K and V that belong to one KV head of one sequence, strided or in pages.
#[derive(Clone)]
pub struct Cache<'a> {
    job: &'a Job<'a>,
    batch: usize,
    kv_head: usize,
    kv_start: usize,
    /// The sequence's pages, and their size.
    pages: Option<(&'a [i32], usize)>,
    /// The only keys that may be read.
    pub live: Range<usize>,
    /// What stored keys and stored values are multiplied by.
    pub scales: [f32; 2],
}

impl<'a> Cache<'a> {
    pub fn new(job: &'a Job<'a>, batch: usize, sequence: &Sequence, kv_head: usize) -> Self {
        let shape = &job.problem.shape;
        assert!(kv_head < shape.kv_heads);
        // SAFETY: a scale has one element for each KV head, or a stride of 0.
        let scale = |scale: Operand| unsafe { read(DType::F32, scale.address, kv_head * scale.head) };
        Self {
            job,
            batch,
            kv_head,
            kv_start: sequence.kv_start,
            pages: job.indices.pages(batch).zip(shape.paging.map(|paging| paging.size)),
            live: sequence.live_keys(job.problem),
            scales: job.call.kv_scales.map_or([1.0; 2], |scales| scales.map(scale)),
        }
    }

    /// The address of a live key's row in K, V or the like.
    pub fn row(&self, tensor: &Operand, key: usize) -> usize {
        let (outer, row) = match self.pages {
            Some((pages, size)) => (pages[key / size] as usize, key % size),
            None => (self.batch, self.kv_start + key),
        };
        row_address(tensor, self.job.problem.shape.kv_dtype, outer, self.kv_head, row)
    }

    /// The parts of a key, which are two if a latent cache keeps its further channels apart, and their lengths.
    pub fn key_parts(&self) -> [(&'a Operand, usize); 2] {
        let Job { call, problem, .. } = self.job;
        let (k, tail, Shape { qk_dim, v_dim, kv_dtype, .. }) = (&call.k, &call.k_tail, problem.shape);
        let follows = tail.address == k.address + v_dim * kv_dtype.size()
            && [tail.batch, tail.head, tail.row] == [k.batch, k.head, k.row];
        let head = if problem.key.storage.latent && !follows { v_dim } else { qk_dim };
        [(k, head), (tail, qk_dim - head)]
    }

    /// Makes `rows` those of some keys, of which at least one is live. The first live key stands in for earlier ones.
    pub fn locate(&self, (tensor, columns): (&Operand, usize), keys: &Range<usize>, rows: &mut Rows) {
        let dtype = self.job.problem.shape.kv_dtype;
        let (first, end) = (keys.start.max(self.live.start), self.live.end.min(keys.end + KEYS_AHEAD));
        (rows.count, rows.dtype, rows.columns) = (keys.len(), dtype, columns);
        let (dead, mut left) = rows.addresses[..end - keys.start].split_at_mut(first - keys.start);
        let step = tensor.row * dtype.size();
        dead.fill(self.row(tensor, first));
        let Some((pages, size)) = self.pages else { return fill_evenly(left, self.row(tensor, first), step) };
        let (mut page, mut row) = (first / size, first % size);
        while !left.is_empty() {
            let (run, rest) = left.split_at_mut((size - row).min(left.len()));
            fill_evenly(run, row_address(tensor, dtype, pages[page] as usize, self.kv_head, row), step);
            (left, page, row) = (rest, page + 1, 0);
        }
    }

    /// As [`locate`](Self::locate), for the live keys at these positions.
    pub fn locate_listed(&self, (tensor, columns): (&Operand, usize), positions: &[i32], rows: &mut Rows) {
        let addresses = positions.iter().map(|&key| self.row(tensor, key as usize));
        rows.set(self.job.problem.shape.kv_dtype, columns, addresses);
    }

    /// The channels of a key, as stored.
    pub fn key(&self, key: usize) -> impl Iterator<Item = f32> + use<> {
        let [head, tail] = self.key_parts().map(|(tensor, columns)| self.channels(tensor, key, columns));
        head.chain(tail)
    }

    /// The channels of a key's value, as stored.
    pub fn value(&self, key: usize) -> impl Iterator<Item = f32> + use<> {
        self.channels(&self.job.call.v, key, self.job.problem.shape.v_dim)
    }

    fn channels(&self, tensor: &Operand, key: usize, count: usize) -> impl Iterator<Item = f32> + use<> {
        assert!(self.live.contains(&key));
        let (dtype, row) = (self.job.problem.shape.kv_dtype, self.row(tensor, key));
        // SAFETY: a live key's page was checked, and each caller gives its tensor's own channels.
        (0..count).map(move |at| unsafe { read(dtype, row, at) })
    }
}
