//! From a cache back to plain tokens.

use attn_spec::steps::{self as raw, Work};

use super::bind::{Bind, Binder};
use crate::error::ensure;
use crate::{Result, View, ViewMut};

/// Reads one tensor of a cache, in any type, into 16 or 32 bits.
#[derive(Debug)]
#[must_use]
pub struct Restore<'a, D> {
    cache: View<'a, D>,
    out: ViewMut<'a, D>,
    slots: Option<View<'a, D>>,
    scale: Option<View<'a, D, f32>>,
}

impl<'a, D> Restore<'a, D> {
    /// `cache` is `[pages, page_size, kv_heads, dim]`. `out` is `[tokens, kv_heads, dim]`, and gets the first slots.
    pub fn new<T, U>(cache: View<'a, D, T>, out: ViewMut<'a, D, U>) -> Self {
        Self { cache: cache.untyped(), out: out.untyped(), slots: None, scale: None }
    }

    /// `[tokens]`: the slots to read. A negative one gives zeros.
    pub fn slots<I>(self, slots: View<'a, D, I>) -> Self {
        Self { slots: Some(slots.untyped()), ..self }
    }

    /// For FP8: `[1]` or `[kv_heads]`, what the stored values are multiplied by.
    pub fn scale(self, scale: View<'a, D, f32>) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

impl<'a, D> Bind<'a, D> for Restore<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let (cache, out) = (binder.read("cache", self.cache).pages()?, binder.write("out", self.out));
        let (tokens, slots) = (out.tokens()?.tokens, cache.pages * cache.page_size);
        ensure!(
            self.slots.is_some() || tokens <= slots,
            "`out` has {tokens} tokens, but the cache has only {slots} slots"
        );
        let step = raw::Restore {
            cache: cache.array,
            scale: binder.scale("scale", self.scale, &cache)?,
            slots: binder.optional_list("slots", self.slots, tokens)?,
            out: out.rows(&[tokens, cache.heads, cache.array.dim as usize], [None, Some(0), Some(1)])?,
            status: binder.status,
            pages: cache.pages as i32,
            page_size: cache.page_size as i32,
            tokens: tokens as i32,
            heads: cache.heads as i32,
        };
        Ok((tokens > 0 && cache.heads > 0).then_some(Work::Restore(step)))
    }
}
