//! Prints the IR as device functions.

use attn_spec::DType;
use attn_spec::cuda::Bias;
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

/// A [`Bias`], as templates read it. A kernel loads it for a whole band ahead of time.
#[derive(Clone, Serialize)]
pub struct Staged {
    #[serde(skip)]
    bias: Bias,
    slot: usize,
    /// The axis that the key indexes.
    axis: usize,
    query_axis: Option<usize>,
    dtype: String,
}

impl Staged {
    pub fn find(score: &Expr) -> Option<Self> {
        let bias @ Bias { slot, dtype, key_axis: axis, box_axes, .. } = Bias::find(score)?;
        Some(Self { bias, slot, axis, query_axis: box_axes.map(|axes| axes[1]), dtype: dtype.to_string() })
    }

    /// The function that gives the address of the element for key 0.
    pub fn row(&self, score: &Expr) -> Function {
        let (load, mut lines) = (score.nodes()[self.bias.node], self.indices(score));
        let key = load.operands().nth(self.axis).expect("the axis was found among these");
        lines.extend([format!("const i32 v{key} = 0;"), format!("return {};", address(load, "u16"))]);
        Function { name: "staged_row", returns: "const u16*", extra: "", lines }
    }

    /// The function that gives a box's coordinates after the key's. The query's is not clamped.
    pub fn corner(&self, score: &Expr) -> Option<Function> {
        let (load, mut lines, slot) = (score.nodes()[self.bias.node], self.indices(score), self.slot);
        for (i, &axis) in self.bias.box_axes?[1..].iter().enumerate() {
            lines.extend(load.operands().nth(axis).map(|id| match i {
                0 => format!("corner[0] = v{id};"),
                _ => format!("corner[{i}] = clamp(v{id}, 0, args.slot[{slot}].last[{axis}]);"),
            }));
        }
        Some(Function { name: "staged_box", returns: "void", extra: ", int* corner", lines })
    }

    /// If the score adds the bias last, and is `-inf` wherever that is, the function that gives the bare sum.
    pub fn sum(&self, expr: &Expr) -> Option<Function> {
        let (nodes, bias) = (expr.nodes(), self.bias.node);
        let Node::Select(hidden, lowest, sum) = nodes[expr.root()] else { return None };
        let joins =
            |id: Id, op, one| matches!(nodes[id], Node::Binary(found, a, b) if found == op && [a, b].contains(&one));
        let is_lowest = nodes[lowest] == Node::Float(f32::NEG_INFINITY.to_bits());
        let hides = is_lowest && joins(hidden, BinaryOp::Eq, bias) && joins(hidden, BinaryOp::Eq, lowest);
        (hides && joins(sum, BinaryOp::Add, bias)).then(|| {
            let whole = score(expr, Some(self));
            let lines = whole.lines[..=sum].iter().cloned().chain([format!("return v{sum};")]).collect();
            Function { name: "sum_of", lines, ..whole }
        })
    }

    /// The lines before the load that don't depend on the key.
    fn indices(&self, score: &Expr) -> Vec<String> {
        let before = score.variation().into_iter().take(self.bias.node).enumerate();
        before
            .filter(|(_, varies)| !varies.key)
            .map(|(id, _)| format!("[[maybe_unused]] {}", line(score, id)))
            .collect()
    }
}

pub fn predicate(name: &'static str, expr: &Expr) -> Function {
    Function { name, returns: "bool", extra: "", lines: body(expr) }
}

pub fn score(expr: &Expr, staged: Option<&Staged>) -> Function {
    let mut lines = body(expr);
    if let Some(Staged { bias: Bias { node, .. }, .. }) = staged {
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
