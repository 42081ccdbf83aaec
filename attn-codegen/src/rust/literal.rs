//! Values of attn-spec's types as the Rust expressions that build them, where that crate is in scope as `spec`.

use std::convert::Infallible;

use attn_spec::ir::{BinaryOp, Expr, Node, Type, UnaryOp, Var};
use attn_spec::{
    Custom, DType, Features, FullMask, Layout, MaskMode, Param, ParamKind, PvAccum, QkQuant, Quant, Setting, Storage,
};
use proc_macro2::{Literal, TokenStream};
use quote::quote;

use super::identifier;

/// A value that generated code can rebuild.
pub trait ToRust {
    fn to_rust(&self) -> TokenStream;
}

macro_rules! to_rust {
    ($($type:ty: |$value:pat_param| $tokens:expr;)+) => {$(
        impl ToRust for $type {
            fn to_rust(&self) -> TokenStream {
                let $value = self;
                $tokens
            }
        }
    )+};
}

to_rust! {
    usize: |value| number(Literal::usize_unsuffixed(*value));
    i32: |value| number(Literal::i32_unsuffixed(*value));
    f32: |value| number(Literal::f32_unsuffixed(*value));
    Infallible: |never| match *never {};
    DType: |dtype| case(quote!(spec::DType), dtype);
    Layout: |layout| case(quote!(spec::Layout), layout);
    QkQuant: |granularity| case(quote!(spec::QkQuant), granularity);
    PvAccum: |accumulation| case(quote!(spec::PvAccum), accumulation);
    Type: |ty| case(quote!(spec::ir::Type), ty);
    Var: |var| case(quote!(spec::ir::Var), var);
    UnaryOp: |op| case(quote!(spec::ir::UnaryOp), op);
    BinaryOp: |op| case(quote!(spec::ir::BinaryOp), op);
}

fn number(literal: Literal) -> TokenStream {
    quote!(#literal)
}

/// A case without fields, whose `Debug` is its name.
fn case(path: TokenStream, value: &impl std::fmt::Debug) -> TokenStream {
    let name = identifier(&format!("{value:?}"));
    quote!(#path::#name)
}

/// A case with the given fields.
macro_rules! call {
    ($($path:ident)::+ ($($field:expr),+)) => {{
        let fields = [$($field.to_rust()),+];
        quote!($($path)::+(#(#fields),*))
    }};
}

impl<T: ToRust> ToRust for Option<T> {
    fn to_rust(&self) -> TokenStream {
        self.as_ref().map_or_else(|| quote!(None), |value| call!(Some(value)))
    }
}

impl<T: ToRust> ToRust for [T] {
    fn to_rust(&self) -> TokenStream {
        let items = self.iter().map(T::to_rust);
        quote!([#(#items),*])
    }
}

impl<A: ToRust, B: ToRust> ToRust for (A, B) {
    fn to_rust(&self) -> TokenStream {
        let (a, b) = (self.0.to_rust(), self.1.to_rust());
        quote!((#a, #b))
    }
}

impl<T: ToRust> ToRust for Setting<T> {
    fn to_rust(&self) -> TokenStream {
        match self {
            Self::Off => quote!(spec::Setting::Off),
            Self::On => quote!(spec::Setting::On),
            Self::Either => quote!(spec::Setting::Either),
            Self::Fixed(value) => call!(spec::Setting::Fixed(value)),
        }
    }
}

impl ToRust for FullMask {
    fn to_rust(&self) -> TokenStream {
        match self {
            Self::Boolean | Self::Additive => case(quote!(spec::FullMask), self),
            Self::AdditiveOf(dtype) => call!(spec::FullMask::AdditiveOf(dtype)),
        }
    }
}

impl ToRust for MaskMode {
    fn to_rust(&self) -> TokenStream {
        let (full, key_padding) = (self.full.to_rust(), self.key_padding);
        quote!(spec::MaskMode { full: #full, key_padding: #key_padding })
    }
}

impl ToRust for Features {
    fn to_rust(&self) -> TokenStream {
        let switches = self.switches().into_iter().chain([("key_padding", self.key_padding)]);
        let on = switches.filter(|(_, on)| *on).map(|(name, _)| identifier(name));
        let mask = self.mask.map(|dtype| dtype.to_rust()).into_iter();
        quote!(spec::Features { #(#on: true,)* #(mask: Some(#mask),)* ..spec::Features::default() })
    }
}

impl ToRust for Storage {
    fn to_rust(&self) -> TokenStream {
        let (Self { paged, sparse, latent, .. }, fp8) = (self, self.fp8.to_rust());
        quote!(spec::Storage { paged: #paged, sparse: #sparse, latent: #latent, fp8: #fp8 })
    }
}

impl ToRust for Quant {
    fn to_rust(&self) -> TokenStream {
        let (qk, pv_dtype, pv_accum) = (self.qk.to_rust(), self.pv_dtype.to_rust(), self.pv_accum.to_rust());
        quote!(spec::Quant { qk: #qk, pv_dtype: #pv_dtype, pv_accum: #pv_accum })
    }
}

impl ToRust for Node {
    fn to_rust(&self) -> TokenStream {
        match self {
            Self::Bool(value) => quote!(Node::Bool(#value)),
            Self::Int(value) => call!(Node::Int(value)),
            Self::Float(bits) => quote!(Node::Float(#bits)),
            Self::Var(var) => call!(Node::Var(var)),
            Self::Scalar(slot, ty) => call!(Node::Scalar(slot, ty)),
            Self::Load(slot, dtype, index) => call!(Node::Load(slot, dtype, index)),
            Self::Unary(op, a) => call!(Node::Unary(op, a)),
            Self::Binary(op, a, b) => call!(Node::Binary(op, a, b)),
            Self::Cast(a, to) => call!(Node::Cast(a, to)),
            Self::Select(condition, yes, no) => call!(Node::Select(condition, yes, no)),
        }
    }
}

impl ToRust for Expr {
    fn to_rust(&self) -> TokenStream {
        let nodes = self.nodes().to_rust();
        quote!(spec::ir::Expr::from_nodes(&#nodes))
    }
}

impl ToRust for Param {
    fn to_rust(&self) -> TokenStream {
        let kind = match self.kind {
            ParamKind::Scalar(ty) => call!(spec::ParamKind::Scalar(ty)),
            ParamKind::Tensor { dtype, rank } => {
                let (dtype, rank) = (dtype.to_rust(), rank.to_rust());
                quote!(spec::ParamKind::Tensor { dtype: #dtype, rank: #rank })
            }
        };
        let name = &self.name;
        quote!(spec::Param { name: #name.into(), kind: #kind })
    }
}

impl ToRust for Custom {
    fn to_rust(&self) -> TokenStream {
        let (params, score, mask) = (self.params.to_rust(), self.score.to_rust(), self.mask.to_rust());
        quote!({
            use spec::ir::Node;
            spec::Custom { params: #params.into(), score: #score, mask: #mask }
        })
    }
}
