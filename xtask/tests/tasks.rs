//! A task that fails, or that doesn't exist, fails the program.

use std::process::Command;

/// All that it said.
fn failure(task: &str) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_xtask")).arg(task).env("ATTN_CASES", "nowhere").output().unwrap();
    assert!(!output.status.success());
    String::from_utf8([output.stderr, output.stdout].concat()).unwrap()
}

#[test]
fn an_unknown_task_lists_the_others() {
    let text = failure("clipy");
    assert!(text.starts_with("usage:") && text.contains("  clippy "), "{text}");
}

#[test]
fn the_last_line_names_the_task_and_the_cause() {
    let text = failure("cases");
    let last = text.lines().last().unwrap();
    assert!(
        last.starts_with("cases ") && last.contains("FAILED") && last.contains("nowhere has no check.py"),
        "{text}"
    );
}
