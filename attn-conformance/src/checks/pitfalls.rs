//! Faults that other attention libraries have shipped.
//!
//! Every run in the suite also starts from outputs full of NaN, and ends by comparing the inputs and the memory
//! around the outputs with what they were.

use anyhow::{Context, Result, ensure};
use attnsmith::{Align, DType, Device, ErrorKind, Layout};

use super::{Check, bf16_128, f16_64};
use crate::Rig;
use crate::case::{Case, Memory, Values};
use crate::custom::named;
use crate::data::Data;
use crate::masks::{Mask, Pattern};
use crate::memory::Strides;
use crate::rig::is_kind;

/// One more than a CUDA grid's second and third axes can hold.
const PAST_GRID: usize = 65_536;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![
        Check::cases("pitfall::unwritten_output", unwritten_output).quick(),
        Check::cases("pitfall::offsets_past_2_31", offsets_past_2_31),
        Check::cases("pitfall::grid_limits", grid_limits),
        Check::cases("pitfall::strides", || strides(&bf16_128().causal())).quick(),
        Check::cases("pitfall::strides_f32", || strides(&Case::new(DType::F32, 64))),
        Check::cases("pitfall::unaligned", unaligned).quick(),
        Check::cases("pitfall::cache_key_too_short", cache_key_too_short),
        Check::cases("pitfall::long_accumulation", long_accumulation),
        Check::new("pitfall::sink_under_split_kv", sink_under_split_kv),
        Check::new("pitfall::merge_in_the_wrong_base", merge_in_the_wrong_base),
        Check::new("pitfall::infinite_bias_only_added", infinite_bias_only_added),
        Check::new("pitfall::inputs_changed_or_determinism_dropped", repeated_runs).quick(),
        Check::new("pitfall::indices_out_of_range", indices_out_of_range),
        Check::new("pitfall::option_accepted_and_ignored", |rig| each_changes_the_result(rig, options)),
        Check::new("pitfall::tensor_accepted_and_ignored", |rig| each_changes_the_result(rig, tensors)),
    ]
}

fn unwritten_output() -> Vec<Case> {
    let base = bf16_128().causal();
    vec![base.dense(1, 4096, 16), Case { spare_tokens: 2, ..base.ragged(&[(500, 500), (444, 444)]) }]
}

/// One far tensor at a time, since each takes 4 GiB of address space.
fn offsets_past_2_31() -> Vec<Case> {
    let (base, compact) = (f16_64(), Memory::default());
    let mut cases = Vec::new();
    for (axis, base) in [base.dense(3, 5, 70), base.heads(3, 3).dense(1, 5, 70), base.dense(1, 3, 3)].iter().enumerate()
    {
        let far = Strides::Far(axis);
        let memories = [
            Memory { q: far, ..compact },
            Memory { k: far, ..compact },
            Memory { v: far, ..compact },
            Memory { out: far, ..compact },
        ];
        cases.extend(memories.map(|memory| base.memory(memory)));
    }
    let ragged = base.ragged(&[(2, 2), (1, 1)]);
    cases.extend(
        [Memory { k: Strides::Far(0), ..compact }, Memory { out: Strides::Far(0), ..compact }]
            .map(|memory| ragged.memory(memory)),
    );
    let mask = Some(Mask::new(DType::Bool, Pattern::Prefix, "qk"));
    cases.push(Case { mask, ..base.dense(1, 3, 400).memory(Memory { mask: Strides::Far(0), ..compact }) });
    cases
}

/// With one key, the output is V.
fn grid_limits() -> Vec<Case> {
    let base = Case::new(DType::Bf16, 8).heads(1, 1);
    vec![
        base.dense(PAST_GRID + 1, 1, 1),
        base.heads(PAST_GRID + 1, PAST_GRID + 1).dense(1, 1, 1),
        base.heads(PAST_GRID + 1, 1).dense(1, 1, 1),
        base.ragged(&vec![(1, 1); PAST_GRID + 1]),
    ]
}

