//! Interval analysis: from a mask over elements, expressions over a tile's corners that say whether it is empty or
//! full. The result is IR too, so every back end gets tile skipping from the printer that it already has.

use super::{BinaryOp, Builder, Expr, Id, Node, Type, UnaryOp, Var};
use crate::limits::MAX_LEN;

/// How a mask treats a whole tile.
///
/// `possibly` and `always` read the tile's first and last coordinates (see [`Var::LastQIdx`]), which must lie inside
/// the sequence. A tile is empty if `possibly` is false or `mapped` is false throughout it, and full if `always` is
/// true and `mapped` is true throughout it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TileRule {
    /// False only if no element is visible.
    pub possibly: Expr,
    /// True only if every element passes the part of the mask outside `mapped`.
    pub always: Expr,
    /// The conjuncts that intervals can't bound, such as loads by position. A block map has to evaluate them.
    pub mapped: Option<Expr>,
    /// The other conjuncts, which an element must still pass in a tile where `always` is false.
    pub ruled: Expr,
}

impl TileRule {
    /// Analyses a boolean expression.
    pub fn new(mask: &Expr) -> Self {
        let mut analysis = Analysis::default();
        for (node, varies) in mask.nodes().iter().zip(mask.variation()) {
            analysis.add(*node, varies.query || varies.key);
        }
        let Analysis { mut ir, copies, bounds, .. } = analysis;
        let rules = conjuncts(mask);
        let decided: Vec<Bounds> = rules.iter().filter_map(|&id| bounds[id]).collect();
        let mut all = |ids: Vec<Id>| ir.all(ids).map(|root| ir.finish(root));
        let yes = || Expr::from_nodes(&[Node::Bool(true)]);
        Self {
            possibly: all(decided.iter().map(|rule| rule.high).collect()).unwrap_or_else(yes),
            always: all(decided.iter().map(|rule| rule.low).collect()).unwrap_or_else(yes),
            ruled: all(rules.iter().filter(|&&id| bounds[id].is_some()).map(|&id| copies[id]).collect())
                .unwrap_or_else(yes),
            mapped: all(rules.iter().filter(|&&id| bounds[id].is_none()).map(|&id| copies[id]).collect()),
        }
    }
}

/// The distinct operands of the `&&`s at the top of `mask`.
fn conjuncts(mask: &Expr) -> Vec<Id> {
    let mut needed = vec![false; mask.nodes().len()];
    needed[mask.root()] = true;
    for id in (0..needed.len()).rev() {
        if let (true, Node::Binary(BinaryOp::And, a, b)) = (needed[id], mask.nodes()[id]) {
            (needed[id], needed[a], needed[b]) = (false, true, true);
        }
    }
    (0..needed.len()).filter(|&id| needed[id]).collect()
}

/// The least and the greatest value of a node in a tile, with false below true.
#[derive(Clone, Copy)]
struct Bounds {
    low: Id,
    high: Id,
}

/// The magnitude that says nothing about an `i32`.
const ANY: u64 = 1 << 31;

#[derive(Default)]
struct Analysis {
    ir: Builder,
    /// Each node of the mask, in `ir`.
    copies: Vec<Id>,
    bounds: Vec<Option<Bounds>>,
    /// What each node's magnitude can't exceed in any call. Below [`ANY`], it didn't overflow.
    magnitudes: Vec<u64>,
}

impl Analysis {
    fn add(&mut self, node: Node, varies: bool) {
        let copy = self.ir.push(node.map_operands(|id| self.copies[id]));
        let magnitude = self.magnitude(node);
        let bounds = match self.ir.type_of(copy) {
            _ if !varies => Some(Bounds { low: copy, high: copy }),
            Type::Float => None,
            _ => self.bound(node, magnitude == ANY),
        };
        self.copies.push(copy);
        self.bounds.push(bounds);
        self.magnitudes.push(magnitude);
    }

