//! Prints a template. Statements are lines that start with `//%`, values are `${name}`, and `//#` starts a comment,
//! because Jinja's own delimiters clash with PTX.

use std::sync::LazyLock;

use attn_spec::cuda::CStruct;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde::Serialize;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let syntax = SyntaxConfig::builder()
        .block_delimiters("/*%", "%*/")
        .variable_delimiters("${", "}")
        .comment_delimiters("/*#", "#*/")
        .line_statement_prefix("//%")
        .line_comment_prefix("//#")
        .keep_trailing_newline(true)
        .build();
    let mut environment = Environment::new();
    environment.set_syntax(syntax.expect("the delimiters are distinct"));
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_loader(|name| Ok(attn_templates::all().find(|(path, _)| *path == name).map(|t| t.1.to_owned())));
    environment
});

/// The template at `path` under `templates/`, filled from `context`.
///
/// # Panics
/// If the template is faulty. No spec can cause that.
pub fn render(path: &str, context: &impl Serialize) -> String {
    let text = ENVIRONMENT.get_template(path).and_then(|template| template.render(Serde(context)));
    text.unwrap_or_else(|error| panic!("template {path}: {error:#}"))
}

/// A struct that the host shares with a kernel, as a template reads it.
#[derive(Serialize)]
pub struct Struct {
    name: &'static str,
    fields: &'static [(&'static str, &'static str)],
    bytes: usize,
}

impl From<&CStruct> for Struct {
    fn from(&CStruct { name, fields, bytes }: &CStruct) -> Self {
        Self { name, fields, bytes }
    }
}
