//! A paged cache with its memory.

use attn_spec::DType;
use attn_spec::limits::MAX_LEN;

use super::layers::{CacheShape, Layers};
use super::lists::{List, Lists};
use super::{PageAllocator, SequenceId};
use crate::error::{ensure, fail};
use crate::steps::{Compression, Destination, Steps};
use crate::{Device, Inputs, Result, Tensor, View};

/// How much a [`PagedCache`] holds, and how large its batches get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Capacity {
    pages: usize,
    page_size: usize,
    max_len: Option<usize>,
    max_batch: usize,
    max_tokens: usize,
}

impl Capacity {
    /// Room for `pages * page_size` tokens in all.
    pub fn new(pages: usize, page_size: usize) -> Self {
        Self { pages, page_size, max_len: None, max_batch: 64, max_tokens: 8192 }
    }

    /// The most keys in a sequence, which sets the page table's width. The default is the whole cache.
    pub fn max_len(self, keys: usize) -> Self {
        Self { max_len: Some(keys), ..self }
    }

    /// The most sequences in a batch. The default is 64.
    pub fn max_batch(self, sequences: usize) -> Self {
        Self { max_batch: sequences, ..self }
    }

    /// The most new tokens in a batch. The default is 8192.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: tokens, ..self }
    }

    fn longest(&self) -> usize {
        self.max_len.unwrap_or(MAX_LEN).min(self.pages * self.page_size)
    }

    fn max_pages(&self) -> usize {
        self.longest().div_ceil(self.page_size)
    }
}

/// A paged cache for all the layers of a model. Its tensors and tables never move, so a captured graph stays valid.
///
/// A call that is refused changes nothing.
#[derive(Debug)]
pub struct PagedCache<D: Device> {
    allocator: PageAllocator,
    layers: Layers<D>,
    lists: Lists<D>,
    capacity: Capacity,
    /// None once one of its sequences has lost keys, since the tables then name pages that it may not have.
    batch: Option<Batch>,
}

/// What the lists on the device describe.
#[derive(Debug)]
struct Batch {
    sequences: Vec<SequenceId>,
    rows: usize,
    tokens: usize,
}

impl<D: Device> PagedCache<D> {
    /// Allocates all of its memory, on the device of `steps`.
    pub fn new(steps: &Steps<D>, shape: CacheShape, capacity: Capacity) -> Result<Self> {
        let Capacity { pages, page_size, max_len, max_batch, max_tokens } = capacity;
        let counts =
            [("pages", pages), ("max_len", max_len.unwrap_or(1)), ("max_batch", max_batch), ("max_tokens", max_tokens)];
        for (name, count) in counts {
            ensure!((1..=MAX_LEN).contains(&count), "`{name}` is {count}, but it must be 1 to {MAX_LEN}");
        }
        let layers = Layers::new(steps, shape, pages, page_size)?;
        let lists = Lists::new(steps.device(), max_tokens, max_batch, capacity.max_pages())?;
        Ok(Self { allocator: PageAllocator::new(pages, page_size)?, layers, lists, capacity, batch: None })
    }

    /// The sequences' lengths and pages, and the room that is left.
    pub fn allocator(&self) -> &PageAllocator {
        &self.allocator
    }

    /// Sets a layer's FP8 scales, one or one for each head, before anything is stored. They start as 1.
    pub fn set_scales(&mut self, layer: usize, k: &[f32], v: &[f32]) -> Result<()> {
        ensure!(
            self.allocator.free_pages() == self.capacity.pages,
            "new scales would change the keys that the cache holds; free them first"
        );
        self.layers.set_scales(layer, [k, v])
    }

    /// Starts an empty sequence.
    pub fn create(&mut self) -> SequenceId {
        self.allocator.create()
    }

    /// Starts a sequence that shares the first `len` keys of another, which must have been appended in every layer.
    pub fn fork(&mut self, parent: SequenceId, len: usize) -> Result<SequenceId> {
        self.allocator.fork(parent, len)
    }

    /// Keeps a sequence's first `len` keys, as after a rejected draft.
    pub fn truncate(&mut self, id: SequenceId, len: usize) -> Result<()> {
        self.allocator.truncate(id, len).map(|()| self.end_batch_of(id))
    }

    /// Ends a sequence.
    pub fn free(&mut self, id: SequenceId) -> Result<()> {
        self.allocator.free(id).map(|()| self.end_batch_of(id))
    }

    /// Starts a step: makes room for each sequence's number of new tokens, and sends the tables to the device.
    pub fn extend(&mut self, batch: &[(SequenceId, usize)]) -> Result<()> {
        self.extend_padded(batch, batch.len())
    }

