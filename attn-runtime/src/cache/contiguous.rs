//! A cache in which each sequence is one run of memory.

use attn_spec::DType;
use attn_spec::limits::MAX_LEN;

use super::layers::{CacheShape, Layers};
use super::lists::{List, Lists};
use super::progress::Progress;
use crate::error::{ensure, fail};
use crate::steps::{Compression, Destination, Steps, require_slots};
use crate::{Device, Inputs, Result, Tensor, View};

/// A cache of `[batch, capacity, kv_heads, dim]` for all the layers of a model, which grows a block at a time.
///
/// Growing moves its tensors and changes their shape, so it needs a new plan. A call that is refused changes nothing.
#[derive(Debug)]
pub struct ContiguousCache<D: Device> {
    layers: Layers<D>,
    lists: Lists<D>,
    sequences: Vec<Progress>,
    block: usize,
    capacity: usize,
    /// The tokens that the lists have room for.
    max_tokens: usize,
    /// Of the step that the lists describe, if they do.
    q_len: Option<usize>,
}

impl<D: Device> ContiguousCache<D> {
    /// `batch` empty sequences, which grow in blocks of 256 tokens.
    pub fn new(steps: &Steps<D>, shape: CacheShape, batch: usize) -> Result<Self> {
        Self::with_block(steps, shape, batch, 256)
    }

    /// As [`new`](Self::new), with another size of block. One that no sequence outgrows keeps the tensors in place.
    pub fn with_block(steps: &Steps<D>, shape: CacheShape, batch: usize, block: usize) -> Result<Self> {
        for (name, count) in [("batch", batch), ("block", block)] {
            ensure!((1..=MAX_LEN).contains(&count), "`{name}` is {count}, but it must be 1 to {MAX_LEN}");
        }
        if steps.device().appends_in_fractals() {
            fail!(Unsupported, "a contiguous cache can't have the NZ format; use a paged one");
        }
        let (layers, max_tokens) = (Layers::new(steps, shape, batch, block)?, batch);
        let (lists, sequences) = (Lists::new(steps.device(), max_tokens, batch, 0)?, vec![Progress::default(); batch]);
        Ok(Self { layers, lists, sequences, block, capacity: block, max_tokens, q_len: None })
    }

    /// The keys that each sequence has room for.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// A sequence's keys.
    pub fn len(&self, sequence: usize) -> Result<usize> {
        Ok(self.progress(sequence)?.len)
    }

    /// The position of a sequence's next token: its length, and the keys that compression dropped.
    pub fn position(&self, sequence: usize) -> Result<usize> {
        Ok(self.progress(sequence)?.position())
    }

    /// Sets a layer's FP8 scales, one or one for each head, before anything is stored. They start as 1.
    pub fn set_scales(&mut self, layer: usize, k: &[f32], v: &[f32]) -> Result<()> {
        ensure!(
            self.lens().iter().all(|&len| len == 0),
            "new scales would change the keys that the cache holds; truncate them first"
        );
        self.layers.set_scales(layer, [k, v])
    }

