//! The `conformance` program fails whenever a check wasn't run to its end.

use std::process::Command;

/// Whether it succeeded, and all that it said.
fn conformance(arguments: &str) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_conformance"));
    let output = command.args(arguments.split(' ')).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

const THREE_CHECKS: &str = "--cpu --implementation portable --jobs 1 shape::empty";

#[test]
fn chosen_checks_are_run_and_counted() {
    let (succeeded, text) = conformance(THREE_CHECKS);
    assert!(succeeded && text.contains("3 passed, 0 failed, 0 not run"), "{text}");
}

#[test]
fn a_hang_fails_its_check_and_the_next_still_runs() {
    let (succeeded, text) = conformance(&format!("{THREE_CHECKS} --hang-after 0"));
    assert!(!succeeded && text.matches("hung").count() == 3, "{text}");
}

#[test]
fn checks_left_at_the_time_limit_are_a_failure() {
    let (succeeded, text) = conformance(&format!("{THREE_CHECKS} --time-limit 0"));
    assert!(!succeeded && text.contains("3 not run"), "{text}");
}

#[test]
fn a_missing_gpu_or_an_empty_choice_is_a_failure() {
    for (arguments, words) in [("--require-gpu", "a GPU is required"), ("--cpu nothing", "no check matches")] {
        let (succeeded, text) = conformance(arguments);
        assert!(!succeeded && text.contains(words), "{text}");
    }
}
