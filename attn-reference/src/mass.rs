//! How much attention each key gets.

use rayon::prelude::*;

use crate::attention::Softmax;
use crate::{Attention, ExpectedTensor, Precision, Query};

impl Attention<'_> {
    /// The sum of each key's weights from its sequence's `last` queries, over the query heads of its group.
    ///
    /// A row is a key head of a sequence, with index 0, and a column is a key in use.
    pub fn expect_mass(&self, last: usize, precision: Precision) -> ExpectedTensor {
        let both = |group| (group, [Precision::F64, precision].map(|its| self.mass(group, last, its)));
        let mut tensor = ExpectedTensor::new("key_mass", "row", precision);
        for ((batch, head), [exact, plain]) in self.groups().into_par_iter().map(both).collect::<Vec<_>>() {
            for (key, (exact, plain)) in exact.into_iter().zip(plain).enumerate() {
                tensor.push(Query { batch, head, q_idx: 0 }, key, [exact, plain], exact != 0.0);
            }
        }
        tensor
    }

    fn mass(&self, group: (usize, usize), last: usize, precision: Precision) -> Vec<f64> {
        let (sequence, wide) = (&self.sequences[group.0], precision.accumulator());
        let mut mass = vec![0.0; sequence.keys.len()];
        for query in self.queries_of(group).filter(|query| sequence.queries.len() - query.q_idx <= last) {
            let scores = self.scores(query, precision, |key| precision.dot(self.q_row(query), self.k_row(query, key)));
            let Softmax { terms, sum, .. } = self.softmax(query, scores, wide);
            for (total, term) in mass.iter_mut().zip(terms).filter(|(_, term)| *term != 0.0) {
                *total = wide.round(*total + precision.round(term / sum));
            }
        }
        mass
    }
}
