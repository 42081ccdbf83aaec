//! Attention kernels, generated from short specs.

// Generated code names this crate as its users do.
extern crate self as attnsmith;

mod kernels;

pub use attn_macros::{attention, include_spec};
pub use attn_runtime::Packing;
pub use attn_runtime::table::KernelSet;
pub use attn_runtime::{
    Argument, Cpu, Device, Element, Error, ErrorKind, Inputs, Options, Outputs, Plan, Result, Tensor, Untyped, View,
    ViewMut, Workspace, alibi_slopes,
};
pub use attn_spec::{Align, DType, Implementation, Layout, UnknownName};
pub use half::{bf16, f16};
pub use kernels::Kernels;

/// Typed wrappers of the shipped specs. Their kernels are those of [`Kernels::builtin`].
pub mod specs {
    include!(concat!(env!("OUT_DIR"), "/specs.rs"));
}

/// For generated code and attnsmith's own tools. It changes without notice.
#[doc(hidden)]
pub mod __private {
    pub use {attn_runtime as runtime, attn_spec as spec};

    pub use crate::__if_cuda as if_cuda;

    include!(concat!(env!("OUT_DIR"), "/cpu_loops.rs"));
}

/// Keeps one of two lists of items. A `cfg` in generated code would see the user's features, not this crate's.
#[cfg(feature = "cuda")]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_cuda {
    ({ $($with:tt)* } else $without:tt) => { $($with)* };
}

#[cfg(not(feature = "cuda"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_cuda {
    ($with:tt else { $($without:tt)* }) => { $($without)* };
}
