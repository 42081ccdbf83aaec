//! Slots and page tables, computed on the device.

use attn_spec::steps::{self as raw, Work};

use super::bind::{Bind, Binder, INTEGERS, require_slots};
use crate::error::ensure;
use crate::{Result, View, ViewMut};

/// Finds the slots and the positions of new tokens from the lengths that attention is given.
#[derive(Debug)]
#[must_use]
pub struct Locate<'a, D> {
    kv_lens: View<'a, D>,
    cache: [usize; 2],
    slots: ViewMut<'a, D, i32>,
    positions: Option<ViewMut<'a, D, i32>>,
    page_table: Option<View<'a, D>>,
    q_offsets: Option<View<'a, D>>,
}

impl<'a, D> Locate<'a, D> {
    /// `kv_lens` is `[batch]`, and counts the new tokens, which are each sequence's last. `slots` is `[tokens]`, with
    /// the same number for each sequence. A sequence of length 0 is padding, and its tokens get slot -1.
    pub fn new<I>(kv_lens: View<'a, D, I>, [pages, page_size]: [usize; 2], slots: ViewMut<'a, D, i32>) -> Self {
        Self {
            kv_lens: kv_lens.untyped(),
            cache: [pages, page_size],
            slots,
            positions: None,
            page_table: None,
            q_offsets: None,
        }
    }

    /// `[batch, max_pages]`. Without it the cache is contiguous: sequence `b` is page `b`.
    pub fn page_table<I>(self, table: View<'a, D, I>) -> Self {
        Self { page_table: Some(table.untyped()), ..self }
    }

    /// `[batch + 1]`: where each sequence's new tokens start, and where the last ends. Those after that are padding.
    pub fn q_offsets<I>(self, offsets: View<'a, D, I>) -> Self {
        Self { q_offsets: Some(offsets.untyped()), ..self }
    }

    /// `[tokens]`: also writes each token's place in its sequence, and 0 for padding.
    pub fn positions(self, positions: ViewMut<'a, D, i32>) -> Self {
        Self { positions: Some(positions), ..self }
    }
}

impl<'a, D> Bind<'a, D> for Locate<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let (lens, slots) = (binder.read("kv_lens", self.kv_lens).of(INTEGERS)?, binder.write("slots", self.slots));
        let ([batch], [tokens], [pages, page_size]) = (lens.shape("[batch]")?, slots.shape("[tokens]")?, self.cache);
        require_slots(pages, page_size)?;
        ensure!(
            self.q_offsets.is_some() || tokens.is_multiple_of(batch),
            "`slots` has {tokens} tokens, which {batch} sequences can't share equally; pass `q_offsets`"
        );
        let positions =
            self.positions.map(|positions| binder.write("positions", positions).list(tokens)).transpose()?;
        let step = raw::Locate {
            page_table: binder.page_table(self.page_table, batch, pages)?,
            kv_lens: lens.list(batch)?,
            q_offsets: binder.optional_list("q_offsets", self.q_offsets, batch + 1)?,
            slots: slots.list(tokens)?,
            positions: positions.unwrap_or_default(),
            status: binder.status,
            pages: pages as i32,
            page_size: page_size as i32,
            tokens: tokens as i32,
            batch: batch as i32,
        };
        Ok((tokens > 0).then_some(Work::Locate(step)))
    }
}

/// Turns a request-to-token table, as SGLang keeps, into a batch's page table.
#[derive(Debug)]
#[must_use]
pub struct PageTable<'a, D> {
    token_slots: View<'a, D>,
    requests: View<'a, D>,
    kv_lens: View<'a, D>,
    page_size: usize,
    out: ViewMut<'a, D, i32>,
}

impl<'a, D> PageTable<'a, D> {
    /// `token_slots` is `[requests, max_len]`, the slot of each token. `requests` and `kv_lens` are `[batch]`: each
    /// sequence's row in it, and its length. `out` is `[batch, max_pages]`, and its unused entries become -1.
    pub fn new<I, J, K>(
        token_slots: View<'a, D, I>,
        requests: View<'a, D, J>,
        kv_lens: View<'a, D, K>,
        page_size: usize,
        out: ViewMut<'a, D, i32>,
    ) -> Self {
        Self {
            token_slots: token_slots.untyped(),
            requests: requests.untyped(),
            kv_lens: kv_lens.untyped(),
            page_size,
            out,
        }
    }
}

impl<'a, D> Bind<'a, D> for PageTable<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        require_slots(0, self.page_size)?;
        let (token_slots, out) = (binder.read("token_slots", self.token_slots), binder.write("out", self.out));
        let ([request_count, _], [batch, max_pages]) =
            (token_slots.shape("[requests, max_len]")?, out.shape("[batch, max_pages]")?);
        let step = raw::PageTable {
            token_slots: token_slots.table(None)?,
            requests: binder.optional_list("requests", Some(self.requests), batch)?,
            kv_lens: binder.optional_list("kv_lens", Some(self.kv_lens), batch)?,
            out: out.table(None)?,
            status: binder.status,
            request_count: request_count as i32,
            batch: batch as i32,
            page_size: self.page_size as i64,
        };
        Ok((batch > 0 && max_pages > 0).then_some(Work::PageTable(step)))
    }
}
