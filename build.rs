//! Generates the built-in kernels and their wrappers from `specs/`.

use std::env;

fn main() {
    let head_dim = |feature: &str| feature.strip_prefix("hdim")?.parse().ok();
    let features = env::var("CARGO_CFG_FEATURE").unwrap_or_default();
    let mut head_dims: Vec<usize> = features.split(',').filter_map(head_dim).collect();
    head_dims.sort_unstable();
    let cuda = features.split(',').any(|feature| feature == "cuda");
    attn_codegen::Builtin { specs: "specs", head_dims: &head_dims, cuda }.run();
}
