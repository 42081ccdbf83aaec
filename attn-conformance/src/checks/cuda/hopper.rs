//! The Hopper kernel's ways to move data, each at its edges. Another card runs the cases on its own kernels.

use anyhow::{Result, anyhow};
use attn_codegen::cuda::schedule::{Schedule, Space};
use attn_codegen::cuda::{Hopper, Pipeline};
use attn_spec::cuda::{Family, SHARED_SM90};
use attn_spec::{Features, Key, Variant};
use attnsmith::{Align, Cuda, DType, Layout};

use crate::case::{Case, Memory, Values};
use crate::checks::{Check, bf16_128, f16_64};
use crate::data::Data;
use crate::features::Scales;
use crate::judge::Judge;
use crate::masks::{Mask, Pattern};
use crate::memory::Strides;
use crate::{Rig, Target};

pub fn checks() -> Vec<Check<Cuda>> {
    let additive = |base: Case| Case { mask: Some(Mask::new(base.dtype, Pattern::Scattered, "b1qk")), ..base };
    let changed = |name: &str, base: Case, change: fn(&mut Hopper), cases: fn(&Case) -> Vec<Case>| {
        Check::new(format!("hopper::{name}"), move |rig| verify_with(rig, &base, change, cases(&base)))
    };
    let pair: fn(&mut Hopper) = |it| it.cluster = 2;
    vec![
        Check::of("hopper::bias_boxes", additive(bf16_128()), bias_boxes),
        Check::of("hopper::bias_boxes_d256", additive(Case::new(DType::F16, 256).causal()), bias_boxes),
        Check::new("hopper::bias_surprises", move |rig| bias_surprises(rig, &additive(bf16_128()))),
        Check::of("hopper::page_boxes", bf16_128().causal(), page_boxes),
        Check::of("hopper::page_boxes_d256", Case::new(DType::F16, 256), page_boxes),
        Check::of("hopper::page_boxes_e4m3", bf16_128().causal().fp8(DType::E4M3, Scales::PerHead), page_boxes),
        Check::of("hopper::page_boxes_e5m2_wide", Case::new(DType::F16, 400).fp8(DType::E5M2, Scales::One), page_boxes),
        changed("clusters", f16_64(), pair, neighbours),
        changed("clusters_causal", bf16_128().causal(), pair, neighbours),
        changed("clusters_window", bf16_128().causal().window(140), pair, neighbours),
        changed("clusters_bias", additive(bf16_128()), pair, neighbours),
        changed("clusters_wide", Case::new(DType::Bf16, 512), pair, |base| vec![base.heads(3, 3).dense(1, 300, 200)]),
        changed("clusters_many_tiles", bf16_128().causal(), pair, many_tiles),
        Check::of("hopper::staged_output", bf16_128().causal(), outputs),
        changed("direct_output", bf16_128().causal(), |it| it.stages_out = false, outputs),
        changed(
            "staged_output_d72",
            Case::new(DType::F16, 72),
            |it| (it.stages, it.stages_out) = ([1, 2, 2], true),
            outputs,
        ),
    ]
}

/// Verifies cases that have the kernel of `base`, with a change to its default pipeline.
fn verify_with(rig: &Rig<Cuda>, base: &Case, change: fn(&mut Hopper), cases: Vec<Case>) -> Result<()> {
    let (causal, window_left, mask) = (base.causal, base.window_left.is_some(), base.mask.map(|mask| mask.dtype));
    let variant = Variant { features: Features { causal, window_left, mask, ..Features::default() }, custom: None };
    let key = Key::new(base.dtype, base.qk_dim, base.v_dim, variant);
    let space = Space::new(&key, Family::Hopper, SHARED_SM90).map_err(|reason| anyhow!(reason))?;
    let mut schedule: Schedule = space.default;
    if let Pipeline::Hopper(hopper) = &mut schedule.tiling.pipeline {
        change(hopper);
    }
    anyhow::ensure!(schedule.tiling.is_legal(&space.key, &key.variant.program()), "{schedule:?} is not legal");
    let changed = rig.targets.iter().map(|target| {
        // SAFETY: the schedule is legal for the one key of the cases.
        Target { device: unsafe { target.device.with_schedule(schedule) }, ..target.clone() }
    });
    rig.with_targets(changed).verify(cases)
}

