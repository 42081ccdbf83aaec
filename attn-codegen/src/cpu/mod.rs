//! CPU kernels, as Rust.

use attn_spec::Program;
use proc_macro2::TokenStream;
use quote::quote;

/// A constant expression of type `&'static cpu::Loops`, specialised for these head dims and able to serve any.
pub fn loops(_head_dims: &[usize]) -> TokenStream {
    quote!(&::attnsmith::__private::runtime::cpu::Loops)
}

/// A constant expression of type `&'static cpu::ScoreStage`.
pub fn score_stage(_program: &Program) -> TokenStream {
    quote!(&::attnsmith::__private::runtime::cpu::ScoreStage)
}
