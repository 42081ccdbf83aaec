//! NVRTC, loaded at run time, and a disk cache of what it compiled.
//!
//! This crate is private to attnsmith.

mod cache;
mod compiler;
mod library;

pub use cache::Cache;
pub use compiler::{Compiled, Compiler};

/// Why there is no cubin.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// NVRTC is not installed, or is not usable.
    #[error(
        "NVRTC is needed to compile CUDA kernels, and {0}. Install the CUDA toolkit 12 or 13, or \
         `pip install nvidia-cuda-nvrtc`, and put its library on the loader's path or name it in ATTN_NVRTC"
    )]
    Missing(String),
    /// NVRTC refused the source or the architecture.
    #[error("NVRTC {version} could not compile {name} for sm_{arch}: {log}")]
    #[allow(missing_docs, reason = "the message shows each")]
    Refused { name: String, arch: String, version: String, log: String },
}
