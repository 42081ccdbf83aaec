//! Runs an expression that was not compiled in. Each operation is one loop over a tile's keys, so that the cost of
//! interpreting is shared between them.

use attn_spec::DType;
use attn_spec::ir::{BinaryOp, Expr, Id, Node, Type, UnaryOp, Var};
use attn_spec::limits::MAX_RANK;

use super::isa::{per_isa, with_float};
use super::loops::TILE_KEYS;
use super::stage::{Param, ScoreRow, Stored};
use super::{Isa, math};

/// A node's value at each key, as bits. A bool is 0 or 1.
pub type Register = [u32; TILE_KEYS];

#[derive(Clone, Copy, Debug)]
struct Step {
    node: Node,
    /// Of the first operand.
    operand_type: Type,
    /// Whether it changes from row to row. If not, a tile's first row computes it for all.
    per_row: bool,
    /// Whether it changes from key to key. If not, it is computed for one.
    per_key: bool,
    /// Whether that one value must be repeated for every key.
    repeated: bool,
    access: Access,
}

/// How a load's index changes from key to key.
#[derive(Clone, Copy, Debug)]
enum Access {
    /// On this axis only, where it is the key's position.
    Run(usize),
    /// On this axis only.
    Line(usize),
    /// In any way, or the step is not a load.
    Scattered,
}

/// An expression, prepared for tiles.
#[derive(Debug)]
pub struct Evaluator {
    steps: Vec<Step>,
}

impl Evaluator {
    pub fn new(expr: &Expr) -> Self {
        let mut steps: Vec<Step> = Vec::new();
        for (id, (&node, varies)) in expr.nodes().iter().zip(expr.variation()).enumerate() {
            let per_row = varies.query || node == Node::Var(Var::Head) || node.operands().any(|id| steps[id].per_row);
            let changing: Vec<_> = node.operands().enumerate().filter(|&(_, id)| steps[id].per_key).collect();
            let access = match (node, &changing[..]) {
                (Node::Load(..), &[(axis, _)]) => expr.key_axis(id).map_or(Access::Line(axis), Access::Run),
                _ => Access::Scattered,
            };
            if varies.key && matches!(access, Access::Scattered) {
                node.operands().for_each(|id| steps[id].repeated = !steps[id].per_key);
            }
            let operand_type = expr.type_of(node.operands().next().unwrap_or(id));
            let repeated = id == expr.root() && !varies.key;
            steps.push(Step { node, operand_type, per_row, per_key: varies.key, repeated, access });
        }
        Self { steps }
    }

    /// How many a call needs.
    pub fn registers(&self) -> usize {
        self.steps.len()
    }

    /// The value at each key that `scores` has. Unless `is_first`, `registers` must be as the last call left them,
    /// and that call have been for the same keys of the same sequence.
    ///
    /// # Safety
    /// The machine must have `isa`.
    pub unsafe fn evaluate<'r>(
        &self,
        isa: Isa,
        row: &ScoreRow<'_>,
        scores: &[f32],
        is_first: bool,
        registers: &'r mut [Register],
    ) -> &'r [u32] {
        // SAFETY: this function's own conditions.
        unsafe { run(isa, &self.steps, row, scores, is_first, registers) };
        &registers[self.steps.len() - 1][..scores.len()]
    }
}

per_isa! {
    unsafe fn run<V>(steps: &[Step], row: &ScoreRow<'_>, scores: &[f32], is_first: bool, registers: &mut [Register]) {
        for (id, step) in steps.iter().enumerate() {
            if is_first || step.per_row {
                let (operands, rest) = registers.split_at_mut(id);
                let out = &mut rest[0][..scores.len()];
                compute(step, row, scores, operands, if step.per_key { out } else { &mut out[..1] });
                if step.repeated {
                    let value = out[0];
                    out.fill(value);
                }
            }
        }
    }
}

/// A value that a register can hold.
trait Lane: Copy {
    fn from_lane(bits: u32) -> Self;
    fn lane(self) -> u32;
}

