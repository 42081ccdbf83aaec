//! Spec files as people write them, right and wrong.

use attn_codegen::Spec;
use proptest::prelude::*;

use crate::{HEADER, seeded, spec_with};

const LINES: [&str; 9] = [
    "version = 1",
    "name = \"mine\"",
    "dtype = [\"f16\", \"bf16\"]",
    "head_dim = [64, 128]",
    "layout = \"BSND\"",
    "softcap = 30.0",
    "mask_mode = \"key_padding+boolean\"",
    "params = { far = \"i32\", near = \"[i32]\" }",
    "mask = '''\nlet distance = q_pos - kv_pos;\ndistance < far && distance >= near[head]\n'''",
];

fn mistakes(text: &str) -> String {
    Spec::parse("mine.toml", text).unwrap_err().to_string()
}

#[test]
fn habits_of_editors_and_people_give_the_same_spec() {
    let plain = LINES.join("\n");
    let with = |from: &str, to: &str| {
        assert!(plain.contains(from), "{from}");
        plain.replace(from, to)
    };
    for text in [
        with("\n", "\r\n"),
        format!("\u{feff}{plain}"),
        format!("# Größe\n\n{}\n\n", with("= 1\n", "= 1  # the format\n\n")),
        with(" = ", "\t=\t"),
        with("BSND", "bsnd"),
        with("head_dim", "Head-Dim"),
        with("[\"f16\", \"bf16\"]", "['bfloat16', 'FP16',]"),
        with("[64, 128]", "[\n  128,\n  64,\n]"),
        with("30.0", "30"),
        with("key_padding+boolean", "boolean + key-padding"),
        with(LINES[7], "params.near = \"[ int32 ]\"\nparams.far = \"i32\""),
        format!("{}\n[params]\nnear = \"[i32]\"\nfar = \"i32\"", with(LINES[7], "")),
        format!("{plain}\ncausal = false\ngqa = true\nqk_quant = \"none\""),
    ] {
        assert_eq!(Spec::parse("a", &text), Ok(Spec::parse("b", &plain).unwrap()), "{text}");
    }
}

#[test]
fn caches_and_arithmetic_can_be_named_as_torch_names_them() {
    for (plain, other) in [
        ("kv_dtype = 'e4m3'", "KV-dtype = 'float8_e4m3fn'"),
        ("kv_dtype = ['same', 'e5m2']", "kv_dtype = ['FP8_E5M2', 'Same']"),
        ("qk_quant = 'per_warp'", "qk_quant = 'Per-Warp'\npv_dtype = 'float16'"),
        ("", "paged = false\nkv_dtype = 'same'\nsparse = false\ndropout = false\nbackward = false"),
    ] {
        assert_eq!(spec_with(plain), spec_with(other), "{other}");
    }
}

#[test]
fn a_spec_for_training_has_the_keys_of_both_passes() {
    let mut names: Vec<_> =
        spec_with("backward = true\ndropout = [false, true]").keys().iter().map(ToString::to_string).collect();
    names.sort();
    assert_eq!(names, ["bf16 d64", "bf16 d64 backward", "bf16 d64 dropout", "bf16 d64 dropout backward"]);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn fields_can_be_in_any_order(lines in Just(LINES.to_vec()).prop_shuffle()) {
        prop_assert_eq!(Spec::parse("a", &lines.join("\n")).unwrap(), Spec::parse("b", &LINES.join("\n")).unwrap());
    }
}

