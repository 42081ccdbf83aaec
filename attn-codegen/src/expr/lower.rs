//! From a syntax tree to the IR, with every error on the token that causes it.

use std::collections::HashMap;
use std::fmt::Display;

use attn_spec::ir::{self, BinaryOp, Builder, Id, Node, Type, UnaryOp, Var};
use attn_spec::limits::MAX_NODES;
use attn_spec::{Param, ParamKind, did_you_mean};
use proc_macro2::Span;
use quote::ToTokens;
use syn::spanned::Spanned;
use syn::{BinOp, Error, Expr, Lit, Pat, Result, Stmt, UnOp};

use super::Role;

const CONSTANTS: [(&str, Node); 7] = [
    ("f32::NEG_INFINITY", Node::Float(f32::NEG_INFINITY.to_bits())),
    ("f32::INFINITY", Node::Float(f32::INFINITY.to_bits())),
    ("f32::MIN", Node::Float(f32::MIN.to_bits())),
    ("f32::MAX", Node::Float(f32::MAX.to_bits())),
    ("f32::EPSILON", Node::Float(f32::EPSILON.to_bits())),
    ("i32::MIN", Node::Int(i32::MIN)),
    ("i32::MAX", Node::Int(i32::MAX)),
];

pub fn lower(role: Role, statements: &[Stmt], params: &[Param]) -> Result<ir::Expr> {
    let mut lowering = Lowering { role, params, ir: Builder::default(), locals: Vec::new(), integers: HashMap::new() };
    let root = lowering.block(statements, Span::call_site())?;
    let (found, needed) = (lowering.ir.type_of(root), role.result());
    if found != needed {
        let message = format!("a {} must be `{}`, but this is `{}`", role.name(), needed.name(), found.name());
        return refuse(&statements.last(), message);
    }
    Ok(lowering.ir.finish(root))
}

pub fn refuse<T>(tokens: &impl ToTokens, message: impl Display) -> Result<T> {
    Err(Error::new_spanned(tokens, message))
}

/// The name that a `let` binds, and its type if it states one.
pub fn binding(pattern: &Pat) -> Result<(String, Option<Type>)> {
    match pattern {
        Pat::Ident(name) if name.by_ref.is_none() && name.mutability.is_none() && name.subpat.is_none() => {
            Ok((name.ident.to_string(), None))
        }
        Pat::Type(typed) => Ok((binding(&typed.pat)?.0, Some(named_type(&typed.ty)?))),
        _ => refuse(pattern, "`let` takes one plain name, as in `let distance = q_pos - kv_pos;`"),
    }
}

fn named_type(written: &syn::Type) -> Result<Type> {
    let name = written.to_token_stream().to_string();
    let known = [Type::Float, Type::Int, Type::Bool].into_iter().find(|known| known.name() == name);
    known.map_or_else(|| refuse(written, "the types are `f32`, `i32` and `bool`; an index is an `i32`"), Ok)
}

pub struct Lowering<'a> {
    role: Role,
    params: &'a [Param],
    ir: Builder,
    /// The innermost last.
    locals: Vec<(String, Id)>,
    /// The values of the integer constants.
    integers: HashMap<Id, i32>,
}

