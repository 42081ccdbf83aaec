//! Which pages each sequence has.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::progress::Progress;
use crate::Result;
use crate::error::{ensure, fail};
use crate::steps::{Compression, require_slots};

/// Names a sequence. No two are the same, so one that was freed, or is another cache's, is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

/// What [`PageAllocator::extend`] decided, for the batch in the order in which it was given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extension {
    /// Pages to copy, as `(from, to)`, before the new tokens are written.
    pub copies: Vec<(usize, usize)>,
    /// `[tokens]`: where each new token goes.
    pub slots: Vec<i32>,
    /// `[tokens]`: for RoPE. They count the keys that compression dropped.
    pub positions: Vec<i32>,
    /// `[batch + 1]`: where each sequence's new tokens start, and where the last ends.
    pub q_offsets: Vec<i32>,
    /// `[batch]`: the lengths with the new tokens.
    pub kv_lens: Vec<i32>,
}

/// The bookkeeping of a paged cache, without its memory. A call that fails changes nothing.
///
/// ```
/// use attnsmith::cache::PageAllocator;
///
/// let mut allocator = PageAllocator::new(4, 16)?;
/// let prompt = allocator.create();
/// allocator.extend(&[(prompt, 20)])?;
/// let branch = allocator.fork(prompt, 20)?;
/// let step = allocator.extend(&[(branch, 1)])?; // Its last page is shared, and so is copied first.
/// assert_eq!((step.copies.len(), step.positions, allocator.free_pages()), (1, vec![20], 1));
/// # Ok::<(), attnsmith::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageAllocator {
    page_size: usize,
    /// For each page, the sequences that have it.
    users: Vec<usize>,
    free: Vec<i32>,
    sequences: HashMap<SequenceId, Sequence>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Sequence {
    progress: Progress,
    pages: Vec<i32>,
}

impl PageAllocator {
    /// All pages are free.
    pub fn new(pages: usize, page_size: usize) -> Result<Self> {
        require_slots(pages, page_size)?;
        Ok(Self {
            page_size,
            users: vec![0; pages],
            free: (0..pages as i32).rev().collect(),
            sequences: HashMap::new(),
        })
    }

    /// The pages that no sequence has.
    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// A sequence's keys.
    pub fn len(&self, id: SequenceId) -> Result<usize> {
        Ok(self.sequence(id)?.progress.len)
    }

    /// The position of a sequence's next token: its length, and the keys that compression dropped.
    pub fn position(&self, id: SequenceId) -> Result<usize> {
        Ok(self.sequence(id)?.progress.position())
    }

    /// A sequence's row of a page table.
    pub fn pages(&self, id: SequenceId) -> Result<&[i32]> {
        Ok(&self.sequence(id)?.pages)
    }

    /// Starts an empty sequence.
    pub fn create(&mut self) -> SequenceId {
        self.insert(Sequence::default())
    }

    /// Starts a sequence that shares the first `len` keys of another. A shared page is copied when either adds to it.
    pub fn fork(&mut self, parent: SequenceId, len: usize) -> Result<SequenceId> {
        let parent = self.sequence(parent)?;
        let progress = parent.progress.truncated(len)?;
        let pages = parent.pages[..len.div_ceil(self.page_size)].to_vec();
        pages.iter().for_each(|&page| self.users[page as usize] += 1);
        Ok(self.insert(Sequence { progress, pages }))
    }

    /// Keeps a sequence's first `len` keys, as after a rejected draft.
    pub fn truncate(&mut self, id: SequenceId, len: usize) -> Result<()> {
        self.shorten(id, self.sequence(id)?.progress.truncated(len)?);
        Ok(())
    }

    /// Ends a sequence.
    pub fn free(&mut self, id: SequenceId) -> Result<()> {
        self.truncate(id, 0)?;
        self.sequences.remove(&id);
        Ok(())
    }

    /// The free pages that [`extend`](Self::extend) would take, so that a scheduler can ask first.
    pub fn pages_needed(&self, batch: &[(SequenceId, usize)]) -> Result<usize> {
        let (mut seen, mut copied, mut needed) = (HashSet::new(), HashMap::new(), 0);
        for (at, &(id, tokens)) in batch.iter().enumerate() {
            ensure!(seen.insert(id), "batch[{at}] names a sequence for the second time");
            let Sequence { progress, pages } = self.sequence(id)?;
            needed += progress.extended(tokens)?.len.div_ceil(self.page_size) - pages.len();
            if tokens > 0 && progress.len % self.page_size != 0 {
                // The last of a page's users keeps it.
                let page = pages[pages.len() - 1] as usize;
                let leavers = copied.entry(page).or_insert(0);
                *leavers += 1;
                needed += usize::from(*leavers < self.users[page]);
            }
        }
        Ok(needed)
    }

