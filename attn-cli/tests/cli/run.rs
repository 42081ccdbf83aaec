//! `run`.

use std::fs;
use std::path::PathBuf;
use std::process::Output;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::{assert_refused, attnsmith, printed};

type Entry = (&'static str, Dtype, Vec<usize>, Vec<u8>);

pub fn floats(name: &'static str, shape: &[usize], values: &[f32]) -> Entry {
    (name, Dtype::F32, shape.to_vec(), values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn integers(name: &'static str, values: &[i32]) -> Entry {
    (name, Dtype::I32, vec![values.len()], values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

/// Q is 0, so the output is the mean of the visible values.
fn qkv() -> Vec<Entry> {
    let k = floats("k", &[1, 1, 2, 2], &[10.0, 1.0, 20.0, 1.0]);
    vec![floats("q", &[1, 1, 2, 2], &[0.0; 4]), k, floats("v", &[1, 1, 2, 1], &[1.0, 3.0])]
}

fn qkv_and(extra: Entry) -> Vec<Entry> {
    qkv().into_iter().chain([extra]).collect()
}

pub fn encode(tensors: &[Entry], options: &[(&str, &str)]) -> Vec<u8> {
    let views =
        tensors.iter().map(|(name, dtype, shape, data)| (*name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    let options = options.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    safetensors::serialize(views, Some(options.collect())).unwrap()
}

pub struct Files {
    folder: TempDir,
    pub case: PathBuf,
    out: PathBuf,
}

impl Files {
    pub fn new(case: &[u8]) -> Self {
        let folder = TempDir::new().unwrap();
        let files = Self { case: folder.path().join("case"), out: folder.path().join("result"), folder };
        fs::write(&files.case, case).unwrap();
        files
    }

    fn run(&self) -> Output {
        attnsmith(&["run", self.case.to_str().unwrap(), "--out", self.out.to_str().unwrap(), "--device", "cpu"])
    }

    fn result(&self, name: &str) -> Vec<f32> {
        let bytes = fs::read(&self.out).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        tensors.tensor(name).unwrap().data().as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
    }
}

#[track_caller]
fn assert_case_refused(case: &[u8], words: &[&str]) {
    let files = Files::new(case);
    assert_refused(&files.run(), words);
    assert_eq!(fs::read_dir(files.folder.path()).unwrap().count(), 1, "it left a file behind");
}

#[test]
fn writes_out_lse_and_probs_and_ignores_the_checkers_entries() {
    let tensors = qkv_and(("expected.out", Dtype::F64, vec![1], vec![0; 8]));
    let files = Files::new(&encode(&tensors, &[("causal", "True"), ("return_probs", "true"), ("expected.note", "x")]));
    printed(files.run());
    assert_eq!(files.result("out"), [1.0, 2.0]);
    assert!(files.result("lse").iter().zip([0.0, 2f32.ln()]).all(|(got, exact)| (got - exact).abs() < 1e-6));
    assert!(files.result("probs").iter().zip([1.0, 0.0, 0.5, 0.5]).all(|(got, exact)| (got - exact).abs() < 1e-6));
}

#[test]
fn without_v_the_values_are_the_first_channels_of_k() {
    let files = Files::new(&encode(&qkv()[..2], &[("v_dim", "1")]));
    printed(files.run());
    assert_eq!(files.result("out"), [15.0, 15.0]);
    assert_case_refused(&encode(&qkv()[..2], &[("v_dim", "3")]), &["v_dim", "2 channels"]);
    assert_case_refused(&encode(&qkv()[..2], &[]), &["no tensor `v`"]);
    assert_case_refused(&encode(&qkv(), &[("v_dim", "2")]), &["v_dim"]);
}

#[test]
fn a_bad_option_is_named() {
    let bad = [
        ("casual", "true"),
        ("causal", "yes"),
        ("scale", "nan"),
        ("softcap", "0"),
        ("window_left", "-1"),
        ("align", "1.5"),
        ("qk_quant", "per_row"),
        ("pv_dtype", "e4m3"),
        ("dropout", "0.5"),
        ("index_block", "2"),
        ("mask_gradient", "true"),
    ];
    for (name, value) in bad {
        assert_case_refused(&encode(&qkv(), &[(name, value)]), &[name]);
    }
}

#[test]
fn a_bad_tensor_is_named() {
    let refused = |extra, words| assert_case_refused(&encode(&qkv_and(extra), &[]), words);
    refused(floats("sink", &[1], &[0.0]), &["did you mean `sinks`"]);
    refused(floats("kv_lens", &[1], &[1.0]), &["kv_lens", "i32"]);
    refused(("kv_lens", Dtype::I64, vec![1], vec![0; 8]), &["kv_lens", "i64"]);
    refused(("kv_lens", Dtype::U16, vec![1], vec![0; 2]), &["kv_lens", "U16"]);
    refused(integers("kv_lens", &[3]), &["kv_lens[0] is 3"]);
    refused(integers("q_offsets", &[0, 2]), &["kv_offsets"]);
    refused(integers("page_table", &[0]), &["[pages, page_size, kv_heads, dim]"]);
    refused(floats("k_scale", &[1], &[2.0]), &["k_scale", "FP8"]);
    refused(floats("grad_lse", &[1, 1, 2], &[0.0; 2]), &["grad_lse", "grad_out"]);
    refused(floats("mask", &[1; 5], &[0.0]), &["mask", "5 axes"]);
}

#[test]
fn a_truncated_file_is_refused() {
    let whole = encode(&qkv(), &[]);
    assert_case_refused(&[], &["too short"]);
    for len in [8, 40, whole.len() - 17, whole.len() - 1] {
        assert_case_refused(&whole[..len], &["truncated"]);
    }
}

#[test]
fn sizes_that_a_header_only_claims_are_never_allocated() {
    let with_header = |header: &str| [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat();
    let tensor =
        |shape: &str, end: u64| format!(r#"{{"q":{{"dtype":"F32","shape":{shape},"data_offsets":[0,{end}]}}}}"#);
    assert_case_refused(&[0xff; 16], &["header claims"]);
    assert_case_refused(&with_header(&tensor("[1099511627776]", 4 << 40)), &["truncated"]);
    assert_case_refused(&with_header(&tensor("[1099511627776]", 4)), &["header"]);
    assert_case_refused(&with_header(&tensor("[4294967296,4294967296,4]", 4)), &["header"]);
    assert_case_refused(&with_header(&" ".repeat(2 << 20)), &["limit"]);
    assert_case_refused(&with_header(&"[".repeat(100_000)), &["header"]);
}

#[test]
fn a_failure_keeps_the_earlier_result_and_the_case() {
    let files = Files::new(&encode(&qkv(), &[("layout", "rows")]));
    fs::write(&files.out, "earlier").unwrap();
    assert_refused(&files.run(), &["layout"]);
    assert_eq!(fs::read(&files.out).unwrap(), b"earlier");

    let case = encode(&qkv(), &[]);
    let files = Files::new(&case);
    let files = Files { out: files.case.clone(), ..files };
    assert_refused(&files.run(), &["case file itself"]);
    assert_eq!(fs::read(&files.case).unwrap(), case);
}
