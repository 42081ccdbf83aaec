//! What a case's result must be.

use anyhow::{Error, Result, bail, ensure};
use attn_reference::{Attention, Expected, First, Precision, Query, Site, region};
use attnsmith::{Align, DType};
use fastrand::Rng;

use crate::case::{Case, Values};
use crate::data::{Data, rows};
use crate::host::Host;
use crate::staged::Written;

/// The multiplications that the reference may spend on a case. Beyond them it computes a sample of the rows.
const WORK_BUDGET: usize = 1 << 24;
/// What the rest of a score costs, in multiplications.
const WORK_PER_SCORE: usize = 64;
const FEWEST_ROWS: usize = 8;
/// Well above an f32 logarithm's error, and below what one key in 5,000 adds.
const COUNT_TOLERANCE: f64 = 1e-4;

pub struct Judge<'a> {
    case: &'a Case,
    data: &'a Data,
    queries: Vec<Query>,
    expected: Expected,
}

impl<'a> Judge<'a> {
    pub fn new(case: &'a Case, data: &'a Data) -> Self {
        let score = case.custom.and_then(|custom| custom.score).map(|(_, score)| score);
        let score = score.map(|score| move |site, value| score(&data.params, site, value));
        let bias = data.mask.as_ref().filter(|mask| mask.dtype != DType::Bool);
        let bias = bias.map(|bias| move |site: Site| bias.at(&[site.batch, site.head, site.q_idx, site.kv_pos]));
        let visible = |site| is_visible(case, data, site);
        let [q, k, v] = [&data.q, &data.k, &data.v].map(|host| rows(case.layout, &host.values, &host.shape));
        let plain = Attention::new(q, k, v);
        let attention = Attention {
            sequences: data.sequences.clone(),
            first: match case.align {
                Align::TopLeft => First::At(0),
                Align::Offset(first) => First::At(first),
                _ => First::BottomRight,
            },
            scale: case.scale.map_or(plain.scale, f64::from),
            softcap: case.softcap.map(f64::from),
            alibi_slopes: data.alibi_slopes.as_ref().map(|slopes| &slopes.values[..]),
            score: score.as_ref().map(|score| score as _),
            bias: bias.as_ref().map(|bias| bias as _),
            causal: case.causal,
            window_left: case.window_left,
            window_right: case.window_right,
            visible: Some(&visible),
            sinks: data.sinks.as_ref().map(|sinks| &sinks.values[..]),
            keep_probs: case.probs,
            ..plain
        };
        let precision = match case.dtype {
            DType::F16 => Precision::F16,
            DType::Bf16 => Precision::Bf16,
            _ => Precision::F32,
        };
        let queries = attention.queries();
        let expected = attention.expect(sample(case, data, &queries), precision);
        Self { case, data, queries, expected }
    }

    pub fn check(&self, written: &Written) -> Result<()> {
        let Self { case, data, expected, .. } = self;
        let [_, heads, q_len, kv_len] = case.score_shape();
        let out = rows(case.layout, &written.out, &written.out_shape);
        let token = |query: Query| data.sequences[query.batch].queries.start + query.q_idx;
        let out_at = |query: Query, channel| written.out[out.offset(query.batch, query.head, token(query)) + channel];
        let stats_row = |query: Query| match case.is_ragged() {
            true => query.head * written.out_shape[0] + token(query),
            false => (query.batch * heads + query.head) * q_len + query.q_idx,
        };

        self.require_numbers("out", case.v_dim, out_at)?;
        expected.check_out(out_at).map_err(Error::msg)?;
        if let Some(lse) = &written.lse {
            self.require_numbers("lse", 1, |query, _| lse[stats_row(query)])?;
            expected.check_lse(|query| lse[stats_row(query)]).map_err(Error::msg)?;
            if case.values == Values::Counting {
                self.check_counts(|query| lse[stats_row(query)])?;
            }
        }
        if let Some(probs) = &written.probs {
            let weight = |query, key| probs[stats_row(query) * kv_len + key];
            self.require_numbers("probs", kv_len, weight)?;
            expected.check_probs(weight).map_err(Error::msg)?;
            let is_unused = |query: Query, key| key >= data.sequences[query.batch].keys.len();
            self.forbid("a weight past kv_len", kv_len, |query, key| {
                is_unused(query, key) && weight(query, key) != 0.0
            })?;
        }
        self.check_spare_tokens(written)
    }