    /// Keeps a sequence's first `len` keys.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        let progress = self.progress(sequence)?.truncated(len)?;
        (self.sequences[sequence], self.q_len) = (progress, None);
        Ok(())
    }

    /// Starts a step: makes room for each sequence's number of new tokens.
    ///
    /// The step's `q_len` is the largest of them. A sequence with fewer is padded on the left, and the output of
    /// padding means nothing.
    pub fn extend(&mut self, tokens: &[usize]) -> Result<()> {
        self.layers.steps.require_no_capture("extend")?;
        let batch = self.sequences.len();
        ensure!(tokens.len() == batch, "`tokens` has {} numbers, but the cache has {batch} sequences", tokens.len());
        let after =
            self.sequences.iter().zip(tokens).map(|(before, &new)| before.extended(new)).collect::<Result<Vec<_>>>()?;
        let q_len = tokens.iter().copied().max().unwrap_or(0);
        let capacity = after.iter().map(|after| after.len.next_multiple_of(self.block)).fold(self.capacity, usize::max);
        self.resize(capacity)?;
        if batch * q_len > self.max_tokens {
            self.lists = Lists::new(self.layers.steps.device(), batch * q_len, batch, 0)?;
            self.max_tokens = batch * q_len;
        }
        let (mut slots, mut positions) = (Vec::new(), Vec::new());
        for (sequence, (after, &new)) in after.iter().zip(tokens).enumerate() {
            let last =
                |end: usize, padding| std::iter::repeat_n(padding, q_len - new).chain((end - new) as i32..end as i32);
            slots.extend(last(sequence * capacity + after.len, -1));
            positions.extend(last(after.position(), 0));
        }
        self.lists.set(List::Slots, &slots, -1);
        self.lists.set(List::Positions, &positions, 0);
        self.lists.set(List::KvLens, &after.iter().map(|after| after.len as i32).collect::<Vec<_>>(), 0);
        self.lists.send(0)?;
        (self.sequences, self.q_len) = (after, Some(q_len));
        Ok(())
    }

    /// Where a layer's `batch * q_len` new keys and values go, and their positions for RoPE.
    pub fn destination(&mut self, layer: usize) -> Result<(Destination<'_, D>, View<'_, D, i32>)> {
        let tokens = self.sequences.len() * self.q_len()?;
        let [slots, positions] = self.lists.tokens(tokens, [tokens; 2])?;
        Ok((self.layers.destination(layer, slots)?, positions))
    }

    /// Attention over a layer, in the layout BSND. `q` is `[batch, q_len, q_heads, dim]`.
    pub fn inputs<'a, T>(&'a self, layer: usize, q: View<'a, D, T>) -> Result<Inputs<'a, D>> {
        let (batch, q_len, shape) = (self.sequences.len(), self.q_len()?, q.shape());
        ensure!(
            shape.starts_with(&[batch, q_len]),
            "`q` has shape {shape:?}, but it must be [{batch}, {q_len}, q_heads, dim]"
        );
        Ok(self.layers.inputs(layer, q.untyped())?.kv_lens(self.lists.view(List::KvLens, &[batch])?))
    }

    /// A sequence's keys and values in a layer, as new tensors of `[len, kv_heads, dim]` in f32, f16 or bf16.
    pub fn restore(&self, layer: usize, sequence: usize, dtype: DType) -> Result<[Tensor<D>; 2]> {
        self.layers.restore(layer, &[sequence as i32], self.len(sequence)?, dtype)
    }

    /// Drops the keys that matter least, and gives their memory back. Positions go on as they were.
    ///
    /// `mass` has each layer's [key mass](crate::Options::key_mass): `[batch, kv_heads, keys]`.
    pub fn compress(&mut self, compression: Compression, mass: &[View<'_, D, f32>]) -> Result<()> {
        self.layers.steps.require_no_capture("compress")?;
        let kept = self.layers.select(compression, mass, &self.lens())?;
        self.resize(self.capacity)?;
        self.layers.compact(&kept, None)?;
        self.sequences.iter_mut().for_each(|progress| *progress = progress.compressed(compression));
        self.resize(self.capacity.min(compression.keep.next_multiple_of(self.block)))
    }

    fn resize(&mut self, capacity: usize) -> Result<()> {
        require_slots(self.sequences.len(), capacity)?;
        self.q_len = None;
        self.layers.resize_pages(capacity).map(|()| self.capacity = capacity)
    }

    fn progress(&self, sequence: usize) -> Result<Progress> {
        let batch = self.sequences.len();
        ensure!(sequence < batch, "`sequence` is {sequence}, but the cache has {batch}, numbered from 0");
        Ok(self.sequences[sequence])
    }

    fn lens(&self) -> Vec<i32> {
        self.sequences.iter().map(|progress| progress.len as i32).collect()
    }

    fn q_len(&self) -> Result<usize> {
        let Some(q_len) = self.q_len else {
            fail!(Invalid, "the cache has no step, or has been shortened since it began; call `extend`")
        };
        Ok(q_len)
    }
}
