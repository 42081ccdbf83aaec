//! Scores and masks in Rust syntax, lowered to the IR.

mod lower;
mod methods;
mod params;
mod syntax;

use attn_spec::ir::{Expr, Type};
use attn_spec::{Custom, Param};
use proc_macro2::TokenStream;

pub use params::{check_identifier, check_param, parse_kind, unused};
pub use syntax::{flatten, lex, offset};

use crate::diagnostic::line_and_column;

/// Which of a variant's two expressions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Score,
    Mask,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Score => "score",
            Self::Mask => "mask",
        }
    }

    fn result(self) -> Type {
        match self {
            Self::Score => Type::Float,
            Self::Mask => Type::Bool,
        }
    }
}

/// A mistake in an expression or in its parameters.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ExprError(String);

impl ExprError {
    fn at(what: &str, text: &str, error: &syn::Error) -> Self {
        let (line, column) = line_and_column(text, offset(text, error));
        Self(format!("{what}, line {line}, column {column}: {error}"))
    }
}

/// Parses and checks one expression. `params` must have passed [`check_param`].
pub fn compile(role: Role, tokens: TokenStream, params: &[Param]) -> syn::Result<Expr> {
    lower::lower(role, &syntax::parse(tokens)?, params)
}

/// Parses and checks a variant's expressions.
///
/// The result has its parameters in order of name, so that the order given makes no difference to the kernel.
/// The text stays in a table of the calling thread, so keep the result instead of parsing for each call.
pub fn parse_custom(params: &[Param], score: Option<&str>, mask: Option<&str>) -> Result<Custom, ExprError> {
    for (position, param) in params.iter().enumerate() {
        check_param(param, &params[..position]).map_err(ExprError)?;
    }
    let mut params = params.to_vec();
    params.sort_by(|a, b| a.name.cmp(&b.name));
    let parse = |role: Role, text: &str| {
        let expr = lex(text).and_then(|tokens| compile(role, tokens, &params));
        expr.map_err(|error| ExprError::at(&format!("`{}`", role.name()), text, &error))
    };
    let score = score.map(|text| parse(Role::Score, text)).transpose()?;
    let mask = mask.map(|text| parse(Role::Mask, text)).transpose()?;
    let custom = Custom { params, score, mask };
    match unused(&custom).into_iter().next() {
        Some((_, message)) => Err(ExprError(message)),
        None => Ok(custom),
    }
}

/// The names that an expression takes from its parameters, in order of first use.
pub fn free_names(text: &str) -> Result<Vec<String>, ExprError> {
    let statements = lex(text).and_then(syntax::parse).map_err(|error| ExprError::at("expression", text, &error))?;
    Ok(params::free_names(&statements))
}
