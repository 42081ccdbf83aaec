//! The backward pass, by the chain rule. The slope of a score function is a finite difference, so that nothing is
//! shared with the generator's derivatives.
//!
//! The plain version starts, as a kernel does, from the output in the problem's type and the LSE in f32.

use rayon::prelude::*;

use crate::int8::largest;
use crate::{Attention, Dropout, ExpectedTensor, Precision, Query, Rows, Site};

/// Half the width of a finite difference. Its error is then below an f32's, and a kink is rarely inside it.
const DIFFERENCE_STEP: f64 = 1.0 / (1 << 22) as f64;

/// How far a sum in f32 may move a score of up to 1.
const SCORE_ROUNDING: f64 = 1.0 / (1 << 20) as f64;
/// A slope that changes by more than this within that distance has a kink.
const KINK: f64 = 1e-2;

/// The gradient of a score with more weight than this is a difference of nearly equal sums.
const DOMINANT: f64 = 0.5;

/// What the backward pass is given, beside the problem.
#[non_exhaustive]
pub struct Upstream<'a> {
    /// The gradient of the output, in the layout of Q.
    pub grad_out: Rows<'a>,
    /// The gradient of the LSE.
    pub grad_lse: Option<&'a (dyn Fn(Query) -> f64 + Sync)>,
    /// What the forward pass dropped.
    pub dropout: Option<Dropout<'a>>,
    /// The shape of the additive mask, if its gradient is wanted. An axis of length 1 broadcasts.
    pub mask_shape: Option<[usize; 4]>,
}

impl<'a> Upstream<'a> {
    /// For a loss that depends only on the output.
    pub fn new(grad_out: Rows<'a>) -> Self {
        Self { grad_out, grad_lse: None, dropout: None, mask_shape: None }
    }
}

/// The gradients, in f64 and by plain attention.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExpectedGradients {
    /// By query and channel.
    pub q: ExpectedTensor,
    /// By key and channel. A row names a key head, and a position in the sequence.
    pub k: ExpectedTensor,
    /// As `k`.
    pub v: ExpectedTensor,
    /// By a row's head. It is empty without sinks.
    pub sinks: ExpectedTensor,
    /// By the mask's own four indices. It is empty without a `mask_shape`.
    pub mask: ExpectedTensor,
}

/// A row of a gradient while it is summed.
#[derive(Clone)]
struct Sum {
    values: Vec<f64>,
    is_reached: bool,
}

impl Sum {
    fn zeros(count: usize, dim: usize) -> Vec<Self> {
        vec![Self { values: vec![0.0; dim], is_reached: false }; count]
    }

    fn add(&mut self, precision: Precision, weight: f64, row: &[f32]) {
        precision.accumulate(&mut self.values, precision.round(weight), row);
        self.is_reached = true;
    }
}

/// What the queries of one key head of one sequence contribute, in one precision.
struct Share {
    q: Vec<Sum>,
    k: Vec<Sum>,
    v: Vec<Sum>,
    /// A head, and a term of its sink's gradient.
    sinks: Vec<(usize, f64)>,
    /// A row-major index into the mask, and a term of its gradient.
    mask: Vec<(usize, f64)>,
    /// The largest size, before anything cancels, of a dominant key's term of `q` or `k`.
    largest_term: f64,
}

impl<'a> Attention<'a> {
    /// Computes every gradient, on all threads, to check results of the given type.
    pub fn expect_gradients(&self, upstream: &Upstream<'a>, precision: Precision) -> ExpectedGradients {
        let both = |group| (group, [Precision::F64, precision].map(|its| self.share(group, upstream, its)));
        let shares: Vec<_> = self.groups().into_par_iter().map(both).collect();
        let names =
            [("grad_q", "query"), ("grad_k", "key"), ("grad_v", "key"), ("grad_sinks", "row"), ("grad_mask", "query")];
        let [mut q, mut k, mut v, mut sinks, mut mask] =
            names.map(|(name, row)| ExpectedTensor::new(name, row, precision));
        for &((batch, head), [ref exact, ref plain]) in &shares {
            let push = |tensor: &mut ExpectedTensor, row, (exact, plain): (&Sum, &Sum), factor: f64| {
                for (column, (wide, narrow)) in exact.values.iter().zip(&plain.values).enumerate() {
                    tensor.push(row, column, [factor * wide, precision.round(factor * narrow)], exact.is_reached);
                }
            };
            for (query, sums) in self.queries_of((batch, head)).zip(exact.q.iter().zip(&plain.q)) {
                push(&mut q, query, sums, self.scale);
            }
            for key in 0..exact.k.len() {
                push(&mut k, Query { batch, head, q_idx: key }, (&exact.k[key], &plain.k[key]), self.scale);
                push(&mut v, Query { batch, head, q_idx: key }, (&exact.v[key], &plain.v[key]), 1.0);
            }
        }
        let shares: Vec<&[Share; 2]> = shares.iter().map(|(_, both)| both).collect();
        // A row with one key has no gradient. Plain attention may happen to find that, but sums in f32 need not.
        let largest_term = shares.iter().map(|[exact, _]| exact.largest_term).fold(0.0, f64::max);
        let least = 2.0 * Precision::F32.step(self.scale.abs() * largest_term) / precision.step(1.0);
        (q.least_magnitude, k.least_magnitude) = (least, least);
        let sink_count = self.sinks.map_or(0, <[f32]>::len);
        gather(&mut sinks, [1, sink_count, 1, 1], &shares, |share| &share.sinks);
        gather(&mut mask, upstream.mask_shape.unwrap_or_default(), &shares, |share| &share.mask);
        ExpectedGradients { q, k, v, sinks, mask }
    }

