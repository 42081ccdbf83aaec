//! Where one KV head of one sequence has its keys and values.

use std::ops::Range;

use attn_spec::DType;

use super::job::{Job, read, row_address};
use crate::call::Operand;
use crate::indices::Sequence;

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

    /// The channels of a key, as stored.
    pub fn key(&self, key: usize) -> impl Iterator<Item = f32> + use<> {
        let Job { call, problem, .. } = self.job;
        let head = if problem.key.storage.latent { problem.shape.v_dim } else { problem.shape.qk_dim };
        self.channels(&call.k, key, head).chain(self.channels(&call.k_tail, key, problem.shape.qk_dim - head))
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
