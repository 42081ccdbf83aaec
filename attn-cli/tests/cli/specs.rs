//! `list`, `check`, `emit` and `warm`.

use std::fs;

use tempfile::TempDir;

use crate::{assert_refused, attnsmith, printed};

const SPEC: &str = r#"version = 1
name = "banded"
dtype = ["f16", "bf16"]
head_dim = 64
mask = "(q_pos - kv_pos).abs() <= width + extra[head]"
[params]
width = "i32"
extra = "[i32]"
"#;

fn spec_file(text: &str) -> (TempDir, String) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("spec.toml");
    fs::write(&path, text).unwrap();
    (folder, path.to_str().unwrap().to_owned())
}

#[test]
fn list_names_each_keys_specs() {
    let text = printed(attnsmith(&["list", "mistral"]));
    assert!(text.contains("bf16 d128 causal window_left") && !text.contains("d64"), "{text}");
    assert_refused(&attnsmith(&["list", "lama"]), &["did you mean `llama`"]);
}

#[test]
fn a_name_a_file_and_a_folder_are_not_mistaken_for_each_other() {
    assert_refused(&attnsmith(&["list", "local.toml"]), &["is a path", "attnsmith check"]);
    for command in ["check", "emit"] {
        assert_refused(&attnsmith(&[command, "llama"]), &["shipped spec", "specs/llama.toml"]);
        assert_refused(&attnsmith(&[command, "."]), &["is a folder", "*.toml"]);
    }
}

#[test]
fn the_support_page_has_the_current_key_table() {
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/support.md")).unwrap();
    let table = printed(attnsmith(&["list", "--markdown"]));
    assert!(page.replace('\r', "").ends_with(&table), "docs/support.md is out of date; run `cargo xtask support`");
}

#[test]
fn check_reports_every_file_with_line_and_column() {
    let ((_good_folder, good), (_bad_folder, bad)) = (spec_file(SPEC), spec_file(&SPEC.replace("head_dim", "head_dm")));
    let output = attnsmith(&["check", &bad, &good]);
    assert_refused(&output, &["spec.toml:4:1:", "did you mean `head_dim`", "1 of 2"]);
    assert!(String::from_utf8_lossy(&output.stdout).contains("`banded` is valid; keys: 2"));
}

#[test]
fn emit_writes_what_it_prints_and_keeps_edited_files() {
    let (folder, spec) = spec_file(SPEC);
    let out = folder.path().join("generated");
    let (emit, wrapper) = (["emit", &spec, "--out", out.to_str().unwrap()], out.join("banded.rs"));
    printed(attnsmith(&emit));
    let generated = fs::read_to_string(&wrapper).unwrap();
    assert!(generated.contains("pub width: i32") && printed(attnsmith(&["emit", &spec])).contains(&generated));
    printed(attnsmith(&emit));

    fs::write(&wrapper, "edited").unwrap();
    assert_refused(&attnsmith(&emit), &["banded.rs", "--force"]);
    assert_eq!(fs::read_to_string(&wrapper).unwrap(), "edited");
    printed(attnsmith(&[&emit[..], &["--force"]].concat()));
    assert_eq!(fs::read_to_string(&wrapper).unwrap(), generated);
}

#[test]
fn warm_plans_shipped_and_custom_keys() {
    let (_folder, spec) = spec_file(SPEC);
    let keys = printed(attnsmith(&["list"])).lines().count() - 1;
    assert!(printed(attnsmith(&["warm", "--device", "cpu"])).starts_with(&format!("{keys} keys are ready")));
    let some = ["warm", "--device", "cpu", "mistral", &spec, "mistral", "--dtype", "f16"];
    assert!(printed(attnsmith(&some)).starts_with("2 keys are ready"));
    assert_refused(&attnsmith(&["warm", "--device", "cpu", "--dim", "7"]), &["no key"]);
}