    fn magnitude(&self, node: Node) -> u64 {
        let of = |id: Id| self.magnitudes[id];
        let magnitude = match node {
            Node::Int(value) => value.unsigned_abs().into(),
            Node::Var(Var::QPos) => 2 * MAX_LEN as u64,
            Node::Var(_) => MAX_LEN as u64,
            Node::Unary(UnaryOp::Neg | UnaryOp::Abs, a) | Node::Binary(BinaryOp::Div | BinaryOp::Rem, a, _) => of(a),
            Node::Binary(BinaryOp::Add | BinaryOp::Sub, a, b) => of(a) + of(b),
            Node::Binary(BinaryOp::Mul, a, b) => of(a) * of(b),
            Node::Binary(BinaryOp::Min | BinaryOp::Max, a, b) | Node::Select(_, a, b) => of(a).max(of(b)),
            _ => ANY,
        };
        magnitude.min(ANY)
    }

    fn bound(&mut self, node: Node, may_overflow: bool) -> Option<Bounds> {
        use BinaryOp::{Add, And, Div, Eq, Le, Lt, Max, Min, Mul, Or, Rem, Sub};
        let operands: Vec<Bounds> = node.operands().map(|id| self.bounds[id]).collect::<Option<_>>()?;
        let ir = &mut self.ir;
        Some(match (node, &operands[..]) {
            (Node::Var(Var::QIdx), _) => Bounds { low: ir.var(Var::QIdx), high: ir.var(Var::LastQIdx) },
            (Node::Var(Var::QPos), _) => Bounds { low: ir.var(Var::QPos), high: ir.var(Var::LastQPos) },
            (Node::Var(Var::KvPos), _) => Bounds { low: ir.var(Var::KvPos), high: ir.var(Var::LastKvPos) },
            (Node::Unary(UnaryOp::Not, _), &[a]) => {
                Bounds { low: ir.unary(UnaryOp::Not, a.high), high: ir.unary(UnaryOp::Not, a.low) }
            }
            (Node::Cast(_, to), &[a]) => Bounds { low: ir.cast(a.low, to), high: ir.cast(a.high, to) },
            (Node::Binary(op @ (And | Or | Min | Max), ..), &[a, b]) => rising(ir, op, a, b),
            (Node::Binary(op @ (Lt | Le), ..), &[a, b]) => rising(ir, op, a.reversed(), b),
            (Node::Binary(Eq, ..), &[a, b]) => {
                let (below, above) = (rising(ir, Le, a.reversed(), b), rising(ir, Le, b.reversed(), a));
                rising(ir, And, below, above)
            }
            (Node::Binary(Div | Rem, ..), &[_, divisor]) if divisor.low != divisor.high => return None,
            (Node::Binary(Rem, ..), &[a, divisor]) => remainder(ir, a, divisor.low),
            (Node::Unary(UnaryOp::Neg | UnaryOp::Abs, _) | Node::Binary(Add | Sub | Mul | Div, ..), _) => {
                if may_overflow {
                    let wide: Vec<Bounds> = operands.iter().map(|a| a.cast(ir, Type::Wide)).collect();
                    let exact = arithmetic(ir, node, &wide);
                    narrow(ir, exact)
                } else {
                    arithmetic(ir, node, &operands)
                }
            }
            (Node::Select(..), &[condition, yes, no]) => selection(ir, condition, yes, no),
            _ => return None,
        })
    }
}

impl Bounds {
    fn reversed(self) -> Self {
        Self { low: self.high, high: self.low }
    }

    fn cast(self, ir: &mut Builder, to: Type) -> Self {
        Self { low: ir.cast(self.low, to), high: ir.cast(self.high, to) }
    }
}

/// For an operation that never falls when an operand rises.
fn rising(ir: &mut Builder, op: BinaryOp, a: Bounds, b: Bounds) -> Bounds {
    Bounds { low: ir.binary(op, a.low, b.low), high: ir.binary(op, a.high, b.high) }
}