fn strides(base: &Case) -> Vec<Case> {
    let (base, compact) = (base.heads(4, 2).dense(2, 70, 150), Memory::default());
    let interleaved = Memory { k: Strides::Interleaved(0), v: Strides::Interleaved(1), ..compact };
    let memories = [
        interleaved,
        Memory::all(Strides::Gapped),
        Memory { k: Strides::Shared(1), v: Strides::Shared(1), ..compact },
        Memory { q: Strides::Shared(0), k: Strides::Shared(0), ..compact },
        Memory { q: Strides::Shared(2), v: Strides::Shared(2), ..compact },
        Memory { out: Strides::Exchanged(1, 2), stats: Strides::Exchanged(0, 1), ..compact },
        Memory { q: Strides::Exchanged(0, 2), k: Strides::Exchanged(1, 2), v: Strides::Exchanged(0, 1), ..compact },
    ];
    let dense = memories.into_iter().flat_map(|memory| [base.memory(memory), base.dense(2, 1, 150).memory(memory)]);
    let ragged = [
        interleaved,
        Memory::all(Strides::Gapped),
        Memory { stats: Strides::Compact, ..Memory::all(Strides::Exchanged(0, 1)) },
    ];
    dense.chain(ragged.map(|memory| base.ragged(&[(70, 150), (3, 20)]).memory(memory))).collect()
}

fn unaligned() -> Vec<Case> {
    let (base, compact) = (bf16_128().causal().dense(2, 70, 150), Memory::default());
    let each_tensor = |odd| {
        [
            Memory { out: odd, ..compact },
            Memory { q: odd, ..compact },
            Memory { k: odd, ..compact },
            Memory { v: odd, ..compact },
            Memory { stats: odd, ..compact },
        ]
    };
    [Strides::OffByOne, Strides::OddGaps].into_iter().flat_map(each_tensor).map(|memory| base.memory(memory)).collect()
}

fn cache_key_too_short() -> Vec<Case> {
    let (f16, gapped) = (f16_64().dense(1, 70, 150), Memory::all(Strides::Gapped));
    let bf16 = Case { dtype: DType::Bf16, ..f16.clone() };
    vec![bf16.clone(), bf16.memory(gapped), f16.clone(), f16.memory(gapped), Case { scale: Some(0.3), ..f16 }, bf16]
}

fn long_accumulation() -> Vec<Case> {
    let base = Case::new(DType::F16, 8).heads(1, 1).values(Values::PositiveV);
    vec![base.dense(1, 20, 4096), base.dense(1, 20, 262_144), base.dense(1, 1, 262_144)]
}

/// Three visible keys with V = 1, and a sink with the same logit as each.
fn sink_under_split_kv<D: Device>(rig: &Rig<D>) -> Result<()> {
    let base = Case { sinks: true, window_left: Some(2), ..f16_64().causal().heads(1, 1).values(Values::Ones) };
    [1024, 16_384].into_iter().try_for_each(|keys| {
        let case = base.dense(1, 1, keys);
        require_three_quarters(rig, &case, &Data::new(&case))
    })
}

/// One key with V = 0 at the start and three with V = 1 at the end, with parts between them that hold nothing.
fn merge_in_the_wrong_base<D: Device>(rig: &Rig<D>) -> Result<()> {
    const KEYS: usize = 16_384;
    let case =
        Case { key_padding: Some(Pattern::Prefix), ..f16_64().heads(1, 1).dense(1, 1, KEYS).values(Values::Ones) };
    let mut data = Data::new(&case);
    data.v.values[..case.v_dim].fill(0.0);
    for (key, visible) in data.key_padding.iter_mut().flat_map(|padding| padding.values.iter_mut().enumerate()) {
        *visible = f32::from(!(1..KEYS - 3).contains(&key));
    }
    require_three_quarters(rig, &case, &data)
}

/// One key with V = 0 and three with V = 1. The others are NaN in K, and have `-inf` in an additive mask.
fn infinite_bias_only_added<D: Device>(rig: &Rig<D>) -> Result<()> {
    let base = f16_64().heads(1, 1).dense(1, 20, 200).values(Values::Ones);
    let case = Case { mask: Some(Mask::new(DType::F16, Pattern::Scattered, "k")), ..base };
    let mut data = Data::new(&case);
    let mask = &mut data.mask.as_mut().context("no mask")?.values;
    mask.fill(f32::NEG_INFINITY);
    mask[..4].fill(0.0);
    data.v.values[..64].fill(0.0);
    data.k.values[4 * 64..].fill(f32::NAN);
    require_three_quarters(rig, &case, &data)
}

