//! Generates the built-in kernels and their wrappers from `specs/`.

fn main() {
    let features = std::env::var("CARGO_CFG_FEATURE").unwrap_or_default();
    attn_codegen::Builtin { specs: "specs", features: &features.split(',').collect::<Vec<_>>() }.run();
}
