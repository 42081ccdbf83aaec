//! Windows, soft cap, ALiBi, sinks, masks, weights and custom expressions.

use attnsmith::{Align, DType, Device, Layout};

use super::{Check, bf16_128, f16_64};
use crate::case::{Case, Memory, Values};
use crate::custom::{VARIANTS, named};
use crate::masks::{Mask, Pattern};
use crate::memory::Strides;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let mut checks = vec![
        Check::cases("variant::window_left", || windows(&bf16_128().causal(), true, false)).quick(),
        Check::cases("variant::window_right", || windows(&f16_64(), false, true)),
        Check::cases("variant::window_both", || windows(&f16_64(), true, true)).quick(),
        Check::cases("variant::softcap", softcap).quick(),
        Check::cases("variant::alibi", || at_every_shape(&Case { alibi: true, ..f16_64().heads(6, 2) })).quick(),
        Check::cases("variant::alibi_causal", || at_every_shape(&Case { alibi: true, ..bf16_128().causal() })),
        Check::cases("variant::sinks", || at_every_shape(&Case { sinks: true, ..f16_64().causal().heads(4, 1) }))
            .quick(),
        Check::cases("variant::probs", || probs(&bf16_128().causal())).quick(),
        Check::cases("mask::key_padding", || key_padding(&f16_64())).quick(),
        Check::cases("mask::key_padding_causal", || key_padding(&bf16_128().causal())),
        Check::cases("mask::true_hides", true_hides),
        Check::cases("mask::bool", || masks(&bf16_128(), DType::Bool)).quick(),
        Check::cases("mask::additive", || masks(&bf16_128(), DType::Bf16)).quick(),
        Check::cases("mask::additive_f16_causal", || masks(&f16_64().causal(), DType::F16)),
        Check::cases("mask::additive_f32", || masks(&f16_64(), DType::F32)),
    ];
    for dtype in [DType::Bf16, DType::F32] {
        checks.push(Check::cases(format!("variant::all_at_once_{dtype}"), move || all_at_once(dtype)));
    }
    for (position, custom) in VARIANTS.iter().enumerate() {
        let base = Case { custom: Some(custom), ..[bf16_128, f16_64][position % 2]() };
        let check = Check::cases(format!("custom::{}", custom.name), move || at_every_shape(&base));
        checks.push(check.quick_if(["documents", "relative_bias", "neighbourhood"].contains(&custom.name)));
    }
    checks
}

/// A variant with each way of finding positions and lengths.
fn at_every_shape(base: &Case) -> Vec<Case> {
    let mut cases = vec![
        base.clone(),
        base.dense(1, 800, 800),
        Case { layout: Layout::Bsnd, align: Align::TopLeft, ..base.dense(2, 140, 70) },
        base.dense(3, 70, 300).kv_lens(&[300, 0, 33]),
        base.dense(2, 1, 1300),
        base.ragged(&[(130, 300), (0, 4), (2, 0), (1, 77), (270, 270)]),
    ];
    cases.extend(keeps_scores(base).then(|| base.dense(2, 300, 1100).values(Values::Counting)));
    cases
}

/// Whether a Q of zeros leaves every score 0, so that the LSE counts the keys.
pub fn keeps_scores(case: &Case) -> bool {
    !case.alibi
        && !case.sinks
        && case.mask.is_none_or(|mask| mask.dtype == DType::Bool)
        && case.custom.is_none_or(|custom| custom.score.is_none())
}

/// Every built-in feature, and a custom score.
pub fn everything(dtype: DType) -> Case {
    Case {
        window_left: Some(170),
        softcap: Some(4.0),
        alibi: true,
        sinks: true,
        key_padding: Some(Pattern::Scattered),
        mask: Some(Mask::new(DType::F32, Pattern::Scattered, "b1qk")),
        custom: named("relative_bias"),
        ..Case::new(dtype, 64).causal().heads(3, 1)
    }
}

fn windows(base: &Case, left: bool, right: bool) -> Vec<Case> {
    let with = |keys: usize, other: usize| Case {
        window_left: left.then_some(keys),
        window_right: right.then_some(other),
        ..base.clone()
    };
    let sizes = [(0, 0), (1, 128), (63, 1), (128, 127), (400, 255), (1 << 31, usize::MAX)];
    let counted = sizes.map(|(keys, other)| with(keys, other).heads(1, 1).dense(1, 400, 700).values(Values::Counting));
    at_every_shape(&with(100, 30)).into_iter().chain(counted).collect()
}

fn softcap() -> Vec<Case> {
    let with = |cap, scale| Case { softcap: Some(cap), scale, ..bf16_128().causal() };
    let extremes = [with(50.0, None), with(50.0, Some(2.0)), with(0.01, None), with(1.0, Some(-4.0)), with(1e4, None)];
    at_every_shape(&with(2.0, None)).into_iter().chain(extremes).collect()
}

fn probs(base: &Case) -> Vec<Case> {
    let base = Case { probs: true, ..base.clone() };
    vec![
        base.clone(),
        Case { layout: Layout::Bsnd, lse: false, ..base.dense(2, 140, 70) },
        base.dense(3, 5, 131).kv_lens(&[131, 0, 33]).memory(Memory::all(Strides::Gapped)),
        base.heads(4, 2).dense(2, 1, 1300),
    ]
}

fn key_padding(base: &Case) -> Vec<Case> {
    let with = |pattern| Case { key_padding: Some(pattern), ..base.clone() };
    let mut cases = at_every_shape(&with(Pattern::Scattered));
    for pattern in [Pattern::Prefix, Pattern::Blocks] {
        cases.extend([Values::Random, Values::Counting].map(|values| with(pattern).dense(5, 40, 1030).values(values)));
    }
    for mask in [Strides::OffByOne, Strides::Exchanged(0, 1), Strides::Shared(0)] {
        cases.push(with(Pattern::Scattered).memory(Memory { mask, ..Memory::default() }));
    }
    cases
}

fn true_hides() -> Vec<Case> {
    let mask = Some(Mask::new(DType::Bool, Pattern::Blocks, "b1qk"));
    at_every_shape(&Case { true_hides: true, mask, key_padding: Some(Pattern::Scattered), ..f16_64() })
}

fn masks(base: &Case, dtype: DType) -> Vec<Case> {
    let with = |pattern, axes| Case { mask: Some(Mask::new(dtype, pattern, axes)), ..base.clone() };
    let mut cases = at_every_shape(&with(Pattern::Scattered, "bhqk"));
    cases.extend(["qk", "k", "b11k", "hqk", "b1q1", "1"].map(|axes| with(Pattern::Scattered, axes).dense(2, 70, 144)));
    cases.extend([with(Pattern::Blocks, "1hqk").dense(1, 530, 1040), with(Pattern::Prefix, "b1qk").dense(2, 130, 512)]);
    for mask in [Strides::OffByOne, Strides::Gapped, Strides::Exchanged(2, 3), Strides::Shared(2)] {
        cases.push(with(Pattern::Scattered, "bhqk").dense(2, 70, 144).memory(Memory { mask, ..Memory::default() }));
    }
    cases.push(match dtype {
        DType::Bool => with(Pattern::Blocks, "b1qk").heads(1, 1).dense(2, 300, 1040).values(Values::Counting),
        _ => with(Pattern::Lowest, "qk"),
    });
    cases
}

fn all_at_once(dtype: DType) -> Vec<Case> {
    at_every_shape(&everything(dtype)).into_iter().chain(probs(&everything(dtype))).collect()
}