/// Rows on 16-byte boundaries go by TMA. Others don't, nor does a last block that starts between two.
fn bias_boxes(base: &Case) -> Vec<Case> {
    let with =
        |axes| Case { mask: base.mask.map(|mask| Mask::new(mask.dtype, Pattern::Scattered, axes)), ..base.clone() };
    let strided = |mask| with("bhqk").dense(2, 70, 272).memory(Memory { mask, ..Memory::default() });
    let mut cases = vec![
        base.dense(2, 200, 392),
        base.dense(1, 140, 267),
        base.dense(3, 70, 272).kv_lens(&[272, 131, 0]),
        base.ragged(&[(130, 264), (20, 40), (70, 133)]),
    ];
    cases.extend(["1hqk", "b11k", "b1q1"].map(|axes| with(axes).dense(2, 140, 272)));
    cases.extend([Strides::Gapped, Strides::OffByOne, Strides::Outermost(2), Strides::Shared(2)].map(strided));
    cases
}

/// After some calm blocks the bias hides keys that are NaN, then jumps a little, then enough to overflow the weights.
fn bias_surprises(rig: &Rig<Cuda>, base: &Case) -> Result<()> {
    const KEYS: usize = 896;
    let (case, poisoned) = (base.heads(1, 1).dense(1, 140, KEYS), 520..530);
    let mut data = Data::new(&case);
    data.k.values[poisoned.start * case.qk_dim..poisoned.end * case.qk_dim].fill(f32::NAN);
    for (at, bias) in data.mask.iter_mut().flat_map(|mask| mask.values.iter_mut().enumerate()) {
        *bias = match (at / KEYS % 3, at % KEYS) {
            (_, key) if poisoned.contains(&key) => f32::NEG_INFINITY,
            (1, 300..310) => 16.0,
            (2, 140..150) => 200.0,
            _ => (at % 7) as f32 / 4.0,
        };
    }
    let judge = Judge::new(&case, &data);
    rig.targets.iter().try_for_each(|target| rig.run(target, &case, &data, |written| judge.check(&written)))
}

/// Pages of one box, of several and of none, and blocks that end inside one. The rest of a last page holds NaN.
fn page_boxes(base: &Case) -> Vec<Case> {
    let base = base.heads(2, 1);
    let sized = [8, 24, 48, 128, 400, 12].map(|size| base.paged(size).dense(2, 70, 400).kv_lens(&[384, 261]));
    // Scores that rise so steeply overflow the weights, and are computed again from the pages.
    let steep = base.paged(16).dense(1, 70, 700).values(Values::Rising(-600.0));
    sized.into_iter().chain(base.fp8.is_none().then_some(steep)).collect()
}

/// Neighbours that are two heads, two tiles, or strangers, with odd and even numbers of each.
fn neighbours(base: &Case) -> Vec<Case> {
    vec![
        base.heads(4, 2).dense(1, 260, 264),
        base.heads(1, 1).dense(1, 700, 720),
        base.heads(3, 3).dense(1, 520, 528),
        base.heads(3, 1).dense(3, 300, 400).kv_lens(&[400, 0, 133]),
        base.heads(1, 1).dense(1, 70, 144),
        Case { align: Align::TopLeft, ..base.heads(3, 3).ragged(&[(300, 300), (0, 4), (70, 0), (130, 520)]) },
        Case { invariant: true, ..base.heads(3, 3).dense(1, 300, 304) },
    ]
}

/// Enough for several rounds on any card, so that a cluster takes its work from the counter.
fn many_tiles(base: &Case) -> Vec<Case> {
    let lens: Vec<_> = (0..15).map(|at| (20 + at * 67 % 390, at * 101 % 430)).collect();
    vec![base.heads(24, 12).dense(5, 260, 270), base.heads(23, 23).dense(5, 260, 270), base.heads(15, 5).ragged(&lens)]
}

/// Whole bands go by TMA. One that a sequence's end cuts doesn't, nor does an output off 16-byte boundaries.
fn outputs(base: &Case) -> Vec<Case> {
    let strided = |out| base.dense(2, 144, 150).memory(Memory { out, ..Memory::default() });
    let mut cases = vec![
        base.heads(6, 2).layout(Layout::Bsnd).dense(2, 400, 100),
        base.ragged(&[(130, 140), (32, 0), (47, 70), (200, 200)]),
    ];
    cases.extend([Strides::Gapped, Strides::OffByOne, Strides::Exchanged(1, 2)].map(strided));
    cases
}
