//! What a case's result must be.

use std::collections::BTreeMap;
use std::ops::Index;

use anyhow::{Error, Result, bail, ensure};
use attn_reference::{Expected, ExpectedTensor, Int8, Query, region};
use fastrand::Rng;

use crate::case::{Case, Values};
use crate::data::Data;
use crate::gradient_judge::GradientJudge;
use crate::host::Host;
use crate::layout::rows;
use crate::oracle::{precision, with_reference};

/// The multiplications that the reference may spend on a case. Beyond them it computes a sample of the rows.
const WORK_BUDGET: usize = 1 << 24;
/// What the rest of a score costs, in multiplications.
const WORK_PER_SCORE: usize = 64;
const FEWEST_ROWS: usize = 8;
/// Well above an f32 logarithm's error, and below what one key in 5,000 adds.
const COUNT_TOLERANCE: f64 = 1e-4;

/// What a run wrote, by the names of a result file.
pub struct Written {
    pub tensors: BTreeMap<&'static str, Host>,
    /// The bits that it set.
    pub status: i32,
}

impl Written {
    pub fn get(&self, name: &str) -> Option<&Host> {
        self.tensors.get(name)
    }
}

impl Index<&str> for Written {
    type Output = Host;

    fn index(&self, name: &str) -> &Host {
        &self.tensors[name]
    }
}

pub enum Judge<'a> {
    Forward(ForwardJudge<'a>),
    Backward(GradientJudge<'a>),
}

impl<'a> Judge<'a> {
    pub fn new(case: &'a Case, data: &'a Data) -> Self {
        match &data.saved {
            Some(saved) => Self::Backward(GradientJudge::new(case, data, saved)),
            None => Self::Forward(ForwardJudge::new(case, data)),
        }
    }

    pub fn check(&self, written: &Written) -> Result<()> {
        ensure!(written.status == 0, "the inputs are valid, but the status word gained {:#x}", written.status);
        match self {
            Self::Forward(judge) => judge.check(written),
            Self::Backward(judge) => judge.check(written),
        }
    }
}

pub struct ForwardJudge<'a> {
    case: &'a Case,
    data: &'a Data,
    queries: Vec<Query>,
    expected: Expected,
    mass: Option<ExpectedTensor>,
}

impl<'a> ForwardJudge<'a> {
    fn new(case: &'a Case, data: &'a Data) -> Self {
        with_reference(case, data, |attention, dropout| {
            let (queries, precision) = (attention.queries(), precision(case.dtype));
            let chosen = sample(case, data, &queries);
            let expected = match case.int8 {
                Some(int8) => attention.expect_int8(chosen, precision, Int8::new(int8.smooth_k, int8.pv.is_fp8())),
                None => attention.expect_with_dropout(chosen, precision, dropout),
            };
            Self {
                case,
                data,
                queries,
                expected,
                mass: case.key_mass.map(|last| attention.expect_mass(last, precision)),
            }
        })
    }

    fn check(&self, written: &Written) -> Result<()> {
        let Self { case, data, expected, .. } = self;
        let (out, index) = (&written["out"].values, rows(case.layout, &written["out"]));
        let token = |query: Query| data.sequences[query.batch].queries.start + query.q_idx;
        let out_at = |query: Query, channel| out[index.offset(query.batch, query.head, token(query)) + channel];
        self.require_numbers("out", case.v_dim, out_at)?;
        expected.check_out(out_at).map_err(Error::msg)?;
        if let Some(lse) = written.get("lse") {
            let lse = |query| lse.values[data.stats_row(case, query)];
            self.require_numbers("lse", 1, |query, _| lse(query))?;
            expected.check_lse(lse).map_err(Error::msg)?;
            if case.values == Values::Counting {
                self.check_counts(lse)?;
            }
        }
        if let Some(probs) = written.get("probs") {
            let weight = |query, key| probs.values[data.stats_row(case, query) * probs.dim() + key];
            self.require_numbers("probs", probs.dim(), weight)?;
            expected.check_probs(weight).map_err(Error::msg)?;
            let is_unused = |query: Query, key| key >= data.sequences[query.batch].keys.len();
            self.forbid("a weight past kv_len", probs.dim(), |query, key| {
                is_unused(query, key) && weight(query, key) != 0.0
            })?;
        }
        self.mass.iter().try_for_each(|expected| self.check_mass(expected, &written["key_mass"]))?;
        self.check_spare_tokens(written)
    }

    fn check_mass(&self, expected: &ExpectedTensor, mass: &Host) -> Result<()> {
        expected
            .check(|row, key| mass.at(&[row.batch as i32, row.head as i32, key as i32]) as f32)
            .map_err(Error::msg)?;
        for (row, keys) in mass.values.chunks(mass.dim().max(1)).enumerate() {
            let batch = row / self.case.kv_heads;
            let unused = &keys[self.data.sequences[batch].keys.len()..];
            ensure!(unused.iter().all(|&mass| mass == 0.0), "key_mass is not 0 past the length of sequence {batch}");
        }
        Ok(())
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
        let (spare, tokens) = (self.case.spare_tokens, written["out"].shape[0]);
        if spare > 0 {
            let out = &written["out"].values[(tokens - spare) * self.case.q_heads * self.case.v_dim..];
            ensure!(out.iter().all(|&value| value == 0.0), "out is not 0 after the last sequence");
            let mut lse = written
                .get("lse")
                .into_iter()
                .flat_map(|lse| lse.values.chunks(tokens))
                .flat_map(|head| &head[tokens - spare..]);
            ensure!(lse.all(|&value| value == f32::NEG_INFINITY), "lse is not -inf after the last sequence");
        }
        Ok(())
    }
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
