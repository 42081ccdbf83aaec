fn main() {
    attn_codegen::Build::new().spec("recent.toml").run();
}
