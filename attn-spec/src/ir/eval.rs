//! The meaning of each operation, one value at a time.

use super::{BinaryOp, Expr, Node, Type, UnaryOp, Var};
use crate::DType;
use crate::limits::MAX_RANK;

/// A value of one of the IR's [`Type`]s.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each is the `Type` of the same name")]
pub enum Value {
    Bool(bool),
    Int(i32),
    Wide(i64),
    Float(f32),
}

/// What an expression reads from outside.
pub trait Environment {
    /// A coordinate or the score.
    fn var(&self, var: Var) -> Value;
    /// A scalar parameter.
    fn scalar(&self, slot: usize, ty: Type) -> Value;
    /// An element of a tensor parameter. The index is not yet clamped, and is 0 past the tensor's rank.
    fn load(&self, slot: usize, dtype: DType, index: [i32; MAX_RANK]) -> Value;
}

impl Expr {
    /// The value. `scratch` has a place for each node, so that nothing is allocated.
    pub fn evaluate(&self, environment: &impl Environment, scratch: &mut [Value]) -> Value {
        for (id, node) in self.nodes().iter().enumerate() {
            scratch[id] = match *node {
                Node::Bool(value) => Value::Bool(value),
                Node::Int(value) => Value::Int(value),
                Node::Float(bits) => Value::Float(f32::from_bits(bits)),
                Node::Var(var) => environment.var(var),
                Node::Scalar(slot, ty) => environment.scalar(slot, ty),
                Node::Load(slot, dtype, index) => {
                    environment.load(slot, dtype, index.map(|axis| axis.map_or(0, |id| scratch[id].integer() as i32)))
                }
                Node::Unary(op, a) => scratch[a].unary(op),
                Node::Binary(op, a, b) => scratch[a].binary(op, scratch[b]),
                Node::Cast(a, to) => scratch[a].cast(to),
                Node::Select(condition, yes, no) => scratch[if scratch[condition].is_true() { yes } else { no }],
            };
        }
        scratch[self.root()]
    }
}

impl Value {
    /// Whether it is `Bool(true)`.
    pub fn is_true(self) -> bool {
        self == Self::Bool(true)
    }

    /// `self as f32`.
    pub fn float(self) -> f32 {
        if let Self::Float(value) = self { value } else { self.integer() as f32 }
    }

    fn integer(self) -> i64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value.into(),
            Self::Wide(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    /// `value`, wrapped to this integer's width.
    fn like(self, value: i64) -> Self {
        if let Self::Wide(_) = self { Self::Wide(value) } else { Self::Int(value as i32) }
    }

    fn cast(self, to: Type) -> Self {
        match (self, to) {
            (_, Type::Float) => Self::Float(self.float()),
            (Self::Float(value), Type::Int) => Self::Int(value as i32),
            (_, Type::Int) => Self::Int(self.integer() as i32),
            (_, Type::Wide) => Self::Wide(self.integer()),
            (_, Type::Bool) => unreachable!("the builder refuses casts to bool"),
        }
    }

    fn unary(self, op: UnaryOp) -> Self {
        match (op, self) {
            (UnaryOp::Not, _) => Self::Bool(!self.is_true()),
            (UnaryOp::Neg, Self::Float(x)) => Self::Float(-x),
            (UnaryOp::Abs, Self::Float(x)) => Self::Float(x.abs()),
            (UnaryOp::Neg, _) => self.like(self.integer().wrapping_neg()),
            (UnaryOp::Abs, _) => self.like(self.integer().wrapping_abs()),
            (UnaryOp::Exp, _) => Self::Float(self.float().exp()),
            (UnaryOp::Ln, _) => Self::Float(self.float().ln()),
            (UnaryOp::Sqrt, _) => Self::Float(self.float().sqrt()),
            (UnaryOp::Tanh, _) => Self::Float(self.float().tanh()),
            (UnaryOp::Floor, _) => Self::Float(self.float().floor()),
        }
    }

    fn binary(self, op: BinaryOp, other: Self) -> Self {
        if let (Self::Float(a), Self::Float(b)) = (self, other) {
            return match op {
                BinaryOp::Add => Self::Float(a + b),
                BinaryOp::Sub => Self::Float(a - b),
                BinaryOp::Mul => Self::Float(a * b),
                BinaryOp::Div => Self::Float(a / b),
                BinaryOp::Min => Self::Float(a.min(b)),
                BinaryOp::Max => Self::Float(a.max(b)),
                BinaryOp::Lt => Self::Bool(a < b),
                BinaryOp::Le => Self::Bool(a <= b),
                BinaryOp::Eq => Self::Bool(a == b),
                BinaryOp::Rem | BinaryOp::And | BinaryOp::Or => unreachable!("the builder refuses {op:?} on floats"),
            };
        }
        let (a, b) = (self.integer(), other.integer());
        match op {
            BinaryOp::Add => self.like(a.wrapping_add(b)),
            BinaryOp::Sub => self.like(a.wrapping_sub(b)),
            BinaryOp::Mul => self.like(a.wrapping_mul(b)),
            BinaryOp::Div => self.like(if b == 0 { 0 } else { a.wrapping_div(b) }),
            BinaryOp::Rem => self.like(if b == 0 { a } else { a.wrapping_rem(b) }),
            BinaryOp::Min => self.like(a.min(b)),
            BinaryOp::Max => self.like(a.max(b)),
            BinaryOp::Lt => Self::Bool(a < b),
            BinaryOp::Le => Self::Bool(a <= b),
            BinaryOp::Eq => Self::Bool(a == b),
            BinaryOp::And => Self::Bool(a & b != 0),
            BinaryOp::Or => Self::Bool(a | b != 0),
        }
    }
}
