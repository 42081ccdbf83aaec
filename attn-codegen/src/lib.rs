//! The attnsmith generator: specs in, kernel sources and typed wrappers out.

#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod cuda;
mod render;
