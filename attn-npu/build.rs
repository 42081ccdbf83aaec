//! Where CANN is configured, binds its `acl.h`, which `src/acl.rs` then holds each of its declarations against.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(acl_headers)");
    println!("cargo::rerun-if-env-changed=ASCEND_HOME_PATH");
    #[cfg(feature = "acl")]
    if let Err(error) = bind() {
        println!("cargo::error={error}");
    }
}

#[cfg(feature = "acl")]
fn bind() -> Result<(), String> {
    use std::env::var_os;
    use std::path::{Path, PathBuf};

    let home = var_os("ASCEND_HOME_PATH").filter(|home| !home.is_empty() && var_os("DOCS_RS").is_none());
    let Some(include) = home.map(|home| Path::new(&home).join("include")) else { return Ok(()) };
    let header = include.join("acl/acl.h").display().to_string();
    println!("cargo::rerun-if-changed={header}");
    let builder = bindgen::builder()
        .header(&header)
        .clang_arg(format!("-I{}", include.display()))
        .allowlist_function("aclInit|aclGetRecentErrMsg|aclrt.*|aclmdlRI.*")
        .allowlist_var("ACL_ERROR_REPEAT_INITIALIZE")
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false);
    // bindgen panics if it finds no libclang.
    let bindings = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| builder.generate()))
        .map_err(|_| format!("binding {header} needs libclang; install it, or name its folder in LIBCLANG_PATH"))?
        .map_err(|error| format!("ASCEND_HOME_PATH is set, but {header} can't be bound: {error}"))?;
    let file = PathBuf::from(var_os("OUT_DIR").ok_or("OUT_DIR is not set")?).join("acl.rs");
    bindings.write_to_file(&file).map_err(|error| format!("can't write {}: {error}", file.display()))?;
    println!("cargo::rustc-cfg=acl_headers");
    Ok(())
}
