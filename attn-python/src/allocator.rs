//! The bookkeeping of the caches in `attnsmith.cache`, whose memory is torch's.

use attnsmith::cache::{self, Extension};
use attnsmith::steps::Compression;
use pyo3::prelude::*;

use crate::error::raise;

/// Names a sequence of a cache.
#[pyclass(frozen, eq, hash, from_py_object, module = "attnsmith.cache")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SequenceId(cache::SequenceId);

#[pymethods]
impl SequenceId {
    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// Pages to copy, as `(from, to)`.
type Copies = Vec<(usize, usize)>;

/// The library's allocator, with the same methods.
#[pyclass]
pub struct PageAllocator(cache::PageAllocator);

fn unwrapped(batch: Vec<(SequenceId, usize)>) -> Vec<(cache::SequenceId, usize)> {
    batch.into_iter().map(|(id, tokens)| (id.0, tokens)).collect()
}

#[pymethods]
impl PageAllocator {
    #[new]
    fn new(pages: usize, page_size: usize) -> PyResult<Self> {
        cache::PageAllocator::new(pages, page_size).map(Self).map_err(raise)
    }

    fn free_pages(&self) -> usize {
        self.0.free_pages()
    }

    fn len(&self, id: SequenceId) -> PyResult<usize> {
        self.0.len(id.0).map_err(raise)
    }

    fn position(&self, id: SequenceId) -> PyResult<usize> {
        self.0.position(id.0).map_err(raise)
    }

    fn pages(&self, id: SequenceId) -> PyResult<&[i32]> {
        self.0.pages(id.0).map_err(raise)
    }

    fn create(&mut self) -> SequenceId {
        SequenceId(self.0.create())
    }

    fn fork(&mut self, parent: SequenceId, len: usize) -> PyResult<SequenceId> {
        self.0.fork(parent.0, len).map(SequenceId).map_err(raise)
    }

    fn truncate(&mut self, id: SequenceId, len: usize) -> PyResult<()> {
        self.0.truncate(id.0, len).map_err(raise)
    }

    fn free(&mut self, id: SequenceId) -> PyResult<()> {
        self.0.free(id.0).map_err(raise)
    }

    fn pages_needed(&self, batch: Vec<(SequenceId, usize)>) -> PyResult<usize> {
        self.0.pages_needed(&unwrapped(batch)).map_err(raise)
    }

    /// The copies, and then the slots, the positions, the queries' offsets and the lengths.
    fn extend(&mut self, batch: Vec<(SequenceId, usize)>) -> PyResult<(Copies, [Vec<i32>; 4])> {
        let Extension { copies, slots, positions, q_offsets, kv_lens, .. } =
            self.0.extend(&unwrapped(batch)).map_err(raise)?;
        Ok((copies, [slots, positions, q_offsets, kv_lens]))
    }

    fn unshare(&mut self, id: SequenceId, len: usize) -> PyResult<Copies> {
        self.0.unshare(id.0, len).map_err(raise)
    }

    fn compressed(&mut self, id: SequenceId, keep: usize, recent: usize) -> PyResult<()> {
        self.0.compressed(id.0, Compression::new(keep, recent)).map_err(raise)
    }
}
