//! The host library: devices, queues and memory, and the kernels that no variant changes.

use attn_spec::sycl::{BANDS, STEP_BANDS, STEPS, combine_symbol, step_symbol};
use attn_spec::{DType, steps};
use minijinja::context;

use super::source::{Context, PRELUDE, join, structs};

/// One count for each value of a byte.
const HISTOGRAM_BYTES: u32 = 256 * 4;

/// The C header of the host library and of every launcher.
pub fn header() -> String {
    join(["sycl/header"], &())
}

/// The host library's one file.
pub fn host_source() -> String {
    let kernel =
        |symbol: String, fragment: &str, context: Context| context.wrap(&symbol, &symbol, context.body([fragment]));
    let combines = [DType::F32, DType::F16, DType::Bf16].map(|dtype| {
        kernel(combine_symbol(dtype), "combine", Context::plain(BANDS, None, ("Element", dtype.to_string())))
    });
    let steps = STEPS.map(|(name, struct_name)| {
        let local_bytes = (name == "select_keys").then_some(HISTOGRAM_BYTES);
        let context = Context::plain(STEP_BANDS, local_bytes, ("Step", format!("steps::{struct_name}")));
        kernel(step_symbol(name), &format!("steps/{name}"), context)
    });
    let context = context! {
        structs => structs(steps::STRUCTS),
        codes => steps::DTYPES.map(DType::name).to_vec(),
        int4_zero => steps::INT4_ZERO,
    };
    let shared = [PRELUDE.clone(), join(["sycl/host", "sycl/steps/arrays", "sycl/steps/sink"], &context)];
    [&shared[..], &combines, &steps].concat().join("\n")
}
