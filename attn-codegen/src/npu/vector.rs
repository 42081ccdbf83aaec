//! Prints the IR as vector instructions over a band of scores.
//!
//! A number is a tile `value(i)`, and a truth value a tile of bits `truth(i)`. A tile is free again after its last use.
//! What the scalar unit can compute is spread over a tile only for the instruction that reads it.

use attn_spec::DType;
use attn_spec::ir::{BinaryOp, Expr, Id, Node, Type, UnaryOp, Var};
use attn_spec::npu::vector_nodes;

use super::expr::{self, Function};
use super::variant::Functions;

/// Whether it holds truth values, and its number.
type Tile = (bool, usize);

pub struct Printer<'a> {
    functions: &'a mut Functions,
    name: &'a str,
    expr: &'a Expr,
    is_vector: Vec<bool>,
    /// Whether a node changes from one row of a band to the next. Rows differ in their heads too.
    by_row: Vec<bool>,
    /// Where each node is, until its last use.
    homes: Vec<Option<Tile>>,
    /// Those that only the current node needs.
    spares: Vec<Tile>,
    lines: Vec<String>,
    depth: usize,
}

impl<'a> Printer<'a> {
    /// Adds a function that writes a number to its `result`, or hides the elements of that for which a mask is false.
    pub fn print(functions: &'a mut Functions, name: &'a str, expr: &'a Expr) {
        let mut by_row: Vec<bool> = Vec::new();
        for node in expr.nodes() {
            let own = matches!(node, Node::Var(Var::Score | Var::Head | Var::QIdx | Var::QPos));
            by_row.push(own || node.operands().any(|id| by_row[id]));
        }
        let homes = expr.nodes().iter().map(|node| (*node == Node::Var(Var::Score)).then_some((false, 0))).collect();
        let (is_vector, spares, lines) = (vector_nodes(expr), Vec::new(), Vec::new());
        let mut printer = Self { functions, name, expr, is_vector, by_row, homes, spares, lines, depth: 0 };
        printer.body();
        printer.functions.vector.push(Function { name: name.to_owned(), returns: "void", lines: printer.lines });
    }

    fn body(&mut self) {
        let (nodes, root) = (self.expr.nodes(), self.expr.root());
        let is_mask = self.expr.type_of(root) == Type::Bool;
        if !is_mask {
            self.functions.values = self.functions.values.max(1);
        }
        // The score's function reads the products after this one.
        let products = (self.name == "derivative_of").then_some((false, 0));
        for (id, &node) in nodes.iter().enumerate() {
            self.spares = products.into_iter().collect();
            if !self.is_vector[id] || matches!(node, Node::Var(_)) {
                continue;
            }
            if id == root && !is_mask {
                return self.compute(id, "result");
            }
            let home = self.take(self.expr.type_of(id) == Type::Bool);
            self.compute(id, &name_of(home));
            self.homes[id] = Some(home);
            let is_done = |operand: &Id| nodes[id + 1..].iter().all(|later| later.operands().all(|it| it != *operand));
            node.operands().filter(is_done).for_each(|operand| self.homes[operand] = None);
        }
        self.spares = products.into_iter().collect();
        let value = self.tile(root);
        self.line(match is_mask {
            true => format!("keep_where(result, {value}, hidden(), count);"),
            false => format!("assign(result, {value}, count);"),
        });
    }

    fn compute(&mut self, id: Id, to: &str) {
        let node = self.expr.nodes()[id];
        match node {
            Node::Load(slot, dtype, _) => self.load(id, slot, dtype, to),
            Node::Unary(op, a) => self.unary(op, a, to),
            Node::Binary(op, a, b) => self.binary(op, a, b, to),
            Node::Cast(a, ty) => {
                let from = self.tile(a);
                match (self.expr.type_of(a), ty) {
                    (Type::Bool, _) => {
                        self.step(format!("fill({to}, {}(1), count)", ty.name()));
                        self.line(format!("keep_where({to}, {from}, 0.f, count);"));
                    }
                    (_, Type::Float) => self.step(format!("Cast({to}, ints({from}), RoundMode::CAST_RINT, count)")),
                    _ => self.step(format!("Cast(ints({to}), {from}, RoundMode::CAST_TRUNC, count)")),
                }
            }
            Node::Select(condition, yes, no) => {
                let [condition, yes, no] = [condition, yes, no].map(|operand| self.tile(operand));
                if self.expr.type_of(id) != Type::Bool {
                    let mode = "SELMODE::VSEL_TENSOR_TENSOR_MODE";
                    return self.step(format!("Select({to}, {condition}, {yes}, {no}, {mode}, count)"));
                }
                let other = self.spare(true);
                self.logic("Not", &[&other, &condition]);
                self.logic("And", &[&other, &other, &no]);
                self.logic("And", &[to, &condition, &yes]);
                self.logic("Or", &[to, to, &other]);
            }
            _ => unreachable!("{node:?} has no operand"),
        }
    }

