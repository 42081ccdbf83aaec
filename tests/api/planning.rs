use attnsmith::{Align, DType, ErrorKind, Inputs, Layout, Options, QkQuant, alibi_slopes, f16};

use crate::{Qkv, assert_invalid, list, plan, zeros};

#[test]
fn shapes_must_agree() {
    let refused = |q: &[usize], k: &[usize], v: &[usize], words| {
        assert_invalid(plan(&Options::new(), &Qkv::new(q, k, v).inputs()), words)
    };
    let kv = &[2, 2, 5, 8];
    refused(&[4, 3, 8], kv, kv, &["`q`", "BNSD needs 4 axes"]);
    refused(&[1, 4, 3, 8], kv, kv, &["batch of 1"]);
    refused(&[2, 5, 3, 8], kv, kv, &["5 heads", "multiple"]);
    refused(&[2, 0, 3, 8], kv, kv, &["0 heads"]);
    refused(&[2, 4, 3, 8], &[2, 0, 5, 8], &[2, 0, 5, 8], &["multiple"]);
    refused(&[2, 4, 3, 16], kv, kv, &["head dim 16"]);
    refused(&[2, 4, 3, 8], kv, &[2, 2, 6, 8], &["`v`", "only in the head dim"]);
    refused(&[2, 4, 3, 8], kv, &[2, 2, 5, 1025], &["`v`", "1 to 1024"]);
    refused(&[2, 4, 3, 0], &[2, 2, 5, 0], kv, &["`q`", "1 to 1024"]);
}

#[test]
fn q_k_and_v_have_one_float_type_and_dense_rows() {
    let (single, half, integer) =
        (zeros::<f32>(&[1, 1, 8, 8]), zeros::<f16>(&[1, 1, 8, 8]), zeros::<i32>(&[1, 1, 8, 8]));
    let refused = |inputs, words| assert_invalid(plan(&Options::new(), &inputs), words);
    refused(Inputs::new(single.view().untyped(), half.view().untyped(), half.view().untyped()), &["f32, f16 and f16"]);
    refused(Inputs::new(integer.view(), integer.view(), integer.view()), &["i32"]);
    refused(Inputs::new(single.view(), single.view().transpose(2, 3).unwrap(), single.view()), &["`k`", "stride 1"]);
}

#[test]
fn a_length_that_positions_cant_hold_is_refused() {
    let row = zeros::<f32>(&[1, 1, 1, 8]);
    let long = row.view().restride(0, &[1, 1, 1 << 31, 8], &[0, 0, 0, 1]).unwrap();
    assert_invalid(plan(&Options::new(), &Inputs::new(row.view(), long, long)), &["`k`", "no axis may be over"]);
}

#[test]
fn options_must_be_in_range() {
    let qkv = Qkv::bnsd();
    let refused = |options: Options, word| assert_invalid(plan(&options, &qkv.inputs()), &[word]);
    [f32::NAN, f32::INFINITY].into_iter().for_each(|scale| refused(Options::new().scale(scale), "`scale`"));
    [0.0, -1.0, f32::NAN, f32::INFINITY].into_iter().for_each(|cap| refused(Options::new().softcap(cap), "`softcap`"));
    refused(Options::new().align(Align::Offset(i32::MIN)), "`align`");
    refused(Options::new().true_hides(true), "`true_hides`");
    refused(Options::new().key_mass(0), "`key_mass` is 0");
    refused(Options::new().smooth_k(false), "`smooth_k` belongs to 8-bit attention");
    refused(Options::new().qk_quant(QkQuant::PerWarp).pv_dtype(DType::Bf16), "f16 or e4m3");
}

