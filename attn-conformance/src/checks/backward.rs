//! Gradients.

use anyhow::{Result, ensure};
use attn_reference::Precision;
use attnsmith::{Align, DType, Device, Layout};

use super::paged::workspaces;
use super::variants::everything;
use super::{Check, bf16_128, f16_64};
use crate::Rig;
use crate::case::{Case, Memory, Values};
use crate::custom::named;
use crate::data::Data;
use crate::features::Backward;
use crate::judge::Judge;
use crate::masks::{Mask, Pattern};
use crate::memory::Strides;
use crate::oracle::with_reference;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let (causal, plain, single) =
        (bf16_128().causal().backward(), f16_64().backward(), Case::new(DType::F32, 32).causal().backward());
    let masked = |dtype, pattern, axes| Case { mask: Some(Mask::new(dtype, pattern, axes)), ..plain.clone() };
    let custom = |name, base: &Case| Case { custom: named(name), ..base.clone() };
    let all = |dtype| with(Backward { grad_lse: true, mask_gradient: true, deterministic: false }, &everything(dtype));
    let mut checks = vec![
        Check::tiny("backward", "plain", plain.heads(1, 1).dense(1, 64, 64)),
        Check::tiny("backward", "causal_gqa", causal.dense(1, 70, 140)),
        Check::tiny(
            "backward",
            "ragged",
            Case { spare_tokens: 2, ..causal.heads(1, 1).ragged(&[(5, 70), (0, 3), (66, 20)]) },
        ),
        Check::tiny("backward", "all_at_once", all(DType::Bf16).heads(2, 1).dense(1, 40, 70)),
        Check::of("backward::lengths_bf16_causal", causal.clone(), lengths).quick(),
        Check::of("backward::lengths_f16", plain.clone(), lengths),
        Check::of("backward::lengths_f32_causal", single.clone(), lengths),
        Check::of("backward::ragged_and_gqa", causal.clone(), ragged_and_gqa).quick(),
        Check::of("backward::alignment", causal.clone(), alignment),
        Check::of("backward::many_tiles", plain.clone(), |base| {
            vec![base.heads(48, 24).dense(3, 9, 260), base.heads(1, 1).dense(1, 520, 650)]
        }),
        Check::of("backward::magnitudes", plain.clone(), magnitudes),
        Check::of("backward::empty", causal.clone(), empty),
        Check::of("backward::unwritten_output", causal.heads(1, 1), unwritten_output),
        Check::of("backward::strides", causal.clone(), strides).quick(),
        Check::of("backward::unaligned", causal.clone(), unaligned),
        Check::of("backward::offsets_past_2_31", plain.clone(), offsets_past_2_31),
        Check::of("backward::grid_limits", Case { qk_dim: 8, v_dim: 8, ..plain.clone() }, grid_limits),
        Check::of(
            "backward::grad_lse",
            with(Backward { grad_lse: true, ..Backward::default() }, &causal),
            variant_shapes,
        ),
        Check::of("backward::window", Case { window_right: Some(30), ..plain.window(100) }, variant_shapes),
        Check::of(
            "backward::softcap_alibi",
            Case { softcap: Some(2.0), alibi: true, ..causal.clone() },
            variant_shapes,
        ),
        Check::of("backward::sinks", Case { sinks: true, ..plain.causal().heads(4, 1) }, variant_shapes).quick(),
        Check::of(
            "backward::bool_mask_and_padding",
            Case {
                true_hides: true,
                key_padding: Some(Pattern::Prefix),
                ..masked(DType::Bool, Pattern::Blocks, "b1qk")
            },
            variant_shapes,
        ),
        Check::of("backward::mask_gradient", masked(DType::F16, Pattern::Scattered, "bhqk"), mask_gradients).quick(),
        Check::of("backward::tree", Case { tree: true, ..plain.clone() }, variant_shapes),
        Check::of("backward::custom_functions", custom("functions", &plain), variant_shapes).quick(),
        Check::of("backward::custom_documents", custom("documents", &causal), variant_shapes),
        Check::of("backward::custom_undefined_where_hidden", custom("undefined_where_hidden", &plain), variant_shapes),
        Check::of("backward::custom_hidden_by_score", custom("hidden_by_score", &single), variant_shapes),
        Check::of("backward::all_at_once_bf16", all(DType::Bf16), variant_shapes),
        Check::of("backward::all_at_once_f32", all(DType::F32), variant_shapes),
        Check::new("backward::finite_differences", finite_differences),
        Check::new("backward::after_own_forward", after_own_forward),
        Check::new("backward::deterministic", deterministic).quick(),
        Check::new("backward::deterministic_orders", deterministic_orders),
        Check::new("backward::memory_is_linear", move |rig| memory_is_linear(rig, &plain)),
    ];
    let dims: [&[_]; 4] = [&[(96, 96), (40, 56), (7, 5)], &[(192, 128), (64, 128)], &[(256, 256)], &[(320, 264)]];
    checks.extend(dims.map(|dims| Check::cases(format!("backward::dims_{}", dims[0].0), move || with_dims(dims))));
    checks
}

