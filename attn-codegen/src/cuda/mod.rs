//! CUDA kernels.

use std::path::Path;

use attn_spec::Key;
use proc_macro2::TokenStream;
use quote::quote;

/// A generated kernel.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// Its symbol, which also suits as a file name.
    pub name: String,
    /// Self-contained CUDA C++.
    pub source: String,
}

/// Every kernel that some GPU might run for `key`.
pub fn kernels(_key: &Key) -> Vec<Kernel> {
    Vec::new()
}

/// Compiling at build time.
#[derive(Clone, Copy, Debug)]
pub struct Precompile<'a> {
    /// As in `ATTN_CUDA_ARCHS`: `80,90a`.
    pub archs: &'a str,
    /// Where the cubins go.
    pub out_dir: &'a Path,
}

/// Rust code that holds the kernels of some keys.
#[derive(Debug)]
pub struct Embedding {
    /// Items that must be in scope where `rows` are used.
    pub items: TokenStream,
    /// For each key, a constant expression of type `&'static [cuda::Embedded]`.
    pub rows: Vec<TokenStream>,
}

/// Generates, and with `precompile` also compiles, the kernels of `keys`.
pub fn embed(keys: &[Key], _precompile: Option<Precompile<'_>>) -> Result<Embedding, String> {
    Ok(Embedding { items: quote!(), rows: keys.iter().map(|_| quote!(&[])).collect() })
}
