//! Compression of a long prompt's cache, in the manner of SnapKV.

use attn_spec::limits::MAX_LEN;
use attn_spec::steps::{self as raw, Array, Work};

use super::bind::{Bind, Binder, cache_pair};
use crate::error::ensure;
use crate::{Result, View, ViewMut};

/// Which keys a compressed cache keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Compression {
    pub(crate) keep: usize,
    pub(crate) recent: usize,
    pool: usize,
    average: bool,
}

impl Compression {
    /// Keeps `keep` keys in each head: the last `recent`, and those of the others that have the most mass near them.
    pub fn new(keep: usize, recent: usize) -> Self {
        Self { keep, recent, pool: 7, average: false }
    }

    /// The odd number of neighbouring keys that are pooled, so that keys are kept with their context. The default is 7.
    pub fn pool(self, keys: usize) -> Self {
        Self { pool: keys, ..self }
    }

    /// Pools by the mean, and not by the largest.
    pub fn average(self, average: bool) -> Self {
        Self { average, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { keep, recent, pool, .. } = *self;
        ensure!((1..=MAX_LEN).contains(&keep), "`keep` is {keep}, but it must be 1 to {MAX_LEN}");
        ensure!(recent <= keep, "`recent` is {recent}, but it counts towards `keep`, which is only {keep}");
        ensure!(pool % 2 == 1 && pool < 1024, "`pool` is {pool}, but it must be odd, and 1 to 1023");
        Ok(())
    }
}

/// Chooses the keys to keep from their [mass](crate::Options::key_mass). Of equal keys it takes the earlier.
#[derive(Debug)]
#[must_use]
pub struct SelectKeys<'a, D> {
    compression: Compression,
    mass: View<'a, D, f32>,
    kept: ViewMut<'a, D, i32>,
    kv_lens: Option<View<'a, D>>,
    kept_lens: Option<ViewMut<'a, D, i32>>,
}

impl<'a, D> SelectKeys<'a, D> {
    /// `mass` is `[batch, kv_heads, kv_len]`. `kept` is `[batch, kv_heads, keep]`, and gets positions in rising order,
    /// followed by -1 if the sequence is shorter.
    pub fn new(compression: Compression, mass: View<'a, D, f32>, kept: ViewMut<'a, D, i32>) -> Self {
        Self { compression, mass, kept, kv_lens: None, kept_lens: None }
    }

    /// `[batch]`: the keys in use in each sequence.
    pub fn kv_lens<I>(self, lens: View<'a, D, I>) -> Self {
        Self { kv_lens: Some(lens.untyped()), ..self }
    }

    /// `[batch]`: also writes how many keys each sequence keeps.
    pub fn kept_lens(self, lens: ViewMut<'a, D, i32>) -> Self {
        Self { kept_lens: Some(lens), ..self }
    }
}

/// `[batch, kv_heads, keys]`.
const BY_HEAD: [Option<usize>; 3] = [Some(0), None, Some(1)];

impl<'a, D> Bind<'a, D> for SelectKeys<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        self.compression.check()?;
        let (Compression { keep, recent, pool, average }, mass) = (self.compression, binder.read("mass", self.mass));
        let shape @ [batch, heads, _] = mass.shape("[batch, kv_heads, kv_len]")?;
        ensure!(heads > 0, "`mass` has shape {shape:?}, but it must have at least one head");
        let kept_lens = self.kept_lens.map(|lens| binder.write("kept_lens", lens).list(batch)).transpose()?;
        let step = raw::SelectKeys {
            mass: mass.rows(&shape, BY_HEAD)?,
            kv_lens: binder.optional_list("kv_lens", self.kv_lens, batch)?,
            kept: binder.write("kept", self.kept).rows(&[batch, heads, keep], BY_HEAD)?,
            kept_lens: kept_lens.unwrap_or_default(),
            status: binder.status,
            batch: batch as i32,
            heads: heads as i32,
            recent: recent as i32,
            reach: pool as i32 / 2,
            average: average.into(),
        };
        Ok((batch > 0).then_some(Work::SelectKeys(step)))
    }
}

/// Moves the keys that [`SelectKeys`] chose, and their values, to the start of their sequence, in place.
#[derive(Debug)]
#[must_use]
pub struct Compact<'a, D> {
    k: ViewMut<'a, D>,
    v: Option<ViewMut<'a, D>>,
    kept: View<'a, D, i32>,
    page_table: Option<View<'a, D>>,
}

impl<'a, D> Compact<'a, D> {
    /// `k` and `v` are `[pages, page_size, kv_heads, dim]`, and `kept` is `[batch, kv_heads, keep]`.
    pub fn new<T>(k: ViewMut<'a, D, T>, v: ViewMut<'a, D, T>, kept: View<'a, D, i32>) -> Self {
        Self { v: Some(v.untyped()), ..Self::latent(k, kept) }
    }

    /// For a cache in one tensor.
    pub fn latent<T>(cache: ViewMut<'a, D, T>, kept: View<'a, D, i32>) -> Self {
        Self { k: cache.untyped(), v: None, kept, page_table: None }
    }

    /// `[batch, max_pages]`. Without it sequence `b` is page `b`. A page that is written must be in no other sequence.
    pub fn page_table<I>(self, table: View<'a, D, I>) -> Self {
        Self { page_table: Some(table.untyped()), ..self }
    }
}

impl<'a, D> Bind<'a, D> for Compact<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let (k, kept) = (binder.write("k_cache", self.k), binder.read("kept", self.kept));
        let (k, v) = match self.v {
            Some(v) => cache_pair(&k, &binder.write("v_cache", v)).map(|[k, v]| (k, v.array))?,
            None => (k.pages()?, Array::default()),
        };
        let [batch, _, keep] = kept.shape("[batch, kv_heads, keep]")?;
        let step = raw::Compact {
            k: k.array,
            v,
            page_table: binder.page_table(self.page_table, batch, k.pages)?,
            kept: kept.rows(&[batch, k.heads, keep], BY_HEAD)?,
            status: binder.status,
            pages: k.pages as i32,
            page_size: k.page_size as i32,
            batch: batch as i32,
            heads: k.heads as i32,
        };
        Ok((!kept.geometry.is_empty()).then_some(Work::Compact(step)))
    }
}
