//! Generated SYCL. `cargo xtask sycl` compiles and runs it.

use std::fmt::Write;
use std::sync::Arc;

use attn_codegen::sycl::{Kernel, header, kernels};
use attn_spec::sycl::Family;
use attn_spec::{DType, Features, Key, Param, ParamKind, Variant};

fn causal(dtype: DType, qk_dim: usize, v_dim: usize) -> Key {
    let features = Features { causal: true, ..Features::default() };
    Key::new(dtype, qk_dim, v_dim, Variant { features, custom: None })
}

/// Without the symbol's hash, so that a snapshot changes only where the code does.
fn code(key: &Key, family: Family) -> String {
    let kernel = Kernel::new(key, family).unwrap();
    kernel.code.replace(&kernel.symbol, &kernel.name)
}

#[test]
fn a_causal_xmx_kernel() {
    insta::assert_snapshot!(code(&causal(DType::Bf16, 64, 64), Family::Matrix16));
}

#[test]
fn a_custom_variant_over_a_paged_fp8_cache() {
    let params = [Param { name: "document".into(), kind: ParamKind::Tensor { dtype: DType::I32, rank: 1 } }];
    let custom = attn_codegen::parse_custom(&params, Some("score.tanh()"), Some("document[q_pos] == document[kv_pos]"));
    let mut key = causal(DType::F16, 128, 128);
    key.variant.custom = Some(Arc::new(custom.unwrap()));
    (key.storage.paged, key.storage.fp8) = (true, Some(DType::E4M3));
    insta::assert_snapshot!(code(&key, Family::SubGroup16));
}

#[test]
fn the_c_header() {
    insta::assert_snapshot!(header());
}

#[test]
fn the_tilings() {
    let mut table = String::new();
    for (qk_dim, v_dim) in [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512), (1024, 1024)] {
        for kernel in [DType::F16, DType::F32].iter().flat_map(|&dtype| kernels(&causal(dtype, qk_dim, v_dim))) {
            let (name, launch) = (kernel.name, kernel.launch);
            writeln!(table, "{name}: {} slices, {} bytes", launch.slices, launch.local_bytes).unwrap();
        }
    }
    insta::assert_snapshot!(table);
}

#[test]
fn head_dims_that_round_alike_share_their_kernels() {
    let symbols = |dim| kernels(&causal(DType::F16, dim, dim)).into_iter().map(|kernel| kernel.symbol);
    assert!(symbols(72).eq(symbols(80)) && symbols(72).ne(symbols(64)));
}

#[test]
fn what_the_back_end_lacks_has_no_kernel() {
    let changes: [fn(&mut Key); 3] =
        [|key| key.backward = true, |key| key.variant.features.dropout = true, |key| key.storage.sparse = true];
    for change in changes {
        let mut key = causal(DType::F16, 64, 64);
        change(&mut key);
        assert!(kernels(&key).is_empty(), "{key}");
    }
}
