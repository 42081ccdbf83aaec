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
        let wide = precision.accumulator();
        let scores = self.scores(query, precision);
        let sink = self.sinks.map(|sinks| f64::from(sinks[query.head]));
        let max = scores.iter().copied().chain(sink).fold(f64::NEG_INFINITY, f64::max);
        let exp = |score: f64| if score == f64::NEG_INFINITY { 0.0 } else { wide.round(wide.round(score - max).exp()) };
        let mut probs: Vec<f64> = scores.into_iter().map(exp).collect();
        let sum = probs.iter().copied().chain(sink.map(exp)).fold(0.0, |sum, term| wide.round(sum + term));
        probs.iter_mut().filter(|weight| **weight != 0.0).for_each(|weight| *weight = precision.round(*weight / sum));

        let (kv_head, keys) = (self.kv_head(query), self.sequences[query.batch].keys.clone());
        let seen = probs.iter().zip(keys).filter(|(weight, _)| **weight != 0.0);
        let out = precision.mix(self.v.dim, seen.map(|(&weight, key)| (weight, self.v.row(query.batch, kv_head, key))));
        let probs = if self.keep_probs { probs } else { Vec::new() };
        Row { out, lse: wide.round(max + wide.round(sum.ln())), probs }
    }

    /// One for each key in use, and `-inf` for a hidden one.
    fn scores(&self, query: Query, precision: Precision) -> Vec<f64> {
        let Sequence { queries, keys } = &self.sequences[query.batch];
        let (q_len, kv_len, q_idx) = (queries.len() as i32, keys.len() as i32, query.q_idx as i32);
        let q_pos = match self.first {
            First::BottomRight => kv_len - q_len + q_idx,
            First::At(first) => first + q_idx,
        };
        let (batch, head, kv_head) = (query.batch as i32, query.head as i32, self.kv_head(query));
        let q = self.q.row(query.batch, query.head, queries.start + query.q_idx);
        let score = |(key, kv_pos)| {
            let site = Site { batch, head, q_idx, q_pos, kv_pos, q_len, kv_len };
            if self.hides(site) {
                return f64::NEG_INFINITY;
            }
            self.modify(site, precision.dot(q, self.k.row(query.batch, kv_head, key)), precision)
        };
        keys.clone().zip(0..).map(score).collect()
    }

    fn hides(&self, site: Site) -> bool {
        let distance = site.q_pos.abs_diff(site.kv_pos) as usize;
        let is_after = site.kv_pos > site.q_pos;
        let reach = if is_after { self.window_right } else { self.window_left };
        (self.causal && is_after)
            || reach.is_some_and(|reach| distance > reach)
            || self.visible.is_some_and(|visible| !visible(site))
    }

    fn modify(&self, site: Site, dot: f64, precision: Precision) -> f64 {
        let mut score = precision.round(self.scale * dot);
        if let Some(cap) = self.softcap {
            score = precision.round(cap * precision.round(precision.round(score / cap).tanh()));
        }
        if let Some(slopes) = self.alibi_slopes {
            let penalty = f64::from(slopes[site.head as usize]) * f64::from(site.q_pos.abs_diff(site.kv_pos));
            score = precision.round(score - precision.round(penalty));
        }
        if let Some(custom) = self.score {
            score = precision.round(custom(site, score));
        }
        // `-inf` hides a key whatever its score is.
        let add = |bias: f64| if bias == f64::NEG_INFINITY { bias } else { precision.round(score + bias) };
        self.bias.map_or(score, |bias| add(bias(site)))
    }

    fn kv_head(&self, query: Query) -> usize {
        query.head / (self.q.heads / self.k.heads)
    }
}
