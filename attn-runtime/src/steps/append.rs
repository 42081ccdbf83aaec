//! RoPE, and the write of new keys and values into a cache.

use attn_spec::steps::{self as raw, Array, Work};

use super::bind::{Bind, Binder, FLOATS, INTEGERS, Pages, Tokens, cache_pair};
use crate::error::ensure;
use crate::{Result, View, ViewMut};

/// A rotary embedding from the caller's tables.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rope<'a, D> {
    cos: View<'a, D>,
    sin: View<'a, D>,
    positions: View<'a, D>,
    interleaved: bool,
}

impl<'a, D> Rope<'a, D> {
    /// `cos` and `sin` are `[max_positions, pairs]` in any float type, and `positions` is `[tokens]`.
    ///
    /// The first `2 * pairs` channels of each head are turned, channel `i` with channel `i + pairs`.
    pub fn new<T, I>(cos: View<'a, D, T>, sin: View<'a, D, T>, positions: View<'a, D, I>) -> Self {
        Self { cos: cos.untyped(), sin: sin.untyped(), positions: positions.untyped(), interleaved: false }
    }

    /// Pairs channel `2 i` with channel `2 i + 1`, as GPT-J does.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// `turned` has the tensors that it applies to. Those that the step lacks have dim 0.
    pub(super) fn bind(self, binder: &mut Binder<'a>, tokens: usize, turned: [&Array; 2]) -> Result<raw::Rotation> {
        let cos = binder.read("cos", self.cos).of(FLOATS)?;
        let shape @ [table_len, pairs] = cos.shape("[max_positions, pairs]")?;
        ensure!(table_len > 0 && pairs > 0, "`cos` has shape {shape:?}, so it has no angle; leave the rotation out");
        for (name, dim) in ["q", "k"].into_iter().zip(turned.map(|array| array.dim as usize)) {
            ensure!(
                dim == 0 || 2 * pairs <= dim,
                "`cos` has {pairs} columns, which turn {} channels, but `{name}` has {dim}; give each pair one column",
                2 * pairs
            );
        }
        Ok(raw::Rotation {
            cos: cos.rows(&shape, [None, Some(0), None])?,
            sin: binder.read("sin", self.sin).of(&[cos.geometry.dtype])?.rows(&shape, [None, Some(0), None])?,
            positions: binder.read("positions", self.positions).of(INTEGERS)?.list(tokens)?,
            table_len: table_len as i32,
            interleaved: self.interleaved.into(),
        })
    }
}

/// The slots of a cache that new tokens go to.
#[derive(Debug)]
#[must_use]
pub struct Destination<'a, D> {
    k: ViewMut<'a, D>,
    v: Values<'a, D>,
    slots: View<'a, D>,
    scales: [Option<View<'a, D, f32>>; 2],
}

#[derive(Debug)]
enum Values<'a, D> {
    Apart(ViewMut<'a, D>),
    /// This many channels at the start of the keys' tensor.
    Leading(usize),
}

impl<'a, D> Destination<'a, D> {
    /// `k` and `v` are `[pages, page_size, kv_heads, dim]` with any strides, in the tokens' type or in FP8. In a
    /// contiguous cache each sequence is one page.
    ///
    /// `slots` is `[tokens]`: `page * page_size + row`, or a negative number for padding. Where tokens share a slot,
    /// what it then holds is unspecified.
    pub fn new<T, I>(k: ViewMut<'a, D, T>, v: ViewMut<'a, D, T>, slots: View<'a, D, I>) -> Self {
        Self { k: k.untyped(), v: Values::Apart(v.untyped()), slots: slots.untyped(), scales: [None; 2] }
    }

    /// A [latent cache](crate::Inputs::latent). A row gets the step's V, which is the `v_dim` latent channels, and
    /// then its K, which is the rotary ones. A cache in two tensors is `new(rotary, latent, slots)`.
    pub fn latent<T, I>(cache: ViewMut<'a, D, T>, v_dim: usize, slots: View<'a, D, I>) -> Self {
        Self { k: cache.untyped(), v: Values::Leading(v_dim), slots: slots.untyped(), scales: [None; 2] }
    }

    /// For FP8, the [scales](crate::Inputs::kv_scales) that values are divided by. What is then too large saturates.
    pub fn scales(self, k: View<'a, D, f32>, v: View<'a, D, f32>) -> Self {
        Self { scales: [Some(k), Some(v)], ..self }
    }

    /// Also gives the number of heads. `source` has the tokens' type.
    pub(super) fn bind(
        self,
        binder: &mut Binder<'a>,
        tokens: usize,
        source: &Array,
    ) -> Result<(raw::Destination, usize)> {
        let [k, v] = match self.v {
            Values::Apart(v) => cache_pair(&binder.write("k_cache", self.k), &binder.write("v_cache", v))?,
            Values::Leading(v_dim) => split_latent(binder.write("cache", self.k).pages()?, v_dim)?,
        };
        let (cached, given) = (k.array.dtype(), source.dtype());
        ensure!(
            cached == given || cached.is_fp8(),
            "the cache is {cached}, but it must be {given}, as the tokens are, or FP8"
        );
        let destination = raw::Destination {
            k: k.array,
            v: v.array,
            k_scale: binder.scale("k_scale", self.scales[0], &k)?,
            v_scale: binder.scale("v_scale", self.scales[1], &v)?,
            slots: binder.read("slots", self.slots).of(INTEGERS)?.list(tokens)?,
            pages: k.pages as i32,
            page_size: k.page_size as i32,
        };
        Ok((destination, k.heads))
    }
}

