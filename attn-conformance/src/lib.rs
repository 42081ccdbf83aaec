//! One suite of checks against the f64 reference, for every device.
//!
//! `cargo test` runs it on each CPU path. The `conformance` program runs it on a GPU.

mod cache;
mod case;
mod checks;
mod custom;
mod data;
mod destination;
mod features;
mod gradient_judge;
mod host;
mod judge;
mod label;
mod layout;
mod lists;
mod masks;
mod memory;
mod oracle;
mod rig;
#[cfg(test)]
mod sensitivity;
mod staged;
mod values;

#[cfg(feature = "cuda")]
pub use checks::cuda_checks;
pub use checks::{Check, checks, cpu_checks};
pub use rig::{Phase, Rig, Target, cpu_targets};