fn with(backward: Backward, case: &Case) -> Case {
    Case { backward: Some(backward), ..case.clone() }
}

pub fn variant_shapes(base: &Case) -> Vec<Case> {
    vec![
        base.dense(1, 270, 300),
        base.layout(Layout::Bsnd).dense(2, 33, 140).kv_lens(&[140, 20]),
        Case { spare_tokens: 2, ..base.ragged(&[(70, 130), (0, 4), (2, 0), (1, 77)]) },
    ]
}

fn lengths(base: &Case) -> Vec<Case> {
    let lens = [(128, 128), (1, 1), (2, 17), (63, 129), (129, 127), (257, 70), (3, 520)];
    let cases = lens.map(|(q_len, kv_len)| base.heads(1, 1).dense(1, q_len, kv_len));
    cases.into_iter().chain([base.layout(Layout::Bsnd).heads(2, 2).dense(3, 40, 140).kv_lens(&[140, 0, 65])]).collect()
}

fn ragged_and_gqa(base: &Case) -> Vec<Case> {
    let many: Vec<_> = (0..140).map(|at| (at * 7 % 11, at * 5 % 23)).collect();
    vec![
        base.heads(4, 2).ragged(&[(1, 1), (65, 65), (0, 9), (7, 0), (130, 200), (0, 0)]),
        base.heads(1, 1).ragged(&many),
        base.ragged(&[(40, 140), (3, 50)]).kv_lens(&[131, 0]),
        base.heads(7, 1).dense(2, 20, 70),
        base.heads(32, 2).dense(1, 1, 150),
    ]
}

fn alignment(base: &Case) -> Vec<Case> {
    let aligns = [Align::TopLeft, Align::Offset(127), Align::Offset(-70), Align::Offset(-(1 << 29))];
    aligns.map(|align| Case { align, ..base.heads(1, 1).dense(1, 140, 270) }).into()
}

fn magnitudes(base: &Case) -> Vec<Case> {
    let base = base.heads(1, 1).dense(1, 70, 200);
    let ramps = [60.0, -60.0].map(|rise| base.values(Values::Rising(rise)));
    [0.0, -0.2, 1.0].map(|scale| Case { scale: Some(scale), ..base.clone() }).into_iter().chain(ramps).collect()
}

fn empty(base: &Case) -> Vec<Case> {
    let no_sequences = Case { spare_tokens: 3, ..base.ragged(&[]) };
    vec![
        base.dense(2, 3, 0),
        base.dense(2, 0, 3),
        base.dense(0, 0, 0),
        base.ragged(&[(4, 0), (130, 0)]),
        base.ragged(&[(0, 130)]),
        no_sequences,
    ]
}