macro_rules! lanes {
    ($($type:ty = $from:expr, $to:expr;)+) => {$(
        impl Lane for $type {
            #[inline(always)]
            fn from_lane(bits: u32) -> Self {
                $from(bits)
            }

            #[inline(always)]
            fn lane(self) -> u32 {
                $to(self)
            }
        }
    )+};
}

lanes! {
    f32 = f32::from_bits, f32::to_bits;
    i32 = u32::cast_signed, i32::cast_unsigned;
    bool = |bits| bits != 0, u32::from;
}

/// Fills `$out` with a function of the same lane of some registers. A closure would lose the instruction set.
macro_rules! lanewise {
    ($out:expr, $type:ty, |$($name:ident),+| $value:expr) => {
        for at in 0..$out.len().min(TILE_KEYS) {
            $(let $name = <$type>::from_lane($name[at]);)+
            $out[at] = Lane::lane($value);
        }
    };
}

#[inline(always)]
fn compute(step: &Step, row: &ScoreRow<'_>, scores: &[f32], operands: &[Register], out: &mut [u32]) {
    match step.node {
        Node::Bool(value) => out[0] = value.lane(),
        Node::Int(value) => out[0] = value.lane(),
        Node::Float(bits) => out[0] = bits,
        Node::Scalar(slot, _) => out[0] = row.scalar(slot),
        Node::Var(Var::Score) => out.copy_from_slice(bytemuck::cast_slice(scores)),
        Node::Var(Var::KvPos) if !row.listed.is_empty() => out.copy_from_slice(bytemuck::cast_slice(row.listed)),
        Node::Var(var) => {
            let first = row.coordinate(var);
            for (key, out) in out.iter_mut().enumerate() {
                *out = first.wrapping_add(key as i32).lane();
            }
        }
        Node::Load(slot, DType::Bool, index) => load::<bool>(row, slot, index, step.access, operands, out),
        Node::Load(slot, DType::I32, index) => load::<i32>(row, slot, index, step.access, operands, out),
        Node::Load(slot, dtype, index) => {
            with_float!(dtype, T => load::<T>(row, slot, index, step.access, operands, out));
        }
        Node::Unary(op, a) => unary(op, step.operand_type, &operands[a], out),
        Node::Binary(op, a, b) if step.operand_type == Type::Float => on_floats(op, &operands[a], &operands[b], out),
        Node::Binary(op, a, b) => on_integers(op, &operands[a], &operands[b], out),
        Node::Cast(a, to) => {
            let a = &operands[a];
            match (step.operand_type == Type::Float, to == Type::Float) {
                (true, false) => lanewise!(out, f32, |a| a as i32),
                (false, true) => lanewise!(out, i32, |a| a as f32),
                _ => lanewise!(out, i32, |a| a),
            }
        }
        Node::Select(condition, yes, no) => {
            let (condition, yes, no) = (&operands[condition], &operands[yes], &operands[no]);
            lanewise!(out, i32, |condition, yes, no| if condition != 0 { yes } else { no });
        }
    }
}

#[inline(always)]
fn load<T: Stored<Value: Lane>>(
    row: &ScoreRow<'_>,
    slot: usize,
    index: [Option<Id>; MAX_RANK],
    access: Access,
    operands: &[Register],
    out: &mut [u32],
) {
    let tensor = row.tensor::<T>(slot);
    let indices = index.map(|id| id.map_or(&[0; TILE_KEYS], |id| &operands[id]));
    let first = indices.map(|register| i32::from_lane(register[0]));
    match access {
        Access::Run(axis) if row.listed.is_empty() => {
            let values = tensor.along(first, axis, out.len());
            for (out, value) in out.iter_mut().zip(&values) {
                *out = value.lane();
            }
        }
        Access::Run(axis) | Access::Line(axis) => {
            let (line, position) = (tensor.line(first, axis), indices[axis]);
            lanewise!(out, i32, |position| line.at([position, 0, 0, 0]));
        }
        Access::Scattered => scattered(&tensor, indices, out),
    }
}

