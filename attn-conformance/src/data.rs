//! A case's tensors, on the host.

use attn_reference::{Rows, Sequence};
use attnsmith::{DType, Layout, alibi_slopes};
use fastrand::Rng;

use crate::case::{Case, Values};
use crate::host::Host;
use crate::masks::Mask;
use crate::memory::Strides;

/// With the default scale, scores have this deviation. It is enough for single keys to matter.
const Q_DEVIATION: f32 = 1.5;

pub struct Data {
    pub q: Host,
    pub k: Host,
    pub v: Host,
    /// The rows in use.
    pub sequences: Vec<Sequence>,
    /// Of the queries and of the keys.
    pub offsets: Option<[Host; 2]>,
    pub kv_lens: Option<Host>,
    pub mask: Option<Host>,
    pub key_padding: Option<Host>,
    pub sinks: Option<Host>,
    pub alibi_slopes: Option<Host>,
    /// In the order of the custom variant's names.
    pub params: Vec<Host>,
}

impl Data {
    /// The same for every run, and for cases that differ only in their options.
    pub fn new(case: &Case) -> Self {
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
        let padding = case.key_padding.map(|pattern| Mask::new(DType::Bool, pattern, "bk"));
        let mut data = Self {
            q,
            k,
            v,
            sequences: case.lens.iter().enumerate().map(sequence).collect(),
            offsets: case.is_ragged().then(|| offsets.each_ref().map(|offsets| Host::integers(offsets))),
            kv_lens: case.kv_lens.as_deref().map(Host::integers),
            mask: case.mask.map(|mask| mask.generate(&case.score_shape(), case.true_hides, rng)),
            key_padding: padding.map(|mask| mask.generate(&[batch, kv_len], case.true_hides, rng)),
            sinks: case.sinks.then(|| Host::from_fn(DType::F32, &[q_heads], |head| [0.0, 5.0, -3.0, 40.0][head % 4])),
            alibi_slopes: case.alibi.then(|| {
                let slopes = alibi_slopes(q_heads);
                Host::from_fn(DType::F32, &[q_heads], |head| slopes[head])
            }),
            params: case.custom.map_or_else(Vec::new, |custom| (custom.values)(case.score_shape(), rng)),
        };
        data.shape_values(case, rng);
        data.share_entries(case);
        data.poison_unused_rows(case.layout);
        data
    }

    fn shape_values(&mut self, case: &Case, rng: &mut Rng) {
        match case.values {
            Values::Random => {}
            Values::Counting => self.q.values.fill(0.0),
            Values::Ones => {
                self.q.values.fill(0.0);
                self.v.values.fill(1.0);
            }
            Values::PositiveV => self.v = Host::from_fn(case.dtype, &self.v.shape, |_| 0.5 + rng.f32()),
            Values::Rising(rise) => {
                let (dim, kv_len, k) = (case.qk_dim, case.score_shape()[3], &self.k.values);
                let ramp = |at: usize| rise * (dim as f32).sqrt() / 8.0 * (at / dim % kv_len) as f32 / kv_len as f32;
                self.k = Host::from_fn(case.dtype, &self.k.shape, |at| if at % dim == 0 { ramp(at) } else { k[at] });
                self.q.values.iter_mut().step_by(dim).for_each(|first_channel| *first_channel = 8.0);
            }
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

    /// Puts NaN in every row that no result depends on, which includes the keys of a sequence without queries.
    fn poison_unused_rows(&mut self, layout: Layout) {
        let queries: Vec<_> = self.sequences.iter().map(|sequence| sequence.queries.clone()).collect();
        let keys = self.sequences.iter().map(|seq| if seq.queries.is_empty() { 0..0 } else { seq.keys.clone() });
        let keys: Vec<_> = keys.collect();
        for (tensor, used) in [(&mut self.q, &queries), (&mut self.k, &keys), (&mut self.v, &keys)] {
            let (heads, dim) =
                (tensor.shape[if layout == Layout::Bsnd { 2 } else { 1 }], tensor.shape[tensor.shape.len() - 1]);
            let (index, mut kept) = (rows(layout, &tensor.values, &tensor.shape), vec![f32::NAN; tensor.values.len()]);
            for (batch, used) in used.iter().enumerate() {
                for at in (0..heads).flat_map(|head| used.clone().map(move |row| index.offset(batch, head, row))) {
                    kept[at..][..dim].copy_from_slice(&tensor.values[at..][..dim]);
                }
            }
            tensor.values = kept;
        }
    }
}

fn totals(case: &Case, len: fn(&(usize, usize)) -> usize) -> Vec<usize> {
    let mut totals = vec![0];
    case.lens.iter().for_each(|lens| totals.push(totals[totals.len() - 1] + len(lens)));
    totals
}

pub fn rows<'a>(layout: Layout, values: &'a [f32], shape: &[usize]) -> Rows<'a> {
    match layout {
        Layout::Tnd => Rows::tnd(values, std::array::from_fn(|axis| shape[axis])),
        Layout::Bsnd => Rows::bsnd(values, std::array::from_fn(|axis| shape[axis])),
        _ => Rows::bnsd(values, std::array::from_fn(|axis| shape[axis])),
    }
}
