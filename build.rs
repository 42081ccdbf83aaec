//! Generates the built-in kernels.

fn main() {
    let enabled = |dim: &usize| std::env::var_os(format!("CARGO_FEATURE_HDIM{dim}")).is_some();
    let dims: Vec<usize> = [64, 96, 128, 192, 256, 512, 1024].into_iter().filter(enabled).collect();
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").unwrap());
    std::fs::write(out.join("cpu_loops.rs"), attn_codegen::cpu::loops(&dims).to_string()).unwrap();
    println!("cargo::rerun-if-changed=build.rs");
}
