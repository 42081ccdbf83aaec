//! The Rust that specs generate.

use std::collections::HashMap;

use attn_codegen::Spec;
use quote::quote;
use syn::Item;
use syn::visit_mut::{self, VisitMut};

use crate::{HEADER, spec_with};

fn module(spec: &Spec) -> String {
    spec.module(None).unwrap().to_string()
}

/// The module without the back ends' kernels, which have snapshots of their own and depend on Cargo features.
fn wrapper_and_rows(spec: &Spec) -> String {
    struct Prune;
    impl VisitMut for Prune {
        fn visit_item_mod_mut(&mut self, module: &mut syn::ItemMod) {
            module.content.as_mut().unwrap().1.retain(|item| match item {
                Item::Mod(inner) => inner.ident != "cpu" && inner.ident != "npu",
                _ => !matches!(item, Item::Macro(_)),
            });
            visit_mut::visit_item_mod_mut(self, module);
        }

        fn visit_field_value_mut(&mut self, field: &mut syn::FieldValue) {
            if matches!(&field.member, syn::Member::Named(name) if name == "npu") {
                field.expr = syn::parse_quote!(&[]);
            }
            visit_mut::visit_field_value_mut(self, field);
        }
    }
    let mut file: syn::File = syn::parse2(spec.module(None).unwrap()).unwrap();
    Prune.visit_file_mut(&mut file);
    prettyplease::unparse(&file)
}

#[test]
fn custom_variant() {
    let lines = "causal = true\nscore = 'score * gain[head]'\nmask = 'kv_pos >= first'\n\
                 params = { gain = '[f16]', first = 'i32' }";
    insta::assert_snapshot!(wrapper_and_rows(&spec_with(lines)));
}

#[test]
fn several_types_and_optional_tensors() {
    let tokens = quote!(name: packed, dtype: [f16, bf16], head_dim: 192, v_dim: 128, layout: TND, gqa: 4,
        window_left: 127, sinks: true, mask_mode: [none, additive]);
    insta::assert_snapshot!(wrapper_and_rows(&Spec::from_tokens(tokens).unwrap()));
}

#[test]
fn paged_latent_cache() {
    let lines = "v_dim = 32\nlayout = 'TND'\npaged = true\nlatent = true\nsparse = true\nkv_dtype = 'e4m3'";
    insta::assert_snapshot!(wrapper_and_rows(&spec_with(lines)));
}

#[test]
fn a_macro_and_a_file_give_identical_code() {
    let tokens = quote! {
        name: mine, dtype: bf16, head_dim: 64, v_dim: 32, layout: tnd, gqa: 2, causal: [false, true],
        window_left: 9, window_right: true, softcap: 2.5, alibi: true, sinks: true, kv_lens: [true, false],
        mask_mode: key_padding + boolean, true_hides: true, qk_quant: none,
        params: { gain: [[f32]], on: bool },
        score: { let factor: f32 = gain[batch][head]; score.clamp(-1, 1) * factor },
        mask: on || kv_pos != q_pos,
    };
    let file = spec_with(
        "v_dim = 32\nlayout = 'TND'\ngqa = 2\ncausal = [false, true]\nwindow_left = 9\nwindow_right = true\n\
         softcap = 2.5\nalibi = true\nsinks = true\nkv_lens = [false, true]\nmask_mode = 'key_padding+boolean'\n\
         true_hides = true\nparams = { on = 'bool', gain = '[[f32]]' }\n\
         score = 'score.clamp(-1, 1) * gain[batch][head]'\nmask = 'on || kv_pos != q_pos'",
    );
    assert!(module(&Spec::from_tokens(tokens).unwrap()) == module(&file));
}

#[test]
fn every_field_changes_the_code() {
    let changed = [("mine", "yours"), ("bf16", "f16"), ("64", "128")].map(|(from, to)| HEADER.replace(from, to));
    let added = [
        "",
        "v_dim = 32",
        "layout = 'BSND'",
        "layout = 'TND'",
        "gqa = false",
        "gqa = 4",
        "causal = true",
        "window_left = true",
        "window_left = 4",
        "window_right = true",
        "softcap = true",
        "softcap = 4",
        "alibi = true",
        "sinks = true",
        "kv_lens = true",
        "kv_lens = [false, true]",
        "mask_mode = 'key_padding'",
        "mask_mode = 'additive'",
        "mask_mode = 'additive_f32'",
        "mask_mode = 'boolean'",
        "mask_mode = 'boolean'\ntrue_hides = true",
        "paged = true",
        "paged = [false, true]",
        "kv_dtype = 'e4m3'",
        "kv_dtype = ['same', 'e5m2']",
        "latent = true",
        "sparse = true",
        "tree_mask = true",
        "qk_quant = 'per_block'",
        "qk_quant = 'per_warp'",
        "qk_quant = 'per_warp'\npv_dtype = 'e4m3'",
        "qk_quant = 'per_warp'\npv_accum = 'single'",
        "dropout = true",
        "backward = true",
        "score = '-score'",
        "mask = 'kv_pos > 0'",
        "mask = 'kv_pos > n'\nparams = { n = 'i32' }",
    ];
    let mut seen = HashMap::new();
    for text in changed.into_iter().chain(added.map(|lines| format!("{HEADER}{lines}"))) {
        let twin = seen.insert(wrapper_and_rows(&Spec::parse("a", &text).unwrap()), text.clone());
        assert_eq!(twin, None, "{text}");
    }
}

#[test]
fn comments_and_local_names_stay_out_of_the_code() {
    let spec = spec_with("# my_secret\nmask = 'let my_secret = q_pos; /* my_secret */ my_secret > 0 // my_secret'");
    let files = spec.files().unwrap();
    assert_eq!(files[0].name, "mine.rs");
    assert!(files.iter().all(|file| !file.text.contains("my_secret")));
}

#[test]
fn a_parameter_keeps_a_name_that_only_other_specs_have_as_an_input() {
    let own = "params = { indices = '[i32]', tree_mask = 'i32' }\nmask = 'indices[kv_pos] > tree_mask'";
    assert_eq!(spec_with(own).keys().len(), 1);
    let error = Spec::parse("a", &format!("{HEADER}sparse = true\n{own}")).unwrap_err().to_string();
    assert!(error.contains("parameter `indices` has the name of one of this spec's inputs"), "{error}");
}
