//! The attnsmith generator: specs in, kernel sources and typed wrappers out.

#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod cuda;
mod diagnostic;
mod expr;
mod files;
mod render;
mod spec;

#[doc(hidden)]
pub use {
    diagnostic::{Diagnostic, Diagnostics},
    expr::{ExprError, free_names, parse_custom},
    files::GeneratedFile,
    spec::Spec,
};
