//! 8-bit attention. The measure of its error is plain 8-bit attention, with one scale for each head.

use anyhow::{Result, ensure};
use attn_reference::Precision;
use attnsmith::{Align, Cpu, DType, Device, Layout, PvAccum, QkQuant};

use super::fp8::long_accumulation;
use super::variants::everything;
use super::{Check, bf16_128, f16_64};
use crate::case::{Case, Memory, Values};
use crate::data::Data;
use crate::features::Int8;
use crate::masks::{Mask, Pattern};
use crate::memory::Strides;
use crate::oracle::with_reference;
use crate::{Rig, Target};

const GRANULARITIES: [QkQuant; 3] = [QkQuant::PerBlock, QkQuant::PerWarp, QkQuant::PerThread];

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let (causal, narrow) =
        (bf16_128().causal().int8(QkQuant::PerThread, DType::F16), f16_64().int8(QkQuant::PerWarp, DType::E4M3));
    let fp8 = causal.int8(QkQuant::PerThread, DType::E4M3);
    let single = fp8.int8.map(|int8| Int8 { accum: PvAccum::Single, ..int8 });
    let padded = Case {
        key_padding: Some(Pattern::Prefix),
        mask: Some(Mask::new(DType::Bool, Pattern::Blocks, "b1qk")),
        ..narrow.clone()
    };
    let mut checks = vec![
        Check::tiny("int8", "f16", causal.heads(1, 1).dense(1, 130, 200)),
        Check::tiny("int8", "e4m3", narrow.heads(1, 1).dense(1, 70, 200)),
        Check::tiny("int8", "paged", causal.paged(16).ragged(&[(70, 150), (0, 4), (3, 20)])),
        Check::of("int8::lengths_f16", causal.clone(), lengths).quick(),
        Check::of("int8::lengths_e4m3", narrow.clone(), lengths).quick(),
        Check::of("int8::zeros_and_outliers_f16", causal.clone(), zeros_and_outliers),
        Check::of("int8::zeros_and_outliers_e4m3", fp8.clone(), zeros_and_outliers),
        Check::of("int8::short_tiles", narrow.clone(), short_tiles),
        Check::of("int8::steep_scores", fp8.clone(), steep_scores),
        Check::of("int8::steep_scores_single", Case { int8: single, ..fp8.clone() }, steep_scores),
        Check::of("int8::alignment", causal.clone(), alignment),
        Check::of("int8::strides", causal.clone(), strides),
        Check::of("int8::single_accumulator", Case { int8: single, ..fp8.clone() }, layouts),
        Check::of("int8::window", Case { window_right: Some(30), ..narrow.window(100) }, layouts),
        Check::of("int8::padding_and_mask", padded, layouts),
        Check::of("int8::all_at_once", everything(DType::Bf16).int8(QkQuant::PerBlock, DType::F16), layouts),
        Check::of("int8::paged", causal.clone(), paged).quick(),
        Check::of("int8::paged_window_e4m3", fp8.window(100), paged),
        Check::of("int8::dims_96_and_80", fp8.clone(), |base| with_dims(base, &[96, 80])),
        Check::of("int8::dims_256", causal.clone(), |base| with_dims(base, &[256])),
        Check::of("int8::dims_256_e4m3", fp8.clone(), |base| with_dims(base, &[256])),
        Check::of(
            "int8::long_accumulation",
            Case { dtype: DType::Bf16, qk_dim: 16, v_dim: 16, ..narrow },
            long_accumulation,
        ),
        Check::new("int8::choices_are_distinct", choices_are_distinct),
        Check::new("int8::halves_merge", move |rig| halves_merge(rig, &Case { causal: false, ..causal.clone() })),
    ];
    for (qk, pv) in GRANULARITIES.into_iter().flat_map(|qk| [(qk, DType::F16), (qk, DType::E4M3)]) {
        checks.push(Check::of(format!("int8::{qk}_{pv}"), bf16_128().causal().int8(qk, pv), layouts));
    }
    checks
}

