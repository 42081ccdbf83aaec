//! Attention over two sets of keys, from attention over each.

use attn_spec::Layout;
use attn_spec::steps::{self as raw, Work};

use super::bind::{Bind, Binder, FLOATS, Named};
use crate::{Result, View, ViewMut};

/// The output and the LSE of attention over some of the keys.
#[derive(Clone, Debug)]
pub struct Partial<'a, D> {
    out: View<'a, D>,
    lse: View<'a, D, f32>,
}

impl<'a, D> Partial<'a, D> {
    /// Both have the shapes that a plan gives them. Where the LSE is -inf, the output is not read.
    pub fn new<T>(out: View<'a, D, T>, lse: View<'a, D, f32>) -> Self {
        Self { out: out.untyped(), lse }
    }
}

/// Merges two partial results by their LSEs. Each output may have any float type, so a running result can stay in f32.
///
/// A sink counts in the LSE, so give it to only one of the parts.
#[derive(Debug)]
#[must_use]
pub struct Merge<'a, D> {
    layout: Layout,
    /// None in place.
    first: Option<Partial<'a, D>>,
    second: Partial<'a, D>,
    out: ViewMut<'a, D>,
    lse: ViewMut<'a, D, f32>,
}

impl<'a, D> Merge<'a, D> {
    /// Writes the result over the keys of both parts.
    pub fn new<T>(
        layout: Layout,
        [first, second]: [Partial<'a, D>; 2],
        out: ViewMut<'a, D, T>,
        lse: ViewMut<'a, D, f32>,
    ) -> Self {
        Self { first: Some(first), ..Self::in_place(layout, second, out, lse) }
    }

    /// Adds a part to the result in `out` and `lse`.
    pub fn in_place<T>(layout: Layout, part: Partial<'a, D>, out: ViewMut<'a, D, T>, lse: ViewMut<'a, D, f32>) -> Self {
        Self { layout, first: None, second: part, out: out.untyped(), lse }
    }
}

impl<'a, D> Bind<'a, D> for Merge<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let (out, lse) = (binder.write("out", self.out), binder.write("lse", self.lse));
        let ([batch, rows, heads, dim], axes) = match self.layout {
            Layout::Bnsd => {
                (out.shape("[batch, heads, q_len, dim]").map(|[b, n, s, d]| [b, s, n, d])?, [Some(0), Some(2), Some(1)])
            }
            Layout::Bsnd => (out.shape("[batch, q_len, heads, dim]")?, [Some(0), Some(1), Some(2)]),
            _ => (out.shape("[tokens, heads, dim]").map(|[t, n, d]| [1, t, n, d])?, [None, Some(0), Some(1)]),
        };
        out.require_head_dim(dim)?;
        let (lse_shape, lse_axes): (&[usize], _) = match axes[0] {
            Some(_) => (&[batch, heads, rows], [Some(0), Some(2), Some(1)]),
            None => (&[heads, rows], [None, Some(1), Some(0)]),
        };
        let part = |its_out: Named, its_lse: Named| {
            let out = its_out.of(FLOATS)?.rows(out.geometry.shape(), axes)?;
            its_lse.require_shape(lse_shape)?;
            Ok(raw::Part { out, lse: its_lse.array(lse_axes, 1) })
        };
        let mut read = |[out, lse]: [&'static str; 2], given: Partial<'a, D>| -> Result<raw::Part> {
            part(binder.read(out, given.out), binder.read(lse, given.lse))
        };
        let merged = part(out, lse)?;
        let (first, second) = match self.first {
            Some(first) => {
                (read(["parts[0].out", "parts[0].lse"], first)?, read(["parts[1].out", "parts[1].lse"], self.second)?)
            }
            None => (merged, read(["part.out", "part.lse"], self.second)?),
        };
        let step = raw::Merge {
            first,
            second,
            merged,
            batch: batch as i32,
            rows: rows as i32,
            heads: heads as i32,
            unused: 0,
        };
        Ok((!out.geometry.is_empty()).then_some(Work::Merge(step)))
    }
}