impl Lowering<'_> {
    pub fn push(&mut self, node: Node, span: Span) -> Result<Id> {
        let id = self.ir.try_push(node).map_err(|error| Error::new(span, error))?;
        if let Node::Int(value) = node {
            self.integers.insert(id, value);
        }
        if self.ir.node_count() > MAX_NODES {
            return Err(Error::new(span, format!("the expression has more than {MAX_NODES} distinct operations")));
        }
        Ok(id)
    }

    pub fn binary(&mut self, op: BinaryOp, a: Id, b: Id, span: Span) -> Result<Id> {
        let (a, b) = (self.adapt(a, self.ir.type_of(b)), self.adapt(b, self.ir.type_of(a)));
        self.push(Node::Binary(op, a, b), span)
    }

    /// The value of an integer constant.
    pub fn integer(&self, id: Id) -> Option<i32> {
        self.integers.get(&id).copied()
    }

    /// Lets an integer constant stand for a float, as in `score * 2`.
    fn adapt(&mut self, id: Id, wanted: Type) -> Id {
        self.integer(id).filter(|_| wanted == Type::Float).map_or(id, |value| self.ir.float(value as f32))
    }

    pub fn expr(&mut self, expr: &Expr) -> Result<Id> {
        match expr {
            Expr::Lit(literal) => self.literal(&literal.lit, false),
            Expr::Path(path) if path.qself.is_none() => self.path(&path.path),
            Expr::Paren(syn::ExprParen { expr, .. }) | Expr::Group(syn::ExprGroup { expr, .. }) => self.expr(expr),
            Expr::Block(block) => self.block(&block.block.stmts, block.block.brace_token.span.join()),
            Expr::Unary(unary) => self.unary(unary),
            Expr::Binary(binary) => self.operator(binary),
            Expr::Cast(cast) => self.cast(cast),
            Expr::If(branch) => self.branch(branch),
            Expr::Index(index) => self.load(index),
            Expr::MethodCall(call) => self.method(call),
            Expr::Call(call) if matches!(&*call.func, Expr::Path(name) if name.path.is_ident("not")) => {
                refuse(&call.func, "expressions have Rust's syntax; write `!` for `not`")
            }
            Expr::Call(call) => refuse(&call.func, "there are no functions; use a method, as in `x.abs()`"),
            Expr::Assign(assign) => refuse(&assign.eq_token, "`=` assigns, which only `let` can; compare with `==`"),
            _ => refuse(expr, "not supported here; use operators, methods, indexing, `as`, `if` and `let`"),
        }
    }

    fn block(&mut self, statements: &[Stmt], span: Span) -> Result<Id> {
        let (last, lets) = match statements.split_last() {
            Some((Stmt::Expr(last, None), lets)) => (last, lets),
            Some((last, _)) => return refuse(last, "the expression must end in its value, with no `;` after it"),
            None => return Err(Error::new(span, "the expression is empty")),
        };
        let outer = self.locals.len();
        lets.iter().try_for_each(|statement| self.local(statement))?;
        let value = self.expr(last);
        self.locals.truncate(outer);
        value
    }

    fn local(&mut self, statement: &Stmt) -> Result<()> {
        let Stmt::Local(syn::Local { pat, init: Some(syn::LocalInit { expr, diverge: None, .. }), .. }) = statement
        else {
            return refuse(statement, "only `let name = value;` can come before the value");
        };
        let ((name, stated), value) = (binding(pat)?, self.expr(expr)?);
        let stated = stated.unwrap_or(self.ir.type_of(value));
        let value = self.adapt(value, stated);
        if self.ir.type_of(value) != stated {
            return refuse(expr, format!("expected `{}`, found `{}`", stated.name(), self.ir.type_of(value).name()));
        }
        self.locals.push((name, value));
        Ok(())
    }

    fn literal(&mut self, literal: &Lit, negative: bool) -> Result<Id> {
        let sign = if negative { "-" } else { "" };
        let float = |digits: &str| format!("{sign}{digits}").parse::<f32>().ok().filter(|value| value.is_finite());
        let node = match (literal, literal.suffix()) {
            (Lit::Bool(value), _) if !negative => Some(Node::Bool(value.value)),
            (Lit::Int(int), "" | "i32") => format!("{sign}{}", int.base10_digits()).parse().ok().map(Node::Int),
            (Lit::Int(int), "f32") => float(int.base10_digits()).map(|value| Node::Float(value.to_bits())),
            (Lit::Float(real), "" | "f32") => float(real.base10_digits()).map(|value| Node::Float(value.to_bits())),
            _ => return refuse(literal, "a constant must be an `f32`, an `i32` or a `bool`"),
        };
        node.map_or_else(
            || refuse(literal, "the number doesn't fit in 32 bits"),
            |node| self.push(node, literal.span()),
        )
    }

    fn path(&mut self, path: &syn::Path) -> Result<Id> {
        let name: String = path.to_token_stream().to_string().split_whitespace().collect();
        if let Some((_, id)) = self.locals.iter().rfind(|(local, _)| *local == name) {
            return Ok(*id);
        }
        let variables = Var::NAMEABLE.map(|var| (var.name(), Node::Var(var)));
        let builtin = variables.iter().chain(&CONSTANTS).find(|(known, _)| *known == name);
        let node = match (builtin, self.param(&name)) {
            (Some((_, Node::Var(Var::Score))), _) if self.role == Role::Mask => {
                return refuse(
                    path,
                    "a mask can't read `score`; make the score `f32::NEG_INFINITY` to hide a key by it",
                );
            }
            (Some((_, node)), _) => *node,
            (_, Some((slot, ParamKind::Scalar(ty)))) => Node::Scalar(slot, ty),
            (_, Some((_, ParamKind::Tensor { rank, .. }))) => return refuse(path, wrong_rank(&name, rank)),
            (None, None) => return refuse(path, self.unknown(&name)),
        };
        self.push(node, path.span())
    }

    fn param(&self, name: &str) -> Option<(usize, ParamKind)> {
        self.params.iter().position(|param| param.name == name).map(|slot| (slot, self.params[slot].kind))
    }

    fn unknown(&self, name: &str) -> String {
        let mut known: Vec<&str> = Var::NAMEABLE.map(Var::name).into();
        known.extend(self.params.iter().map(|param| param.name.as_str()));
        known.extend(self.locals.iter().map(|(local, _)| local.as_str()));
        if name.contains("::") {
            known = CONSTANTS.map(|(constant, _)| constant).into();
        }
        format!("unknown name `{name}`; {}", did_you_mean(name, &known))
    }

    fn unary(&mut self, unary: &syn::ExprUnary) -> Result<Id> {
        let op = match (unary.op, &*unary.expr) {
            (UnOp::Neg(_), Expr::Lit(literal)) => return self.literal(&literal.lit, true),
            (UnOp::Neg(_), _) => UnaryOp::Neg,
            (UnOp::Not(_), _) => UnaryOp::Not,
            _ => {
                let fixes = "write a power as `x.pow(2)`, and put an `if` before `*` in parentheses";
                return refuse(&unary.op, format!("`*` needs a value on each side; {fixes}"));
            }
        };
        let operand = self.expr(&unary.expr)?;
        self.push(Node::Unary(op, operand), unary.op.span())
    }

    fn operator(&mut self, binary: &syn::ExprBinary) -> Result<Id> {
        let (a, b, span) = (self.expr(&binary.left)?, self.expr(&binary.right)?, binary.op.span());
        let are_bools = [a, b].iter().all(|&side| self.ir.type_of(side) == Type::Bool);
        let (op, a, b) = match binary.op {
            BinOp::Add(_) => (BinaryOp::Add, a, b),
            BinOp::Sub(_) => (BinaryOp::Sub, a, b),
            BinOp::Mul(_) => (BinaryOp::Mul, a, b),
            BinOp::Div(_) => (BinaryOp::Div, a, b),
            BinOp::Rem(_) => (BinaryOp::Rem, a, b),
            BinOp::Lt(_) => (BinaryOp::Lt, a, b),
            BinOp::Le(_) => (BinaryOp::Le, a, b),
            BinOp::Gt(_) => (BinaryOp::Lt, b, a),
            BinOp::Ge(_) => (BinaryOp::Le, b, a),
            BinOp::And(_) => (BinaryOp::And, a, b),
            BinOp::Or(_) => (BinaryOp::Or, a, b),
            BinOp::Eq(_) | BinOp::Ne(_) if are_bools => {
                (BinaryOp::Eq, self.ir.cast(a, Type::Int), self.ir.cast(b, Type::Int))
            }
            BinOp::Eq(_) | BinOp::Ne(_) => (BinaryOp::Eq, a, b),
            BinOp::BitAnd(_) if are_bools => (BinaryOp::And, a, b),
            BinOp::BitOr(_) if are_bools => (BinaryOp::Or, a, b),
            _ => return refuse(&binary.op, "this operator isn't supported; use + - * / % < <= > >= == != && || !"),
        };
        let value = self.binary(op, a, b, span)?;
        if matches!(binary.op, BinOp::Ne(_)) { self.push(Node::Unary(UnaryOp::Not, value), span) } else { Ok(value) }
    }

    fn cast(&mut self, cast: &syn::ExprCast) -> Result<Id> {
        let (value, to) = (self.expr(&cast.expr)?, named_type(&cast.ty)?);
        if self.ir.type_of(value) == to { Ok(value) } else { self.push(Node::Cast(value, to), cast.ty.span()) }
    }

    fn branch(&mut self, branch: &syn::ExprIf) -> Result<Id> {
        let Some((_, otherwise)) = &branch.else_branch else {
            return refuse(&branch.if_token, "`if` needs an `else`, so that it always has a value");
        };
        let condition = self.expr(&branch.cond)?;
        let yes = self.block(&branch.then_branch.stmts, branch.then_branch.brace_token.span.join())?;
        let no = self.expr(otherwise)?;
        let (yes, no) = (self.adapt(yes, self.ir.type_of(no)), self.adapt(no, self.ir.type_of(yes)));
        self.push(Node::Select(condition, yes, no), branch.if_token.span)
    }

    fn load(&mut self, last: &syn::ExprIndex) -> Result<Id> {
        let (mut tensor, mut indices) = (&*last.expr, vec![&*last.index]);
        while let Expr::Index(outer) = tensor {
            indices.insert(0, &outer.index);
            tensor = &outer.expr;
        }
        let name = tensor.to_token_stream().to_string();
        let is_shadowed = self.locals.iter().any(|(local, _)| *local == name);
        let Some((slot, ParamKind::Tensor { dtype, rank })) = self.param(&name).filter(|_| !is_shadowed) else {
            self.expr(tensor)?;
            return refuse(tensor, "only a tensor parameter can be indexed, and this is a single value");
        };
        if indices.len() != rank {
            return refuse(last, wrong_rank(&name, rank));
        }
        let ids = indices.iter().map(|index| self.expr(index)).collect::<Result<Vec<Id>>>()?;
        let misfit = indices.iter().zip(&ids).find(|(_, id)| self.ir.type_of(**id) != Type::Int);
        let span = misfit.map_or(tensor.span(), |(index, _)| index.span());
        self.push(Node::Load(slot, dtype, std::array::from_fn(|axis| ids.get(axis).copied())), span)
    }
}

fn wrong_rank(name: &str, rank: usize) -> String {
    format!("`{name}` is a tensor of rank {rank}; index each axis, as in `{name}{}`", "[i]".repeat(rank))
}