    /// Makes room for a number of new tokens in each of some sequences. The number may be 0.
    pub fn extend(&mut self, batch: &[(SequenceId, usize)]) -> Result<Extension> {
        self.require_free(self.pages_needed(batch)?)?;
        let (mut extension, page_size) = (Extension { q_offsets: vec![0], ..Extension::default() }, self.page_size);
        for &(id, tokens) in batch {
            let before = self.sequence(id)?.progress;
            let (after, keys) = (before.extended(tokens)?, before.len..before.len + tokens);
            if tokens > 0 {
                self.own(id, keys.start / page_size..keys.end.div_ceil(page_size), &mut extension.copies);
            }
            let sequence = self.sequences.get_mut(&id).expect("it was just found");
            sequence.progress = after;
            let slot = |key: usize| sequence.pages[key / page_size] * page_size as i32 + (key % page_size) as i32;
            extension.slots.extend(keys.map(slot));
            extension.positions.extend(before.position() as i32..after.position() as i32);
            extension.q_offsets.push(extension.slots.len() as i32);
            extension.kv_lens.push(after.len as i32);
        }
        Ok(extension)
    }

    /// Gives a sequence its own copy of each shared page among those of its first `len` keys, so that they can be
    /// [compacted](crate::steps::Compact). It returns the pages to copy, as `(from, to)`.
    pub fn unshare(&mut self, id: SequenceId, len: usize) -> Result<Vec<(usize, usize)>> {
        let pages = self.pages(id)?;
        let (entries, mut copies) = (pages.len().min(len.div_ceil(self.page_size)), Vec::new());
        self.require_free(pages[..entries].iter().filter(|&&page| self.users[page as usize] > 1).count())?;
        self.own(id, 0..entries, &mut copies);
        Ok(copies)
    }

    /// Records that a sequence has been compacted, and frees the pages that it then doesn't need. Positions go on.
    pub fn compressed(&mut self, id: SequenceId, compression: Compression) -> Result<()> {
        compression.check()?;
        self.shorten(id, self.sequence(id)?.progress.compressed(compression));
        Ok(())
    }

    fn sequence(&self, id: SequenceId) -> Result<&Sequence> {
        match self.sequences.get(&id) {
            Some(sequence) => Ok(sequence),
            None => fail!(Invalid, "{id:?} is not in this cache: it was freed, or belongs to another"),
        }
    }

    fn insert(&mut self, sequence: Sequence) -> SequenceId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = SequenceId(NEXT.fetch_add(1, Ordering::Relaxed));
        self.sequences.insert(id, sequence);
        id
    }

    fn require_free(&self, needed: usize) -> Result<()> {
        let (free, all) = (self.free.len(), self.users.len());
        ensure!(
            needed <= free,
            "the cache is full: {needed} more pages are needed, but {free} of its {all} are free; free a sequence"
        );
        Ok(())
    }

    /// Makes these entries of a sequence's table pages that it alone has. Enough must be free.
    fn own(&mut self, id: SequenceId, entries: Range<usize>, copies: &mut Vec<(usize, usize)>) {
        let pages = &mut self.sequences.get_mut(&id).expect("the caller found it").pages;
        for entry in entries {
            let old = pages.get(entry).map(|&page| page as usize);
            if old.is_some_and(|page| self.users[page] == 1) {
                continue;
            }
            let new = self.free.pop().expect("the caller counted the free pages");
            self.users[new as usize] = 1;
            if let Some(old) = old {
                self.users[old] -= 1;
                copies.push((old, new as usize));
                pages[entry] = new;
            } else {
                pages.push(new);
            }
        }
    }

    fn shorten(&mut self, id: SequenceId, progress: Progress) {
        let sequence = self.sequences.get_mut(&id).expect("the caller found it");
        sequence.progress = progress;
        for page in sequence.pages.drain(progress.len.div_ceil(self.page_size)..).rev() {
            self.users[page as usize] -= 1;
            if self.users[page as usize] == 0 {
                self.free.push(page);
            }
        }
    }
}