    fn unary(&mut self, op: UnaryOp, a: Id, to: &str) {
        let (ty, from) = (self.expr.type_of(a), self.tile(a));
        match (op, ty) {
            (UnaryOp::Not, _) => self.logic("Not", &[to, &from]),
            (UnaryOp::Neg, Type::Float) => self.step(format!("Muls({to}, {from}, -1.f, count)")),
            (UnaryOp::Neg | UnaryOp::Abs, Type::Int) => {
                self.step(format!("Muls(ints({to}), ints({from}), -1, count)"));
                if op == UnaryOp::Abs {
                    self.step(format!("Max(ints({to}), ints({to}), ints({from}), count)"));
                }
            }
            (UnaryOp::Floor, _) => self.step(format!("Cast({to}, {from}, RoundMode::CAST_FLOOR, count)")),
            (UnaryOp::Tanh, _) => self.helper("hyperbolic_tangent", &[to, &from], &[false, false, true]),
            _ => self.step(format!("{op:?}({to}, {from}, count)")),
        }
    }

    fn binary(&mut self, op: BinaryOp, a: Id, b: Id, to: &str) {
        let is_float = self.expr.type_of(a) == Type::Float;
        let typed = |tile: &str| if is_float { tile.to_owned() } else { format!("ints({tile})") };
        let takes_scalar =
            matches!((op, is_float), (BinaryOp::Add | BinaryOp::Mul, _) | (BinaryOp::Min | BinaryOp::Max, false));
        let uniform = [(a, b), (b, a)].into_iter().find(|&(_, other)| !self.is_vector[other] && !self.by_row[other]);
        if let Some((tile, scalar)) = uniform.filter(|_| takes_scalar) {
            let (tile, scalar) = (self.tile(tile), self.scalar(scalar, "0"));
            return self.step(format!("{op:?}s({}, {}, {scalar}, count)", typed(to), typed(&tile)));
        }
        let (a, b) = (&*self.tile(a), &*self.tile(b));
        match (op, is_float) {
            (BinaryOp::And | BinaryOp::Or, _) => self.logic(&format!("{op:?}"), &[to, a, b]),
            (BinaryOp::Min, true) => self.helper("extreme", &[to, a, b, "CMPMODE::LT"], &[true; 2]),
            (BinaryOp::Max, true) => self.helper("extreme", &[to, a, b, "CMPMODE::GT"], &[true; 2]),
            (BinaryOp::Le, false) => self.helper("at_most", &[to, a, b], &[false]),
            (BinaryOp::Lt, false) => {
                self.helper("at_most", &[to, b, a], &[false]);
                self.logic("Not", &[to, to]);
            }
            (BinaryOp::Lt | BinaryOp::Le | BinaryOp::Eq, _) => {
                let mode = format!("{op:?}").to_uppercase();
                self.step(format!("Compare({to}, {}, {}, CMPMODE::{mode}, count)", typed(a), typed(b)));
            }
            (BinaryOp::Div | BinaryOp::Rem, false) => {
                self.helper("divide", &[to, a, b], &[false; 3]);
                if op == BinaryOp::Rem {
                    self.step(format!("Mul(ints({to}), ints({to}), ints({b}), count)"));
                    self.step(format!("Sub(ints({to}), ints({a}), ints({to}), count)"));
                }
            }
            _ => self.step(format!("{op:?}({}, {}, {}, count)", typed(to), typed(a), typed(b))),
        }
    }

