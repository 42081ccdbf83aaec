//! A variant lowered to one score and one mask. Back ends see only this, so built-in and custom variants are alike.

use crate::ir::{BinaryOp, Builder, Expr, Id, Node, Type, UnaryOp, Var};
use crate::{DType, Features, Param, ParamKind, Variant};

/// A parameter that a built-in feature reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is the option or input of the same name")]
pub enum Builtin {
    WindowLeft,
    WindowRight,
    Softcap,
    AlibiSlopes,
    KeyPadding,
    Mask,
    TreeMask,
}

impl Builtin {
    /// Those whose names no custom parameter can take. `tree_mask` is taken only in a spec that has one.
    pub const RESERVED: [Self; 6] =
        [Self::WindowLeft, Self::WindowRight, Self::Softcap, Self::AlibiSlopes, Self::KeyPadding, Self::Mask];

    /// The name of the option or input.
    pub const fn name(self) -> &'static str {
        match self {
            Self::WindowLeft => "window_left",
            Self::WindowRight => "window_right",
            Self::Softcap => "softcap",
            Self::AlibiSlopes => "alibi_slopes",
            Self::KeyPadding => "key_padding",
            Self::Mask => "mask",
            Self::TreeMask => "tree_mask",
        }
    }
}

/// One parameter of a program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    /// Its name and shape.
    pub param: Param,
    /// Where its value comes from, unless it is a custom parameter.
    pub builtin: Option<Builtin>,
}

/// The expressions that a kernel evaluates.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    /// In the order of a kernel's [`Arg`](crate::Arg)s, custom ones first.
    pub slots: Vec<Slot>,
    /// The final score from the scaled dot product, unless that is unchanged.
    pub score: Option<Expr>,
    /// How fast `score` grows with the scaled dot product, unless that is 1. For a hidden key it may be anything, NaN
    /// included. By an additive mask the score grows at 1.
    pub derivative: Option<Expr>,
    /// Whether a key is visible, unless all are.
    pub mask: Option<Expr>,
    /// Whether the denominator has a sink.
    pub sinks: bool,
    /// Whether weights are [dropped](crate::dropout).
    pub dropout: bool,
}

impl Variant {
    /// Composes the built-in features and the custom part.
    pub fn program(&self) -> Program {
        let custom = self.custom.as_deref();
        let slots = custom.iter().flat_map(|c| &c.params).map(|param| Slot { param: param.clone(), builtin: None });
        let mut lowering = Lowering { ir: Builder::default(), slots: slots.collect(), features: self.features };
        let mask = lowering.mask(custom.and_then(|c| c.mask.as_ref()));
        let unbiased = lowering.unbiased_score(custom.and_then(|c| c.score.as_ref()));
        let derivative = lowering.changed(unbiased).and_then(|score| score.derivative());
        let score = lowering.add_bias(unbiased);
        let (score, Features { sinks, dropout, .. }) = (lowering.changed(score), self.features);
        Program { slots: lowering.slots, score, derivative, mask, sinks, dropout }
    }
}

struct Lowering {
    ir: Builder,
    slots: Vec<Slot>,
    features: Features,
}

impl Lowering {
    fn mask(&mut self, custom: Option<&Expr>) -> Option<Expr> {
        let (q_pos, kv_pos) = (self.ir.var(Var::QPos), self.ir.var(Var::KvPos));
        let mut rules = Vec::new();
        if self.features.causal {
            rules.push(self.ir.binary(BinaryOp::Le, kv_pos, q_pos));
        }
        let windows = [
            (self.features.window_left, Builtin::WindowLeft, q_pos, kv_pos),
            (self.features.window_right, Builtin::WindowRight, kv_pos, q_pos),
        ];
        for (_, builtin, later, earlier) in windows.into_iter().filter(|window| window.0) {
            let (distance, reach) = (self.ir.binary(BinaryOp::Sub, later, earlier), self.scalar(builtin, Type::Int));
            rules.push(self.ir.binary(BinaryOp::Le, distance, reach));
        }
        let padding =
            self.features.key_padding.then(|| self.load(Builtin::KeyPadding, DType::Bool, &[Var::Batch, Var::KvPos]));
        let dense = (self.features.mask == Some(DType::Bool)).then(|| self.dense_mask(DType::Bool));
        for flag in padding.into_iter().chain(dense) {
            rules.push(if self.features.true_hides { self.ir.unary(UnaryOp::Not, flag) } else { flag });
        }
        rules.extend(self.features.tree_mask.then(|| self.tree_mask()));
        rules.extend(custom.map(|mask| self.ir.import(mask, None)));
        self.ir.all(rules).map(|visible| self.ir.finish(visible))
    }

