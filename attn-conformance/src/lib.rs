//! One suite of checks against the f64 reference, for every device.
//!
//! `cargo test` runs it on each CPU path. The `conformance` program runs it on a GPU.

mod case;
mod checks;
mod custom;
mod data;
mod host;
mod judge;
mod masks;
mod memory;
mod rig;
#[cfg(test)]
mod sensitivity;
mod staged;

#[cfg(feature = "cuda")]
pub use checks::cuda_checks;
pub use checks::{Check, checks};
pub use rig::{Phase, Rig, Target, cpu_targets};
