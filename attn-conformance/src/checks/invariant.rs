//! In the invariant mode, a sequence gets the same bits whatever surrounds it.

use anyhow::{Result, ensure};
use attn_reference::Query;
use attnsmith::{DType, Device, Layout};

use super::{Check, bf16_128, f16_64, mla};
use crate::Rig;
use crate::case::Case;
use crate::data::Data;
use crate::features::{Pages, Scales};
use crate::judge::{Judge, Written};

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let base = bf16_128().causal().heads(4, 1).paged(16);
    let subjects = [
        ("tiny_decode", base.clone(), (1, 600)),
        ("decode", base.clone(), (1, 8192)),
        ("draft", base.clone(), (4, 1500)),
        ("chunk", base.clone(), (140, 700)),
        ("contiguous", f16_64().heads(4, 2), (1, 2100)),
        ("window_sinks", Case { sinks: true, ..f16_64().causal().heads(4, 1).paged(16).window(1200) }, (2, 2100)),
        ("e4m3", base.fp8(DType::E4M3, Scales::One), (1, 2100)),
        ("latent", mla().paged(64), (1, 1100)),
        ("f32", Case::new(DType::F32, 64).causal().paged(16), (1, 2100)),
    ];
    let check = |(name, base, lens): (&str, Case, _)| {
        let others = if name == "decode" { 63 } else { 3 };
        let base = Case { invariant: true, ..base };
        Check::new(format!("invariant::{name}"), move |rig| same_bits(rig, &base, lens, others))
            .quick_if(name == "decode")
    };
    subjects.map(check).into()
}

/// The subject is each case's last sequence.
fn same_bits<D: Device>(rig: &Rig<D>, base: &Case, subject: (usize, usize), others: usize) -> Result<()> {
    let (q_len, kv_len) = subject;
    let crowd: Vec<_> = (0..others).map(|at| (q_len, q_len + at * 37 % 200)).chain([subject]).collect();
    let roomy =
        Case { pages: base.pages.map(|pages| Pages { spare: 3 * kv_len / pages.size, ..pages }), ..base.clone() };
    let ragged = [
        base.ragged(&[subject]),
        base.ragged(&crowd),
        base.ragged(&[(70, 100), (0, 5), (1, kv_len + 300), subject]),
        Case { spare_tokens: 200, ..roomy.ragged(&[subject]) },
    ];
    let dense = base.layout(Layout::Bsnd);
    let dense = [
        dense.dense(1, q_len, kv_len).kv_lens(&[kv_len]),
        dense.dense(2, q_len, kv_len + 700).kv_lens(&[kv_len / 3, kv_len]),
    ];
    [&ragged[..], &dense].into_iter().try_for_each(|cases| compare(rig, cases))
}

fn compare<D: Device>(rig: &Rig<D>, cases: &[Case]) -> Result<()> {
    let (first_case, first) = (&cases[0], Data::new(&cases[0]));
    let judge = Judge::new(first_case, &first);
    let alone = |target| {
        rig.run(target, first_case, &first, |written| {
            judge.check(&written).map(|()| bits(first_case, &first, &written))
        })
    };
    let alone = rig.targets.iter().map(alone).collect::<Result<Vec<_>>>()?;
    for case in &cases[1..] {
        let mut data = Data::new(case);
        copy_subject((first_case, &first), (case, &mut data));
        for (target, alone) in rig.targets.iter().zip(&alone) {
            rig.run(target, case, &data, |written| {
                let changed =
                    bits(case, &data, &written).into_iter().zip(alone).filter(|(got, alone)| got != *alone).count();
                ensure!(
                    changed == 0,
                    "{changed} of the last sequence's {} numbers differ from those of {first_case}",
                    alone.len()
                );
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// The last sequence's rows, for so many heads and tokens.
fn last_rows(data: &Data, heads: usize, tokens: usize) -> impl Iterator<Item = Query> + use<> {
    let batch = data.sequences.len() - 1;
    (0..heads).flat_map(move |head| (0..tokens).map(move |q_idx| Query { batch, head, q_idx }))
}

fn copy_subject((from_case, from): (&Case, &Data), (case, to): (&Case, &mut Data)) {
    let subject = &from.sequences[0];
    for row in last_rows(to, case.q_heads, subject.queries.len()) {
        let (source, at) = (from.row_at(from_case, &from.q, Query { batch: 0, ..row }), to.row_at(case, &to.q, row));
        to.q.values[at..][..case.qk_dim].copy_from_slice(&from.q.values[source..][..case.qk_dim]);
    }
    for row in last_rows(to, case.kv_heads, subject.keys.len()) {
        let places = [&to.k, &to.v].map(|tensor| to.key_at(case, tensor, row));
        for ((source, tensor), at) in [(&from.k, &mut to.k), (&from.v, &mut to.v)].into_iter().zip(places) {
            let values = &source.values[from.key_at(from_case, source, Query { batch: 0, ..row })..][..source.dim()];
            tensor.values[at..][..values.len()].copy_from_slice(values);
        }
    }
}

/// Of the last sequence's output and LSE.
fn bits(case: &Case, data: &Data, written: &Written) -> Vec<u32> {
    let (out, q_len) = (&written["out"], case.lens[case.lens.len() - 1].0);
    let row = |row| {
        out.values[data.row_at(case, out, row)..][..case.v_dim]
            .iter()
            .chain([&written["lse"].values[data.stats_row(case, row)]])
    };
    last_rows(data, case.q_heads, q_len).flat_map(row).map(|value| value.to_bits()).collect()
}
