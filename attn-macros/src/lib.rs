//! The `attention!` and `include_spec!` macros of attnsmith. Use them through that crate.

use std::env;
use std::path::PathBuf;

use attn_codegen::Spec;
use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Error, LitStr, Result};

#[allow(missing_docs, reason = "attnsmith documents it, where its example can run")]
#[proc_macro]
pub fn attention(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    Spec::from_tokens(input.into()).and_then(|spec| module(&spec)).unwrap_or_else(Error::into_compile_error).into()
}

#[allow(missing_docs, reason = "attnsmith documents it, where its example can run")]
#[proc_macro]
pub fn include_spec(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    syn::parse(input).and_then(|path| included(&path)).unwrap_or_else(Error::into_compile_error).into()
}

fn included(written: &LitStr) -> Result<TokenStream> {
    let path = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join(written.value());
    let spec = Spec::read_as(&path, &written.value()).map_err(|mistakes| Error::new(written.span(), mistakes))?;
    let (module, path) = (module(&spec)?, path.to_string_lossy());
    // Including the file is the one stable way to have the crate rebuilt when the file changes.
    Ok(quote! {
        const _: &[u8] = ::std::include_bytes!(#path);
        #module
    })
}

fn module(spec: &Spec) -> Result<TokenStream> {
    spec.module(None).map_err(|message| Error::new(Span::call_site(), message))
}
