//! CPU kernels, as Rust.
//!
//! The matrix loops depend on the instruction set, the type and the head dim, and the score stage on the variant.
//! The runtime joins them once a tile, so the amount of code is their sum and not their product.

mod family;
mod stage;

use attn_spec::Program;
use proc_macro2::TokenStream;
use quote::{format_ident, quote};

use self::family::TARGETS;
use self::stage::Output;
use crate::render::render;

/// A constant expression of type `&'static cpu::Loops`, specialised for these head dims and able to serve any.
pub fn loops(head_dims: &[usize]) -> TokenStream {
    let (modules, families): (Vec<_>, Vec<_>) = TARGETS
        .iter()
        .map(|target| {
            let items: TokenStream = render("cpu/family.rs.j2", &target.family(head_dims))
                .parse()
                .expect("the template prints Rust");
            let name = format_ident!("{}", target.isa.to_lowercase());
            let gate = target.arch.map(|arch| quote!(#[cfg(target_arch = #arch)]));
            let module = quote! {
                #gate
                #[allow(unsafe_op_in_unsafe_fn, clippy::all, reason = "unrolled, under the conditions of `Scores` and `Mix`")]
                mod #name { #items }
            };
            (module, quote!(#gate Family { packed: #name::PACKED, direct: #name::DIRECT }))
        })
        .unzip();
    quote!({
        use ::attnsmith::__private::runtime::cpu::loops::{Family, Loops};
        #(#modules)*
        &Loops(&[#(#families),*])
    })
}

/// A constant expression of type `&'static cpu::ScoreStage`. It has no unsafe code.
pub fn score_stage(program: &Program) -> TokenStream {
    let parts = [(&program.score, Output::Score), (&program.derivative, Output::Score), (&program.mask, Output::Mask)];
    let [score, derivative, mask] = parts.map(|(expr, output)| {
        expr.as_ref().map_or(quote!(::core::option::Option::None), |expr| {
            let compiled = stage::compile(expr, output);
            quote!(::core::option::Option::Some(#compiled))
        })
    });
    quote!(&const { ::attnsmith::__private::runtime::cpu::ScoreStage { score: #score, derivative: #derivative, mask: #mask } })
}
