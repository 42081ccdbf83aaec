//! Plain 8-bit attention, whose error is the measure for 8-bit kernels.
//!
//! It has one INT8 scale for a head's queries and one for its keys, so no granularity is coarser.

use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

use crate::attention::Softmax;
use crate::{Attention, Expected, Precision, Query, Row, Site};

const INT8_MAX: f32 = 127.0;
const E4M3_MAX: f64 = 448.0;
const FEW_KEYS: usize = 4;

/// The choices of 8-bit arithmetic that change its error.
#[derive(Clone, Copy, Debug)]
pub struct Int8 {
    smooth_k: bool,
    fp8_values: bool,
}

impl Int8 {
    /// `smooth_k` takes K's mean out before K is rounded. `fp8_values` makes P·V E4M3 and not f16.
    pub fn new(smooth_k: bool, fp8_values: bool) -> Self {
        Self { smooth_k, fp8_values }
    }

    /// Rounds a weight or a value, of a set whose largest magnitude is `top`.
    fn round(self, value: f64, top: f64) -> f64 {
        match self.fp8_values {
            true if top > 0.0 => round_e4m3(value / top * E4M3_MAX) * top / E4M3_MAX,
            _ => Precision::F16.round(value),
        }
    }
}

/// One key head of one sequence, after rounding.
struct Rounded {
    mean: Vec<f32>,
    /// Without the mean.
    keys: Vec<Vec<f32>>,
    values: Vec<Vec<f32>>,
    /// The largest magnitude in each query head of the group.
    q_tops: Vec<f32>,
}

impl Attention<'_> {
    /// As [`expect`](Self::expect), with plain 8-bit attention as the measure.
    pub fn expect_int8(&self, queries: Vec<Query>, precision: Precision, int8: Int8) -> Expected {
        let rounded: Vec<Rounded> = self.groups().into_par_iter().map(|group| self.round_group(group, int8)).collect();
        // An LSE's error is a weighted mean of its scores' errors. It is largest in the few rows that have few keys,
        // where plain attention may be lucky, so those are measured by the scores.
        let score_error = AtomicU64::new(0);
        let mut expected = Expected::new(queries, precision, |query| {
            let rounded = &rounded[query.batch * self.k.heads + query.head / self.group()];
            let scores = self.int8_scores(query, rounded);
            // Positive floats are ordered as their bits are.
            score_error.fetch_max(self.first_scores_error(query, &scores).to_bits(), Ordering::Relaxed);
            [self.row(query, Precision::F64), self.int8_row(query, scores, rounded, precision, int8)]
        });
        expected.score_error = f64::from_bits(score_error.into_inner());
        expected
    }

    /// The largest error among a row's first few visible scores.
    fn first_scores_error(&self, query: Query, scores: &[f64]) -> f64 {
        let exact = Precision::F64;
        let visible = self.sites(query).enumerate().zip(scores).filter(|(_, score)| score.is_finite());
        let error = |((key, site), score): ((usize, Site), &f64)| {
            let scaled = self.scale * exact.dot(self.q_row(query), self.k_row(query, key));
            (score - self.score_from(site, scaled, exact)).abs()
        };
        visible.take(FEW_KEYS).map(error).fold(0.0, f64::max)
    }

    fn round_group(&self, (batch, kv_head): (usize, usize), int8: Int8) -> Rounded {
        let (reader, count) =
            (Query { batch, head: kv_head * self.group(), q_idx: 0 }, self.sequences[batch].keys.len());
        let (keys, values) =
            ((0..count).map(|key| self.k_row(reader, key)), (0..count).map(|key| self.v_row(reader, key)));
        let share = if int8.smooth_k { (count as f64).recip() } else { 0.0 };
        let mean = Precision::F64.mix(self.k.dim, keys.clone().map(|row| (share, row)));
        let mean: Vec<f32> = mean.into_iter().map(|mean| mean as f32).collect();
        let keys: Vec<Vec<f32>> = keys.map(|row| row.iter().zip(&mean).map(|(k, mean)| k - mean).collect()).collect();
        let k_top = largest(keys.iter().flatten());

        let v_tops: Vec<f32> =
            (0..self.v.dim).map(|channel| largest(values.clone().map(|row| &row[channel]))).collect();
        let round_value = |(&value, &top): (&f32, &f32)| int8.round(value.into(), top.into()) as f32;
        let mut q_tops = vec![0f32; self.group()];
        for query in self.queries_of((batch, kv_head)) {
            let top = &mut q_tops[query.head % self.group()];
            *top = top.max(largest(self.q_row(query)));
        }
        Rounded {
            mean,
            keys: keys.iter().map(|row| round_int8(row, k_top)).collect(),
            values: values.map(|row| row.iter().zip(&v_tops).map(round_value).collect()).collect(),
            q_tops,
        }
    }

    fn int8_scores(&self, query: Query, rounded: &Rounded) -> Vec<f64> {
        let q = round_int8(self.q_row(query), rounded.q_tops[query.head % self.group()]);
        let shift = Precision::F64.dot(self.q_row(query), &rounded.mean);
        self.scores(query, Precision::F32, |key| Precision::F64.dot(&q, &rounded.keys[key]) + shift)
    }

    fn int8_row(&self, query: Query, scores: Vec<f64>, rounded: &Rounded, precision: Precision, int8: Int8) -> Row {
        let (exact, wide) = (Precision::F64, Precision::F32);
        let Softmax { terms, sum, lse } = self.softmax(query, scores, wide);
        let seen = terms.into_iter().zip(&rounded.values).filter(|(term, _)| *term != 0.0);
        let out = exact.mix(self.v.dim, seen.map(|(term, row)| (int8.round(term, 1.0) / sum, &row[..])));
        Row { out: out.into_iter().map(|value| precision.round(value)).collect(), lse, probs: Vec::new() }
    }
}

pub(crate) fn largest<'a>(values: impl IntoIterator<Item = &'a f32>) -> f32 {
    values.into_iter().fold(0.0, |top, value| value.abs().max(top))
}

fn round_int8(row: &[f32], top: f32) -> Vec<f32> {
    let step = (top / INT8_MAX).max(f32::MIN_POSITIVE);
    row.iter().map(|value| (value / step).round_ties_even() * step).collect()
}

/// Three bits after the point, and nothing finer than 2^-9.
fn round_e4m3(value: f64) -> f64 {
    const EXPONENT_BITS: u64 = 0x7ff << 52;
    let step = (f64::from_bits(value.to_bits() & EXPONENT_BITS) / 8.0).max(1.0 / 512.0);
    (value / step).round_ties_even() * step
}

#[test]
fn e4m3_has_three_bits_and_subnormals() {
    assert_eq!([448.0, -17.0, 19.0, 0.003, 0.0009].map(round_e4m3), [448.0, -16.0, 20.0, 2.0 / 512.0, 0.0]);
}
