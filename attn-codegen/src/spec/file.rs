//! Specs in TOML.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Spec;
use super::check::check;
use super::value::{Data, Field, Value};
use crate::diagnostic::{Diagnostics, Place, line_and_column};

const MAX_FILE_BYTES: usize = 64 * 1024;

impl Spec {
    /// Reads and checks a spec file. No more of it is read than a spec may have.
    pub fn read(path: &Path) -> Result<Self, Diagnostics> {
        Self::read_as(path, &path.display().to_string())
    }

    /// As [`read`](Self::read), with `file` as its name in messages.
    pub fn read_as(path: &Path, file: &str) -> Result<Self, Diagnostics> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|opened| opened.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|error| refusal(file, "", 0, format!("can't read the spec: {error}")))?;
        let text = String::from_utf8_lossy(&bytes);
        match str::from_utf8(&bytes) {
            Err(error) if bytes.len() <= MAX_FILE_BYTES => {
                Err(refusal(file, &text, error.valid_up_to(), "this is not UTF-8; save the spec as UTF-8"))
            }
            _ => Self::parse(file, &text),
        }
    }

    /// Checks a spec file's text. `file` is its name in messages.
    pub fn parse(file: &str, text: &str) -> Result<Self, Diagnostics> {
        if text.len() > MAX_FILE_BYTES {
            return Err(refusal(file, text, 0, format!("the file is over {MAX_FILE_BYTES} bytes, a spec's limit")));
        }
        let table = DeTable::parse(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            refusal(file, text, offset, format!("invalid TOML: {}{}", error.message(), lookalike(text, offset)))
        })?;
        check(&fields(table.get_ref(), text), Place::Byte(0)).map_err(|faults| Diagnostics::new(file, text, faults))
    }
}

/// A hint if the line at `offset` has a space or a quote that only looks like TOML's, as text from a web page can.
fn lookalike(text: &str, offset: usize) -> String {
    let line = text.split('\n').nth(line_and_column(text, offset).0 - 1).unwrap_or_default();
    let before_comment = line.chars().take_while(|&next| next != '#');
    let found =
        before_comment.filter(|next| !next.is_ascii()).find(|&next| next.is_whitespace() || "“”‘’".contains(next));
    found.map_or_else(String::new, |found| {
        format!("; type a plain space or quote for this line's U+{:04X}", found as u32)
    })
}

fn refusal(file: &str, text: &str, offset: usize, message: impl ToString) -> Diagnostics {
    Diagnostics::new(file, text, vec![Place::Byte(offset).fault(message)])
}

fn fields(table: &DeTable<'_>, source: &str) -> Vec<Field> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let fields = entries.into_iter().map(|(key, item)| Field {
        name: key.get_ref().to_string(),
        place: Place::Byte(key.span().start),
        value: value(item, source),
    });
    fields.collect()
}

fn value(item: &Spanned<DeValue<'_>>, source: &str) -> Value {
    let span = item.span();
    let data = match item.get_ref() {
        DeValue::Boolean(flag) => Data::Bool(*flag),
        DeValue::Integer(int) => i64::from_str_radix(int.as_str(), int.radix()).map_or(Data::Other, Data::Int),
        DeValue::Float(float) => float.as_str().parse().map_or(Data::Other, Data::Float),
        DeValue::String(text) => {
            Data::Text(text.to_string(), source[span.clone()].rfind(&**text).map(|offset| span.start + offset))
        }
        DeValue::Array(items) => Data::List(items.iter().map(|item| value(item, source)).collect()),
        DeValue::Table(table) => Data::Table(fields(table, source)),
        DeValue::Datetime(_) => Data::Other,
    };
    Value { data, place: Place::Byte(span.start) }
}
