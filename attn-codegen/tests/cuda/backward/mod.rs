//! The kernels of the backward pass.

use std::fmt::Write;

use attn_codegen::cuda::{Kernel, kernels};
use attn_spec::cuda::{Family, SHARED_SM86, SHARED_SM90};
use attn_spec::{DType, Features, Key};

use super::{additive, causal, fragments, key};

fn backward(dtype: DType, dims: [usize; 2], features: Features) -> Vec<Kernel> {
    kernels(&Key { backward: true, ..key(dtype, dims, features) })
}

/// It has the largest records.
fn everything() -> Features {
    Features { softcap: true, dropout: true, sinks: true, key_padding: true, ..additive() }
}

#[test]
fn a_soft_cap_with_dropout_on_hopper() {
    let kernel = &backward(DType::Bf16, [128, 128], Features { softcap: true, dropout: true, ..causal() })[0];
    insta::assert_snapshot!(fragments(kernel, &["config", "expressions", "backward/band"]));
}

#[test]
fn the_tilings() {
    let mut table = String::new();
    for dims in [[64, 64], [64, 128], [128, 128], [192, 128], [256, 256], [512, 512]] {
        for kernel in [Features::default(), everything()].into_iter().flat_map(|f| backward(DType::Bf16, dims, f)) {
            writeln!(table, "{} in {}", kernel.name, kernel.launch.shared_bytes).unwrap();
        }
    }
    insta::assert_snapshot!(table);
}

#[test]
fn every_pair_of_tiled_head_dims_fits_every_card() {
    let edges = [16, 64, 80, 128, 144, 256];
    for dims in edges.into_iter().flat_map(|qk_dim| edges.map(|v_dim| [qk_dim, v_dim])) {
        let all = backward(DType::F16, dims, everything());
        for (family, limit) in [(Family::Hopper, SHARED_SM90), (Family::Ampere, SHARED_SM86), (Family::Simple, 0)] {
            let fits = |kernel: &Kernel| kernel.launch.family == family && kernel.launch.shared_bytes <= limit;
            assert!(all.iter().any(fits), "{dims:?} has no {family:?} kernel");
        }
    }
}

#[test]
fn f32_and_wide_heads_have_only_the_simple_kernel() {
    for (dtype, dims) in [(DType::F32, [64, 64]), (DType::F16, [272, 64]), (DType::Bf16, [64, 1024])] {
        let families: Vec<Family> = backward(dtype, dims, causal()).iter().map(|kernel| kernel.launch.family).collect();
        assert_eq!(families, [Family::Simple]);
    }
}
