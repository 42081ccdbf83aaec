//! All that a user's build script needs.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "sycl")]
    attn_codegen::Build::new().spec("sloped_documents.toml").run();
}