fn unwritten_output(base: &Case) -> Vec<Case> {
    let unseen_keys = Case { align: Align::TopLeft, ..base.dense(1, 16, 1030) };
    vec![base.dense(1, 4096, 16), unseen_keys, Case { spare_tokens: 2, ..base.ragged(&[(500, 20), (444, 30)]) }]
}

fn strides(base: &Case) -> Vec<Case> {
    let (base, compact) = (base.heads(4, 2).dense(2, 35, 70), Memory::default());
    let memories = [
        Memory::all(Strides::Gapped),
        Memory { grad_out: Strides::Exchanged(1, 2), stats: Strides::Exchanged(0, 1), ..compact },
        // The gradient of a sum is one row, expanded.
        Memory { grad_out: Strides::Shared(2), grads: Strides::Exchanged(1, 2), ..compact },
        Memory { k: Strides::Interleaved(0), v: Strides::Interleaved(1), out: Strides::Exchanged(0, 2), ..compact },
        Memory { k: Strides::Shared(1), v: Strides::Shared(0), ..compact },
    ];
    let ragged = base
        .ragged(&[(35, 70), (3, 20)])
        .memory(Memory { stats: Strides::Gapped, ..Memory::all(Strides::Exchanged(0, 1)) });
    memories.map(|memory| base.memory(memory)).into_iter().chain([ragged]).collect()
}

fn unaligned(base: &Case) -> Vec<Case> {
    let compact = Memory::default();
    let memories = [
        Memory { grad_out: Strides::OffByOne, ..compact },
        Memory { grads: Strides::OddGaps, ..compact },
        Memory { out: Strides::OddGaps, stats: Strides::OffByOne, ..compact },
        Memory { k: Strides::OffByOne, ..compact },
    ];
    memories.map(|memory| base.dense(1, 35, 70).memory(memory)).into()
}

fn offsets_past_2_31(base: &Case) -> Vec<Case> {
    let (far, compact) = (Strides::Far(0), Memory::default());
    let memories = [Memory { grad_out: far, k: far, ..compact }, Memory { grads: far, ..compact }];
    memories.map(|memory| base.dense(3, 5, 70).memory(memory)).into()
}

fn grid_limits(base: &Case) -> Vec<Case> {
    vec![base.heads(1, 1).dense(65_537, 1, 2), base.heads(65_537, 65_537).dense(1, 1, 2)]
}

fn with_dims(dims: &[(usize, usize)]) -> Vec<Case> {
    let case = |&(qk_dim, v_dim)| Case { v_dim, ..Case::new(DType::Bf16, qk_dim).causal().backward() };
    let shapes = |base: Case| {
        [base.dense(1, 70, 150).memory(Memory::all(Strides::Gapped)), base.heads(1, 1).ragged(&[(130, 90), (2, 9)])]
    };
    dims.iter().map(case).flat_map(shapes).collect()
}

/// For every way to broadcast, and once for a mask that asks for no gradient.
fn mask_gradients(base: &Case) -> Vec<Case> {
    let asking = with(Backward { mask_gradient: true, ..Backward::default() }, base);
    let along = |axes| Case { mask: base.mask.map(|mask| Mask { axes, ..mask }), ..asking.dense(2, 35, 72) };
    let broadcast = ["qk", "k", "b11k", "1hqk", "b1q1"].map(along);
    variant_shapes(&asking).into_iter().chain(broadcast).chain([base.dense(1, 35, 72)]).collect()
}

