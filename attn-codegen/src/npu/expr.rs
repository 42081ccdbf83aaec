//! Prints the IR for the scalar unit, which takes what is the same for a whole row or tile.

use attn_spec::DType;
use attn_spec::ir::{BinaryOp, Expr, Id, Node, Type, UnaryOp};
use serde::Serialize;

/// A function of the kernel.
#[derive(Serialize)]
pub struct Function {
    pub name: String,
    pub returns: &'static str,
    pub lines: Vec<String>,
}

/// A function of `args` and the place `at` that gives the value of one node.
pub fn scalar(name: String, expr: &Expr, root: Id) -> Function {
    let mut needed = vec![false; root + 1];
    needed[root] = true;
    for id in (0..=root).rev() {
        let is_needed = needed[id];
        expr.nodes()[id].operands().for_each(|operand| needed[operand] |= is_needed);
    }
    let line = |id: Id| format!("const {} v{id} = {};", expr.type_of(id).name(), value(expr, expr.nodes()[id]));
    let lines =
        (0..root).filter(|&id| needed[id]).map(line).chain([format!("return {};", value(expr, expr.nodes()[root]))]);
    Function { name, returns: expr.type_of(root).name(), lines: lines.collect() }
}

/// Whether the scalar unit has every operation of `expr`.
pub fn is_scalar(expr: &Expr) -> bool {
    expr.nodes().iter().all(|node| !matches!(node, Node::Unary(op, _) if unary(*op).is_none()))
}

/// The type of a tensor's elements in the kernel.
pub fn element(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "u8" } else { dtype.name() }
}

/// The value of a node, given those of its operands as `v<id>`.
pub fn value(expr: &Expr, node: Node) -> String {
    match node {
        Node::Bool(value) => value.to_string(),
        Node::Int(value) => format!("i32({value}ll)"),
        Node::Float(bits) => format!("from_bits({bits:#x}u) /* {:?} */", f32::from_bits(bits)),
        Node::Var(var) => format!("at.{}", var.name()),
        Node::Scalar(slot, Type::Float) => format!("from_bits(args.slot[{slot}].bits)"),
        Node::Scalar(slot, ty) => format!("{}(u32(args.slot[{slot}].bits))", ty.name()),
        Node::Load(slot, dtype, _) => {
            let offsets =
                node.operands().enumerate().map(|(axis, id)| format!("along(args.slot[{slot}], {axis}, v{id})"));
            let place = format!("args.slot[{slot}].bits, {}", offsets.collect::<Vec<_>>().join(" + "));
            match dtype {
                DType::F16 | DType::Bf16 => format!("from_{dtype}(fetch<u16>({place}))"),
                _ => format!("fetch<{}>({place})", element(dtype)),
            }
        }
        Node::Unary(op, a) => format!("{}(v{a})", unary(op).expect("the vector unit takes the others")),
        Node::Binary(op, a, b) => {
            let (call, infix) = (|name| format!("{name}(v{a}, v{b})"), |operator| format!("v{a} {operator} v{b}"));
            match op {
                BinaryOp::Add => call("sum_of"),
                BinaryOp::Sub => call("difference"),
                BinaryOp::Mul => call("product"),
                BinaryOp::Div => call("quotient"),
                BinaryOp::Rem => call("remainder_of"),
                BinaryOp::Min => call("minimum"),
                BinaryOp::Max => call("maximum"),
                BinaryOp::Lt => infix("<"),
                BinaryOp::Le => infix("<="),
                BinaryOp::Eq => infix("=="),
                BinaryOp::And => infix("&&"),
                BinaryOp::Or => infix("||"),
            }
        }
        Node::Cast(a, Type::Int) if expr.type_of(a) == Type::Float => format!("truncated(v{a})"),
        // The scalar unit converts only signed integers to floats.
        Node::Cast(a, Type::Float) => format!("f32(i32(v{a}))"),
        Node::Cast(a, to) => format!("{}(v{a})", to.name()),
        Node::Select(condition, yes, no) => format!("v{condition} ? v{yes} : v{no}"),
    }
}

fn unary(op: UnaryOp) -> Option<&'static str> {
    match op {
        UnaryOp::Not => Some("!"),
        UnaryOp::Neg => Some("negated"),
        UnaryOp::Abs => Some("magnitude"),
        UnaryOp::Exp | UnaryOp::Ln | UnaryOp::Sqrt | UnaryOp::Tanh | UnaryOp::Floor => None,
    }
}
