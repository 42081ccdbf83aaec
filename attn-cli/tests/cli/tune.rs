//! What `tune` refuses before it needs a GPU.

use super::{assert_refused, attnsmith};

#[test]
fn tune_refuses_what_it_cannot_do_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (spec, table) = (folder.path().join("local.toml"), folder.path().join("table.toml"));
    let text = "version = 1\nname = 'local'\ndtype = 'f16'\nhead_dim = 64\nmask = 'q_pos - kv_pos < width'\n\
                params = { width = 'i32' }";
    std::fs::write(&spec, text).unwrap();
    let refusals: [(&str, &[&str]); 13] = [
        ("", &["SPEC"]),
        ("lama", &["llama"]),
        ("llama --dim 7", &["no key"]),
        ("llama --candidates 0", &["--candidates"]),
        ("llama --device cpu", &["NVIDIA", "`cpu`"]),
        ("llama --device cuda:99", &["error"]),
        ("llama --implementation reference", &["nothing to tune"]),
        ("llama --dtype f32", &["nothing to tune", "f32"]),
        ("sage mla", &["8-bit", "latent"]),
        ("llama --param width=3", &["no spec has", "`width`"]),
        ("FILE", &["--param width=N"]),
        ("FILE --param width=0.5", &["i32", "0.5"]),
        ("FILE --param width", &["`=`"]),
    ];
    for (line, words) in refusals {
        let given = line.split_whitespace().map(|word| if word == "FILE" { spec.to_str().unwrap() } else { word });
        let arguments: Vec<_> = ["tune", "--out", table.to_str().unwrap()].into_iter().chain(given).collect();
        assert_refused(&attnsmith(&arguments), words);
        assert!(!table.exists());
    }
}
