//! CANN, the toolkit of Huawei's Ascend NPUs: its compiler, and the runtime's calls, loaded at run time.
//!
//! This crate is private to attnsmith.

#[cfg(feature = "acl")]
pub mod acl;
mod cann;
#[cfg(feature = "acl")]
mod library;

pub use cann::{ARCH, Cann, HOME, INSTALL, OPTIONS};
#[cfg(feature = "acl")]
pub use library::{KernelLibrary, Launcher};
