//! What is wrong with a spec, and where.

use std::fmt;

use proc_macro2::Span;

/// Where something was written.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// At this offset in a file.
    Byte(usize),
    /// In a macro's input.
    Token(Span),
}

/// A mistake in a spec, whichever way the spec was written.
#[derive(Debug)]
pub struct Fault {
    pub place: Place,
    pub message: String,
}

impl Place {
    pub fn fault(self, message: impl ToString) -> Fault {
        Fault { place: self, message: message.to_string() }
    }

    pub fn span(self) -> Span {
        if let Self::Token(span) = self { span } else { Span::call_site() }
    }
}

/// One mistake in a spec file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{line}:{column}: {message}")]
pub struct Diagnostic {
    /// The file, as the caller named it.
    pub file: String,
    /// From 1.
    pub line: usize,
    /// In characters, from 1.
    pub column: usize,
    /// The rule and the fix.
    pub message: String,
}

/// Every mistake found in a spec file, in the file's order. It prints one a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub(crate) fn new(file: &str, text: &str, faults: Vec<Fault>) -> Self {
        let locate = |Fault { place, message }| {
            let (line, column) = line_and_column(text, if let Place::Byte(offset) = place { offset } else { 0 });
            Diagnostic { file: file.to_owned(), line, column, message }
        };
        let mut all: Vec<Diagnostic> = faults.into_iter().map(locate).collect();
        all.sort_by_key(|diagnostic| (diagnostic.line, diagnostic.column));
        Self(all)
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Diagnostics {}

/// The position of a byte as an editor shows it.
pub fn line_and_column(text: &str, offset: usize) -> (usize, usize) {
    let before = text[..text.floor_char_boundary(offset)].trim_start_matches('\u{feff}');
    let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
    (before.matches('\n').count() + 1, before[line_start..].chars().count() + 1)
}
