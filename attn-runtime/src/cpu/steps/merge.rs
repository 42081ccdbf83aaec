//! The merge of two partial results.

use attn_spec::limits::MAX_HEAD_DIM;
use attn_spec::steps::Merge;

use super::rows::{read, slice, slice_mut, write};
use super::{Team, share};

/// Rows that a thread takes at a time.
const ROWS: usize = 64;

pub unsafe fn merge(step: &Merge, team: Team) {
    let [batch, rows, heads, dim] =
        [step.batch, step.rows, step.heads, step.merged.out.dim].map(|count| count as usize);
    let (all, parts) = (batch * heads * rows, [&step.first, &step.second]);
    share(team, all.div_ceil(ROWS), ROWS * dim, |task| {
        let (values, sums) = (&mut [0.0; MAX_HEAD_DIM][..dim], &mut [0.0; MAX_HEAD_DIM][..dim]);
        for index in task * ROWS..all.min((task + 1) * ROWS) {
            let (sequence, row, head) = (index / rows / heads, index % rows, index / rows % heads);
            let lses = parts.map(|part| slice::<f32>(part.lse.at(sequence, row, head), 1)[0]);
            let largest = lses[0].max(lses[1]);
            let weights = lses.map(|lse| if lse == f32::NEG_INFINITY { 0.0 } else { (lse - largest).exp() });
            let total = weights[0] + weights[1];
            sums.fill(0.0);
            for (part, weight) in parts.into_iter().zip(weights).filter(|(_, weight)| *weight != 0.0) {
                read(part.out.dtype(), part.out.at(sequence, row, head), values);
                let share = weight / total;
                sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += share * value);
            }
            write(step.merged.out.dtype(), step.merged.out.at(sequence, row, head), sums);
            slice_mut(step.merged.lse.at(sequence, row, head), 1)[0] = largest + total.ln();
        }
    });
}
