//! A case, as a problem for the reference.

use attn_reference::{Attention, Dropout, First, Precision, Site};
use attn_spec::dropout::{Stream, draw};
use attn_spec::{Align, DType};

use crate::case::Case;
use crate::data::Data;
use crate::features;
use crate::host::Host;
use crate::layout::rows;

pub fn with_reference<T>(case: &Case, data: &Data, work: impl FnOnce(&Attention<'_>, Option<Dropout<'_>>) -> T) -> T {
    let score = case.custom.and_then(|custom| custom.score).map(|(_, score)| score);
    let score = score.map(|score| move |site, value| score(&data.params, site, value));
    let bias = data.mask.as_ref().filter(|mask| mask.dtype != DType::Bool);
    let bias = bias.map(|bias| move |site: Site| bias.at(&[site.batch, site.head, site.q_idx, site.kv_pos]));
    let visible = |site| is_visible(case, data, site);
    let dropout = case.dropout.map(|dropout| move |site| dropout_factor(dropout, site));
    let [q, k, v] = [&data.q, &data.k, &data.v].map(|host| rows(case.layout, host));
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
    work(&attention, dropout.as_ref().map(|factor| factor as _))
}

pub fn precision(dtype: DType) -> Precision {
    match dtype {
        DType::F16 => Precision::F16,
        DType::Bf16 => Precision::Bf16,
        _ => Precision::F32,
    }
}

fn is_visible(case: &Case, data: &Data, site: Site) -> bool {
    let shows = |mask: &Host, index: &[i32]| mask.dtype != DType::Bool || (mask.at(index) != 0.0) != case.true_hides;
    let draft = site.kv_pos - (site.kv_len - site.q_len);
    data.mask.iter().all(|mask| shows(mask, &[site.batch, site.head, site.q_idx, site.kv_pos]))
        && data.key_padding.iter().all(|padding| shows(padding, &[site.batch, site.kv_pos]))
        && data.tree.iter().all(|tree| draft < 0 || tree.at(&[site.batch, site.q_idx, draft]) != 0.0)
        && data.lists.iter().all(|lists| lists.contain(site))
        && case.custom.and_then(|custom| custom.mask).is_none_or(|(_, mask)| mask(&data.params, site))
}

/// The draws are those that `attn_spec::dropout` defines. The checks named `dropout::` test that they are even.
fn dropout_factor(features::Dropout { probability, state }: features::Dropout, site: Site) -> f64 {
    let stream = Stream::new(state.map(|word| word as u64), site.batch as u32, site.head as u32);
    let share = f64::from(draw(stream.row(site.q_idx as u32), stream.column(site.kv_pos as u32))) / 2f64.powi(32);
    if share >= f64::from(probability) { (1.0 - f64::from(probability)).recip() } else { 0.0 }
}