pub fn require_three_quarters<D: Device>(rig: &Rig<D>, case: &Case, data: &Data) -> Result<()> {
    rig.targets.iter().try_for_each(|target| {
        rig.run(target, case, data, |written| {
            let wrong = written["out"].values.iter().find(|&&value| value != 0.75);
            ensure!(wrong.is_none(), "out is {wrong:?}, not 0.75");
            let lse = &written["lse"].values;
            ensure!((lse[0] - 4f32.ln()).abs() < 1e-5, "lse is {}, not ln 4", lse[0]);
            Ok(())
        })
    })
}

fn repeated_runs<D: Device>(rig: &Rig<D>) -> Result<()> {
    let base = bf16_128().causal().heads(16, 2);
    for case in [base.dense(2, 520, 520), base.dense(1, 1, 4096), base.ragged(&[(130, 300), (1, 40), (260, 260)])] {
        let (data, mut targets) =
            (Data::new(&case), rig.targets.iter().filter(|target| case.work() <= target.max_work));
        targets.try_for_each(|target| rig.require_same_bits(target, &case, &data, 1))?;
    }
    Ok(())
}

/// A run may refuse them or give any numbers, but it must end, and write only its outputs.
fn indices_out_of_range<D: Device>(rig: &Rig<D>) -> Result<()> {
    let (lowest, highest) = (i32::MIN as f32, i32::MAX as f32);
    let bad_lists =
        [[0.0, highest, 5.0], [lowest, -1.0, highest], [0.0, 300.0, 100.0], [100.0, 0.0, 1e6], [-200.0, 0.0, 400.0]];
    let base = bf16_128().causal();
    for case in [base.ragged(&[(130, 150), (70, 200)]).kv_lens(&[150, 200]), base.dense(3, 70, 150).kv_lens(&[150; 3])]
    {
        for (bad, which) in bad_lists.into_iter().flat_map(|bad| (0..3).map(move |which| (bad, which))) {
            let mut data = Data::new(&case);
            let Some(list) = data.kv_lens.iter_mut().chain(data.offsets.iter_mut().flatten()).nth(which) else {
                continue;
            };
            list.values.iter_mut().rev().zip(bad.into_iter().rev()).for_each(|(index, bad)| *index = bad);
            for target in &rig.targets {
                match rig.run(target, &case, &data, |_| Ok(())) {
                    Err(error) if is_kind(&error, ErrorKind::Invalid) => {}
                    result => result.with_context(|| format!("with {bad:?} in list {which}"))?,
                }
            }
        }
    }
    Ok(())
}

/// Pairs of cases that differ in one option.
fn options(plain: &Case) -> Vec<(Case, Case)> {
    let changed = [
        plain.causal(),
        Case { layout: Layout::Bsnd, ..plain.clone() },
        Case { scale: Some(0.3), ..plain.clone() },
        Case { softcap: Some(1.0), ..plain.clone() },
        Case { window_left: Some(3), ..plain.clone() },
        Case { window_right: Some(3), ..plain.clone() },
    ];
    let aligned = [Align::TopLeft, Align::Offset(2)].map(|align| (plain.causal(), Case { align, ..plain.causal() }));
    changed.into_iter().map(|changed| (plain.clone(), changed)).chain(aligned).collect()
}

/// Pairs of cases that differ in one optional tensor.
fn tensors(plain: &Case) -> Vec<(Case, Case)> {
    let changed = [
        plain.kv_lens(&[7]),
        Case { alibi: true, ..plain.clone() },
        Case { sinks: true, ..plain.clone() },
        Case { key_padding: Some(Pattern::Scattered), ..plain.clone() },
        Case { mask: Some(Mask::new(DType::Bool, Pattern::Scattered, "qk")), ..plain.clone() },
        Case { custom: named("relative_bias"), ..plain.clone() },
    ];
    changed.into_iter().map(|changed| (plain.clone(), changed)).collect()
}

fn each_changes_the_result<D: Device>(rig: &Rig<D>, pairs: fn(&Case) -> Vec<(Case, Case)>) -> Result<()> {
    for (before, after) in pairs(&f16_64().heads(2, 2).dense(1, 20, 40)) {
        for target in &rig.targets {
            let before = rig.run(target, &before, &Data::new(&before), Ok)?;
            rig.run(target, &after, &Data::new(&after), |written| {
                ensure!(
                    before["out"].values.iter().zip(&written["out"].values).any(|(a, b)| (a - b).abs() > 0.05),
                    "the result didn't change"
                );
                Ok(())
            })?;
        }
    }
    Ok(())
}