    fn tree_mask(&mut self) -> Id {
        let [batch, q_idx, kv_pos, q_len, kv_len] =
            [Var::Batch, Var::QIdx, Var::KvPos, Var::QLen, Var::KvLen].map(|var| self.ir.var(var));
        let prefix = self.ir.binary(BinaryOp::Sub, kv_len, q_len);
        let (in_prefix, draft) =
            (self.ir.binary(BinaryOp::Lt, kv_pos, prefix), self.ir.binary(BinaryOp::Sub, kv_pos, prefix));
        let slot = self.declare(Builtin::TreeMask, ParamKind::Tensor { dtype: DType::Bool, rank: 3 });
        let is_ancestor = self.ir.load(slot, DType::Bool, &[batch, q_idx, draft]);
        self.ir.binary(BinaryOp::Or, in_prefix, is_ancestor)
    }

    fn changed(&mut self, score: Id) -> Option<Expr> {
        (score != self.ir.var(Var::Score)).then(|| self.ir.finish(score))
    }

    fn unbiased_score(&mut self, custom: Option<&Expr>) -> Id {
        let mut score = self.ir.var(Var::Score);
        if self.features.softcap {
            // The reciprocal is the same for a whole call, so that no element pays for a division.
            let (cap, one) = (self.scalar(Builtin::Softcap, Type::Float), self.ir.float(1.0));
            let reciprocal = self.ir.binary(BinaryOp::Div, one, cap);
            let ratio = self.ir.binary(BinaryOp::Mul, score, reciprocal);
            let squashed = self.ir.unary(UnaryOp::Tanh, ratio);
            score = self.ir.binary(BinaryOp::Mul, cap, squashed);
        }
        if self.features.alibi {
            let slope = self.load(Builtin::AlibiSlopes, DType::F32, &[Var::Head]);
            let (q_pos, kv_pos) = (self.ir.var(Var::QPos), self.ir.var(Var::KvPos));
            let offset = self.ir.binary(BinaryOp::Sub, q_pos, kv_pos);
            let offset = self.ir.cast(offset, Type::Float);
            let distance = self.ir.unary(UnaryOp::Abs, offset);
            let penalty = self.ir.binary(BinaryOp::Mul, slope, distance);
            score = self.ir.binary(BinaryOp::Sub, score, penalty);
        }
        custom.map_or(score, |custom| self.ir.import(custom, Some(score)))
    }

    fn add_bias(&mut self, score: Id) -> Id {
        let Some(dtype) = self.features.mask.filter(|dtype| dtype.is_float()) else { return score };
        let bias = self.dense_mask(dtype);
        // `-inf` hides a key even if its score is NaN or `inf`, which a sum would not.
        let (sum, lowest) = (self.ir.binary(BinaryOp::Add, score, bias), self.ir.float(f32::NEG_INFINITY));
        let hidden = self.ir.binary(BinaryOp::Eq, bias, lowest);
        self.ir.select(hidden, lowest, sum)
    }

    fn dense_mask(&mut self, dtype: DType) -> Id {
        self.load(Builtin::Mask, dtype, &[Var::Batch, Var::Head, Var::QIdx, Var::KvPos])
    }

    fn scalar(&mut self, builtin: Builtin, ty: Type) -> Id {
        let slot = self.declare(builtin, ParamKind::Scalar(ty));
        self.ir.push(Node::Scalar(slot, ty))
    }

    fn load(&mut self, builtin: Builtin, dtype: DType, axes: &[Var]) -> Id {
        let slot = self.declare(builtin, ParamKind::Tensor { dtype, rank: axes.len() });
        let index: Vec<Id> = axes.iter().map(|&axis| self.ir.var(axis)).collect();
        self.ir.load(slot, dtype, &index)
    }

    fn declare(&mut self, builtin: Builtin, kind: ParamKind) -> usize {
        self.slots.push(Slot { param: Param { name: builtin.name().to_owned(), kind }, builtin: Some(builtin) });
        self.slots.len() - 1
    }
}