#[test]
fn optional_tensors_must_fit_the_call() {
    let qkv = Qkv::bnsd();
    let refused = |inputs: Inputs<'_, _>, words| assert_invalid(plan(&Options::new(), &inputs), words);
    refused(qkv.inputs().mask(zeros::<bool>(&[3, 4]).view()), &["`mask`", "kv_len is 5"]);
    refused(qkv.inputs().mask(zeros::<f32>(&[2, 3, 5]).view()), &["`mask`", "q_heads is 4"]);
    refused(qkv.inputs().mask(zeros::<f32>(&[0, 5]).view()), &["`mask`"]);
    refused(qkv.inputs().mask(zeros::<i32>(&[3, 5]).view()), &["`mask` is i32"]);
    refused(qkv.inputs().key_padding(zeros(&[5]).view()), &["`key_padding`", "2 axes"]);
    refused(qkv.inputs().key_padding(zeros(&[2, 6]).view()), &["`key_padding`", "kv_len is 5"]);
    refused(qkv.inputs().sinks(zeros(&[2]).view()), &["`sinks`", "[4]"]);
    refused(qkv.inputs().alibi_slopes(zeros(&[2]).view()), &["`alibi_slopes`", "q_heads is 4"]);
    refused(qkv.inputs().kv_lens(list(&[5]).view()), &["`kv_lens`", "[2]"]);
    refused(qkv.inputs().param("width", 3), &["unknown parameter `width`"]);
}

#[test]
fn offsets_and_tnd_go_together() {
    let (tnd, two, three) = (Options::new().layout(Layout::Tnd), list(&[0, 6]), list(&[0, 4, 9]));
    assert_invalid(plan(&tnd, &Qkv::tnd().inputs()), &["needs `q_offsets`"]);
    assert_invalid(plan(&tnd, &Qkv::tnd().inputs().offsets(two.view(), three.view())), &["`kv_offsets`", "[2]"]);
    assert_invalid(plan(&tnd, &Qkv::tnd().inputs().offsets(list(&[]).view(), two.view())), &["[batch + 1]"]);
    assert_invalid(plan(&Options::new(), &Qkv::bnsd().inputs().offsets(three.view(), three.view())), &["layout TND"]);
}

#[test]
fn an_unsupported_layout_is_refused_with_those_that_are_supported() {
    let (qkv, offsets) = (Qkv::tnd(), list(&[0, 6]));
    let options = Options::new().layout(Layout::Tnd).return_probs(true);
    let error = plan(&options, &qkv.inputs().offsets(offsets.view(), offsets.view())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("BNSD and BSND"), "{error}");
}

#[test]
fn a_plan_gives_the_shapes_of_its_outputs() {
    let qkv = Qkv::new(&[2, 3, 4, 8], &[2, 5, 2, 8], &[2, 5, 2, 6]);
    let dense = plan(&Options::new().layout(Layout::Bsnd).return_probs(true), &qkv.inputs()).unwrap();
    assert_eq!((dense.out_shape(), dense.lse_shape()), (&[2, 3, 4, 6][..], &[2, 4, 3][..]));
    assert_eq!(dense.probs_shape(), Some(&[2, 4, 3, 5][..]));

    let offsets = list(&[0, 2, 6]);
    let ragged =
        plan(&Options::new().layout(Layout::Tnd), &Qkv::tnd().inputs().offsets(offsets.view(), offsets.view()))
            .unwrap();
    assert_eq!((ragged.out_shape(), ragged.lse_shape(), ragged.probs_shape()), (&[6, 1, 8][..], &[1, 6][..], None));
}

#[test]
fn alibi_slopes_are_standard_for_any_head_count() {
    let exponents =
        |heads| alibi_slopes(heads).into_iter().map(|slope| (-2.0 * slope.log2()).round() / 2.0).collect::<Vec<_>>();
    assert_eq!(exponents(0), []);
    assert_eq!(exponents(1), [8.0]);
    assert_eq!(exponents(6), [2.0, 4.0, 6.0, 8.0, 1.0, 3.0]);
    assert_eq!(exponents(12), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 0.5, 1.5, 2.5, 3.5]);
}
