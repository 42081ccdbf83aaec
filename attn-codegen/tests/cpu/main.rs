//! The Rust that the CPU back end generates.

use attn_codegen::{cpu, parse_custom};
use attn_spec::{DType, Features, Param, ParamKind, Variant};
use proc_macro2::TokenStream;
use syn::{Expr, Item, Stmt, parse_quote};

fn pretty(items: Vec<Item>) -> String {
    let mut file: syn::File = parse_quote!();
    file.items = items;
    prettyplease::unparse(&file)
}

/// The functions of one instruction set, by name.
fn functions(head_dims: &[usize], isa: &str) -> Vec<(String, Item)> {
    let Expr::Block(loops) = syn::parse2(cpu::loops(head_dims)).unwrap() else { panic!("the loops are a block") };
    let items = loops.block.stmts.into_iter().find_map(|statement| match statement {
        Stmt::Item(Item::Mod(module)) if module.ident == isa => module.content,
        _ => None,
    });
    let named = |item| if let Item::Fn(function) = &item { Some((function.sig.ident.to_string(), item)) } else { None };
    items.unwrap().1.into_iter().filter_map(named).collect()
}

fn function(isa: &str, name: &str) -> String {
    pretty(functions(&[64], isa).into_iter().filter(|function| function.0 == name).map(|function| function.1).collect())
}

fn stage(variant: &Variant) -> String {
    let stage: TokenStream = cpu::score_stage(&variant.program());
    pretty(vec![parse_quote!(static STAGE: &ScoreStage = #stage;)])
}

#[test]
fn packed_loops() {
    insta::assert_snapshot!("avx2_packed_scores", function("avx2", "packed_scores_d64"));
    insta::assert_snapshot!("avx512bf16_packed_mix", function("avx512bf16", "packed_mix"));
    insta::assert_snapshot!("amx_packed_scores", function("amx", "packed_scores_bytes"));
}

#[test]
fn direct_loops() {
    insta::assert_snapshot!("avx512_direct_scores", function("avx512", "direct_scores_2"));
    insta::assert_snapshot!("avx2_direct_mix", function("avx2", "direct_mix_4"));
}

#[test]
fn only_the_named_head_dims_are_specialised() {
    let packed = |dims: &[usize], isa| {
        let names = functions(dims, isa).into_iter().map(|function| function.0);
        names.filter_map(|name| name.strip_prefix("packed_scores_").map(str::to_owned)).collect::<Vec<_>>()
    };
    assert_eq!(packed(&[], "avx2"), ["any", "bytes", "shorts"]);
    assert_eq!(packed(&[72, 128], "avx2"), ["d72", "d128", "any", "bytes", "shorts"]);
    assert_eq!(packed(&[72, 128], "avx512"), ["d128", "any", "bytes", "shorts"]);
    assert_eq!(packed(&[72, 128], "portable"), ["any", "shorts"]);
}

#[test]
fn score_stage() {
    let params = [Param { name: "bias".to_owned(), kind: ParamKind::Tensor { dtype: DType::Bf16, rank: 2 } }];
    let custom = parse_custom(&params, Some("score + bias[head][(q_pos - kv_pos) / 4]"), None).unwrap();
    let features = Features { causal: true, softcap: true, key_padding: true, ..Features::default() };
    insta::assert_snapshot!(stage(&Variant { features, custom: Some(custom.into()) }));
}

#[test]
fn plain_attention_has_no_stage_code() {
    assert!(!stage(&Variant::default()).contains("fn "));
}
