//! What a backward pass's results must be. Every element is compared.

use anyhow::{Error, Result, ensure};
use attn_reference::{ExpectedGradients, Query, Upstream};

use crate::case::Case;
use crate::data::{Data, SavedData};
use crate::host::Host;
use crate::judge::Written;
use crate::layout::{rows, unused_rows};
use crate::oracle::{precision, with_reference};

pub struct GradientJudge<'a> {
    case: &'a Case,
    data: &'a Data,
    expected: Box<ExpectedGradients>,
}

impl<'a> GradientJudge<'a> {
    pub fn new(case: &'a Case, data: &'a Data, saved: &SavedData) -> Self {
        let grad_lse = saved.grad_lse.as_ref().map(|grad| |query| grad.values[data.stats_row(case, query)].into());
        let mask = data.mask.as_ref().filter(|_| case.backward.is_some_and(|it| it.mask_gradient));
        let expected = with_reference(case, data, |attention, dropout| {
            let mut upstream = Upstream::new(rows(case.layout, &saved.grad_out));
            upstream.grad_lse = grad_lse.as_ref().map(|grad| grad as _);
            upstream.dropout = dropout;
            upstream.mask_shape = mask.map(|mask| std::array::from_fn(|axis| axis_from_right(mask, 3 - axis)));
            attention.expect_gradients(&upstream, precision(case.dtype))
        });
        Self { case, data, expected: Box::new(expected) }
    }

    pub fn check(&self, written: &Written) -> Result<()> {
        let Self { case, data, expected } = self;
        for (name, expected) in [("grad_v", &expected.v), ("grad_k", &expected.k), ("grad_q", &expected.q)] {
            let (tensor, index) = (&written[name], rows(case.layout, &written[name]));
            let used = |batch: usize| {
                let sequence = &data.sequences[batch];
                if name == "grad_q" { sequence.queries.clone() } else { sequence.keys.clone() }
            };
            let got = |row: Query, channel| {
                tensor.values[index.offset(row.batch, row.head, used(row.batch).start + row.q_idx) + channel]
            };
            expected.check(got).map_err(Error::msg)?;
            let mut unused =
                unused_rows(case.layout, tensor, (0..data.sequences.len()).map(used)).into_iter().flatten();
            let stray = unused.find(|&at| tensor.values[at] != 0.0);
            ensure!(
                stray.is_none(),
                "{name} is not 0 outside the sequences, first in row {}",
                stray.unwrap_or(0) / tensor.dim()
            );
        }
        if let Some(sinks) = written.get("grad_sinks") {
            expected.sinks.check(|row, _| sinks.values[row.head]).map_err(Error::msg)?;
        }
        if let Some(mask) = written.get("grad_mask") {
            let got = |row: Query, key| mask.at(&[row.batch, row.head, row.q_idx, key].map(|at| at as i32)) as f32;
            expected.mask.check(got).map_err(Error::msg)?;
        }
        Ok(())
    }
}

fn axis_from_right(mask: &Host, back: usize) -> usize {
    mask.shape.iter().rev().nth(back).copied().unwrap_or(1)
}
