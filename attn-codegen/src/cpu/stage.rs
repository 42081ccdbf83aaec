//! A score or a mask as a loop over one row's keys, which the compiler vectorises for each instruction set.

use attn_spec::DType;
use attn_spec::ir::{BinaryOp, Expr, Id, Node, Type, UnaryOp, Var};
use proc_macro2::{Ident, Literal, TokenStream};
use quote::{format_ident, quote};

/// What becomes of an expression's value.
#[derive(Clone, Copy)]
pub enum Output {
    Score,
    Mask,
}

/// A constant expression of type `stage::Compiled`.
pub fn compile(expr: &Expr, output: Output) -> TokenStream {
    let (mut before, mut inside) = (Vec::new(), Vec::new());
    for (id, varies) in expr.variation().into_iter().enumerate() {
        let (name, value) = (local(id), value(expr, id, &mut before));
        if varies.key { &mut inside } else { &mut before }.push(quote!(let #name = #value;));
    }
    let root = local(expr.root());
    let result = match output {
        Output::Score => quote!(#root),
        Output::Mask => quote!(if #root { scores[key] } else { f32::NEG_INFINITY }),
    };
    quote!({
        use ::attnsmith::__private::runtime::cpu;

        struct Function;

        #[allow(unused_variables, clippy::all, clippy::pedantic, reason = "one assignment for each operation")]
        impl cpu::stage::RowFn for Function {
            #[inline(always)]
            fn apply(row: &cpu::stage::ScoreRow<'_>, scores: &mut [f32]) {
                let (count, kv_pos) = (scores.len().min(cpu::loops::TILE_KEYS), row.kv_pos);
                #(#before)*
                for key in 0..count {
                    #(#inside)*
                    scores[key] = #result;
                }
            }
        }

        cpu::stage::Compiled::of::<Function>()
    })
}

fn local(id: Id) -> Ident {
    format_ident!("n{id}")
}

/// One node. What it needs ahead of the loop is added to `before`.
fn value(expr: &Expr, id: Id, before: &mut Vec<TokenStream>) -> TokenStream {
    match expr.nodes()[id] {
        Node::Bool(value) => quote!(#value),
        Node::Int(value) => quote!(#value),
        Node::Float(bits) if f32::from_bits(bits).is_finite() => {
            let value = Literal::f32_suffixed(f32::from_bits(bits));
            quote!(#value)
        }
        Node::Float(bits) => quote!(f32::from_bits(#bits)),
        Node::Var(Var::Score) => quote!(scores[key]),
        Node::Var(Var::KvPos) => quote!(kv_pos.wrapping_add(key as i32)),
        Node::Var(var) => {
            let field = format_ident!("{}", var.name());
            quote!(row.#field)
        }
        Node::Scalar(slot, Type::Bool) => quote!(row.scalar(#slot) != 0),
        Node::Scalar(slot, Type::Float) => quote!(f32::from_bits(row.scalar(#slot))),
        Node::Scalar(slot, Type::Int | Type::Wide) => quote!(row.scalar(#slot) as i32),
        Node::Load(slot, dtype, index) => {
            let (source, element, key_axis) = (format_ident!("source{id}"), element(dtype), expr.key_axis(id));
            let index = index.iter().enumerate().map(|(axis, id)| match id.map(local) {
                _ if key_axis == Some(axis) => quote!(kv_pos),
                Some(name) => quote!(#name),
                None => quote!(0),
            });
            let tensor = quote!(row.tensor::<#element>(#slot));
            if let Some(axis) = key_axis {
                before.push(quote!(let #source = #tensor.along([#(#index),*], #axis, count);));
                return quote!(#source[key]);
            }
            before.push(quote!(let #source = #tensor;));
            quote!(#source.at([#(#index),*]))
        }
        Node::Unary(op, a) => unary(op, expr.type_of(a), &local(a)),
        Node::Binary(op, a, b) => binary(op, expr.type_of(a), &local(a), &local(b)),
        Node::Cast(a, to) => {
            let (from, a, to) = (expr.type_of(a), local(a), format_ident!("{}", to.name()));
            if from == Type::Bool { quote!(i32::from(#a) as #to) } else { quote!(#a as #to) }
        }
        Node::Select(condition, yes, no) => {
            let [condition, yes, no] = [condition, yes, no].map(local);
            quote!(if #condition { #yes } else { #no })
        }
    }
}

fn element(dtype: DType) -> TokenStream {
    let name = format_ident!("{}", dtype.to_string());
    if matches!(dtype, DType::F16 | DType::Bf16) { quote!(::attnsmith::#name) } else { quote!(#name) }
}

fn unary(op: UnaryOp, ty: Type, a: &Ident) -> TokenStream {
    match (op, ty) {
        (UnaryOp::Not, _) => quote!(!#a),
        (UnaryOp::Neg, Type::Float) => quote!(-#a),
        (UnaryOp::Neg, _) => quote!(#a.wrapping_neg()),
        (UnaryOp::Abs, Type::Float) => quote!(#a.abs()),
        (UnaryOp::Abs, _) => quote!(#a.wrapping_abs()),
        (UnaryOp::Exp, _) => quote!(cpu::math::exp(#a)),
        (UnaryOp::Ln, _) => quote!(cpu::math::ln(#a)),
        (UnaryOp::Sqrt, _) => quote!(#a.sqrt()),
        (UnaryOp::Tanh, _) => quote!(cpu::math::tanh(#a)),
        (UnaryOp::Floor, _) => quote!(#a.floor()),
    }
}

fn binary(op: BinaryOp, ty: Type, a: &Ident, b: &Ident) -> TokenStream {
    match (op, ty) {
        (BinaryOp::Add, Type::Float) => quote!(#a + #b),
        (BinaryOp::Sub, Type::Float) => quote!(#a - #b),
        (BinaryOp::Mul, Type::Float) => quote!(#a * #b),
        (BinaryOp::Div, Type::Float) => quote!(#a / #b),
        (BinaryOp::Add, _) => quote!(#a.wrapping_add(#b)),
        (BinaryOp::Sub, _) => quote!(#a.wrapping_sub(#b)),
        (BinaryOp::Mul, _) => quote!(#a.wrapping_mul(#b)),
        (BinaryOp::Div, _) => quote!(cpu::math::div(#a, #b)),
        (BinaryOp::Rem, _) => quote!(cpu::math::rem(#a, #b)),
        (BinaryOp::Min, _) => quote!(#a.min(#b)),
        (BinaryOp::Max, _) => quote!(#a.max(#b)),
        (BinaryOp::Lt, _) => quote!(#a < #b),
        (BinaryOp::Le, _) => quote!(#a <= #b),
        (BinaryOp::Eq, _) => quote!(#a == #b),
        (BinaryOp::And, _) => quote!(#a & #b),
        (BinaryOp::Or, _) => quote!(#a | #b),
    }
}