/// Out of line, since vectors don't speed it up.
#[inline(never)]
fn scattered<T: Stored<Value: Lane>>(tensor: &Param<'_, T>, [a, b, c, d]: [&Register; MAX_RANK], out: &mut [u32]) {
    lanewise!(out, i32, |a, b, c, d| tensor.at([a, b, c, d]));
}

#[inline(always)]
fn unary(op: UnaryOp, ty: Type, a: &Register, out: &mut [u32]) {
    match (op, ty) {
        (UnaryOp::Not, _) => lanewise!(out, bool, |a| !a),
        (UnaryOp::Neg, Type::Float) => lanewise!(out, f32, |a| -a),
        (UnaryOp::Neg, _) => lanewise!(out, i32, |a| a.wrapping_neg()),
        (UnaryOp::Abs, Type::Float) => lanewise!(out, f32, |a| a.abs()),
        (UnaryOp::Abs, _) => lanewise!(out, i32, |a| a.wrapping_abs()),
        (UnaryOp::Exp, _) => lanewise!(out, f32, |a| math::exp(a)),
        (UnaryOp::Ln, _) => lanewise!(out, f32, |a| math::ln(a)),
        (UnaryOp::Sqrt, _) => lanewise!(out, f32, |a| a.sqrt()),
        (UnaryOp::Tanh, _) => lanewise!(out, f32, |a| math::tanh(a)),
        (UnaryOp::Floor, _) => lanewise!(out, f32, |a| a.floor()),
    }
}

#[inline(always)]
fn on_floats(op: BinaryOp, a: &Register, b: &Register, out: &mut [u32]) {
    match op {
        BinaryOp::Add => lanewise!(out, f32, |a, b| a + b),
        BinaryOp::Sub => lanewise!(out, f32, |a, b| a - b),
        BinaryOp::Mul => lanewise!(out, f32, |a, b| a * b),
        BinaryOp::Div => lanewise!(out, f32, |a, b| a / b),
        BinaryOp::Min => lanewise!(out, f32, |a, b| a.min(b)),
        BinaryOp::Max => lanewise!(out, f32, |a, b| a.max(b)),
        BinaryOp::Lt => lanewise!(out, f32, |a, b| a < b),
        BinaryOp::Le => lanewise!(out, f32, |a, b| a <= b),
        BinaryOp::Eq => lanewise!(out, f32, |a, b| a == b),
        BinaryOp::Rem | BinaryOp::And | BinaryOp::Or => unreachable!("the builder refuses {op:?} on floats"),
    }
}

#[inline(always)]
fn on_integers(op: BinaryOp, a: &Register, b: &Register, out: &mut [u32]) {
    match op {
        BinaryOp::Add => lanewise!(out, i32, |a, b| a.wrapping_add(b)),
        BinaryOp::Sub => lanewise!(out, i32, |a, b| a.wrapping_sub(b)),
        BinaryOp::Mul => lanewise!(out, i32, |a, b| a.wrapping_mul(b)),
        BinaryOp::Div => lanewise!(out, i32, |a, b| math::div(a, b)),
        BinaryOp::Rem => lanewise!(out, i32, |a, b| math::rem(a, b)),
        BinaryOp::Min => lanewise!(out, i32, |a, b| a.min(b)),
        BinaryOp::Max => lanewise!(out, i32, |a, b| a.max(b)),
        BinaryOp::Lt => lanewise!(out, i32, |a, b| a < b),
        BinaryOp::Le => lanewise!(out, i32, |a, b| a <= b),
        BinaryOp::Eq => lanewise!(out, i32, |a, b| a == b),
        BinaryOp::And => lanewise!(out, i32, |a, b| a & b),
        BinaryOp::Or => lanewise!(out, i32, |a, b| a | b),
    }
}
