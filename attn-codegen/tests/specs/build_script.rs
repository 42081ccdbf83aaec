//! `Build`, on folders of its own.

use std::fs;

use attn_codegen::Build;
use tempfile::TempDir;

use crate::{HEADER, spec_with};

/// The build's result and its output folder, for a folder with these files.
fn build(files: &[(&str, &str)]) -> (Result<(), String>, TempDir) {
    let (specs, out) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    files.iter().for_each(|(name, text)| fs::write(specs.path().join(name), text).unwrap());
    (Build::new().spec(specs.path()).out_dir(out.path()).try_run().map_err(|error| error.to_string()), out)
}

#[test]
fn it_writes_the_module_that_the_macros_give() {
    let (result, out) = build(&[("any.toml", HEADER), ("notes.txt", "no spec"), (".any.toml", "an editor's copy")]);
    assert_eq!(result, Ok(()));
    let written = fs::read_to_string(out.path().join("mine.rs")).unwrap();
    let expanded = prettyplease::unparse(&syn::parse2(spec_with("").module(None).unwrap()).unwrap());
    assert!(written.ends_with(&expanded));
}

#[test]
fn a_mistake_in_any_spec_leaves_nothing_written() {
    let wide =
        |n: usize| HEADER.replace("mine", &format!("wide{n}")).replace("64", &format!("{:?}", Vec::from_iter(1..=64)));
    let wide = [0, 1, 2, 3].map(wide);
    let too_many =
        [("a.toml", HEADER), ("b.toml", &wide[0]), ("c.toml", &wide[1]), ("d.toml", &wide[2]), ("e.toml", &wide[3])];
    for (files, message) in [
        (&[("a.toml", HEADER), ("b.toml", "version = 3")][..], "b.toml:1:11: expected `version = 1`"),
        (&[("a.toml", HEADER), ("b.toml", HEADER)], "the name `mine` is taken by"),
        (&too_many, "257 kernels, but the limit for a build is 256"),
        (&[], "there are no specs"),
    ] {
        let (result, out) = build(files);
        assert!(result.as_ref().is_err_and(|error| error.contains(message)), "{result:?}");
        assert_eq!(out.path().read_dir().unwrap().count(), 0);
    }
}