/// A GPU's 8-bit kernels refuse these inputs.
pub fn cpu_checks() -> Vec<Check<Cpu>> {
    let base = bf16_128().causal().int8(QkQuant::PerThread, DType::F16);
    vec![
        Check::of("int8::f32", Case { dtype: DType::F32, ..base.clone() }, layouts),
        Check::of("int8::odd_dims_unaligned", base, |base| {
            with_dims(base, &[33, 260]).iter().map(|case| case.memory(Memory::all(Strides::OddGaps))).collect()
        }),
    ]
}

fn layouts(base: &Case) -> Vec<Case> {
    vec![
        base.dense(1, 270, 333),
        base.layout(Layout::Bsnd).dense(3, 70, 300).kv_lens(&[300, 0, 33]),
        Case { spare_tokens: 2, ..base.ragged(&[(130, 200), (0, 4), (2, 0), (1, 77), (65, 65)]) },
    ]
}

fn lengths(base: &Case) -> Vec<Case> {
    let lens = [(128, 128), (1, 1), (17, 40), (127, 129), (193, 257), (300, 100), (20, 1025), (3, 0), (0, 3)];
    let cases = lens.map(|(q_len, kv_len)| base.heads(1, 1).dense(1, q_len, kv_len));
    let counted = base.dense(1, 140, 700).values(Values::Counting);
    cases
        .into_iter()
        .chain([counted, base.heads(6, 2).dense(2, 1, 300), Case { lse: false, ..base.heads(24, 8).dense(3, 130, 70) }])
        .collect()
}

/// A mean that took in another sequence's keys, or unused ones, would be NaN.
fn zeros_and_outliers(base: &Case) -> Vec<Case> {
    let (base, values) = (base.heads(2, 2), [Values::Zeros, Values::Outliers, Values::Uneven, Values::Ones]);
    let unsmoothed = Case { int8: base.int8.map(|int8| Int8 { smooth_k: false, ..int8 }), ..base.dense(1, 70, 150) };
    let ragged = base.ragged(&[(70, 150), (0, 40), (40, 100)]).kv_lens(&[140, 40, 100]).values(Values::Outliers);
    let scales = [-0.1, 0.0].map(|scale| Case { scale: Some(scale), ..base.dense(1, 70, 150) });
    values
        .map(|values| base.dense(1, 340, 400).values(values))
        .into_iter()
        .chain([unsmoothed, ragged])
        .chain(scales)
        .collect()
}

/// On an H100 these get more tiles than they need: all of them short, and then some.
fn short_tiles(base: &Case) -> Vec<Case> {
    vec![base.heads(2, 1).dense(1, 500, 150), base.heads(16, 4).dense(1, 4000, 8)]
}

/// Blocks of keys that are far heavier than those before them, and far lighter.
fn steep_scores(base: &Case) -> Vec<Case> {
    [-300.0, -30.0, 30.0, 300.0].map(|rise| base.heads(1, 1).dense(1, 70, 900).values(Values::Rising(rise))).into()
}

fn alignment(base: &Case) -> Vec<Case> {
    let aligns = [Align::TopLeft, Align::Offset(127), Align::Offset(-70)];
    aligns.map(|align| Case { align, ..base.dense(1, 140, 400).values(Values::Counting) }).into()
}

fn strides(base: &Case) -> Vec<Case> {
    let interleaved = Memory { k: Strides::Interleaved(0), v: Strides::Interleaved(1), ..Memory::default() };
    let memories = [Memory::all(Strides::Gapped), interleaved];
    memories.map(|memory| base.heads(4, 2).dense(2, 40, 150).memory(memory)).into()
}

fn paged(base: &Case) -> Vec<Case> {
    let batch = base.ragged(&[(140, 400), (0, 30), (1, 200), (40, 40)]);
    vec![
        batch.paged(1),
        batch.paged(16).values(Values::Outliers),
        base.paged(256).dense(2, 70, 300).kv_lens(&[300, 77]),
    ]
}

