//! The typed expression IR for scores and masks.
//!
//! An [`Expr`] is a list of nodes in which operands come first and no node repeats, so a back end prints it as one
//! assignment a node. Every operation is total, which lets back ends evaluate both arms of a selection: integers
//! wrap, `x / 0` is 0, `x % 0` is `x`, float-to-integer casts saturate, and tensor indices are clamped.

mod access;
mod builder;
mod derivative;
mod eval;
mod interval;

pub use builder::{Builder, TypeError};
pub use eval::{Environment, Value};
pub use interval::TileRule;

use crate::DType;
use crate::limits::MAX_RANK;

/// A node's position in its list.
pub type Id = usize;

/// The type of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// `bool`.
    Bool,
    /// `i32`.
    Int,
    /// `i64`. Only a [`TileRule`] has it, to see overflow.
    Wide,
    /// `f32`.
    Float,
}

impl Type {
    /// The type that an element has once loaded, if expressions can load it.
    pub const fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::Bool => Some(Self::Bool),
            DType::I32 => Some(Self::Int),
            DType::F32 | DType::F16 | DType::Bf16 => Some(Self::Float),
            DType::E4M3 | DType::E5M2 | DType::U8 | DType::I64 => None,
        }
    }

    /// Its name in Rust.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::Int => "i32",
            Self::Wide => "i64",
            Self::Float => "f32",
        }
    }
}

/// What a kernel knows about an element of the score matrix. All but the score are `i32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Var {
    /// The scaled dot product.
    Score,
    /// The sequence's index.
    Batch,
    /// The query head.
    Head,
    /// The query's index in its sequence, from 0.
    QIdx,
    /// The query's position among the keys, by the call's [`Align`](crate::Align).
    QPos,
    /// The key's index in its sequence, from 0.
    KvPos,
    /// Queries in this sequence.
    QLen,
    /// Keys in use in this sequence.
    KvLen,
    /// In a [`TileRule`], the tile's last `QIdx`; `QIdx` is then its first.
    LastQIdx,
    /// As `LastQIdx`, for `QPos`.
    LastQPos,
    /// As `LastQIdx`, for `KvPos`.
    LastKvPos,
}

impl Var {
    /// The ones that a user's expression can name.
    pub const NAMEABLE: [Self; 8] =
        [Self::Score, Self::Batch, Self::Head, Self::QIdx, Self::QPos, Self::KvPos, Self::QLen, Self::KvLen];

    /// Its name in expressions and in generated code.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Score => "score",
            Self::Batch => "batch",
            Self::Head => "head",
            Self::QIdx => "q_idx",
            Self::QPos => "q_pos",
            Self::KvPos => "kv_pos",
            Self::QLen => "q_len",
            Self::KvLen => "kv_len",
            Self::LastQIdx => "last_q_idx",
            Self::LastQPos => "last_q_pos",
            Self::LastKvPos => "last_kv_pos",
        }
    }
}

/// `Not` takes a bool, `Neg` and `Abs` a number, and the others a float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is Rust's operation of the same name")]
pub enum UnaryOp {
    Not,
    Neg,
    Abs,
    Exp,
    Ln,
    Sqrt,
    Tanh,
    Floor,
}

/// Both operands have one type: bool for `And` and `Or`, an integer for `Rem`, and a number for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is Rust's operation of the same name")]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
    Lt,
    Le,
    Eq,
    And,
    Or,
}

/// One operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// A constant.
    Bool(bool),
    /// A constant.
    Int(i32),
    /// A constant, as the bits of an `f32`.
    Float(u32),
    /// A coordinate or the score.
    Var(Var),
    /// The scalar parameter at this position.
    Scalar(usize, Type),
    /// An element of the tensor parameter at this position, with one `i32` index an axis.
    Load(usize, DType, [Option<Id>; MAX_RANK]),
    /// An operation on one value.
    Unary(UnaryOp, Id),
    /// An operation on two values.
    Binary(BinaryOp, Id, Id),
    /// Rust's `as`, to a number.
    Cast(Id, Type),
    /// `if` the first, the second, `else` the third.
    Select(Id, Id, Id),
}

impl Node {
    /// The nodes that it reads.
    pub fn operands(self) -> impl Iterator<Item = Id> {
        let ids = match self {
            Self::Load(_, _, index) => index,
            Self::Unary(_, a) | Self::Cast(a, _) => [Some(a), None, None, None],
            Self::Binary(_, a, b) => [Some(a), Some(b), None, None],
            Self::Select(a, b, c) => [Some(a), Some(b), Some(c), None],
            Self::Bool(_) | Self::Int(_) | Self::Float(_) | Self::Var(_) | Self::Scalar(..) => [None; MAX_RANK],
        };
        ids.into_iter().flatten()
    }

    fn map_operands(self, mut new: impl FnMut(Id) -> Id) -> Self {
        match self {
            Self::Load(slot, dtype, index) => Self::Load(slot, dtype, index.map(|axis| axis.map(&mut new))),
            Self::Unary(op, a) => Self::Unary(op, new(a)),
            Self::Cast(a, to) => Self::Cast(new(a), to),
            Self::Binary(op, a, b) => Self::Binary(op, new(a), new(b)),
            Self::Select(a, b, c) => Self::Select(new(a), new(b), new(c)),
            Self::Bool(_) | Self::Int(_) | Self::Float(_) | Self::Var(_) | Self::Scalar(..) => self,
        }
    }
}

/// The axes of a tile of scores along which a value changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Varies {
    /// From one query to the next.
    pub query: bool,
    /// From one key to the next.
    pub key: bool,
}

/// A well-typed expression in canonical order. Its value is its last node's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expr {
    nodes: Vec<Node>,
    types: Vec<Type>,
}

impl Expr {
    /// Rebuilds an expression from its [`nodes`](Self::nodes), as generated code does.
    ///
    /// # Panics
    /// If they are not those of an expression.
    pub fn from_nodes(nodes: &[Node]) -> Self {
        let mut ir = Builder::default();
        let root = ir.import_nodes(nodes, None);
        ir.finish(root)
    }

    /// Operands come before their users.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node that gives the value.
    pub fn root(&self) -> Id {
        self.nodes.len() - 1
    }

    /// The type of a node.
    pub fn type_of(&self, id: Id) -> Type {
        self.types[id]
    }

    /// Whether it reads `var`.
    pub fn reads(&self, var: Var) -> bool {
        self.nodes.contains(&Node::Var(var))
    }

    /// For each node, how it changes across a tile, so that a back end can hoist it out of a loop.
    pub fn variation(&self) -> Vec<Varies> {
        let mut all: Vec<Varies> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let own = Varies {
                query: matches!(node, Node::Var(Var::Score | Var::QIdx | Var::QPos)),
                key: matches!(node, Node::Var(Var::Score | Var::KvPos)),
            };
            let join = |a: Varies, id: Id| Varies { query: a.query | all[id].query, key: a.key | all[id].key };
            all.push(node.operands().fold(own, join));
        }
        all
    }

    /// Each tensor axis whose index is just a coordinate, as `(parameter, axis, coordinate)`.
    pub fn coordinate_axes(&self) -> Vec<(usize, usize, Var)> {
        let mut found = Vec::new();
        for node in &self.nodes {
            let Node::Load(slot, ..) = *node else { continue };
            for (axis, id) in node.operands().enumerate() {
                if let Node::Var(var) = self.nodes[id] {
                    found.push((slot, axis, var));
                }
            }
        }
        found
    }
}
