//! The derivative of a score expression by the score, for the backward pass.

use super::{BinaryOp, Builder, Expr, Id, Node, UnaryOp, Var};

impl Expr {
    /// How fast this float expression grows with the score, unless that is 1 everywhere.
    ///
    /// At a corner, `abs` has slope 0, and `min` and `max` follow their first operand.
    pub fn derivative(&self) -> Option<Self> {
        let mut ir = Builder::default();
        let one = ir.float(1.0);
        let mut chain = Chain { ir, one, values: Vec::new(), slopes: Vec::new() };
        self.nodes().iter().for_each(|&node| chain.add(node));
        let slope = chain.or_zero(chain.slopes[self.root()]);
        (slope != one).then(|| chain.ir.finish(slope))
    }
}

/// Each node's value and slope. A slope of 0 is `None`, so that it can't meet an infinite factor.
struct Chain {
    ir: Builder,
    one: Id,
    values: Vec<Id>,
    slopes: Vec<Option<Id>>,
}

impl Chain {
    fn add(&mut self, node: Node) {
        let value = self.ir.push(node.map_operands(|id| self.values[id]));
        let slope = match node {
            Node::Var(Var::Score) => Some(self.one),
            Node::Unary(op, a) => self.slopes[a].and_then(|slope| self.unary(op, self.values[a], slope, value)),
            Node::Binary(op, a, b) => self.binary(op, a, b, value),
            Node::Select(condition, yes, no) => self.choose(self.values[condition], yes, no),
            _ => None,
        };
        self.values.push(value);
        self.slopes.push(slope);
    }

    fn unary(&mut self, op: UnaryOp, operand: Id, slope: Id, value: Id) -> Option<Id> {
        let (ir, one) = (&mut self.ir, self.one);
        let factor = match op {
            UnaryOp::Not | UnaryOp::Floor => return None,
            UnaryOp::Neg => ir.float(-1.0),
            UnaryOp::Abs => {
                let (zero, falling) = (ir.float(0.0), ir.float(-1.0));
                let (below, above) = (ir.binary(BinaryOp::Lt, operand, zero), ir.binary(BinaryOp::Lt, zero, operand));
                let otherwise = ir.select(above, one, zero);
                ir.select(below, falling, otherwise)
            }
            UnaryOp::Exp => value,
            UnaryOp::Ln => ir.binary(BinaryOp::Div, one, operand),
            UnaryOp::Sqrt => {
                let half = ir.float(0.5);
                ir.binary(BinaryOp::Div, half, value)
            }
            UnaryOp::Tanh => {
                let square = ir.binary(BinaryOp::Mul, value, value);
                ir.binary(BinaryOp::Sub, one, square)
            }
        };
        self.times(Some(slope), factor)
    }

    fn binary(&mut self, op: BinaryOp, a: Id, b: Id, value: Id) -> Option<Id> {
        let ([x, y], [dx, dy]) = ([a, b].map(|id| self.values[id]), [a, b].map(|id| self.slopes[id]));
        dx.or(dy)?;
        match op {
            BinaryOp::Add | BinaryOp::Sub => self.sum(op, dx, dy),
            BinaryOp::Mul => {
                let (left, right) = (self.times(dx, y), self.times(dy, x));
                self.sum(BinaryOp::Add, left, right)
            }
            BinaryOp::Div => {
                let right = self.times(dy, value);
                self.sum(BinaryOp::Sub, dx, right).map(|numerator| self.ir.binary(BinaryOp::Div, numerator, y))
            }
            BinaryOp::Min | BinaryOp::Max => {
                let is_first = self.ir.binary(BinaryOp::Eq, value, x);
                self.choose(is_first, a, b)
            }
            BinaryOp::Rem | BinaryOp::Lt | BinaryOp::Le | BinaryOp::Eq | BinaryOp::And | BinaryOp::Or => None,
        }
    }

    fn choose(&mut self, condition: Id, yes: Id, no: Id) -> Option<Id> {
        let (yes, no) = (self.slopes[yes], self.slopes[no]);
        if yes == no {
            return yes;
        }
        let (yes, no) = (self.or_zero(yes), self.or_zero(no));
        Some(self.ir.select(condition, yes, no))
    }

    fn times(&mut self, slope: Option<Id>, factor: Id) -> Option<Id> {
        slope.map(|slope| if slope == self.one { factor } else { self.ir.binary(BinaryOp::Mul, slope, factor) })
    }

    /// `op` adds or subtracts.
    fn sum(&mut self, op: BinaryOp, a: Option<Id>, b: Option<Id>) -> Option<Id> {
        match (a, b) {
            (Some(a), Some(b)) => Some(self.ir.binary(op, a, b)),
            (None, Some(b)) if op == BinaryOp::Sub => Some(self.ir.unary(UnaryOp::Neg, b)),
            _ => a.or(b),
        }
    }

    fn or_zero(&mut self, slope: Option<Id>) -> Id {
        slope.unwrap_or_else(|| self.ir.float(0.0))
    }
}
