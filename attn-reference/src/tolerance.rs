//! The tolerance rule: against f64, the largest error is at most twice, and the mean error at most 1.5 times, that
//! of plain attention in the same type, plus one rounding step.

use rayon::prelude::*;

use crate::region::region_of;
use crate::{Attention, Dropout, Precision, Query, Row};

/// Some rows of a result, in f64 and by plain attention.
#[derive(Debug)]
pub struct Expected {
    precision: Precision,
    rows: Vec<(Query, Row, Row)>,
    /// The largest error of a plain score, if that is what limits the LSE's.
    pub(crate) score_error: f64,
}

/// Errors against f64 that the rule allows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Errors {
    /// The largest.
    pub max: f64,
    /// The limit on that.
    pub max_allowed: f64,
}

/// One element of a result.
#[derive(Clone, Copy, Debug)]
struct Sample {
    query: Query,
    column: usize,
    got: f64,
    exact: f64,
    plain: f64,
    /// Errors are measured in this.
    unit: f64,
    /// Whether only the exact value will do.
    strict: bool,
}

impl Sample {
    fn error(&self, value: f64) -> f64 {
        if value == self.exact { 0.0 } else { (value - self.exact).abs() / self.unit }
    }

    /// Infinite for a value that no tolerance excuses.
    fn our_error(&self) -> f64 {
        let error = self.error(self.got);
        if error.is_nan() || (self.strict && error != 0.0) { f64::INFINITY } else { error }
    }
}

impl Attention<'_> {
    /// Computes the given rows, on all threads, to check a result of the given type.
    pub fn expect(&self, queries: Vec<Query>, precision: Precision) -> Expected {
        self.expect_with_dropout(queries, precision, None)
    }

    /// As [`expect`](Self::expect).
    pub fn expect_with_dropout(
        &self,
        queries: Vec<Query>,
        precision: Precision,
        dropout: Option<Dropout<'_>>,
    ) -> Expected {
        Expected::new(queries, precision, |query| {
            [Precision::F64, precision].map(|its| self.row_with_dropout(query, its, dropout))
        })
    }
}

/// A whole tensor, such as a gradient, in f64 and by plain attention.
#[derive(Debug)]
pub struct ExpectedTensor {
    name: &'static str,
    /// What the third index counts.
    row: &'static str,
    precision: Precision,
    samples: Vec<Sample>,
    /// The rounding step is taken at no less than this. It is for sums whose terms cancel.
    pub(crate) least_magnitude: f64,
}

impl ExpectedTensor {
    pub(crate) fn new(name: &'static str, row: &'static str, precision: Precision) -> Self {
        Self { name, row, precision, samples: Vec::new(), least_magnitude: 0.0 }
    }

    /// `is_reached` says whether any visible key adds to the element.
    pub(crate) fn push(&mut self, query: Query, column: usize, [exact, plain]: [f64; 2], is_reached: bool) {
        self.samples.push(Sample { query, column, got: 0.0, exact, plain, unit: 1.0, strict: !is_reached });
    }

    /// Checks the tensor, given by row and column. An element that no visible key adds to must be exactly 0.
    pub fn check(&self, got: impl Fn(Query, usize) -> f32) -> Result<Errors, String> {
        let samples =
            self.samples.iter().map(|&sample| Sample { got: got(sample.query, sample.column).into(), ..sample });
        judge([self.name, self.row], samples, |magnitude| self.precision.step(magnitude.max(self.least_magnitude)), 0.0)
    }
}

impl Expected {
    /// `rows` gives the exact row and the plain one.
    pub(crate) fn new(queries: Vec<Query>, precision: Precision, rows: impl Fn(Query) -> [Row; 2] + Sync) -> Self {
        let both = |query| {
            let [exact, plain] = rows(query);
            (query, exact, plain)
        };
        Self { precision, rows: queries.into_par_iter().map(both).collect(), score_error: 0.0 }
    }

    /// The rows, in f64.
    pub fn exact_rows(&self) -> impl Iterator<Item = (Query, &Row)> {
        self.rows.iter().map(|(query, exact, _)| (*query, exact))
    }