    /// Covers the rows that the sample leaves out.
    fn require_numbers(&self, name: &str, columns: usize, value: impl Fn(Query, usize) -> f32) -> Result<()> {
        self.forbid(&format!("NaN or unwritten {name}"), columns, |query, column| value(query, column).is_nan())
    }

    fn forbid(&self, fault: &str, columns: usize, is_wrong: impl Fn(Query, usize) -> bool) -> Result<()> {
        let elements = self.queries.iter().flat_map(|&query| (0..columns).map(move |column| (query, column)));
        let marked = elements.map(|(query, column)| (query, column, is_wrong(query, column)));
        ensure!(!marked.clone().any(|(.., wrong)| wrong), "{fault}; {}", region(marked));
        Ok(())
    }

    fn check_counts(&self, lse: impl Fn(Query) -> f32) -> Result<()> {
        let is_wrong = |query, exact: f64| (f64::from(lse(query)) - exact).abs() > COUNT_TOLERANCE;
        let rows = || self.expected.exact_rows().map(|(query, row)| (query, row.lse));
        if let Some((query, exact)) = rows().find(|&(query, exact)| is_wrong(query, exact)) {
            let marked = rows().map(|(query, exact)| (query, 0, is_wrong(query, exact)));
            bail!(
                "query {} sees {:.1} keys, not {:.1}; {}",
                query.q_idx,
                lse(query).exp(),
                exact.exp(),
                region(marked)
            );
        }
        Ok(())
    }

    /// Tokens outside every sequence have output 0 and LSE `-inf`.
    fn check_spare_tokens(&self, written: &Written) -> Result<()> {
        let (spare, tokens) = (self.case.spare_tokens, written.out_shape[0]);
        if spare > 0 {
            let out = &written.out[(tokens - spare) * self.case.q_heads * self.case.v_dim..];
            ensure!(out.iter().all(|&value| value == 0.0), "out is not 0 after the last sequence");
            let mut lse =
                written.lse.iter().flat_map(|lse| lse.chunks(tokens)).flat_map(|head| &head[tokens - spare..]);
            ensure!(lse.all(|&value| value == f32::NEG_INFINITY), "lse is not -inf after the last sequence");
        }
        Ok(())
    }
}

fn is_visible(case: &Case, data: &Data, site: Site) -> bool {
    let shows = |mask: &Host, index: &[i32]| mask.dtype != DType::Bool || (mask.at(index) != 0.0) != case.true_hides;
    data.mask.iter().all(|mask| shows(mask, &[site.batch, site.head, site.q_idx, site.kv_pos]))
        && data.key_padding.iter().all(|padding| shows(padding, &[site.batch, site.kv_pos]))
        && case.custom.and_then(|custom| custom.mask).is_none_or(|(_, mask)| mask(&data.params, site))
}

/// The rows that fit the budget. Up to half are at the ends of sequences and tiles, where faults gather.
fn sample(case: &Case, data: &Data, queries: &[Query]) -> Vec<Query> {
    let work_per_row = case.score_shape()[3].max(1) * (case.qk_dim + case.v_dim + WORK_PER_SCORE);
    let (count, mut rng) = ((WORK_BUDGET / work_per_row).max(FEWEST_ROWS), Rng::with_seed(1));
    let is_edge = |query: &Query| {
        matches!(query.q_idx % 64, 0 | 63) || query.q_idx + 1 == data.sequences[query.batch].queries.len()
    };
    let (mut chosen, mut rest): (Vec<Query>, Vec<Query>) = queries.iter().partition(|query| is_edge(query));
    rng.shuffle(&mut chosen);
    rest.extend(chosen.drain(chosen.len().min(count / 2)..));
    rng.shuffle(&mut rest);
    chosen.extend(rest.into_iter().take(count - chosen.len()));
    chosen.sort_by_key(|query| (query.batch, query.head, query.q_idx));
    chosen
}
