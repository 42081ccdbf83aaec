//! The attnsmith generator: specs in, kernel sources and typed wrappers out.
//!
//! [`Build`] is its API for build scripts. Use the same version of this crate as of `attnsmith`.

mod build;
mod builtin;
#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod cuda;
mod diagnostic;
mod expr;
mod files;
mod jobs;
#[doc(hidden)]
pub mod npu;
mod render;
mod rust;
mod spec;
#[doc(hidden)]
pub mod sycl;

pub use build::{Build, BuildError};
#[doc(hidden)]
pub use {
    builtin::{Builtin, features_of},
    diagnostic::{Diagnostic, Diagnostics},
    expr::{ExprError, free_names, parse_custom},
    files::GeneratedFile,
    spec::Spec,
};