/// Bounds that hold both `a` and `b`.
fn union(ir: &mut Builder, a: Bounds, b: Bounds) -> Bounds {
    let boolean = ir.type_of(a.low) == Type::Bool;
    let (min, max) = if boolean { (BinaryOp::And, BinaryOp::Or) } else { (BinaryOp::Min, BinaryOp::Max) };
    Bounds { low: ir.binary(min, a.low, b.low), high: ir.binary(max, a.high, b.high) }
}

fn choose(ir: &mut Builder, condition: Id, yes: Bounds, no: Bounds) -> Bounds {
    Bounds { low: ir.select(condition, yes.low, no.low), high: ir.select(condition, yes.high, no.high) }
}

fn selection(ir: &mut Builder, condition: Bounds, yes: Bounds, no: Bounds) -> Bounds {
    let either = union(ir, yes, no);
    let unsure = choose(ir, condition.high, either, no);
    choose(ir, condition.low, yes, unsure)
}

/// Bounds of an arithmetic node in a type in which it can't overflow.
fn arithmetic(ir: &mut Builder, node: Node, operands: &[Bounds]) -> Bounds {
    let a = operands[0];
    match node {
        Node::Unary(op, _) => {
            let negated = Bounds { low: ir.unary(UnaryOp::Neg, a.high), high: ir.unary(UnaryOp::Neg, a.low) };
            if op == UnaryOp::Neg {
                return negated;
            }
            let (larger, zero) = (rising(ir, BinaryOp::Max, a, negated), ir.int(0));
            let zero = ir.cast(zero, ir.type_of(a.low));
            Bounds { low: ir.binary(BinaryOp::Max, larger.low, zero), high: larger.high }
        }
        Node::Binary(BinaryOp::Add, ..) => rising(ir, BinaryOp::Add, a, operands[1]),
        Node::Binary(BinaryOp::Sub, ..) => rising(ir, BinaryOp::Sub, a, operands[1].reversed()),
        // A product, or a quotient by a fixed divisor, is extreme at a corner.
        Node::Binary(op, ..) => {
            let (straight, crossed) = (rising(ir, op, a, operands[1]), rising(ir, op, a, operands[1].reversed()));
            let (straight, crossed) =
                (union(ir, straight, straight.reversed()), union(ir, crossed, crossed.reversed()));
            union(ir, straight, crossed)
        }
        _ => unreachable!("{node:?} is not arithmetic"),
    }
}

/// Exact bounds as `i32`s. If a value in between wraps, it could be anything.
fn narrow(ir: &mut Builder, exact: Bounds) -> Bounds {
    let any = Bounds { low: ir.int(i32::MIN), high: ir.int(i32::MAX) };
    let (limits, narrowed) = (any.cast(ir, Type::Wide), exact.cast(ir, Type::Int));
    let (above, below) =
        (ir.binary(BinaryOp::Le, limits.low, exact.low), ir.binary(BinaryOp::Le, exact.high, limits.high));
    let fits = ir.binary(BinaryOp::And, above, below);
    choose(ir, fits, narrowed, any)
}

/// A remainder rises while the quotient stays the same. Otherwise it is below the divisor, with the dividend's sign.
fn remainder(ir: &mut Builder, a: Bounds, divisor: Id) -> Bounds {
    let fixed = Bounds { low: divisor, high: divisor };
    let (quotient, within) = (rising(ir, BinaryOp::Div, a, fixed), rising(ir, BinaryOp::Rem, a, fixed));
    let same_quotient = ir.binary(BinaryOp::Eq, quotient.low, quotient.high);
    let (zero, one, size) = (ir.int(0), ir.int(1), ir.unary(UnaryOp::Abs, divisor));
    let high = ir.binary(BinaryOp::Sub, size, one);
    let (negative, lowest) = (ir.binary(BinaryOp::Lt, a.low, zero), ir.unary(UnaryOp::Neg, high));
    let wrapped = Bounds { low: ir.select(negative, lowest, zero), high };
    choose(ir, same_quotient, within, wrapped)
}
