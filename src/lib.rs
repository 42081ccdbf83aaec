//! Attention kernels, generated from short specs.

// Generated code names this crate as its users do.
extern crate self as attnsmith;

mod kernels;

pub use attn_runtime::table::KernelSet;
pub use attn_runtime::{
    Argument, Cpu, Device, Element, Error, ErrorKind, Inputs, Options, Outputs, Plan, Result, Tensor, Untyped, View,
    ViewMut, Workspace, alibi_slopes,
};
pub use attn_spec::{Align, DType, Implementation, Layout, UnknownName};
pub use half::{bf16, f16};
pub use kernels::Kernels;

/// For generated code and attnsmith's own tools. It changes without notice.
#[doc(hidden)]
pub mod __private {
    pub use {attn_runtime as runtime, attn_spec as spec};

    pub static CPU_LOOPS: &runtime::cpu::Loops = include!(concat!(env!("OUT_DIR"), "/cpu_loops.rs"));
}
