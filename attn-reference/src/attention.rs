//! The definition of attention.

use std::ops::Range;

use crate::{Precision, Rows};

/// The position of a sequence's first query among its keys.
#[derive(Clone, Copy, Debug)]
pub enum First {
    /// The last query is at the last key.
    BottomRight,
    /// This one. Top-left is 0.
    At(i32),
}

/// The rows in use: of a batch entry, or for TND of the whole tensor.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// Of Q.
    pub queries: Range<usize>,
    /// Of K and V.
    pub keys: Range<usize>,
}

/// One row of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    /// The sequence.
    pub batch: usize,
    /// The query head.
    pub head: usize,
    /// The index in the sequence.
    pub q_idx: usize,
}

/// One element of the score matrix, in the words of custom expressions.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each is the variable of the same name")]
pub struct Site {
    pub batch: i32,
    pub head: i32,
    pub q_idx: i32,
    pub q_pos: i32,
    pub kv_pos: i32,
    pub q_len: i32,
    pub kv_len: i32,
}

/// The result for one query.
#[derive(Clone, Debug)]
pub struct Row {
    /// One value a channel.
    pub out: Vec<f64>,
    /// The natural log of the softmax denominator.
    pub lse: f64,
    /// One weight for each key in use. Empty unless [`Attention::keep_probs`] is set.
    pub probs: Vec<f64>,
}

/// What each weight is multiplied by: 0 if it is dropped.
pub type Dropout<'a> = &'a (dyn Fn(Site) -> f64 + Sync);

/// A row's weights are `terms` over `sum`. The largest score's term is 1.
pub(crate) struct Softmax {
    pub terms: Vec<f64>,
    pub sum: f64,
    pub lse: f64,
}

/// A problem. Scores are changed in the order of the fields.
pub struct Attention<'a> {
    /// Queries.
    pub q: Rows<'a>,
    /// Keys.
    pub k: Rows<'a>,
    /// Values.
    pub v: Rows<'a>,
    /// The batch.
    pub sequences: Vec<Sequence>,
    /// Where the queries sit.
    pub first: First,
    /// The factor on each dot product.
    pub scale: f64,
    /// Makes a score `cap * tanh(score / cap)`.
    pub softcap: Option<f64>,
    /// One a query head.
    pub alibi_slopes: Option<&'a [f32]>,
    /// A custom score.
    pub score: Option<&'a (dyn Fn(Site, f64) -> f64 + Sync)>,
    /// An additive mask.
    pub bias: Option<&'a (dyn Fn(Site) -> f64 + Sync)>,
    /// Hides keys after the query.
    pub causal: bool,
    /// Hides keys further than this before the query.
    pub window_left: Option<usize>,
    /// Hides keys further than this after the query.
    pub window_right: Option<usize>,
    /// Boolean masks, key padding and custom masks: hides the keys for which it is false.
    pub visible: Option<&'a (dyn Fn(Site) -> bool + Sync)>,
    /// One more logit for each query head, with no value.
    pub sinks: Option<&'a [f32]>,
    /// Whether rows keep their weights, which take quadratic memory.
    pub keep_probs: bool,
}

impl<'a> Attention<'a> {
    /// Plain attention with the default scale, in which each batch entry is one whole sequence.
    pub fn new(q: Rows<'a>, k: Rows<'a>, v: Rows<'a>) -> Self {
        Self {
            q,
            k,
            v,
            sequences: vec![Sequence { queries: 0..q.len, keys: 0..k.len }; q.batch],
            first: First::BottomRight,
            scale: 1.0 / (q.dim as f64).sqrt(),
            softcap: None,
            alibi_slopes: None,
            score: None,
            bias: None,
            causal: false,
            window_left: None,
            window_right: None,
            visible: None,
            sinks: None,
            keep_probs: false,
        }
    }

    /// Every row of the result, by sequence, then head, then index.
    pub fn queries(&self) -> Vec<Query> {
        let mut queries = Vec::new();
        for (batch, sequence) in self.sequences.iter().enumerate() {
            for head in 0..self.q.heads {
                queries.extend((0..sequence.queries.len()).map(|q_idx| Query { batch, head, q_idx }));
            }
        }
        queries
    }

    /// One row. `F64` gives the exact result. Another precision gives plain attention in that type: scores, weights
    /// and the output are rounded to it, and sums and the softmax are in f32.
    pub fn row(&self, query: Query, precision: Precision) -> Row {
        self.row_with_dropout(query, precision, None)
    }

    /// As [`row`](Self::row). The LSE is that of all weights.
    pub fn row_with_dropout(&self, query: Query, precision: Precision, dropout: Option<Dropout<'_>>) -> Row {
        let scores = self.scores(query, precision, |key| precision.dot(self.q_row(query), self.k_row(query, key)));
        let Softmax { terms: mut probs, sum, lse } = self.softmax(query, scores, precision.accumulator());
        for (weight, site) in probs.iter_mut().zip(self.sites(query)).filter(|(weight, _)| **weight != 0.0) {
            *weight = precision.round(*weight / sum * dropout.map_or(1.0, |factor| factor(site)));
        }
        let seen = probs.iter().enumerate().filter(|(_, weight)| **weight != 0.0);
        let out = precision.mix(self.v.dim, seen.map(|(key, &weight)| (weight, self.v_row(query, key))));
        Row { out, lse, probs: if self.keep_probs { probs } else { Vec::new() } }
    }