    fn share(&self, group: (usize, usize), upstream: &Upstream<'a>, precision: Precision) -> Share {
        let (wide, sequence) = (precision.accumulator(), &self.sequences[group.0]);
        let mut share = Share {
            q: Sum::zeros(self.group() * sequence.queries.len(), self.q.dim),
            k: Sum::zeros(sequence.keys.len(), self.k.dim),
            v: Sum::zeros(sequence.keys.len(), self.v.dim),
            sinks: Vec::new(),
            mask: Vec::new(),
            largest_term: 0.0,
        };
        for (query, grad_q) in self.queries_of(group).zip(&mut share.q) {
            let (q, grad_out) = (self.q_row(query), self.row_of(&upstream.grad_out, query));
            let saved = self.row_with_dropout(query, Precision::F64, upstream.dropout);
            let along_out: f64 =
                saved.out.iter().zip(grad_out).map(|(&out, &grad)| precision.round(out) * f64::from(grad)).sum();
            let (lse, baseline) =
                (wide.round(saved.lse), wide.round(along_out - upstream.grad_lse.map_or(0.0, |grad| grad(query))));
            let spread = saved.out.iter().zip(grad_out).map(|(out, &grad)| (out * f64::from(grad)).powi(2));
            let size = spread.sum::<f64>().sqrt().max(along_out.abs());
            share.sinks.extend(
                self.sinks.map(|sinks| (query.head, -wide.exp_below(sinks[query.head].into(), lse) * baseline)),
            );

            for (key, site) in self.sites(query).enumerate().filter(|&(_, site)| !self.hides(site)) {
                let (k, v) = (self.k_row(query, key), self.v_row(query, key));
                let scaled = precision.round(self.scale * precision.dot(q, k));
                let score = self.score_from(site, scaled, precision);
                if score == f64::NEG_INFINITY {
                    continue;
                }
                let (weight, kept) =
                    (precision.round(wide.exp_below(score, lse)), upstream.dropout.map_or(1.0, |factor| factor(site)));
                let by_score = precision.round(weight * (kept * precision.dot(grad_out, v) - baseline));
                share.mask.extend(upstream.mask_shape.map(|shape| (mask_index(shape, site), by_score)));
                let across = (precision != Precision::F64).then(|| self.slope_across_kink(site, q, k)).flatten();
                let by_product = by_score * across.unwrap_or_else(|| self.slope(site, scaled));
                if weight > DOMINANT {
                    share.largest_term = share.largest_term.max(size * f64::from(largest(q.iter().chain(k))));
                }
                grad_q.add(precision, by_product, k);
                share.k[key].add(precision, by_product, q);
                share.v[key].add(precision, weight * kept, grad_out);
            }
        }
        share
    }

    /// How fast the final score grows with the scaled dot product.
    fn slope(&self, site: Site, scaled: f64) -> f64 {
        if self.softcap.is_none() && self.score.is_none() {
            return 1.0;
        }
        let at = |shift: f64| self.unbiased_score(site, scaled + shift, Precision::F64);
        (at(DIFFERENCE_STEP) - at(-DIFFERENCE_STEP)) / (2.0 * DIFFERENCE_STEP)
    }

    /// Where rounding decides on which side of a kink a score falls, as for `abs` at 0, either side's slope is right. This
    /// is the one further from the exact slope.
    fn slope_across_kink(&self, site: Site, q: &[f32], k: &[f32]) -> Option<f64> {
        self.score?;
        let scaled = self.scale * Precision::F64.dot(q, k);
        let reach = SCORE_ROUNDING * scaled.abs().max(1.0);
        let [below, above] = [-reach, reach].map(|shift| self.slope(site, scaled + shift));
        ((above - below).abs() > KINK * above.abs().max(1.0)).then(|| {
            let exact = self.slope(site, scaled);
            if (above - exact).abs() > (below - exact).abs() { above } else { below }
        })
    }
}

fn mask_index(shape: [usize; 4], site: Site) -> usize {
    let index = [site.batch, site.head, site.q_idx, site.kv_pos];
    shape.into_iter().zip(index).fold(0, |flat, (len, at)| flat * len + if len == 1 { 0 } else { at as usize })
}

/// Adds up the terms of a tensor that several groups contribute to.
fn gather(
    tensor: &mut ExpectedTensor,
    shape: [usize; 4],
    shares: &[&[Share; 2]],
    terms: fn(&Share) -> &[(usize, f64)],
) {
    let len = shape.iter().product();
    let (mut sums, mut magnitudes) = (vec![[0.0; 2]; len], vec![None; len]);
    for [exact, plain] in shares {
        for &(at, term) in terms(exact) {
            sums[at][0] += term;
            *magnitudes[at].get_or_insert(0.0) += term * term;
        }
        terms(plain).iter().for_each(|&(at, term)| sums[at][1] = Precision::F32.round(sums[at][1] + term));
    }
    // Each term has a few rounding errors of its own, and with so few sums plain attention's may happen to cancel.
    tensor.least_magnitude = 4.0 * magnitudes.iter().flatten().copied().fold(0.0, f64::max).sqrt();
    let [_, heads, rows, columns] = shape;
    for (at, (sum, magnitude)) in sums.into_iter().zip(magnitudes).enumerate() {
        let row =
            Query { batch: at / columns / rows / heads, head: at / columns / rows % heads, q_idx: at / columns % rows };
        tensor.push(row, at % columns, sum, magnitude.is_some());
    }
}