/// Compares the gradients of a custom score with the slope of the reference's forward pass.
fn finite_differences<D: Device>(rig: &Rig<D>) -> Result<()> {
    const STEP: f32 = 1.0 / 16384.0;
    let case = Case {
        custom: named("functions"),
        softcap: Some(3.0),
        ..Case::new(DType::F32, 8).causal().backward().dense(1, 5, 9)
    };
    let slope = |which: usize, at: usize| {
        let [(high, above), (low, below)] = [STEP, -STEP].map(|step| {
            let mut data = Data::new(&case);
            let element = &mut [&mut data.q, &mut data.k, &mut data.v][which].values[at];
            *element += step;
            (f64::from(*element), loss(&case, &data))
        });
        (above - below) / (high - low)
    };
    for target in &rig.targets {
        let written = rig.run(target, &case, &Data::new(&case), Ok)?;
        for (which, name) in ["grad_q", "grad_k", "grad_v"].into_iter().enumerate() {
            for (at, &got) in written[name].values.iter().enumerate() {
                let slope = slope(which, at);
                ensure!(
                    (f64::from(got) - slope).abs() < 1e-4,
                    "element {at} of {name} is {got}, but the slope is {slope}"
                );
            }
        }
    }
    Ok(())
}

/// The product of the exact output and its gradient.
fn loss(case: &Case, data: &Data) -> f64 {
    let grad_out = &data.saved.as_ref().expect("the case is a backward pass").grad_out;
    with_reference(case, data, |attention, _| {
        let terms = attention.queries().into_iter().flat_map(|query| {
            attention
                .row(query, Precision::F64)
                .out
                .into_iter()
                .zip(&grad_out.values[data.row_at(case, grad_out, query)..])
        });
        terms.map(|(out, &grad)| out * f64::from(grad)).sum()
    })
}

fn after_own_forward<D: Device>(rig: &Rig<D>) -> Result<()> {
    for case in variant_shapes(&bf16_128().causal().backward()) {
        for target in &rig.targets {
            let data = rig.after_forward(target, &case)?;
            rig.run(target, &case, &data, |written| Judge::new(&case, &data).check(&written))?;
        }
    }
    Ok(())
}

/// Many tiles add to each gradient, those of the sinks and of the mask too.
fn deterministic<D: Device>(rig: &Rig<D>) -> Result<()> {
    let backward = Backward { deterministic: true, ..Backward::default() };
    let plain = with(backward, &bf16_128().causal());
    let all = with(Backward { mask_gradient: true, ..backward }, &everything(DType::Bf16));
    let cases =
        [plain.heads(16, 2).dense(1, 40, 400), plain.ragged(&[(270, 270), (0, 4), (1, 140)]), all.dense(2, 70, 270)];
    verify_repeatable(rig, &cases)
}

/// A GPU takes a sequence's keys from the last if much work follows it, and blocks that skip a tile have no turn at it.
fn deterministic_orders<D: Device>(rig: &Rig<D>) -> Result<()> {
    let plain = with(Backward { deterministic: true, ..Backward::default() }, &f16_64());
    let lens: Vec<_> = [(270, 400), (140, 130)].into_iter().chain([(1, 2); 200]).collect();
    let windowed = Case { window_right: Some(30), ..plain.window(100) };
    let sparse = Case { mask: Some(Mask::new(DType::Bool, Pattern::Blocks, "k")), ..plain };
    verify_repeatable(rig, &[windowed.heads(2, 2).ragged(&lens), sparse.heads(1, 1).dense(1, 20, 2200)])
}

fn verify_repeatable<D: Device>(rig: &Rig<D>, cases: &[Case]) -> Result<()> {
    rig.verify(cases.to_vec())?;
    for case in cases {
        let data = Data::new(case);
        let mut targets = rig.targets.iter().filter(|target| case.work() <= target.max_work);
        targets.try_for_each(|target| rig.require_same_bits(target, case, &data, 2))?;
    }
    Ok(())
}

/// At twice the length, a workspace that held the scores would be four times as large.
pub fn memory_is_linear<D: Device>(rig: &Rig<D>, base: &Case) -> Result<()> {
    let [short, long] = [4096, 8192].map(|len| workspaces(rig, &base.heads(1, 1).dense(1, len, len)));
    for (short, long) in short?.into_iter().zip(long?) {
        ensure!(long <= short * 5 / 2, "the workspace grows from {short} to {long} bytes when the length doubles");
    }
    Ok(())
}