    /// Checks the output, given by row and channel. A row with no visible key must be exactly 0.
    pub fn check_out(&self, got: impl Fn(Query, usize) -> f32) -> Result<Errors, String> {
        let samples = self.samples(|row| &row.out, got);
        let samples = samples.map(|(sample, row)| Sample { strict: row.lse == f64::NEG_INFINITY, ..sample });
        judge(["out", "query"], samples, |magnitude| self.precision.step(magnitude), 0.0)
    }

    /// Checks the weights, given by row and key. A hidden key's must be exactly 0.
    pub fn check_probs(&self, got: impl Fn(Query, usize) -> f32) -> Result<Errors, String> {
        let samples = self.samples(|row| &row.probs, got);
        let samples = samples.map(|(sample, _)| Sample { strict: sample.exact == 0.0, ..sample });
        judge(["probs", "query"], samples, |magnitude| self.precision.step(magnitude), 0.0)
    }

    /// Checks the LSE, with errors in rounding steps.
    ///
    /// Its step is one of the denominator in the problem's type, and one in f32 for each of the two terms that are
    /// added. That is taken row by row, so that one huge LSE can't excuse errors in the others.
    pub fn check_lse(&self, got: impl Fn(Query) -> f32) -> Result<Errors, String> {
        let samples = self.samples(|row| std::slice::from_ref(&row.lse), |query, _| got(query));
        let samples = samples.map(|(sample, _)| Sample {
            unit: self.precision.step(1.0) + 2.0 * Precision::F32.step(sample.exact.abs()),
            strict: sample.exact.is_infinite(),
            ..sample
        });
        judge(["lse", "query"], samples, |_| 1.0, self.score_error)
    }

    fn samples(
        &self,
        values: fn(&Row) -> &[f64],
        got: impl Fn(Query, usize) -> f32,
    ) -> impl Iterator<Item = (Sample, &Row)> {
        let elements = self.rows.iter().flat_map(move |(query, exact, plain)| {
            values(exact).iter().zip(values(plain)).enumerate().map(move |element| (*query, exact, element))
        });
        elements.map(move |(query, row, (column, (&exact, &plain)))| {
            (Sample { query, column, got: got(query, column).into(), exact, plain, unit: 1.0, strict: false }, row)
        })
    }
}

/// The largest and the sum of some magnitudes.
#[derive(Default)]
struct Spread {
    max: f64,
    sum: f64,
}

impl Spread {
    fn add(&mut self, value: f64) {
        self.max = self.max.max(value);
        self.sum += value;
    }
}

/// An error up to `excused` is never too large on its own, but it counts in the mean.
fn judge(
    [name, row]: [&str; 2],
    samples: impl Iterator<Item = Sample>,
    step: impl Fn(f64) -> f64,
    excused: f64,
) -> Result<Errors, String> {
    let describe = |&Sample { query: Query { batch, head, q_idx }, column, got, exact, .. }| {
        format!("{name}[{batch},{head},{q_idx},{column}] is {got:.4e}, not {exact:.4e}")
    };
    let samples: Vec<Sample> = samples.collect();
    let [mut ours, mut plain, mut size] = [(); 3].map(|()| Spread::default());
    let mut worst = None;
    for sample in &samples {
        if !sample.error(sample.plain).is_finite() {
            return Err(format!("plain attention overflows, so there is no tolerance: {}", describe(sample)));
        }
        let error = sample.our_error();
        if worst.is_none() || error > ours.max {
            worst = Some(sample);
        }
        ours.add(error);
        plain.add(sample.error(sample.plain));
        size.add(sample.exact.abs());
    }
    let Some(worst) = worst else { return Ok(Errors::default()) };
    let count = samples.len() as f64;
    let (max, max_allowed) = (ours.max, (2.0 * plain.max + step(size.max)).max(excused / worst.unit));
    let (mean, mean_allowed) = (ours.sum / count, 1.5 * plain.sum / count + step(size.sum / count));
    if max > max_allowed {
        let marked = samples.iter().map(|sample| (sample.query, sample.column, sample.our_error() > max_allowed));
        return Err(format!("{} (error {max:.1e} > {max_allowed:.1e}); {}", describe(worst), region_of(row, marked)));
    }
    if mean > mean_allowed {
        return Err(format!("mean error {mean:.2e} > {mean_allowed:.2e}; at worst {}", describe(worst)));
    }
    Ok(Errors { max, max_allowed })
}
