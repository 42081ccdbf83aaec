//! Generated CUDA. The snapshots hold the fragments that change with the key; `cargo xtask cuda` compiles the whole.

mod backward;
mod caches;
mod tuning;

use std::fmt::Write;
use std::sync::Arc;

use attn_codegen::cuda::{Kernel, kernels, launches, tilings};
use attn_spec::cuda::{Family, PANEL, SHARED_SM86, SHARED_SM90};
use attn_spec::{DType, Features, Key, Param, ParamKind, Variant};

fn key(dtype: DType, [qk_dim, v_dim]: [usize; 2], features: Features) -> Key {
    Key::new(dtype, qk_dim, v_dim, Variant { features, custom: None })
}

fn causal() -> Features {
    Features { causal: true, ..Features::default() }
}

fn additive() -> Features {
    Features { mask: Some(DType::Bf16), ..Features::default() }
}

fn fragments(kernel: &Kernel, names: &[&str]) -> String {
    let found: Vec<&str> = kernel.fragments().filter(|(name, _)| names.contains(name)).map(|(_, text)| text).collect();
    assert_eq!(found.len(), names.len());
    found.concat()
}

/// A line that names each tensor-core kernel's tile and shared memory.
fn tiles(key: &Key) -> String {
    let tiled = launches(key).into_iter().filter(|launch| launch.family != Family::Simple);
    let tiles = tiled.map(|l| format!("{:?} {}x{} in {}", l.family, l.rows, l.keys, l.shared_bytes));
    format!("{key}: {}", tiles.collect::<Vec<_>>().join(", "))
}

#[test]
fn a_causal_hopper_kernel() {
    let kernel = &kernels(&key(DType::Bf16, [128, 128], causal()))[0];
    insta::assert_snapshot!(fragments(kernel, &["config", "types", "expressions", "ptx/wgmma", "hopper/consumer"]));
}

#[test]
fn a_staged_bias_on_ampere() {
    let kernel = &kernels(&key(DType::Bf16, [64, 64], additive()))[1];
    insta::assert_snapshot!(fragments(kernel, &["config", "expressions", "score"]));
}

#[test]
fn a_custom_score_and_a_mapped_mask() {
    let params = [Param { name: "document".into(), kind: ParamKind::Tensor { dtype: DType::I32, rank: 1 } }];
    let (score, mask) = ("score.tanh() + (kv_pos % 3) as f32", "document[q_pos] == document[kv_pos]");
    let mut key = key(DType::F16, [64, 64], Features::default());
    key.variant.custom = Some(Arc::new(attn_codegen::parse_custom(&params, Some(score), Some(mask)).unwrap()));
    let kernel = &kernels(&key)[0];
    assert!(kernel.fragments().any(|(name, _)| name == "block_map"));
    insta::assert_snapshot!(fragments(kernel, &["expressions"]));
}

#[test]
fn head_dims_that_round_alike_share_their_kernels() {
    let sources = |dim| kernels(&key(DType::F16, [dim, dim], causal())).into_iter().map(|kernel| kernel.source);
    assert!(sources(72).eq(sources(80)) && sources(72).ne(sources(64)));
}

#[test]
fn the_tilings() {
    let mut table = String::new();
    for dims in [[64, 64], [96, 96], [128, 128], [192, 128], [256, 256], [512, 512], [1024, 1024]] {
        for features in [Features::default(), causal(), additive()] {
            writeln!(table, "{}", tiles(&key(DType::Bf16, dims, features))).unwrap();
        }
    }
    insta::assert_snapshot!(table);
}

#[test]
fn every_pair_of_head_dims_fits_every_card() {
    for dims in (8..=1024).step_by(8).flat_map(|qk_dim| (8..=1024).step_by(8).map(move |v_dim| [qk_dim, v_dim])) {
        for features in [Features::default(), causal(), additive()] {
            let key = key(DType::F16, dims, features);
            let all = tilings(&key);
            assert!(all[0].is_legal(&key, &key.variant.program()), "{:?} is not legal for {key}", all[0]);
            for (family, limit) in [(Family::Hopper, SHARED_SM90), (Family::Ampere, SHARED_SM86)] {
                let fits = all.iter().find(|t| t.launch().family == family && t.launch().shared_bytes <= limit);
                let tiling = fits.unwrap_or_else(|| panic!("{dims:?} has no {family:?} tiling"));
                assert!(tiling.qk_dim as usize >= dims[0] && (tiling.v_dim * tiling.slices) as usize >= dims[1]);
                assert!(tiling.sides() == 1 || tiling.v_dim.is_multiple_of(PANEL));
            }
        }
    }
}
