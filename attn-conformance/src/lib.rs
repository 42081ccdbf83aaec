//! One suite of checks against the f64 reference, for every device.
//!
//! `cargo test` runs it on each CPU path. The `conformance` program runs it on a GPU.

mod checks;
mod destination;
mod memory;
mod options;
mod rig;
#[cfg(test)]
mod sensitivity;
mod staged;
#[cfg(feature = "sycl")]
mod sycl;

use attn_judge::{cache, case, custom, data, features, host, image, judge, masks, oracle};
pub use case::Case;
#[cfg(feature = "cuda")]
pub use checks::cuda_checks;
#[cfg(feature = "npu")]
pub use checks::npu::npu_suite;
pub use checks::{Check, checks, cpu_checks};
pub use rig::{LeftOut, Phase, Rig, Target, cpu_targets};
#[cfg(feature = "sycl")]
pub use sycl::{sycl_precompile, sycl_targets};
