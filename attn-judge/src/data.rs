//! A case's tensors, on the host.

use attn_reference::{Precision, Query, Sequence};
use attn_spec::{DType, Layout};
use fastrand::Rng;

use crate::cache::{self, PageTable};
use crate::case::Case;
use crate::host::Host;
use crate::image::Strides;
use crate::layout::{rows, unused_rows};
use crate::lists::{self, Lists};
use crate::masks::Mask;
use crate::oracle::with_reference;
use crate::values;

/// With the default scale, scores have this deviation. It is enough for single keys to matter.
const Q_DEVIATION: f32 = 1.5;

pub struct Data {
    pub q: Host,
    /// The real values, in the case's layout, however they are [stored](cache::stored).
    pub k: Host,
    pub v: Host,
    /// The rows in use.
    pub sequences: Vec<Sequence>,
    /// Of the queries and of the keys.
    pub offsets: Option<[Host; 2]>,
    pub kv_lens: Option<Host>,
    pub page_table: Option<PageTable>,
    pub kv_scales: Option<[Host; 2]>,
    pub lists: Option<Lists>,
    pub mask: Option<Host>,
    pub key_padding: Option<Host>,
    pub tree: Option<Host>,
    pub sinks: Option<Host>,
    pub alibi_slopes: Option<Host>,
    pub rng: Option<Host>,
    /// In the order of the custom variant's names.
    pub params: Vec<Host>,
    pub saved: Option<SavedData>,
}

/// What the backward pass reads beside the inputs.
pub struct SavedData {
    pub out: Host,
    pub lse: Host,
    pub grad_out: Host,
    pub grad_lse: Option<Host>,
}

impl Data {
    /// The same for every run, and for cases that differ only in their options.
    ///
    /// A backward pass starts from the reference's results, so that it doesn't depend on a forward kernel.
    pub fn new(case: &Case) -> Self {
        let data = Self::inputs(case);
        if case.backward.is_none() {
            return data;
        }
        let (out, lse) = data.exact_results(case);
        data.with_results(case, out, lse)
    }

    /// Without what a backward pass adds.
    pub fn inputs(case: &Case) -> Self {
        let rng = &mut Rng::with_seed(0x5eed);
        let [batch, q_heads, q_len, kv_len] = case.score_shape();
        let offsets = [|lens: &(usize, usize)| lens.0, |lens: &(usize, usize)| lens.1].map(|len| totals(case, len));
        let shape = |heads, len, tokens, dim| match case.layout {
            Layout::Tnd => vec![tokens + case.spare_tokens, heads, dim],
            Layout::Bsnd => vec![batch, len, heads, dim],
            _ => vec![batch, heads, len, dim],
        };
        let q = Host::normal(case.dtype, &shape(q_heads, q_len, offsets[0][batch], case.qk_dim), Q_DEVIATION, rng);
        let [k, v] = [case.qk_dim, case.v_dim]
            .map(|dim| Host::normal(case.dtype, &shape(case.kv_heads, kv_len, offsets[1][batch], dim), 1.0, rng));
        let sequence = |(at, &(queries, keys)): (usize, &(usize, usize))| {
            let [q_start, kv_start] = offsets.each_ref().map(|offsets| if case.is_ragged() { offsets[at] } else { 0 });
            let keys = case.kv_lens.as_ref().map_or(keys, |lens| lens[at]);
            Sequence { queries: q_start..q_start + queries, keys: kv_start..kv_start + keys }
        };
        let sequences: Vec<Sequence> = case.lens.iter().enumerate().map(sequence).collect();
        let kv_lens: Vec<usize> = sequences.iter().map(|sequence| sequence.keys.len()).collect();
        let padding = case.key_padding.map(|pattern| Mask::new(DType::Bool, pattern, "bk"));
        let slope = |head: usize| (-8.0 * (head + 1) as f32 / q_heads as f32).exp2();
        let mut data = Self {
            offsets: case.is_ragged().then(|| offsets.each_ref().map(|offsets| Host::integers(offsets))),
            kv_lens: (case.kv_lens.is_some() || case.pages.is_some()).then(|| Host::integers(&kv_lens)),
            mask: case.mask.map(|mask| mask.generate(&case.score_shape(), case.true_hides, rng)),
            key_padding: padding.map(|mask| mask.generate(&[batch, kv_len], case.true_hides, rng)),
            sinks: case.sinks.then(|| Host::from_fn(DType::F32, &[q_heads], |head| [0.0, 5.0, -3.0, 40.0][head % 4])),
            alibi_slopes: case.alibi.then(|| Host::from_fn(DType::F32, &[q_heads], slope)),
            params: case.custom.map_or_else(Vec::new, |custom| (custom.values)(case.score_shape(), rng)),
            tree: case.tree.then(|| lists::tree(case, rng)),
            lists: case.sparse.map(|sparse| Lists::new(case, sparse, &q, &sequences, rng)),
            page_table: case.pages.map(|pages| PageTable::new(case, pages, &sequences, rng)),
            kv_scales: case.fp8.and_then(|fp8| cache::scales(case, fp8)),
            rng: case.dropout.map(|dropout| Host::from_fn(DType::I64, &[2], |at| dropout.state[at])),
            saved: None,
            q,
            k,
            v,
            sequences,
        };
        values::shape(case, [&mut data.q, &mut data.k, &mut data.v], rng);
        data.share_entries(case);
        data.round_to_storage(case);
        data.poison_unused_rows(case.layout);
        data
    }

