//! The `attnsmith` program, as a user runs it.

mod accuracy;
mod run;
mod specs;
#[cfg(feature = "cuda")]
mod tune;

use std::ffi::OsStr;
use std::process::{Command, Output};

fn attnsmith(arguments: &[impl AsRef<OsStr>]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_attnsmith")).args(arguments).output().unwrap()
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// It must have failed without a panic, and said each of the words.
#[track_caller]
fn assert_refused(output: &Output, words: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {message}", output.status);
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

#[test]
fn demo_checks_and_times_each_spec() {
    let text = printed(attnsmith(&["demo", "--device", "cpu"]));
    for spec in ["llama", "bert", "mistral", "gemma2", "gpt_oss"] {
        assert!(text.lines().any(|line| line.starts_with(spec) && line.contains("FLOP/s")), "{text}");
    }
}

fn bench(arguments: &str) -> Output {
    attnsmith(&format!("bench --device cpu --kv-len 70 {arguments}").split_whitespace().collect::<Vec<_>>())
}

#[test]
fn bench_reports_the_key_and_the_speed() {
    let text =
        printed(bench("--dtype f16 --dim 40 --v-dim 24 --heads 4 --kv-heads 2 --causal --window-left 9 --sinks"));
    assert!(text.contains("f16 d40v24 causal window_left sinks") && text.contains("FLOP/s"), "{text}");
    let text = printed(bench("--q-len 1 --implementation reference"));
    assert!(text.contains("reference") && text.contains("GB/s"), "{text}");
}

#[test]
fn bench_refuses_impossible_problems() {
    assert_refused(&bench("--heads 5 --kv-heads 2"), &["multiple"]);
    assert_refused(&bench("--batch 0"), &["--batch"]);
    assert_refused(&bench("--dtype bool"), &["f32, f16 or bf16"]);
    assert_refused(&bench("--batch 1000000000000000"), &["memory"]);
}

#[test]
fn a_device_that_is_missing_is_never_replaced() {
    assert_refused(&attnsmith(&["demo", "--device", "metal"]), &["metal", "cuda"]);
    for device in ["cpu:1", "cuda:99", "cuda:first", "sycl:99", "npu:99"] {
        let output = attnsmith(&["demo", "--device", device]);
        assert_refused(&output, &["error"]);
        assert!(output.stdout.is_empty());
    }
}

#[test]
fn device_options_are_refused_where_they_would_do_nothing() {
    assert_refused(&attnsmith(&["list", "--device", "cpu"]), &["--device"]);
    assert_refused(&attnsmith(&["--shared-memory", "101376", "demo", "--device", "cpu"]), &["`--device cuda`"]);
}
