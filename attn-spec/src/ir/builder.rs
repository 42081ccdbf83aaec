use std::collections::HashMap;

use super::{BinaryOp, Expr, Id, Node, Type, UnaryOp, Var};
use crate::DType;

/// An operation on operands of the wrong types. The message says what it needs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TypeError(String);

/// Builds expressions, checking types and sharing equal nodes.
///
/// [`try_push`](Self::try_push) is for a user's text. The other methods panic on a type error.
#[derive(Debug, Default)]
pub struct Builder {
    nodes: Vec<Node>,
    types: Vec<Type>,
    known: HashMap<Node, Id>,
}

impl Builder {
    /// Adds a node, or finds its twin.
    pub fn try_push(&mut self, node: Node) -> Result<Id, TypeError> {
        if let Some(&id) = self.known.get(&node) {
            return Ok(id);
        }
        self.types.push(self.check(node).map_err(TypeError)?);
        self.nodes.push(node);
        self.known.insert(node, self.nodes.len() - 1);
        Ok(self.nodes.len() - 1)
    }

    /// Adds a node that is known to be well typed.
    pub fn push(&mut self, node: Node) -> Id {
        self.try_push(node).unwrap_or_else(|error| panic!("ill-typed {node:?}: {error}"))
    }

    /// Distinct nodes so far.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The type of a node.
    pub fn type_of(&self, id: Id) -> Type {
        self.types[id]
    }

    /// A coordinate or the score.
    pub fn var(&mut self, var: Var) -> Id {
        self.push(Node::Var(var))
    }

    /// A constant.
    pub fn int(&mut self, value: i32) -> Id {
        self.push(Node::Int(value))
    }

    /// A constant.
    pub fn float(&mut self, value: f32) -> Id {
        self.push(Node::Float(value.to_bits()))
    }

    /// An element of the tensor parameter at position `slot`.
    pub fn load(&mut self, slot: usize, dtype: DType, index: &[Id]) -> Id {
        self.push(Node::Load(slot, dtype, std::array::from_fn(|axis| index.get(axis).copied())))
    }

    /// An operation on one value.
    pub fn unary(&mut self, op: UnaryOp, a: Id) -> Id {
        self.push(Node::Unary(op, a))
    }

    /// An operation on two values.
    pub fn binary(&mut self, op: BinaryOp, a: Id, b: Id) -> Id {
        self.push(Node::Binary(op, a, b))
    }

    /// `a as to`.
    pub fn cast(&mut self, a: Id, to: Type) -> Id {
        if self.types[a] == to { a } else { self.push(Node::Cast(a, to)) }
    }

    /// `if condition { yes } else { no }`.
    pub fn select(&mut self, condition: Id, yes: Id, no: Id) -> Id {
        self.push(Node::Select(condition, yes, no))
    }

    /// The conjunction of `rules`, unless there are none.
    pub fn all(&mut self, rules: impl IntoIterator<Item = Id>) -> Option<Id> {
        rules.into_iter().reduce(|a, b| self.binary(BinaryOp::And, a, b))
    }

    /// Copies `expr` in, with `score`, if given, in place of its score.
    pub fn import(&mut self, expr: &Expr, score: Option<Id>) -> Id {
        self.import_nodes(expr.nodes(), score)
    }

    pub(super) fn import_nodes(&mut self, nodes: &[Node], score: Option<Id>) -> Id {
        let mut ids: Vec<Id> = Vec::with_capacity(nodes.len());
        for node in nodes {
            let replaced = score.filter(|_| *node == Node::Var(Var::Score));
            ids.push(replaced.unwrap_or_else(|| self.push(node.map_operands(|id| ids[id]))));
        }
        ids[nodes.len() - 1]
    }

    /// The expression for `root`, without the nodes that it doesn't need.
    ///
    /// Nodes are ordered by a walk from the root, so the order in which they were added makes no difference.
    pub fn finish(&self, root: Id) -> Expr {
        let mut expr = Expr { nodes: Vec::new(), types: Vec::new() };
        let mut placed: HashMap<Id, Id> = HashMap::new();
        let mut path = vec![root];
        while let Some(&id) = path.last() {
            if let Some(operand) = self.nodes[id].operands().find(|operand| !placed.contains_key(operand)) {
                path.push(operand);
                continue;
            }
            expr.nodes.push(self.nodes[id].map_operands(|operand| placed[&operand]));
            expr.types.push(self.types[id]);
            placed.insert(id, expr.nodes.len() - 1);
            path.pop();
        }
        expr
    }

    fn check(&self, node: Node) -> Result<Type, String> {
        const NUMBER: &[Type] = &[Type::Int, Type::Wide, Type::Float];
        let need = |id: Id, allowed: &[Type], what: &str| match self.types[id] {
            ty if allowed.contains(&ty) => Ok(ty),
            ty => Err(format!("expected {what}, found `{}`", ty.name())),
        };
        let same = |a: Id, b: Id| match (self.types[a], self.types[b]) {
            (a, b) if a == b => Ok(a),
            (a, b) => Err(format!("`{}` and `{}` don't mix; convert one with `as`", a.name(), b.name())),
        };
        match node {
            Node::Bool(_) => Ok(Type::Bool),
            Node::Float(_) | Node::Var(Var::Score) => Ok(Type::Float),
            Node::Int(_) | Node::Var(_) => Ok(Type::Int),
            Node::Scalar(_, ty) => Ok(ty),
            Node::Load(_, dtype, _) => {
                node.operands().try_for_each(|index| need(index, &[Type::Int], "an `i32` index").map(drop))?;
                Type::of(dtype).ok_or_else(|| format!("expressions can't read a tensor of {dtype}"))
            }
            Node::Unary(UnaryOp::Not, a) => need(a, &[Type::Bool], "`bool`"),
            Node::Unary(UnaryOp::Neg | UnaryOp::Abs, a) => need(a, NUMBER, "a number"),
            Node::Unary(_, a) => need(a, &[Type::Float], "`f32`"),
            Node::Binary(BinaryOp::And | BinaryOp::Or, a, b) => {
                need(a, &[Type::Bool], "`bool`").and(need(b, &[Type::Bool], "`bool`"))
            }
            Node::Binary(BinaryOp::Rem, a, b) => need(a, &[Type::Int], "`i32`").and(same(a, b)),
            Node::Binary(BinaryOp::Lt | BinaryOp::Le | BinaryOp::Eq, a, b) => {
                need(a, NUMBER, "a number").and(same(a, b)).map(|_| Type::Bool)
            }
            Node::Binary(_, a, b) => need(a, NUMBER, "a number").and(same(a, b)),
            Node::Cast(_, Type::Bool) => Err("can't cast to `bool`; compare with zero".to_owned()),
            Node::Cast(_, to) => Ok(to),
            Node::Select(condition, yes, no) => need(condition, &[Type::Bool], "a `bool` condition").and(same(yes, no)),
        }
    }
}
