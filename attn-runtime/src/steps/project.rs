//! Projections of a few tokens by quantised weights.

use attn_spec::steps::{self as raw, Work};

use super::bind::{Bind, Binder, FLOATS};
use super::{Destination, Rope, Weights};
use crate::{Result, View, ViewMut};

/// Multiplies hidden states by quantised weights. Each token reads all the weights, so it is for one, or very few.
#[derive(Debug)]
#[must_use]
pub struct Project<'a, D> {
    hidden: View<'a, D>,
    weights: Weights<'a, D>,
    out: ViewMut<'a, D>,
}

impl<'a, D> Project<'a, D> {
    /// `hidden` is `[tokens, hidden]`, and `out` is `[tokens, rows]`.
    pub fn new<T>(hidden: View<'a, D, T>, weights: Weights<'a, D>, out: ViewMut<'a, D, T>) -> Self {
        Self { hidden: hidden.untyped(), weights, out: out.untyped() }
    }
}

/// A step that has only its hidden states.
fn start<'a, D>(binder: &mut Binder<'a>, hidden: View<'a, D>) -> Result<raw::Project> {
    let hidden = binder.read("hidden", hidden).of(FLOATS)?;
    let shape @ [tokens, _] = hidden.shape("[tokens, hidden]")?;
    let hidden = hidden.rows(&shape, [None, Some(0), None])?;
    Ok(raw::Project { hidden, tokens: tokens as i32, status: binder.status, ..raw::Project::default() })
}

fn finish<'a, D>(binder: &mut Binder<'a>, weights: Weights<'a, D>, step: raw::Project) -> Result<Option<Work>> {
    let step = weights.bind(binder, step)?;
    Ok((step.tokens > 0 && step.rows() > 0).then_some(Work::Project(step)))
}

impl<'a, D> Bind<'a, D> for Project<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let step = start(binder, self.hidden)?;
        let out = binder.write("out", self.out).of(&[step.hidden.dtype()])?;
        let [_, rows] = out.shape("[tokens, rows]")?;
        let q_out = out.rows(&[step.tokens as usize, rows], [None, Some(0), None])?;
        finish(binder, self.weights, raw::Project { q_out, q_heads: 1, ..step })
    }
}

/// A decode step from the hidden state in one kernel: [`Project`] to Q, K and V, and then [`Append`](super::Append).
#[derive(Debug)]
#[must_use]
pub struct ProjectAppend<'a, D> {
    projection: Project<'a, D>,
    to: Destination<'a, D>,
    rope: Option<Rope<'a, D>>,
}

impl<'a, D> ProjectAppend<'a, D> {
    /// `hidden` is `[tokens, hidden]`, and `q_out` is `[tokens, q_heads, dim]`. The weights' rows are those of Q's
    /// projection, then K's, then V's.
    pub fn new<T>(
        hidden: View<'a, D, T>,
        weights: Weights<'a, D>,
        q_out: ViewMut<'a, D, T>,
        to: Destination<'a, D>,
    ) -> Self {
        Self { projection: Project::new(hidden, weights, q_out), to, rope: None }
    }

    /// Turns Q and K.
    pub fn rope(self, rope: Rope<'a, D>) -> Self {
        Self { rope: Some(rope), ..self }
    }
}

impl<'a, D> Bind<'a, D> for ProjectAppend<'a, D> {
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>> {
        let Project { hidden, weights, out } = self.projection;
        let step = start(binder, hidden)?;
        let (tokens, out) = (step.tokens as usize, binder.write("q_out", out).of(&[step.hidden.dtype()])?);
        let q = out.tokens()?;
        out.geometry.require_rows(out.name, &[tokens, q.heads, q.array.dim as usize])?;
        let (cache, kv_heads) = self.to.bind(binder, tokens, &step.hidden)?;
        let rope =
            self.rope.map(|rope| rope.bind(binder, tokens, [&q.array, &cache.k])).transpose()?.unwrap_or_default();
        let (q_heads, kv_heads) = (q.heads as i32, kv_heads as i32);
        finish(binder, weights, raw::Project { q_out: q.array, rope, cache, q_heads, kv_heads, ..step })
    }
}
