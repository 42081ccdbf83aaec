use std::collections::HashSet;
use std::fmt::Write;

use attn_spec::cuda::{Family, SHARED_SM86, SHARED_SM90};
use attn_spec::{DType, Features, Key, PvAccum, QkQuant, Quant, Variant};

use crate::cuda::{Kernel, kernels};

const FP8: Quant = Quant { qk: QkQuant::PerThread, pv_dtype: DType::E4M3, pv_accum: PvAccum::TwoLevel };

fn key([qk_dim, v_dim]: [usize; 2], features: Features, quant: Quant) -> Key {
    Key { quant: Some(quant), ..Key::new(DType::Bf16, qk_dim, v_dim, Variant { features, custom: None }) }
}

fn products() -> impl Iterator<Item = Quant> {
    let accumulations =
        |pv_dtype| [PvAccum::TwoLevel, PvAccum::Single].map(|pv_accum| Quant { pv_dtype, pv_accum, ..FP8 });
    Quant::PV_DTYPES.into_iter().flat_map(accumulations)
}

fn fragment<'a>(kernel: &'a Kernel, name: &str) -> &'a str {
    kernel.fragments().find(|(found, _)| *found == name).expect("the kernel has the fragment").1
}

#[test]
fn every_choice_changes_the_code() {
    let granularities = [QkQuant::PerBlock, QkQuant::PerWarp, QkQuant::PerThread];
    let quants = products().flat_map(|quant| granularities.map(|qk| Quant { qk, ..quant }));
    let all = quants.flat_map(|quant| kernels(&key([128; 2], Features::default(), quant)));
    // The first fragment has the kernel's name.
    let code: HashSet<String> = all.map(|kernel| kernel.fragments().skip(1).map(|(_, text)| text).collect()).collect();
    assert_eq!(code.len(), 2 * 3 * 4);
}

#[test]
fn every_head_dim_fits_every_card() {
    let dims = || (32..=256).step_by(32);
    for (dims, quant) in dims().flat_map(|qk| dims().flat_map(move |v| products().map(move |quant| ([qk, v], quant)))) {
        for softcap in [false, true] {
            let key = key(dims, Features { softcap, ..Features::default() }, quant);
            let [hopper, ampere] = super::tilings(&key)[..] else { panic!("{key} needs one tiling for each family") };
            assert!(hopper.launch().family == Family::Hopper && hopper.launch().shared_bytes <= SHARED_SM90, "{key}");
            assert!(ampere.launch().family == Family::Ampere && ampere.launch().shared_bytes <= SHARED_SM86, "{key}");
        }
    }
}

#[test]
fn f32_and_wide_heads_have_no_kernels() {
    assert!(kernels(&key([128, 264], Features::default(), FP8)).is_empty());
    assert!(kernels(&Key { dtype: DType::F32, ..key([64; 2], Features::default(), FP8) }).is_empty());
}

#[test]
fn only_padding_keeps_a_key_out_of_the_scales() {
    let rule = |features| {
        let kernel = &kernels(&key([64; 2], features, FP8))[0];
        let passes = fragment(kernel, "int8/passes");
        passes
            .split("FN ")
            .nth(1)
            .and_then(|rest| rest.split("\n}").next())
            .expect("it is the first function")
            .to_owned()
    };
    let by_query = Features { causal: true, window_left: true, mask: Some(DType::Bool), ..Features::default() };
    assert_eq!(rule(by_query), rule(Features::default()));
    insta::assert_snapshot!(rule(Features { key_padding: true, ..by_query }));
}

#[test]
fn a_hopper_kernel_in_fp8() {
    let kernel = &kernels(&key([128; 2], Features::default(), FP8))[0];
    insta::assert_snapshot!(["int8/config", "int8/wgmma"].map(|name| fragment(kernel, name)).concat());
}

#[test]
fn the_tilings() {
    let mut table = String::new();
    for (dim, pv_dtype) in [64, 96, 128, 256].into_iter().flat_map(|dim| Quant::PV_DTYPES.map(|dtype| (dim, dtype))) {
        for softcap in [false, true] {
            let key = key([dim; 2], Features { softcap, ..Features::default() }, Quant { pv_dtype, ..FP8 });
            let launches = super::tilings(&key).into_iter().map(|tiling| tiling.launch());
            let tiles = launches.map(|l| format!("{:?} {}x{} in {}", l.family, l.rows, l.keys, l.shared_bytes));
            writeln!(table, "{key}: {}", tiles.collect::<Vec<_>>().join(", ")).unwrap();
        }
    }
    insta::assert_snapshot!(table);
}