    /// As [`extend`](Self::extend), with empty sequences up to `rows`, so that one plan or graph serves many batches.
    pub fn extend_padded(&mut self, batch: &[(SequenceId, usize)], rows: usize) -> Result<()> {
        self.layers.steps.require_no_capture("extend")?;
        self.require_room(batch, rows)?;
        let (extension, width) = (self.allocator.extend(batch)?, self.capacity.max_pages());
        let tokens = extension.slots.len();
        self.batch = None;
        self.layers.copy_pages(&extension.copies)?;
        self.lists.set(List::Slots, &extension.slots, -1);
        self.lists.set(List::Positions, &extension.positions, 0);
        self.lists.set(List::QOffsets, &extension.q_offsets, tokens as i32);
        self.lists.set(List::KvLens, &extension.kv_lens, 0);
        let mut entries = 0;
        for (row, &(id, _)) in batch.iter().enumerate() {
            let pages = self.allocator.pages(id)?;
            entries = row * width + pages.len();
            self.lists.host(List::PageTable)[row * width..entries].copy_from_slice(pages);
        }
        self.lists.send(entries)?;
        self.batch = Some(Batch { sequences: batch.iter().map(|&(id, _)| id).collect(), rows, tokens });
        Ok(())
    }

    /// Where a layer's new keys and values go, and their positions for RoPE. Tokens past the batch's are padding.
    pub fn destination(&mut self, layer: usize, tokens: usize) -> Result<(Destination<'_, D>, View<'_, D, i32>)> {
        let [slots, positions] = self.lists.tokens(tokens, [self.batch()?.tokens, self.capacity.max_tokens])?;
        Ok((self.layers.destination(layer, slots)?, positions))
    }

    /// Attention over a layer, in the layout TND. `q` is `[tokens, q_heads, dim]`.
    pub fn inputs<'a, T>(&'a self, layer: usize, q: View<'a, D, T>) -> Result<Inputs<'a, D>> {
        let &Batch { rows, tokens, .. } = self.batch()?;
        ensure!(
            matches!(*q.shape(), [given, _, _] if given >= tokens),
            "`q` has shape {:?}, but it must be [at least {tokens}, q_heads, dim]",
            q.shape()
        );
        let table = self.lists.view(List::PageTable, &[rows, self.capacity.max_pages()])?;
        let (offsets, lens) = (self.lists.view(List::QOffsets, &[rows + 1])?, self.lists.view(List::KvLens, &[rows])?);
        Ok(self.layers.inputs(layer, q.untyped())?.page_table(table).q_offsets(offsets).kv_lens(lens))
    }

    /// A sequence's keys and values in a layer, as new tensors of `[len, kv_heads, dim]` in f32, f16 or bf16.
    pub fn restore(&self, layer: usize, id: SequenceId, dtype: DType) -> Result<[Tensor<D>; 2]> {
        self.layers.restore(layer, self.allocator.pages(id)?, self.allocator.len(id)?, dtype)
    }

    /// Drops the keys of a sequence that matter least, and frees their pages. Its positions go on as they were.
    ///
    /// `mass` has each layer's [key mass](crate::Options::key_mass) for this sequence: `[1, kv_heads, keys]`.
    pub fn compress(&mut self, id: SequenceId, compression: Compression, mass: &[View<'_, D, f32>]) -> Result<()> {
        self.layers.steps.require_no_capture("compress")?;
        let len = self.allocator.len(id)?;
        let kept = self.layers.select(compression, mass, &[len as i32])?;
        if len <= compression.keep {
            return Ok(());
        }
        let copies = self.allocator.unshare(id, compression.keep)?;
        self.end_batch_of(id);
        self.layers.copy_pages(&copies)?;
        let pages = self.allocator.pages(id)?;
        let table = Tensor::from_slice(self.layers.steps.device(), pages, &[1, pages.len()])?;
        self.layers.compact(&kept, Some(table.view()))?;
        self.allocator.compressed(id, compression)
    }

    fn batch(&self) -> Result<&Batch> {
        let Some(batch) = &self.batch else {
            fail!(
                Invalid,
                "the cache has no batch, or one of its sequences has been shortened or freed; call `extend`"
            );
        };
        Ok(batch)
    }

    fn end_batch_of(&mut self, id: SequenceId) {
        self.batch.take_if(|batch| batch.sequences.contains(&id));
    }

    fn require_room(&self, batch: &[(SequenceId, usize)], rows: usize) -> Result<()> {
        let (Capacity { max_batch, max_tokens, .. }, longest) = (self.capacity, self.capacity.longest());
        ensure!(batch.len() <= rows, "the batch has {} sequences, but `rows` is only {rows}", batch.len());
        ensure!(rows <= max_batch, "the batch has {rows} sequences, but the cache's `max_batch` is {max_batch}");
        let tokens = batch.iter().fold(0, |sum: usize, &(_, tokens)| sum.saturating_add(tokens));
        ensure!(
            tokens <= max_tokens,
            "the batch has {tokens} new tokens, but the cache's `max_tokens` is {max_tokens}"
        );
        for (at, &(id, tokens)) in batch.iter().enumerate() {
            let len = self.allocator.len(id)? + tokens;
            ensure!(
                len <= longest,
                "the cache is full: batch[{at}] would have {len} keys, but a sequence has room for {longest}"
            );
        }
        Ok(())
    }
}
