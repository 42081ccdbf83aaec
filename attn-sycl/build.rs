//! Generates the host library and its C header. Where DPC++ is configured, compiles the one and binds the other.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(dpcpp)");
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "driver")]
    if let Err(error) = driver::build() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

#[cfg(feature = "driver")]
mod driver {
    use std::error::Error;
    use std::path::PathBuf;
    use std::{env, fs, panic};

    use attn_codegen::sycl::{Compiler, INSTALL, header, host_source, watch_environment};

    pub fn build() -> Result<(), Box<dyn Error>> {
        watch_environment();
        println!("cargo::rerun-if-env-changed=LIBCLANG_PATH");
        let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
        let (header_path, source) = (folder.join("attn_sycl.h"), folder.join("host.cpp"));
        fs::write(&header_path, header())?;
        fs::write(&source, host_source())?;
        let Some(compiler) = Compiler::for_build()? else { return leave_out("DPC++", INSTALL) };

        let builder = bindgen::builder().header(header_path.to_string_lossy()).detect_include_paths(false);
        let builder = builder.dynamic_library_name("Host").dynamic_link_require_all(true).derive_default(true);
        // bindgen panics when it finds no libclang.
        let Ok(bindings) = panic::catch_unwind(panic::AssertUnwindSafe(|| builder.wrap_unsafe_ops(true).generate()))
        else {
            return leave_out("libclang", "install it (Debian's libclang-dev), or name its folder in LIBCLANG_PATH");
        };
        bindings?.write_to_file(folder.join("bindings.rs"))?;
        compiler.library(&source, None)?;
        println!("cargo::rustc-cfg=dpcpp");
        println!("cargo::rustc-env=ATTN_BUILT_WITH={}", compiler.path().display());
        println!("cargo::rustc-env=ATTN_BUILT_VERSION={}", compiler.version()?);
        Ok(())
    }

    /// The build goes on, and opening a device gives this reason.
    fn leave_out(missing: &str, fix: &str) -> Result<(), Box<dyn Error>> {
        let reason =
            format!("the SYCL back end was generated but not compiled, for want of {missing}; {fix}, and build again");
        println!("cargo::warning={reason}");
        println!("cargo::rustc-env=ATTN_NOT_BUILT={reason}");
        Ok(())
    }
}
