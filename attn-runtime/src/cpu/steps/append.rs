//! Tokens on their way into a cache, and out of it.

use attn_spec::limits::MAX_HEAD_DIM;
use attn_spec::steps::{Append, Array, Destination, Restore, Rotation};

use super::rows::{float, integer, read, write};
use super::{Team, share};

/// One of the heads of Q, K and V together.
#[derive(Clone, Copy)]
pub enum Head {
    Query(usize),
    Key(usize),
    Value(usize),
}

/// Where the heads of a step go.
pub struct Sink<'a> {
    pub q_out: &'a Array,
    pub rope: &'a Rotation,
    pub cache: &'a Destination,
    pub q_heads: usize,
    pub kv_heads: usize,
}

impl Sink<'_> {
    pub fn heads(&self) -> usize {
        self.q_heads + 2 * self.kv_heads
    }

    pub fn head(&self, index: usize) -> Head {
        match index.checked_sub(self.q_heads) {
            None => Head::Query(index),
            Some(head) if head < self.kv_heads => Head::Key(head),
            Some(head) => Head::Value(head - self.kv_heads),
        }
    }

    /// Turns one head of a token, if it is to be turned, and writes it.
    pub unsafe fn put(&self, token: usize, head: Head, values: &mut [f32]) {
        if !matches!(head, Head::Value(_)) {
            rotate(self.rope, token, values);
        }
        let (to, scale, head) = match head {
            Head::Query(head) => return write(self.q_out.dtype(), self.q_out.at(0, token, head), values),
            Head::Key(head) => (&self.cache.k, &self.cache.k_scale, head),
            Head::Value(head) => (&self.cache.v, &self.cache.v_scale, head),
        };
        let Some(Ok(slot)) = integer(&self.cache.slots, token, 0).map(usize::try_from) else { return };
        if let Some(scale) = float(scale, 0, head) {
            values.iter_mut().for_each(|value| *value /= scale);
        }
        let page_size = self.cache.page_size as usize;
        write(to.dtype(), to.at(slot / page_size, slot % page_size, head), values);
    }
}

unsafe fn rotate(rope: &Rotation, token: usize, values: &mut [f32]) {
    let position = integer(&rope.positions, token, 0).filter(|position| (0..rope.table_len.into()).contains(position));
    let Some(position) = position else { return };
    let (pairs, mut tables) = (rope.cos.dim as usize, [[0.0; MAX_HEAD_DIM / 2]; 2]);
    for (table, row) in [&rope.cos, &rope.sin].into_iter().zip(&mut tables) {
        read(table.dtype(), table.at(0, position as usize, 0), &mut row[..pairs]);
    }
    let (step, apart) = if rope.interleaved != 0 { (2, 1) } else { (1, pairs) };
    for (pair, (cos, sin)) in tables[0][..pairs].iter().zip(&tables[1]).enumerate() {
        let (first, second) = (pair * step, pair * step + apart);
        let (x, y) = (values[first], values[second]);
        (values[first], values[second]) = (x * cos - y * sin, y * cos + x * sin);
    }
}

/// Threads take whole heads, so that tokens which share a slot don't race.
pub unsafe fn append(step: &Append, team: Team) {
    let [tokens, q_heads, kv_heads] = [step.tokens, step.q_heads, step.kv_heads].map(|count| count as usize);
    let sink = Sink { q_out: &step.q_out, rope: &step.rope, cache: &step.cache, q_heads, kv_heads };
    share(team, sink.heads(), tokens * step.q.dim.max(step.k.dim) as usize, |index| {
        let (from, head) = match sink.head(index) {
            Head::Query(head) => (&step.q, head),
            Head::Key(head) => (&step.k, head),
            Head::Value(head) => (&step.v, head),
        };
        let values = &mut [0.0; MAX_HEAD_DIM][..from.dim as usize];
        for token in 0..tokens {
            read(from.dtype(), from.at(0, token, head), values);
            sink.put(token, sink.head(index), values);
        }
    });
}

pub unsafe fn restore(step: &Restore, team: Team) {
    let [tokens, heads, dim, page_size] =
        [step.tokens, step.heads, step.out.dim, step.page_size].map(|count| count as usize);
    share(team, tokens, heads * dim, |token| {
        let slot = integer(&step.slots, token, 0).map_or(Ok(token), usize::try_from);
        let values = &mut [0.0; MAX_HEAD_DIM][..dim];
        for head in 0..heads {
            if let Ok(slot) = slot {
                read(step.cache.dtype(), step.cache.at(slot / page_size, slot % page_size, head), values);
                let scale = float(&step.scale, 0, head).unwrap_or(1.0);
                values.iter_mut().for_each(|value| *value *= scale);
            }
            write(step.out.dtype(), step.out.at(0, token, head), values);
        }
    });
}