fn with_dims(base: &Case, dims: &[usize]) -> Vec<Case> {
    dims.iter()
        .map(|&dim| Case { qk_dim: dim, v_dim: dim, ..base.dense(1, 140, 200).memory(Memory::all(Strides::Gapped)) })
        .collect()
}

/// The sum of the output's errors, over that of its magnitudes.
fn relative_error<D: Device>(rig: &Rig<D>, target: &Target<D>, case: &Case) -> Result<f64> {
    let data = Data::new(case);
    let out = &rig.run(target, case, &data, Ok)?["out"];
    let (mut error, mut size) = (0.0, 0.0);
    with_reference(case, &data, |attention, _| {
        for query in attention.queries() {
            for (exact, &got) in
                attention.row(query, Precision::F64).out.into_iter().zip(&out.values[data.row_at(case, out, query)..])
            {
                (error, size) = (error + (exact - f64::from(got)).abs(), size + exact.abs());
            }
        }
    });
    Ok(error / size)
}

/// Each finer granularity, f16 for P·V, and smoothing must lower the error on values that call for them.
fn choices_are_distinct<D: Device>(rig: &Rig<D>) -> Result<()> {
    let base = bf16_128().causal().heads(1, 1).dense(1, 256, 256);
    let [block, warp, thread] = GRANULARITIES.map(|qk| base.int8(qk, DType::F16).values(Values::Uneven));
    let smoothed = thread.values(Values::Outliers);
    let unsmoothed = Case { int8: smoothed.int8.map(|int8| Int8 { smooth_k: false, ..int8 }), ..smoothed.clone() };
    let pairs = [
        ("per_block", block, "per_warp", warp.clone()),
        ("per_warp", warp, "per_thread", thread.clone()),
        ("e4m3", thread.int8(QkQuant::PerThread, DType::E4M3), "f16", thread),
        ("unsmoothed", unsmoothed, "smoothed", smoothed),
    ];
    for target in &rig.targets {
        for (coarse_name, coarse, fine_name, fine) in &pairs {
            let (coarse, fine) = (relative_error(rig, target, coarse)?, relative_error(rig, target, fine)?);
            ensure!(
                fine < coarse,
                "on {}, {fine_name} has error {fine:.5}, and {coarse_name} {coarse:.5}",
                target.name
            );
        }
    }
    Ok(())
}

/// Two halves of the keys have different means, so their LSEs merge only if each is corrected for its own.
fn halves_merge<D: Device>(rig: &Rig<D>, base: &Case) -> Result<()> {
    const HALF: usize = 150;
    let (whole, half) = (base.heads(1, 1).dense(1, 70, 2 * HALF), base.heads(1, 1).dense(1, 70, HALF));
    let mut data = Data::new(&whole);
    data.k.values[HALF * whole.qk_dim..].iter_mut().step_by(4).for_each(|value| *value = 2.0);
    let exact: Vec<f64> = with_reference(&whole, &data, |attention, _| {
        attention.queries().into_iter().map(|query| attention.row(query, Precision::F64).lse).collect()
    });
    for target in &rig.targets {
        let mut denominators = vec![0.0; exact.len()];
        for keys in data.k.values.chunks(HALF * whole.qk_dim) {
            let mut part = Data::new(&half);
            part.k.values.copy_from_slice(keys);
            let written = rig.run(target, &half, &part, Ok)?;
            denominators.iter_mut().zip(&written["lse"].values).for_each(|(sum, &lse)| *sum += f64::from(lse).exp());
        }
        for (sum, exact) in denominators.into_iter().zip(&exact) {
            ensure!((sum.ln() - exact).abs() < 0.05, "the merged LSE is {}, not {exact}", sum.ln());
        }
    }
    Ok(())
}