#[test]
fn a_mistake_has_its_line_its_column_and_a_fix() {
    for (lines, place, message) in [
        ("casual = true", "5:1", "unknown field `casual`; did you mean `causal`?"),
        ("causal = \"yes\"", "5:10", "in `causal`: expected `true` or `false`, found the text \"yes\""),
        ("causal = true\nCausal = false", "6:1", "`causal` is given twice"),
        ("causal = true\ncausal = false", "6:1", "invalid TOML: duplicate key"),
        ("layout = BSND", "5:10", "invalid TOML: string values must be quoted"),
        ("layout = \"BSHD\"", "5:10", "did you mean `BSND`?"),
        ("v_dim\u{a0}= 32", "5:6", "type a plain space or quote for this line's U+00A0"),
        ("layout = “BSND”", "5:10", "this line's U+201C"),
        ("v_dim = 1025", "5:9", "an integer from 1 to 1024"),
        ("window_left = -1", "5:15", "an integer from 0 to"),
        ("softcap = nan", "5:11", "a positive, finite number"),
        ("gqa = 0", "5:7", "an integer from 1 to"),
        ("sinks = [true, true]", "5:16", "already in the list"),
        ("sinks = []", "5:9", "a list has 1 to 64 values"),
        ("mask_mode = \"boolean+additive\"", "5:13", "`+` joins `key_padding` to one full mask"),
        ("true_hides = true", "5:14", "needs a `mask_mode`"),
        ("causal = true\nwindow_right = 4", "6:16", "`window_right` does nothing"),
        ("qk_quant = \"per_blok\"", "5:12", "did you mean `per_block`?"),
        ("pv_dtype = \"e4m3\"", "5:12", "`pv_dtype` belongs to 8-bit attention; set `qk_quant` too"),
        ("kv_dtype = \"int8\"", "5:12", "expected e4m3, e5m2, or `same`"),
        ("backward = true\npaged = [false, true]", "5:12", "no kernel with both `backward` and `paged`"),
        ("backward = true\nqk_quant = \"per_warp\"", "5:12", "no kernel with both `backward` and `qk_quant`"),
        ("backward = true\nsparse = true", "5:12", "no kernel with both `backward` and `sparse`"),
        ("backward = true\nlatent = true", "5:12", "no kernel with both `backward` and `latent`"),
        ("backward = true\nkv_dtype = \"e5m2\"", "5:12", "no kernel with both `backward` and `kv_dtype`"),
        ("dropout = true\npaged = true", "5:11", "no kernel with both `dropout` and `paged`"),
        ("qk_quant = \"per_warp\"\nsparse = true", "5:12", "no kernel with both `qk_quant` and `sparse`"),
        ("dropout = 0.1", "5:11", "expected `true` or `false`"),
        ("paged = 16", "5:9", "expected `true` or `false`"),
        ("pv_accum = \"single\"", "5:12", "`pv_accum` belongs to 8-bit attention"),
        ("v_dim = 512\nlatent = true", "5:9", "`v_dim` can't exceed `head_dim`"),
        ("mask = \"q_pos >= kv_poss\"", "5:18", "did you mean `kv_pos`?"),
        ("mask = '''\r\nlet a = 1;\r\nq_pos > b'''", "7:9", "unknown name `b`"),
        ("mask = \"boolean\"", "5:8", "write `mask_mode = \"boolean\"`"),
        ("params = { n = \"i32\" }", "5:12", "is read by neither"),
        ("params = { n = \"[i32\" }", "5:16", "a pair of brackets an axis"),
        ("params = { n = \"[[[[[f32]]]]]\" }", "5:12", "a tensor has 1 to 4"),
        ("params = { k = \"i32\" }\nmask = \"q_pos < k\"", "5:12", "has an input's name"),
        ("[params]\nn = \"i32\"\nmask = \"q_pos < n\"", "7:8", "move it above `[params]`"),
    ] {
        let error = mistakes(&format!("{HEADER}{lines}"));
        assert!(error.starts_with(&format!("mine.toml:{place}: ")) && error.contains(message), "{lines}: {error}");
        assert_eq!(error.lines().count(), 1, "{error}");
    }
}

#[test]
fn all_mistakes_come_at_once() {
    insta::assert_snapshot!(mistakes("\u{feff}name = \"my-model\"\ndtype = \"i32\"\nalibi = 1\n"), @r#"
    mine.toml:1:1: `version` is missing; add a line such as `version = 1`
    mine.toml:1:1: `head_dim` is missing; add a line such as `head_dim = 128`
    mine.toml:1:8: in `name`: `my-model` can't be a name: start with an ASCII letter, and use at most 64 letters, digits and `_`
    mine.toml:2:9: in `dtype`: expected f32, f16 or bf16, found the text "i32"
    mine.toml:3:9: in `alibi`: expected `true` or `false`, found `1`
    "#);
}

#[test]
fn a_later_format_is_refused_for_its_version_alone() {
    let expected = "mine.toml:1:11: expected `version = 1`, the format that this attnsmith reads, found `2`";
    assert_eq!(mistakes("version = 2\nsomething_new = true"), expected);
}

#[test]
fn lists_multiply_into_distinct_keys_up_to_a_limit() {
    let names = |spec: Spec| spec.keys().iter().map(ToString::to_string).collect::<Vec<_>>();
    let spec = spec_with("v_dim = 32\ncausal = [true, false]\nwindow_right = 8");
    assert_eq!(names(spec), ["bf16 d64v32 window_right", "bf16 d64v32 causal"]);
    assert_eq!(names(spec_with("mask_mode = ['additive', 'additive_bf16']")), ["bf16 d64 mask_bf16"]);

    let dims = |count: usize| HEADER.replace("64", &format!("{:?}", Vec::from_iter(1..=count)));
    assert_eq!(Spec::parse("a", &format!("{}alibi = [false, true]", dims(32))).unwrap().keys().len(), 64);
    assert!(
        mistakes(&format!("{}alibi = [false, true]", dims(33))).contains("66 kernels, but the limit for a spec is 64")
    );
}

#[test]
fn a_file_that_is_no_spec_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mine.toml");
    let error = || Spec::read(&path).unwrap_err().to_string();
    assert!(error().contains("mine.toml:1:1: can't read the spec"));
    let utf16: Vec<u8> = format!("\u{feff}{HEADER}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, message) in [
        (utf16, "save the spec as UTF-8"),
        (format!("{HEADER}#{}", "é".repeat(40_000)).into_bytes(), "the file is over 65536 bytes"),
        (format!("{HEADER}sinks = {}", "[".repeat(60_000)).into_bytes(), "invalid TOML"),
    ] {
        std::fs::write(&path, bytes).unwrap();
        assert!(error().contains(message), "{}", error());
    }
}