    /// The scalar unit finds where each row starts. From there a row is one copy if it can be, and else is gathered.
    fn load(&mut self, id: Id, slot: usize, dtype: DType, to: &str) {
        self.functions.helpers.insert("lookup");
        let (tensor, element) = (format!("args.slot[{slot}]"), expr::element(dtype));
        let axes = self.expr.nodes()[id].operands().enumerate();
        let (gathered, known): (Vec<_>, Vec<_>) = axes.partition(|&(_, index)| self.is_vector[index]);
        let numbers = if dtype == DType::Bool { self.spare(false) } else { to.to_owned() };
        let (rows, spare) = (if self.by_row[id] { "band.rows" } else { "1" }, self.spare(false));
        let along =
            |(axis, index)| format!(" + along({tensor}, {axis}, {}) * sizeof({element})", self.scalar(index, "row"));
        let start: String = known.into_iter().map(along).collect();
        self.line(format!("u64 starts{id}[BAND];"));
        self.line(format!("for (i32 row = 0; row < {rows}; row++) starts{id}[row] = {tensor}.bits{start};"));
        match gathered[..] {
            [(axis, index)] if self.expr.nodes()[index] == Node::Var(Var::KvPos) => {
                self.line(format!("if (is_dense({tensor}, {axis}, band)) {{"));
                self.line(format!("  copy_elements<{element}>(mail, band, {numbers}, starts{id}, {rows}, {spare});"));
                self.line("} else {".to_owned());
            }
            _ => self.line("{".to_owned()),
        }
        self.depth += 1;
        let offsets = self.spare(false);
        self.step(format!("fill({offsets}, ORIGIN, count)"));
        self.line("i32 span = 1;".to_owned());
        for (axis, index) in gathered {
            let (kept, index) = (self.spares.len(), self.tile(index));
            self.line(format!("span += add_axis({offsets}, {tensor}, {axis}, {index}, {spare}, count);"));
            self.spares.truncate(kept);
        }
        let [window, nearest, inside] = [false, false, true].map(|is_truth| self.spare(is_truth));
        let gatherer = format!("Gatherer<{element}>{{{window}, {spare}, {nearest}, {inside}, span}}");
        self.line(format!("{gatherer}.gather(mail, band, {numbers}, starts{id}, {rows}, {offsets});"));
        self.depth -= 1;
        self.line("}".to_owned());
        if dtype == DType::Bool {
            self.step(format!("Compares({to}, {numbers}, 0.f, CMPMODE::GT, count)"));
        }
    }

    /// A tile that holds a node's value.
    fn tile(&mut self, id: Id) -> String {
        if let Some(home) = self.homes[id] {
            return name_of(home);
        }
        let tile = self.spare(false);
        if self.is_vector[id] {
            self.line(format!("repeat_row({tile}, positions(), band.rows, band.width);"));
        } else if self.by_row[id] {
            let fill = format!("fill({tile}[row * band.width], {}, band.width)", self.scalar(id, "row"));
            self.step(format!("for (i32 row = 0; row < band.rows; row++) {fill}"));
        } else {
            let value = self.scalar(id, "0");
            self.step(format!("fill({tile}, {value}, count)"));
        }
        if self.expr.type_of(id) != Type::Bool {
            return tile;
        }
        let bits = self.spare(true);
        self.step(format!("Compares({bits}, {tile}, 0.f, CMPMODE::GT, count)"));
        bits
    }

    /// A node's value in one row, from the scalar unit.
    fn scalar(&mut self, id: Id, row: &str) -> String {
        match self.expr.nodes()[id] {
            Node::Var(var) => format!("band.place({row}).{}", var.name()),
            node if node.operands().next().is_none() => expr::value(self.expr, node),
            _ => {
                let name = format!("{}_v{id}", self.name);
                if !self.functions.has(&name) {
                    self.functions.scalar.push(expr::scalar(name.clone(), self.expr, id));
                }
                format!("{name}(args, band.place({row}))")
            }
        }
    }

    fn take(&mut self, is_truth: bool) -> Tile {
        let is_free = |tile: &Tile| !self.spares.contains(tile) && !self.homes.contains(&Some(*tile));
        let tile = (0..).map(|number| (is_truth, number)).find(is_free).expect("the numbers don't end");
        let count = if is_truth { &mut self.functions.truths } else { &mut self.functions.values };
        *count = (*count).max(tile.1 + 1);
        self.spares.push(tile);
        tile
    }

    fn spare(&mut self, is_truth: bool) -> String {
        name_of(self.take(is_truth))
    }

    /// `spares` says for each further tile that it needs whether that holds truth values.
    fn helper(&mut self, name: &'static str, arguments: &[&str], spares: &[bool]) {
        self.functions.helpers.insert(name);
        let spares: Vec<String> = spares.iter().map(|&is_truth| self.spare(is_truth)).collect();
        self.line(format!("{name}({}, {}, count);", arguments.join(", "), spares.join(", ")));
    }

    fn logic(&mut self, operation: &str, tiles: &[&str]) {
        let tiles: String = tiles.iter().map(|tile| format!("words({tile}), ")).collect();
        self.step(format!("{operation}({tiles}count / 16)"));
    }

    fn step(&mut self, instruction: String) {
        self.line(format!("VEC({instruction});"));
    }

    fn line(&mut self, text: String) {
        self.lines.push("  ".repeat(self.depth) + &text);
    }
}

fn name_of((is_truth, number): Tile) -> String {
    format!("{}({number})", if is_truth { "truth" } else { "value" })
}
