//! From a spec's text to generated Rust.

mod build_script;
mod derivatives;
mod expressions;
mod files;
mod generated;
mod random_expressions;

use attn_codegen::Spec;

/// The lines that every spec needs.
const HEADER: &str = "version = 1\nname = \"mine\"\ndtype = \"bf16\"\nhead_dim = 64\n";

/// The spec with these lines after the [`HEADER`].
fn spec_with(lines: &str) -> Spec {
    Spec::parse("mine.toml", &format!("{HEADER}{lines}")).unwrap_or_else(|error| panic!("{error}"))
}

/// Seeded, so that a failure repeats.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
