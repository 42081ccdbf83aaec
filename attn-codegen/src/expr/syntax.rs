//! From text to a syntax tree. syn recurses as deep as its input is, so the limits are checked on the tokens first.

use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};
use syn::parse::Parser;
use syn::{Block, Error, Result, Stmt};

const MAX_BYTES: usize = 8192;
const MAX_TOKENS: usize = 2048;
const MAX_BRACKETS: usize = 32;
/// Operator characters and keywords in one statement and in those around it. Each can cost syn a level.
const MAX_OPERATORS: usize = 128;

/// Splits an expression's text into tokens.
pub fn lex(text: &str) -> Result<TokenStream> {
    if text.len() > MAX_BYTES {
        let message = format!("the expression has {} bytes, but the limit is {MAX_BYTES}", text.len());
        return Err(Error::new(Span::call_site(), message));
    }
    text.parse().map_err(|error: proc_macro2::LexError| {
        Error::new(error.span(), "unmatched bracket or quote, or a character that Rust syntax doesn't have")
    })
}

/// An expression, or the inside of a block.
pub fn parse(tokens: TokenStream) -> Result<Vec<Stmt>> {
    check_size(tokens.clone(), 0, 0, &mut 0)?;
    // As statements, `if a { b } else { c } * score` would end at the brace.
    let whole = syn::parse2(tokens.clone()).map(|expr| vec![Stmt::Expr(expr, None)]);
    whole.or_else(|_| Block::parse_within.parse2(tokens.clone())).map_err(|error| python_habit(tokens).unwrap_or(error))
}

/// The error for what is spelt as in Python, of which syn would only say that it expected a `;` or a `]`.
fn python_habit(tokens: TokenStream) -> Option<Error> {
    let advise =
        |at: &TokenTree, fix| Some(Error::new(at.span(), format!("expressions have Rust's syntax; write {fix}")));
    let tokens: Vec<TokenTree> = tokens.into_iter().collect();
    let is_comma = |token: &TokenTree| matches!(token, TokenTree::Punct(punct) if punct.as_char() == ',');
    let is_block = |token: &TokenTree| matches!(token, TokenTree::Group(it) if it.delimiter() == Delimiter::Brace);
    tokens.iter().enumerate().find_map(|(at, token)| match token {
        TokenTree::Group(group) => match group.stream().into_iter().find(is_comma) {
            Some(comma) if group.delimiter() == Delimiter::Bracket => advise(&comma, "`x[i][j]` for `x[i, j]`"),
            _ => python_habit(group.stream()),
        },
        TokenTree::Ident(word) => match &*word.to_string() {
            "and" => advise(token, "`&&` for `and`"),
            "or" => advise(token, "`||` for `or`"),
            "not" => advise(token, "`!` for `not`"),
            "if" if !tokens[at..].iter().any(is_block) => advise(token, "`if c { a } else { b }`"),
            _ => None,
        },
        _ => None,
    })
}

/// Where in `text`, which was given to [`lex`], an error is.
pub fn offset(text: &str, error: &Error) -> usize {
    let range = error.span().byte_range();
    match text.get(range.clone()) {
        _ if range.is_empty() && error.to_string().starts_with("unexpected end") => text.len(),
        // Inside a macro the compiler does the lexing, and its spans say nothing about the text.
        Some(found) if range.is_empty() || error.span().source_text().as_deref() == Some(found) => range.start,
        _ => 0,
    }
}

/// The tokens, without the invisible brackets that `macro_rules!` puts round its arguments.
pub fn flatten(tokens: TokenStream) -> Vec<TokenTree> {
    let open = |token| match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::None => flatten(group.stream()),
        token => vec![token],
    };
    tokens.into_iter().flat_map(open).collect()
}

fn check_size(tokens: TokenStream, brackets: usize, outer_operators: usize, seen: &mut usize) -> Result<()> {
    let mut operators = outer_operators;
    for token in tokens {
        let refuse = |message: String| Err(Error::new(token.span(), message));
        *seen += 1;
        match &token {
            TokenTree::Punct(punct) if punct.as_char() == '#' => {
                return refuse("`#` has no meaning in an expression; a comment starts with `//`".to_owned());
            }
            TokenTree::Punct(punct) if punct.as_char() == ';' => operators = outer_operators,
            TokenTree::Punct(_) => operators += 1,
            TokenTree::Ident(_) => operators += usize::from(syn::parse2::<syn::Ident>(token.clone().into()).is_err()),
            TokenTree::Group(_) if brackets == MAX_BRACKETS => {
                return refuse(format!("brackets nest more than {MAX_BRACKETS} deep; name some parts with `let`"));
            }
            TokenTree::Group(group) => {
                operators += 1;
                check_size(group.stream(), brackets + 1, operators, seen)?;
            }
            TokenTree::Literal(_) => {}
        }
        if operators > MAX_OPERATORS {
            return refuse(format!("more than {MAX_OPERATORS} operators in one statement; name some parts with `let`"));
        }
        if *seen > MAX_TOKENS {
            return refuse(format!("the expression has more than {MAX_TOKENS} tokens; put constants in a tensor"));
        }
    }
    Ok(())
}
