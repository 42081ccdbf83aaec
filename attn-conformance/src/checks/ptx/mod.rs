//! The PTX vocabulary on its own: a test kernel is appended to a generated one, and counts what it finds wrong.

use anyhow::{Context, Result, ensure};
use attn_nvrtc::Compiler;
use attn_spec::cuda::Family;
use attn_spec::{DType, Features, Key, Variant};
use attnsmith::Cuda;
use attnsmith::cudarc::driver::{DevicePtr, result, sys};

use super::Check;
use crate::Rig;

/// In the order of `enum Part` in `common.cu`.
const PARTS: [&str; 7] = ["conversions", "lanes", "integers", "transpose_quad", "hand-over", "keys", "values"];

pub fn checks() -> Vec<Check<Cuda>> {
    let check = |dtype| Check::new(format!("ptx::{dtype}"), move |rig| both_families(rig, dtype));
    [DType::F16, DType::Bf16].map(check).into()
}

fn both_families(rig: &Rig<Cuda>, dtype: DType) -> Result<()> {
    let cuda = &rig.targets.first().context("no target")?.device;
    let (major, minor) = cuda.stream().context().compute_capability()?;
    run(cuda, dtype, Family::Ampere, &format!("{major}{minor}"), include_str!("sm80.cu"))?;
    if (major, minor) == (9, 0) { run(cuda, dtype, Family::Hopper, "90a", include_str!("sm90.cu")) } else { Ok(()) }
}

fn run(cuda: &Cuda, dtype: DType, family: Family, arch: &str, test: &str) -> Result<()> {
    let variant = Variant { features: Features { causal: true, ..Features::default() }, custom: None };
    let kernels = attn_codegen::cuda::kernels(&Key::new(dtype, 128, 128, variant));
    let kernel = kernels.iter().find(|kernel| kernel.launch.family == family).context("no such kernel")?;
    let source = [&kernel.source, include_str!("common.cu"), test].concat();
    let cubin = Compiler::load()?.compile(&kernel.name, &source, arch)?.cubin;
    let (stream, shared_bytes) = (cuda.stream(), kernel.launch.shared_bytes);
    let counts = stream.alloc_zeros::<[u32; 2]>(PARTS.len())?;
    let mut address = counts.device_ptr(stream).0;
    // SAFETY: the cubin is NVRTC's output, and its kernel takes one pointer, to two counters for each part.
    unsafe {
        let module = result::module::load_data(cubin.as_ptr().cast())?;
        let function = result::module::get_function(module, c"check".into())?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        result::function::set_function_attribute(function, limit, shared_bytes.cast_signed())?;
        let arguments = &mut [(&raw mut address).cast()];
        result::launch_kernel(function, (1, 1, 1), (128, 1, 1), shared_bytes, stream.cu_stream(), arguments)?;
        stream.synchronize()?;
        result::module::unload(module)?;
    }
    for (part, [wrong, right]) in PARTS.iter().zip(stream.clone_dtoh(&counts)?) {
        ensure!(wrong == 0 && right > 0, "{}: {part}: {wrong} wrong and {right} right", kernel.name);
    }
    Ok(())
}
