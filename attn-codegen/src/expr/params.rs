//! The names and types of a variant's own scalars and tensors.

use attn_spec::ir::{Node, Type, Var};
use attn_spec::limits::{MAX_CUSTOM_PARAMS, MAX_RANK};
use attn_spec::{Builtin, Custom, DType, Param, ParamKind};
use syn::{Expr, Stmt};

use super::lower::binding;

const MAX_NAME_LEN: usize = 64;

/// Refuses what can't be a name in generated code.
pub fn check_identifier(name: &str) -> Result<(), String> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|next| next.is_ascii_alphanumeric() || next == '_');
    if !is_plain || name.len() > MAX_NAME_LEN {
        let rule = format!("start with an ASCII letter, and use at most {MAX_NAME_LEN} letters, digits and `_`");
        return Err(format!("`{:.80}` can't be a name: {rule}", name.escape_debug().to_string()));
    }
    // `gen` is reserved since edition 2024, and syn serves all editions.
    if name == "gen" || syn::parse_str::<syn::Ident>(name).is_err() {
        return Err(format!("`{name}` is a Rust keyword; choose another name"));
    }
    Ok(())
}

/// Refuses a parameter that can't follow the `earlier` ones.
pub fn check_param(param: &Param, earlier: &[Param]) -> Result<(), String> {
    let name = param.name.as_str();
    check_identifier(name)?;
    let fault = match param.kind {
        _ if is_variable(name) || Builtin::RESERVED.map(Builtin::name).contains(&name) => {
            "has a built-in name; choose another".to_owned()
        }
        _ if earlier.iter().any(|other| other.name == name) => "is declared twice".to_owned(),
        _ if earlier.len() >= MAX_CUSTOM_PARAMS => format!("is past the limit of {MAX_CUSTOM_PARAMS} parameters"),
        ParamKind::Scalar(Type::Wide) => "is an i64; use f32, i32 or bool".to_owned(),
        ParamKind::Tensor { dtype, .. } if Type::of(dtype).is_none() => {
            format!("holds {dtype}; use f32, f16, bf16, i32 or bool")
        }
        ParamKind::Tensor { rank, .. } if !(1..=MAX_RANK).contains(&rank) => {
            format!("has {rank} axes, but a tensor has 1 to {MAX_RANK}")
        }
        _ => return Ok(()),
    };
    Err(format!("parameter `{name}` {fault}"))
}

/// Reads `f32`, or a tensor type with a pair of brackets an axis, such as `[[i32]]`.
pub fn parse_kind(text: &str) -> Result<ParamKind, String> {
    let text: String = text.split_whitespace().collect();
    let element = text.trim_start_matches('[').trim_end_matches(']');
    let rank = text.len() - text.trim_start_matches('[').len();
    if text.len() != element.len() + 2 * rank || !element.chars().all(char::is_alphanumeric) {
        return Err("a parameter's type is like `f32`, or has a pair of brackets an axis, like `[[i32]]`".to_owned());
    }
    match element.parse::<DType>().map_err(|error| error.to_string())? {
        dtype if rank > 0 => Ok(ParamKind::Tensor { dtype, rank }),
        DType::F32 => Ok(ParamKind::Scalar(Type::Float)),
        DType::I32 => Ok(ParamKind::Scalar(Type::Int)),
        DType::Bool => Ok(ParamKind::Scalar(Type::Bool)),
        dtype => Err(format!("a scalar can't be {dtype}; use f32, i32 or bool")),
    }
}

/// The position of each parameter that changes nothing, with the message for it.
pub fn unused(custom: &Custom) -> Vec<(usize, String)> {
    let is_read = |slot: usize| {
        let mut nodes = custom.score.iter().chain(&custom.mask).flat_map(|expr| expr.nodes());
        nodes.any(|node| matches!(*node, Node::Scalar(read, _) | Node::Load(read, ..) if read == slot))
    };
    let message = |name: &str| format!("parameter `{name}` is read by neither `score` nor `mask`; use it or remove it");
    let params = custom.params.iter().enumerate();
    params.filter(|(slot, _)| !is_read(*slot)).map(|(slot, param)| (slot, message(&param.name))).collect()
}

/// The names that neither a `let` nor the kernel gives.
pub fn free_names(statements: &[Stmt]) -> Vec<String> {
    let mut search = Search::default();
    search.block(statements);
    search.free
}

fn is_variable(name: &str) -> bool {
    Var::NAMEABLE.map(Var::name).contains(&name)
}

#[derive(Default)]
struct Search {
    bound: Vec<String>,
    free: Vec<String>,
}

impl Search {
    fn block(&mut self, statements: &[Stmt]) {
        let outer = self.bound.len();
        for statement in statements {
            match statement {
                Stmt::Local(local) => {
                    local.init.iter().for_each(|init| self.expr(&init.expr));
                    self.bound.extend(binding(&local.pat).map(|(name, _)| name));
                }
                Stmt::Expr(expr, _) => self.expr(expr),
                _ => {}
            }
        }
        self.bound.truncate(outer);
    }

    fn expr(&mut self, expr: &Expr) {
        match expr {
            Expr::Path(path) => {
                let name = path.path.get_ident().map(ToString::to_string);
                let new = name.filter(|name| !is_variable(name) && !self.bound.contains(name));
                self.free.extend(new.filter(|name| !self.free.contains(name)));
            }
            Expr::Binary(binary) => [&binary.left, &binary.right].into_iter().for_each(|side| self.expr(side)),
            Expr::Index(index) => [&index.expr, &index.index].into_iter().for_each(|part| self.expr(part)),
            Expr::MethodCall(call) => [&*call.receiver].into_iter().chain(&call.args).for_each(|arg| self.expr(arg)),
            Expr::Unary(syn::ExprUnary { expr, .. })
            | Expr::Cast(syn::ExprCast { expr, .. })
            | Expr::Paren(syn::ExprParen { expr, .. }) => self.expr(expr),
            Expr::Block(block) => self.block(&block.block.stmts),
            Expr::If(branch) => {
                self.expr(&branch.cond);
                self.block(&branch.then_branch.stmts);
                branch.else_branch.iter().for_each(|(_, otherwise)| self.expr(otherwise));
            }
            _ => {}
        }
    }
}
