//! Views, plans, the key table and the device drivers.
//!
//! This crate is private to attnsmith. Only the items that `attnsmith` re-exports are stable.

mod backward;
mod bind;
pub mod cache;
mod call;
mod copy;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod element;
mod error;
mod fp8;
mod geometry;
mod indices;
mod inputs;
#[cfg(any(feature = "cuda", feature = "npu", all(feature = "sycl", feature = "jit")))]
mod loading;
#[cfg(feature = "npu")]
mod npu;
mod options;
mod packing;
mod plan;
mod problem;
mod shape;
pub mod signature;
mod status;
pub mod steps;
#[cfg(feature = "sycl")]
mod sycl;
pub mod table;
mod tensor;
mod view;

pub use backward::{BackwardPlan, Gradients, Saved};
pub use copy::copy_tensor;
pub use cpu::Cpu;
#[cfg(all(feature = "cuda", feature = "jit"))]
pub use cuda::Tables;
pub use device::Device;
pub use element::{Element, Untyped};
pub use error::{Error, ErrorKind, Result};
pub use fp8::{E4M3, E5M2};
pub use inputs::{Argument, Inputs, Outputs};
#[cfg(feature = "npu")]
pub use npu::Npu;
pub use options::{Options, alibi_slopes};
pub use packing::Packing;
pub use plan::Plan;
pub use status::check_status;
#[cfg(feature = "sycl")]
pub use sycl::Sycl;
pub use tensor::{Tensor, Workspace};
pub use view::{View, ViewMut};
#[cfg(feature = "cuda")]
pub use {cuda::Cuda, cudarc};