    pub(crate) fn softmax(&self, query: Query, scores: Vec<f64>, wide: Precision) -> Softmax {
        let sink = self.sinks.map(|sinks| f64::from(sinks[query.head]));
        let max = scores.iter().copied().chain(sink).fold(f64::NEG_INFINITY, f64::max);
        let terms: Vec<f64> = scores.into_iter().map(|score| wide.exp_below(score, max)).collect();
        let sink = sink.map(|sink| wide.exp_below(sink, max));
        let sum = terms.iter().copied().chain(sink).fold(0.0, |sum, term| wide.round(sum + term));
        Softmax { terms, sum, lse: wide.round(max + wide.round(sum.ln())) }
    }

    /// One for each key in use, and `-inf` for a hidden one. `dot` is given a key's position.
    pub(crate) fn scores(&self, query: Query, precision: Precision, dot: impl Fn(usize) -> f64) -> Vec<f64> {
        let score = |(key, site)| match self.hides(site) {
            true => f64::NEG_INFINITY,
            false => self.score_from(site, precision.round(self.scale * dot(key)), precision),
        };
        self.sites(query).enumerate().map(score).collect()
    }

    /// One for each key in use.
    pub(crate) fn sites(&self, query: Query) -> impl Iterator<Item = Site> {
        let Sequence { queries, keys } = &self.sequences[query.batch];
        let (q_len, kv_len, q_idx) = (queries.len() as i32, keys.len() as i32, query.q_idx as i32);
        let q_pos = match self.first {
            First::BottomRight => kv_len - q_len + q_idx,
            First::At(first) => first + q_idx,
        };
        let (batch, head) = (query.batch as i32, query.head as i32);
        (0..kv_len).map(move |kv_pos| Site { batch, head, q_idx, q_pos, kv_pos, q_len, kv_len })
    }

    pub(crate) fn hides(&self, site: Site) -> bool {
        let distance = site.q_pos.abs_diff(site.kv_pos) as usize;
        let is_after = site.kv_pos > site.q_pos;
        let reach = if is_after { self.window_right } else { self.window_left };
        (self.causal && is_after)
            || reach.is_some_and(|reach| distance > reach)
            || self.visible.is_some_and(|visible| !visible(site))
    }

    /// The final score, from the scaled dot product.
    pub(crate) fn score_from(&self, site: Site, scaled: f64, precision: Precision) -> f64 {
        let score = self.unbiased_score(site, scaled, precision);
        // `-inf` hides a key whatever its score is.
        let add = |bias: f64| if bias == f64::NEG_INFINITY { bias } else { precision.round(score + bias) };
        self.bias.map_or(score, |bias| add(bias(site)))
    }

    pub(crate) fn unbiased_score(&self, site: Site, mut score: f64, precision: Precision) -> f64 {
        if let Some(cap) = self.softcap {
            score = precision.round(cap * precision.round(precision.round(score / cap).tanh()));
        }
        if let Some(slopes) = self.alibi_slopes {
            let penalty = f64::from(slopes[site.head as usize]) * f64::from(site.q_pos.abs_diff(site.kv_pos));
            score = precision.round(score - precision.round(penalty));
        }
        self.score.map_or(score, |custom| precision.round(custom(site, score)))
    }

    /// Query heads for each key head.
    pub(crate) fn group(&self) -> usize {
        self.q.heads / self.k.heads
    }

    /// Each sequence with each key head.
    pub(crate) fn groups(&self) -> Vec<(usize, usize)> {
        (0..self.sequences.len()).flat_map(|batch| (0..self.k.heads).map(move |head| (batch, head))).collect()
    }

    /// The queries that read one key head of one sequence.
    pub(crate) fn queries_of(&self, (batch, kv_head): (usize, usize)) -> impl Iterator<Item = Query> {
        let (heads, q_len) =
            (kv_head * self.group()..(kv_head + 1) * self.group(), self.sequences[batch].queries.len());
        heads.flat_map(move |head| (0..q_len).map(move |q_idx| Query { batch, head, q_idx }))
    }

    /// A query's row of a tensor that has the layout of Q.
    pub(crate) fn row_of(&self, tensor: &Rows<'a>, query: Query) -> &'a [f32] {
        tensor.row(query.batch, query.head, self.sequences[query.batch].queries.start + query.q_idx)
    }

    pub(crate) fn q_row(&self, query: Query) -> &'a [f32] {
        self.row_of(&self.q, query)
    }

    pub(crate) fn k_row(&self, query: Query, key: usize) -> &'a [f32] {
        self.k.row(query.batch, query.head / self.group(), self.sequences[query.batch].keys.start + key)
    }

    pub(crate) fn v_row(&self, query: Query, key: usize) -> &'a [f32] {
        self.v.row(query.batch, query.head / self.group(), self.sequences[query.batch].keys.start + key)
    }
}
