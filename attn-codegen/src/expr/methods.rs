//! The methods of numbers. Those that the IR lacks are composed from those that it has.

use std::f32::consts::{LN_2, LOG2_E};

use attn_spec::did_you_mean;
use attn_spec::ir::{BinaryOp, Id, Node, UnaryOp};
use proc_macro2::Span;
use syn::{Error, Result};

use super::lower::{Lowering, refuse};

#[derive(Clone, Copy)]
enum Method {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Ceil,
    Clamp,
    Exp2,
    Log2,
    Power,
}

const METHODS: [(&str, Method); 14] = [
    ("abs", Method::Unary(UnaryOp::Abs)),
    ("min", Method::Binary(BinaryOp::Min)),
    ("max", Method::Binary(BinaryOp::Max)),
    ("clamp", Method::Clamp),
    ("pow", Method::Power),
    ("powi", Method::Power),
    ("exp", Method::Unary(UnaryOp::Exp)),
    ("exp2", Method::Exp2),
    ("ln", Method::Unary(UnaryOp::Ln)),
    ("log2", Method::Log2),
    ("sqrt", Method::Unary(UnaryOp::Sqrt)),
    ("tanh", Method::Unary(UnaryOp::Tanh)),
    ("floor", Method::Unary(UnaryOp::Floor)),
    ("ceil", Method::Ceil),
];

/// A power is that many factors.
const MAX_EXPONENT: i32 = 8;

impl Method {
    fn arguments(self) -> usize {
        match self {
            Self::Unary(_) | Self::Ceil | Self::Exp2 | Self::Log2 => 0,
            Self::Binary(_) | Self::Power => 1,
            Self::Clamp => 2,
        }
    }
}

impl Lowering<'_> {
    pub fn method(&mut self, call: &syn::ExprMethodCall) -> Result<Id> {
        let name = call.method.to_string();
        let Some(&(_, method)) = METHODS.iter().find(|(known, _)| *known == name) else {
            let hint = did_you_mean(&name, &METHODS.map(|(known, _)| known));
            return refuse(&call.method, format!("unknown method `{name}`; {hint}"));
        };
        if call.args.len() != method.arguments() || call.turbofish.is_some() {
            let arguments = ["", "a", "low, high"][method.arguments()];
            return refuse(&call.method, format!("wrong arguments; write `x.{name}({arguments})`"));
        }
        let receiver = self.expr(&call.receiver)?;
        let arguments = call.args.iter().map(|argument| self.expr(argument)).collect::<Result<Vec<Id>>>()?;
        self.apply(method, receiver, &arguments, call.method.span())
    }

    fn apply(&mut self, method: Method, x: Id, arguments: &[Id], span: Span) -> Result<Id> {
        match method {
            Method::Unary(op) => self.push(Node::Unary(op, x), span),
            Method::Binary(op) => self.binary(op, x, arguments[0], span),
            Method::Ceil => {
                let steps = [UnaryOp::Neg, UnaryOp::Floor, UnaryOp::Neg];
                steps.into_iter().try_fold(x, |value, op| self.push(Node::Unary(op, value), span))
            }
            Method::Clamp => {
                let raised = self.binary(BinaryOp::Max, x, arguments[0], span)?;
                self.binary(BinaryOp::Min, raised, arguments[1], span)
            }
            Method::Exp2 => {
                let exponent = self.scaled(x, LN_2, span)?;
                self.push(Node::Unary(UnaryOp::Exp, exponent), span)
            }
            Method::Log2 => {
                let logarithm = self.push(Node::Unary(UnaryOp::Ln, x), span)?;
                self.scaled(logarithm, LOG2_E, span)
            }
            Method::Power => match self.integer(arguments[0]) {
                Some(exponent @ 2..=MAX_EXPONENT) => {
                    (1..exponent).try_fold(x, |product, _| self.binary(BinaryOp::Mul, product, x, span))
                }
                _ => {
                    Err(Error::new(span, format!("the exponent must be an integer constant from 2 to {MAX_EXPONENT}")))
                }
            },
        }
    }

    fn scaled(&mut self, x: Id, factor: f32, span: Span) -> Result<Id> {
        let factor = self.push(Node::Float(factor.to_bits()), span)?;
        self.binary(BinaryOp::Mul, x, factor, span)
    }
}
