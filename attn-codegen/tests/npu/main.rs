//! Generated Ascend C. The snapshots hold the fragments that change with the key; `cargo xtask npu` runs the whole.

use std::fmt::Write;
use std::sync::Arc;

use attn_codegen::npu::Kernel;
use attn_spec::{DType, Features, Key, Param, ParamKind, Storage, Variant};

fn causal([qk_dim, v_dim]: [usize; 2]) -> Key {
    let features = Features { causal: true, ..Features::default() };
    Key::new(DType::Bf16, qk_dim, v_dim, Variant { features, custom: None })
}

fn absorbed() -> Key {
    Key { storage: Storage { paged: true, latent: true, ..Storage::default() }, ..causal([576, 512]) }
}

fn text_of(kernel: &Kernel, names: &[&str]) -> String {
    let fragment = |name: &&str| &*kernel.fragments.iter().find(|(own, _)| own == name).expect(name).1;
    names.iter().map(fragment).collect()
}

#[test]
fn a_causal_forward_pass() {
    let names = ["config", "buffers", "expressions", "blocks", "score", "forward/products", "forward/main", "launch"];
    insta::assert_snapshot!(text_of(&Kernel::new(&causal([128, 128])).unwrap(), &names));
}

#[test]
fn sparse_attention_over_a_paged_latent_cache() {
    let mut key = absorbed();
    key.storage.sparse = true;
    let names = ["config", "addressing", "band", "forward/products"];
    insta::assert_snapshot!(text_of(&Kernel::new(&key).unwrap(), &names));
}

#[test]
fn a_backward_pass_with_dropout_and_a_soft_cap() {
    let mut key = Key { backward: true, ..causal([64, 64]) };
    (key.variant.features.dropout, key.variant.features.softcap) = (true, true);
    let names = ["config", "dropout", "score", "backward/changes"];
    insta::assert_snapshot!(text_of(&Kernel::new(&key).unwrap(), &names));
}

#[test]
fn a_custom_score_and_mask_as_vector_instructions() {
    let params = [Param { name: "bias".into(), kind: ParamKind::Tensor { dtype: DType::F16, rank: 2 } }];
    let (score, mask) = ("score + bias[head][(q_pos - kv_pos).abs()]", "q_pos / 64 == kv_pos / 64");
    let custom = Some(Arc::new(attn_codegen::parse_custom(&params, Some(score), Some(mask)).unwrap()));
    let key = Key::new(DType::F16, 64, 64, Variant { features: Features::default(), custom });
    insta::assert_snapshot!(text_of(&Kernel::new(&key).unwrap(), &["expressions", "score"]));
}

#[test]
fn the_steps() {
    insta::assert_snapshot!(text_of(&Kernel::steps(), &["config", "buffers", "launch"]));
}

#[test]
fn the_tilings() {
    let dims = [[64, 64], [128, 128], [192, 128], [256, 256], [512, 512], [576, 576], [768, 768], [1024, 1024]];
    let passes = dims.into_iter().flat_map(|dims| [false, true].map(|backward| Key { backward, ..causal(dims) }));
    let mut table = String::new();
    for key in passes.chain([absorbed()]) {
        let tile = Kernel::new(&key).map(|kernel| format!("{}x{}", kernel.launch.rows, kernel.launch.keys));
        writeln!(table, "{key}: {}", tile.unwrap_or_else(|reason| reason)).unwrap();
    }
    insta::assert_snapshot!(table);
}

#[test]
fn what_a_key_lacks_leaves_no_text() {
    let source = Kernel::new(&causal([64, 64])).unwrap().source();
    for word in ["p.page_table", "p.indices", "p.sinks", "p.rng", "p.k_tail", "Gatherer", "divide", "SetAtomicAdd"] {
        assert!(!source.contains(word), "{word}");
    }
}

#[test]
fn head_dims_that_round_alike_share_their_kernel() {
    let [small, odd, large] = [64, 72, 128].map(|dim| Kernel::new(&causal([dim, dim])).unwrap().source());
    assert!(odd == large && odd != small);
}
