//! Specs as the input of `attention!`: `field: value` pairs between commas.

use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};
use syn::Lit;

use super::Spec;
use super::check::check;
use super::value::{Data, Field, Value};
use crate::diagnostic::{Fault, Place};
use crate::expr::flatten;

impl Spec {
    /// Checks a macro's input. The error holds every mistake, each on its token.
    pub fn from_tokens(tokens: TokenStream) -> syn::Result<Self> {
        let read = fields(tokens, top_level).map_err(|fault| vec![fault]);
        read.and_then(|fields| check(&fields, Place::Token(Span::call_site()))).map_err(|faults| {
            let errors = faults.into_iter().map(|fault| syn::Error::new(fault.place.span(), fault.message));
            let all = errors.reduce(|mut all, next| {
                all.combine(next);
                all
            });
            all.expect("a refused spec has a fault")
        })
    }
}

/// The data of a field, given its name and its tokens, of which there is at least one.
type Reader = fn(&str, &[TokenTree]) -> Result<Data, Fault>;

fn fields(tokens: TokenStream, read: Reader) -> Result<Vec<Field>, Fault> {
    let field = |entry: &[TokenTree]| match entry {
        [TokenTree::Ident(name), colon, value @ ..] if is_punct(colon, ':') && !value.is_empty() => {
            let (place, name) = (Place::Token(name.span()), name.to_string());
            Ok(Field { value: Value { data: read(&name, value)?, place: start(value) }, name, place })
        }
        _ => Err(start(entry).fault("expected `field: value`, with a comma before the next field")),
    };
    // A `macro_rules!` argument stays one token here, because its invisible brackets group it in an expression.
    let tokens: Vec<TokenTree> = tokens.into_iter().collect();
    entries(&tokens).map(field).collect()
}

fn top_level(name: &str, tokens: &[TokenTree]) -> Result<Data, Fault> {
    // No value has a lone colon outside brackets, but for the type of a `let`.
    let is_lone_colon = |at: &usize| {
        is_punct(&tokens[*at], ':')
            && !tokens.get(at + 1).is_some_and(|next| is_punct(next, ':'))
            && matches!(tokens[at - 1], TokenTree::Ident(_))
            && !matches!(&tokens[at - 2], TokenTree::Ident(word) if word == "let")
    };
    if let Some(colon) = (2..tokens.len()).find(is_lone_colon) {
        return Err(start(&tokens[colon - 1..]).fault("expected a comma before this field"));
    }
    if ["score", "mask"].iter().any(|code| code.eq_ignore_ascii_case(name)) {
        return Ok(Data::Code(tokens.iter().cloned().collect()));
    }
    match &flatten(tokens.iter().cloned().collect())[..] {
        [TokenTree::Group(table)] if table.delimiter() == Delimiter::Brace => {
            fields(table.stream(), |_, written| Ok(text(written))).map(Data::Table)
        }
        [TokenTree::Group(list)] if list.delimiter() == Delimiter::Bracket => {
            let items = flatten(list.stream());
            Ok(Data::List(entries(&items).map(|item| Value { data: single(item), place: start(item) }).collect()))
        }
        other => Ok(single(other)),
    }
}

/// A literal, or a name with or without quotes.
fn single(tokens: &[TokenTree]) -> Data {
    match syn::parse2(tokens.iter().cloned().collect()) {
        Ok(Lit::Bool(flag)) => Data::Bool(flag.value),
        Ok(Lit::Int(int)) => int.base10_parse().map_or(Data::Other, Data::Int),
        Ok(Lit::Float(float)) => float.base10_parse().map_or(Data::Other, Data::Float),
        Ok(Lit::Str(quoted)) => Data::Text(quoted.value(), None),
        _ => text(tokens),
    }
}

fn text(tokens: &[TokenTree]) -> Data {
    let written = tokens.iter().cloned().collect::<TokenStream>().to_string();
    Data::Text(written.trim_matches('"').to_owned(), None)
}

fn entries(tokens: &[TokenTree]) -> impl Iterator<Item = &[TokenTree]> {
    tokens.split(|token| is_punct(token, ',')).filter(|entry| !entry.is_empty())
}

fn start(tokens: &[TokenTree]) -> Place {
    Place::Token(tokens[0].span())
}

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}
