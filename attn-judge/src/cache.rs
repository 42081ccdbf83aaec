//! K and V as a device is given them: in FP8, in pages, or as one latent cache.
//!
//! The reference reads the plain tensors that these are made from, so it shares no addressing with the kernels.

use attn_reference::Sequence;
use attn_spec::DType;
use fastrand::Rng;

use crate::case::Case;
use crate::data::Data;
use crate::features::{Fp8, Latent, Pages, Scales};
use crate::host::Host;
use crate::layout::{map, rows};

/// Where each sequence's keys are.
pub struct PageTable {
    /// What the device is given. Entries that are not in use hold garbage.
    pub entries: Host,
    pub pages: usize,
    /// For each sequence, the entries in use and their pages.
    pub live: Vec<Vec<(usize, usize)>>,
}

impl PageTable {
    /// Its shape and the cache's follow from the case's `lens`, whatever part of those is in use.
    pub fn new(case: &Case, Pages { size, spare }: Pages, sequences: &[Sequence], rng: &mut Rng) -> Self {
        let pages = case.lens.iter().map(|(_, keys)| keys.div_ceil(size)).sum::<usize>() + spare;
        let (mut free, width): (Vec<usize>, _) = ((0..pages).collect(), case.score_shape()[3].div_ceil(size) + spare);
        rng.shuffle(&mut free);
        let mut take_pages = |Sequence { queries, keys }: &Sequence| {
            let first_query = usize::try_from(case.first_position(queries.len(), keys.len())).unwrap_or(0);
            let first_key = case.window_left.map_or(0, |reach| first_query.saturating_sub(reach));
            let is_read = !queries.is_empty() && first_key < keys.len();
            let entries = if is_read { first_key / size..keys.len().div_ceil(size) } else { 0..0 };
            entries.map(|entry| (entry, free.pop().expect("there is a page for every key"))).collect()
        };
        let live: Vec<Vec<(usize, usize)>> = sequences.iter().map(&mut take_pages).collect();
        let garbage =
            [-1.0, i32::MAX as f32, pages as f32, free.first().map_or(-7.0, |&page| page as f32), i32::MIN as f32];
        let mut entries = Host::from_fn(DType::I32, &[sequences.len(), width], |at| garbage[at % garbage.len()]);
        for (batch, live) in live.iter().enumerate() {
            live.iter().for_each(|&(entry, page)| entries.values[batch * width + entry] = page as f32);
        }
        Self { entries, pages, live }
    }

    /// `[pages, page_size, kv_heads, dim]`, with NaN in the slots that hold no key.
    fn scatter(&self, case: &Case, size: usize, sequences: &[Sequence], plain: &Host) -> Host {
        let (index, heads, dim) = (rows(case.layout, plain), case.kv_heads, plain.dim());
        let mut cache = Host::filled(plain.dtype, &[self.pages, size, heads, dim], f32::NAN);
        for (batch, (live, Sequence { keys, .. })) in self.live.iter().zip(sequences).enumerate() {
            let slots = live.iter().flat_map(|&(entry, page)| (entry * size..keys.len()).zip(page * size..).take(size));
            for ((key, slot), head) in slots.flat_map(|pair| (0..heads).map(move |head| (pair, head))) {
                let row = &plain.values[index.offset(batch, head, keys.start + key)..][..dim];
                cache.values[(slot * heads + head) * dim..][..dim].copy_from_slice(row);
            }
        }
        cache
    }
}

/// Of K and of V. They have 11 bits, so that an f32 holds each real value exactly.
pub fn scales(case: &Case, fp8: Fp8) -> Option<[Host; 2]> {
    let count = match fp8.scales {
        Scales::None => return None,
        Scales::One => 1,
        Scales::PerHead => case.kv_heads,
    };
    let of = |first: f32| Host {
        dtype: DType::F32,
        ..Host::from_fn(DType::F16, &[count], |head| first * (1.0 + 0.7 * (head % 5) as f32))
    };
    Some([0.0131, if case.latent.is_some() { 0.0131 } else { 0.0297 }].map(of))
}

/// The FP8 codes nearest to `plain`, before their scale.
pub fn quantise(case: &Case, dtype: DType, plain: &Host, scale: Option<&Host>) -> Host {
    map(case.layout, &Host { dtype, ..plain.clone() }, |[head, ..], value| value / scale_of(scale, head))
}

/// The real values of FP8 codes.
pub fn dequantise(case: &Case, codes: Host, scale: Option<&Host>) -> Host {
    map(case.layout, &Host { dtype: DType::F32, ..codes }, |[head, ..], code| code * scale_of(scale, head))
}

fn scale_of(scale: Option<&Host>, head: usize) -> f32 {
    scale.map_or(1.0, |scale| scale.values[head % scale.values.len()])
}

/// K, and then V or a latent cache's rotary channels, if there is such a tensor.
pub fn stored(case: &Case, data: &Data) -> (Host, Option<Host>) {
    let store = |plain: &Host, which: usize| {
        let scale = data.kv_scales.as_ref().map(|scales| &scales[which]);
        let typed = case.fp8.map_or_else(|| plain.clone(), |fp8| quantise(case, fp8.dtype, plain, scale));
        match data.page_table.as_ref().zip(case.pages) {
            Some((table, pages)) => table.scatter(case, pages.size, &data.sequences, &typed),
            None => typed,
        }
    };
    let k = store(&data.k, 0);
    match case.latent {
        None => (k, Some(store(&data.v, 1))),
        Some(Latent::Joined) => (k, None),
        Some(Latent::Apart) => (k.channels(0..case.v_dim), Some(k.channels(case.v_dim..case.qk_dim))),
    }
}