    /// Adds the forward pass's results, and gradients for them.
    pub fn with_results(self, case: &Case, out: Host, lse: Host) -> Self {
        let rng = &mut Rng::with_seed(0x9ad);
        let mut grad_out = Host::normal(case.dtype, &out.shape, 1.0, rng);
        if let Strides::Shared(axis) = case.memory.grad_out {
            grad_out.repeat_along(axis);
        }
        let queries = self.sequences.iter().map(|sequence| sequence.queries.clone());
        unused_rows(case.layout, &grad_out, queries).into_iter().for_each(|row| grad_out.values[row].fill(f32::NAN));
        let grad_lse = case.backward.filter(|it| it.grad_lse).map(|_| Host::normal(DType::F32, &lse.shape, 4.0, rng));
        Self { saved: Some(SavedData { out, lse, grad_out, grad_lse }), ..self }
    }

    /// The output and the LSE, rounded to their types.
    fn exact_results(&self, case: &Case) -> (Host, Host) {
        let [batch, heads, q_len, _] = case.score_shape();
        let mut out = Host::filled(case.dtype, &[&self.q.shape[..self.q.shape.len() - 1], &[case.v_dim]].concat(), 0.0);
        let lse_shape = if case.is_ragged() { vec![heads, self.q.shape[0]] } else { vec![batch, heads, q_len] };
        let mut lse = Host::filled(DType::F32, &lse_shape, f32::NEG_INFINITY);
        with_reference(case, self, |attention, dropout| {
            for query in attention.queries() {
                let row = attention.row_with_dropout(query, Precision::F64, dropout);
                let (rounded, at) =
                    (Host::from_fn(case.dtype, &[case.v_dim], |at| row.out[at] as f32), self.row_at(case, &out, query));
                out.values[at..][..case.v_dim].copy_from_slice(&rounded.values);
                lse.values[self.stats_row(case, query)] = row.lse as f32;
            }
        });
        (out, lse)
    }

    /// Where a query's row starts in a tensor that has the layout of Q.
    pub fn row_at(&self, case: &Case, tensor: &Host, query: Query) -> usize {
        rows(case.layout, tensor).offset(
            query.batch,
            query.head,
            self.sequences[query.batch].queries.start + query.q_idx,
        )
    }

    /// As `row_at`, for the layout of K. The row names a key head and a key.
    pub fn key_at(&self, case: &Case, tensor: &Host, key: Query) -> usize {
        rows(case.layout, tensor).offset(key.batch, key.head, self.sequences[key.batch].keys.start + key.q_idx)
    }

    /// A query's place in the LSE.
    pub fn stats_row(&self, case: &Case, query: Query) -> usize {
        let queries = &self.sequences[query.batch].queries;
        match case.is_ragged() {
            true => query.head * self.q.shape[0] + queries.start + query.q_idx,
            false => (query.batch * case.q_heads + query.head) * queries.len() + query.q_idx,
        }
    }

    /// Entries that share memory must be equal.
    fn share_entries(&mut self, case: &Case) {
        let memory = case.memory;
        let tensors = [(&mut self.q, memory.q), (&mut self.k, memory.k), (&mut self.v, memory.v)];
        let masks = self.mask.iter_mut().chain(&mut self.key_padding).map(|mask| (mask, memory.mask));
        for (tensor, strides) in tensors.into_iter().chain(masks) {
            if let Strides::Shared(axis) = strides {
                tensor.repeat_along(axis);
            }
        }
    }

    /// Makes K and V what the cache can hold.
    fn round_to_storage(&mut self, case: &Case) {
        for (which, (tensor, fp8)) in [&mut self.k, &mut self.v].into_iter().zip([case.fp8; 2]).enumerate() {
            if let Some(fp8) = fp8 {
                let scale = self.kv_scales.as_ref().map(|scales| &scales[which]);
                *tensor = cache::dequantise(case, cache::quantise(case, fp8.dtype, tensor, scale), scale);
            }
        }
        if case.latent.is_some() {
            self.v = self.k.channels(0..case.v_dim);
        }
    }

    /// Puts NaN in every row that no result depends on, which includes the keys of a sequence without queries.
    fn poison_unused_rows(&mut self, layout: Layout) {
        let queries: Vec<_> = self.sequences.iter().map(|sequence| sequence.queries.clone()).collect();
        let keys = self.sequences.iter().map(|seq| if seq.queries.is_empty() { 0..0 } else { seq.keys.clone() });
        let keys: Vec<_> = keys.collect();
        for (tensor, used) in [(&mut self.q, &queries), (&mut self.k, &keys), (&mut self.v, &keys)] {
            unused_rows(layout, tensor, used.iter().cloned())
                .into_iter()
                .for_each(|row| tensor.values[row].fill(f32::NAN));
        }
    }
}

fn totals(case: &Case, len: fn(&(usize, usize)) -> usize) -> Vec<usize> {
    let mut totals = vec![0];
    case.lens.iter().for_each(|lens| totals.push(totals[totals.len() - 1] + len(lens)));
    totals
}
