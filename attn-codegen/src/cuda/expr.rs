//! Prints the IR as device functions.

use attn_spec::DType;
use attn_spec::ir::{BinaryOp, Expr, Id, Node, Type, UnaryOp, Var};
use serde::Serialize;

/// A function of `args` and the place `at`.
#[derive(Serialize)]
pub struct Function {
    name: &'static str,
    returns: &'static str,
    /// Further parameters, each after a comma.
    extra: &'static str,
    lines: Vec<String>,
}

/// A load of a score that a kernel makes for a whole band ahead of time: 16-bit elements, with the key as one index.
#[derive(Clone, Serialize)]
pub struct Staged {
    #[serde(skip)]
    node: Id,
    slot: usize,
    /// The axis that the key indexes.
    axis: usize,
    dtype: String,
}

impl Staged {
    pub fn find(score: &Expr) -> Option<Self> {
        let variation = score.variation();
        score.nodes().iter().enumerate().find_map(|(node, load)| {
            let Node::Load(slot, dtype @ (DType::F16 | DType::Bf16), _) = *load else { return None };
            let along_keys: Vec<(usize, Id)> =
                load.operands().enumerate().filter(|&(_, id)| variation[id].key).collect();
            let [(axis, index)] = along_keys[..] else { return None };
            (score.nodes()[index] == Node::Var(Var::KvPos)).then(|| Self { node, slot, axis, dtype: dtype.to_string() })
        })
    }

    /// The function that gives the address of the element for key 0.
    pub fn row(&self, score: &Expr) -> Function {
        let before_keys = score.variation().into_iter().take(self.node).enumerate().filter(|(_, varies)| !varies.key);
        let mut lines: Vec<String> =
            before_keys.map(|(id, _)| format!("[[maybe_unused]] {}", line(score, id))).collect();
        lines.push(format!("return {};", address(score.nodes()[self.node], "u16")));
        lines.insert(lines.len() - 1, format!("const i32 v{} = 0;", self.key_node(score)));
        Function { name: "staged_row", returns: "const u16*", extra: "", lines }
    }

    fn key_node(&self, score: &Expr) -> Id {
        score.nodes()[self.node].operands().nth(self.axis).expect("the axis was found among these")
    }
}

pub fn predicate(name: &'static str, expr: &Expr) -> Function {
    Function { name, returns: "bool", extra: "", lines: body(expr) }
}

pub fn score(expr: &Expr, staged: Option<&Staged>) -> Function {
    let mut lines = body(expr);
    if let Some(Staged { node, .. }) = staged {
        lines[*node] = format!("const f32 v{node} = staged;");
        lines[..*node].iter_mut().for_each(|line| line.insert_str(0, "[[maybe_unused]] "));
    }
    let extra = if staged.is_some() { ", f32 score, f32 staged" } else { ", f32 score" };
    Function { name: "score_of", returns: "f32", extra, lines }
}

/// How fast the score grows with the scaled product.
pub fn slope(derivative: &Expr) -> Function {
    Function { name: "slope_of", returns: "f32", extra: ", f32 score", lines: body(derivative) }
}

fn body(expr: &Expr) -> Vec<String> {
    (0..expr.nodes().len()).map(|id| line(expr, id)).chain([format!("return v{};", expr.root())]).collect()
}

fn line(expr: &Expr, id: Id) -> String {
    format!("const {} v{id} = {};", expr.type_of(id).name(), value(expr, expr.nodes()[id]))
}

fn value(expr: &Expr, node: Node) -> String {
    match node {
        Node::Bool(value) => value.to_string(),
        Node::Int(value) => format!("i32({value}ll)"),
        Node::Float(bits) => format!("__uint_as_float({bits:#x}u) /* {:?} */", f32::from_bits(bits)),
        Node::Var(Var::Score) => "score".to_owned(),
        Node::Var(var) => format!("at.{}", var.name()),
        Node::Scalar(slot, Type::Float) => format!("__uint_as_float(args.slot[{slot}].bits)"),
        Node::Scalar(slot, ty) => format!("{}(u32(args.slot[{slot}].bits))", ty.name()),
        Node::Load(_, DType::Bool, _) => format!("fetch({})", address(node, "u8")),
        Node::Load(_, dtype, _) => format!("fetch({})", address(node, &dtype.to_string())),
        Node::Unary(op, a) => format!("{}(v{a})", unary(op, expr.type_of(a))),
        Node::Binary(op, a, b) => match binary(op, expr.type_of(a)) {
            Form::Infix(operator) => format!("v{a} {operator} v{b}"),
            Form::Call(function) => format!("{function}(v{a}, v{b})"),
        },
        // Unlike a C cast, these saturate and take NaN to 0.
        Node::Cast(a, Type::Int) if expr.type_of(a) == Type::Float => format!("__float2int_rz(v{a})"),
        Node::Cast(a, to) => format!("{}(v{a})", to.name()),
        Node::Select(condition, yes, no) => format!("v{condition} ? v{yes} : v{no}"),
    }
}

fn address(load: Node, element: &str) -> String {
    let Node::Load(slot, ..) = load else { unreachable!("{load:?} is not a load") };
    let offsets = load.operands().enumerate().map(|(axis, id)| format!(" + along(args.slot[{slot}], {axis}, v{id})"));
    format!("(const {element}*)args.slot[{slot}].bits{}", offsets.collect::<String>())
}

fn unary(op: UnaryOp, operand: Type) -> &'static str {
    match (op, operand) {
        (UnaryOp::Not, _) => "!",
        (UnaryOp::Neg, Type::Float) => "-",
        (UnaryOp::Neg, _) => "negate",
        (UnaryOp::Abs, Type::Float) => "fabsf",
        (UnaryOp::Abs, _) => "magnitude",
        (UnaryOp::Exp, _) => "expf",
        (UnaryOp::Ln, _) => "logf",
        (UnaryOp::Sqrt, _) => "sqrtf",
        (UnaryOp::Tanh, _) => "hyperbolic_tangent",
        (UnaryOp::Floor, _) => "floorf",
    }
}

enum Form {
    Infix(&'static str),
    Call(&'static str),
}

fn binary(op: BinaryOp, operands: Type) -> Form {
    use Form::{Call, Infix};
    let (float, other) = match op {
        BinaryOp::Add => (Infix("+"), Call("add")),
        BinaryOp::Sub => (Infix("-"), Call("sub")),
        BinaryOp::Mul => (Infix("*"), Call("mul")),
        BinaryOp::Div => (Infix("/"), Call("quotient")),
        BinaryOp::Min => (Call("fminf"), Call("min")),
        BinaryOp::Max => (Call("fmaxf"), Call("max")),
        BinaryOp::Rem => return Call("remainder_of"),
        BinaryOp::Lt => return Infix("<"),
        BinaryOp::Le => return Infix("<="),
        BinaryOp::Eq => return Infix("=="),
        BinaryOp::And => return Infix("&"),
        BinaryOp::Or => return Infix("|"),
    };
    if operands == Type::Float { float } else { other }
}