fn split_latent(cache: Pages, v_dim: usize) -> Result<[Pages; 2]> {
    let Array { address, dim, .. } = cache.array;
    ensure!(
        (1..dim as usize).contains(&v_dim),
        "`v_dim` is {v_dim}, but it must leave some of the cache's {dim} channels to each part"
    );
    let address = address + (v_dim * cache.array.dtype().size()) as u64;
    let parts = [Array { address, dim: dim - v_dim as i32, ..cache.array }, Array { dim: v_dim as i32, ..cache.array }];
    Ok(parts.map(|array| Pages { array, ..cache }))
}

/// Turns one tensor, such as Q, by RoPE.
#[derive(Debug)]
#[must_use]
pub struct Rotate<'a, D> {
    queries: Queries<'a, D>,
    rope: Rope<'a, D>,
}

#[derive(Debug)]
struct Queries<'a, D> {
    /// None in place.
    from: Option<View<'a, D>>,
    to: ViewMut<'a, D>,
}

impl<'a, D> Queries<'a, D> {
    /// What is read, and what is written.
    fn bind(self, binder: &mut Binder<'a>) -> Result<(Array, Tokens)> {
        let out = binder.write(if self.from.is_some() { "q_out" } else { "q" }, self.to);
        let to = out.tokens()?;
        let Some(from) = self.from else { return Ok((to.array, to)) };
        let from = binder.read("q", from).of(&[to.array.dtype()])?;
        Ok((from.rows(out.geometry.shape(), [None, Some(0), Some(1)])?, to))
    }
}

impl<'a, D> Rotate<'a, D> {
    /// `q` and `q_out` are `[tokens, heads, dim]`.
    pub fn new<T>(q: View<'a, D, T>, q_out: ViewMut<'a, D, T>, rope: Rope<'a, D>) -> Self {
        Self { queries: Queries { from: Some(q.untyped()), to: q_out.untyped() }, rope }
    }

    /// As [`new`](Self::new), with the result in `q`.
    pub fn in_place<T>(q: ViewMut<'a, D, T>, rope: Rope<'a, D>) -> Self {
        Self { queries: Queries { from: None, to: q.untyped() }, rope }
    }
}

impl<'a, D> Bind<'a, D> for Rotate<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let (q, Tokens { array: q_out, tokens, heads }) = self.queries.bind(binder)?;
        let rope = self.rope.bind(binder, tokens, [&q, &Array::default()])?;
        Ok(finish(raw::Append { q, q_out, rope, ..raw::Append::default() }, binder, [tokens, heads, 0]))
    }
}

/// Writes new keys and values into a cache. The same kernel can turn Q and K first, and round to FP8.
#[derive(Debug)]
#[must_use]
pub struct Append<'a, D> {
    k: View<'a, D>,
    v: View<'a, D>,
    to: Destination<'a, D>,
    rope: Option<Rope<'a, D>>,
    queries: Option<Queries<'a, D>>,
}

impl<'a, D> Append<'a, D> {
    /// `k` and `v` are `[tokens, kv_heads, dim]`.
    pub fn new<T>(k: View<'a, D, T>, v: View<'a, D, T>, to: Destination<'a, D>) -> Self {
        Self { k: k.untyped(), v: v.untyped(), to, rope: None, queries: None }
    }

    /// Turns the keys on their way into the cache. The positions of padding may be anything.
    pub fn rope(self, rope: Rope<'a, D>) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Turns the queries too. `q` and `q_out` are `[tokens, q_heads, dim]`.
    pub fn queries<T>(self, q: View<'a, D, T>, q_out: ViewMut<'a, D, T>) -> Self {
        Self { queries: Some(Queries { from: Some(q.untyped()), to: q_out.untyped() }), ..self }
    }

    /// As [`queries`](Self::queries), with the result in `q`.
    pub fn queries_in_place<T>(self, q: ViewMut<'a, D, T>) -> Self {
        Self { queries: Some(Queries { from: None, to: q.untyped() }), ..self }
    }
}

impl<'a, D> Bind<'a, D> for Append<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let (k, v) = (binder.read("k", self.k), binder.read("v", self.v));
        let Tokens { array: source, tokens, .. } = k.tokens()?;
        let (cache, kv_heads) = self.to.bind(binder, tokens, &source)?;
        let [k, v] = [(k, cache.k.dim), (v, cache.v.dim)].map(|(new, dim)| {
            new.of(&[source.dtype()])?.rows(&[tokens, kv_heads, dim as usize], [None, Some(0), Some(1)])
        });
        let (mut step, mut q_heads) = (raw::Append { k: k?, v: v?, cache, ..raw::Append::default() }, 0);
        if let Some(queries) = self.queries {
            ensure!(self.rope.is_some(), "the step has queries to turn, so it needs `rope`");
            let (q, out) = queries.bind(binder)?;
            ensure!(
                (out.tokens, q.dtype()) == (tokens, source.dtype()),
                "`q` has {} tokens of {}, but `k` has {tokens} of {}",
                out.tokens,
                q.dtype(),
                source.dtype()
            );
            (step.q, step.q_out, q_heads) = (q, out.array, out.heads);
        }
        if let Some(rope) = self.rope {
            step.rope = rope.bind(binder, tokens, [&step.q, &step.k])?;
        }
        Ok(finish(step, binder, [tokens, q_heads, kv_heads]))
    }
}

fn finish(step: raw::Append, binder: &Binder<'_>, counts: [usize; 3]) -> Option<Work> {
    let [tokens, q_heads, kv_heads] = counts.map(|count| count as i32);
    let step = raw::Append { status: binder.status, tokens, q_heads, kv_heads, ..step };
    (tokens > 0 && q_heads + kv_heads > 0).then_some(Work::Append(step))
}
