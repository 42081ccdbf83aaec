//! Caches in FP8.

use anyhow::{Result, ensure};
use attnsmith::{DType, Device, Layout};

use super::paged::{no_dense_copy, page_sizes, serving_shapes, strides, unaligned};
use super::variants::everything;
use super::{Check, bf16_128, f16_64};
use crate::Rig;
use crate::case::{Case, Memory, Values};
use crate::data::Data;
use crate::features::Scales;
use crate::host::decode;
use crate::memory::Strides;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let e4m3 = bf16_128().causal().heads(4, 2).paged(16).fp8(DType::E4M3, Scales::One);
    let e5m2 = f16_64().heads(4, 2).fp8(DType::E5M2, Scales::PerHead);
    let keys = [
        ("e4m3_paged", e4m3.clone()),
        ("e5m2_paged", e4m3.fp8(DType::E5M2, Scales::PerHead)),
        ("e4m3_contiguous", e5m2.fp8(DType::E4M3, Scales::PerHead)),
        ("e5m2_contiguous", e5m2.clone()),
    ];
    let mut checks = vec![
        Check::tiny("fp8", "decode", e4m3.dense(2, 1, 150).kv_lens(&[150, 37])),
        Check::tiny("fp8", "prefill", e5m2.heads(2, 2).dense(1, 130, 140)),
        Check::of("fp8::page_sizes", e4m3.clone(), page_sizes),
        Check::of("fp8::strides", e4m3.clone(), strides),
        Check::of("fp8::unaligned", e4m3.clone(), unaligned),
        Check::of(
            "fp8::f32",
            Case::new(DType::F32, 64).causal().paged(3).fp8(DType::E4M3, Scales::One),
            serving_shapes,
        ),
        Check::of("fp8::all_at_once", everything(DType::Bf16).paged(16).fp8(DType::E4M3, Scales::One), serving_shapes),
        Check::of("fp8::dims", e4m3.clone(), dims),
        Check::of(
            "fp8::long_accumulation",
            Case { qk_dim: 16, v_dim: 16, ..e5m2.fp8(DType::E4M3, Scales::One) },
            long_accumulation,
        ),
        Check::new("fp8::no_dense_copy", move |rig| no_dense_copy(rig, &e4m3)),
    ];
    for (position, (name, base)) in keys.into_iter().enumerate() {
        checks.push(Check::of(format!("fp8::{name}"), base.clone(), with_each_scale).quick_if(position % 3 == 0));
        checks.push(Check::new(format!("fp8::every_code_{name}"), move |rig| every_code(rig, &base)));
    }
    checks
}

fn dtype_of(case: &Case) -> DType {
    case.fp8.expect("these cases are in FP8").dtype
}

fn with_each_scale(base: &Case) -> Vec<Case> {
    let others = [Scales::None, Scales::One, Scales::PerHead]
        .map(|scales| base.fp8(dtype_of(base), scales).ragged(&[(1, 200), (40, 70)]));
    serving_shapes(base).into_iter().chain(others).collect()
}

fn dims(base: &Case) -> Vec<Case> {
    let with = |(qk_dim, v_dim)| Case {
        qk_dim,
        v_dim,
        ..base.ragged(&[(1, 200), (70, 90)]).memory(Memory::all(Strides::Gapped))
    };
    [(256, 256), (112, 112), (24, 10)].map(with).into()
}

pub fn long_accumulation(base: &Case) -> Vec<Case> {
    [4096, 262_144].map(|keys| base.heads(1, 1).dense(1, 20, keys).values(Values::PositiveV)).into()
}

/// With one key the output is V, which holds each finite code, the subnormal ones too.
fn every_code<D: Device>(rig: &Rig<D>, base: &Case) -> Result<()> {
    for q_len in [1, 70] {
        let base = Case { align: attnsmith::Align::TopLeft, ..base.fp8(dtype_of(base), Scales::None) };
        let case = base.layout(Layout::Bsnd).heads(1, 1).dense(256 / base.v_dim, q_len, 1).values(Values::Counting);
        let mut data = Data::new(&case);
        let codes = (0..=u8::MAX).map(|code| decode(dtype_of(&case), &[code]));
        data.v.values = codes.map(|value| if value.is_finite() { value } else { 0.0 }).collect();
        for target in &rig.targets {
            rig.run(target, &case, &data, |written| {
                for (at, &got) in written["out"].values.iter().enumerate() {
                    let code = at / case.v_dim / q_len * case.v_dim + at % case.v_dim;
                    ensure!(got == data.v.values[code], "code {code:#x} gave {got}, not {}", data.v.values[code]);
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}
