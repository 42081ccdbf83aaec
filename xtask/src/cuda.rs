//! Compiles the CUDA kernels, which needs no GPU.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use attn_codegen::Spec;
use attn_codegen::cuda::{Kernel, kernels};
use attn_nvrtc::Compiler;
use rayon::prelude::*;

use crate::tools::{Python, output, root};

const SPEC_FOLDERS: [&str; 2] = ["specs", "examples"];

pub fn check() -> Result<()> {
    let compiler = compiler()?;
    let kernels = all_kernels()?;
    let jobs = jobs(&kernels);
    let compile = |&(kernel, arch): &(&Kernel, &str)| match compiler.compile(&kernel.name, &kernel.source, arch) {
        Ok(compiled) if kernel.tuned && compiled.spill_bytes > 0 => {
            Some(format!("{} spills {} bytes on sm_{arch}", kernel.name, compiled.spill_bytes))
        }
        Ok(_) => None,
        Err(error) => Some(error.to_string()),
    };
    let faults: Vec<String> = jobs.par_iter().filter_map(compile).inspect(|fault| eprintln!("{fault}")).collect();
    ensure!(faults.is_empty(), "{} of {} compilations failed or spilled", faults.len(), jobs.len());
    println!("NVRTC {} compiled {} kernels into {} cubins", compiler.version(), kernels.len(), jobs.len());
    Ok(())
}

/// The one that `ATTN_NVRTC` names or else, since spills depend on the version, a fixed one from NVIDIA's wheel.
fn compiler() -> Result<&'static Compiler> {
    if std::env::var_os("ATTN_NVRTC").is_none() {
        let python = Python::with(&["nvidia-cuda-nvrtc==13.0.*"])?;
        let packages =
            output(python.interpreter().args(["-c", "import sysconfig; print(sysconfig.get_path('platlib'))"]))?;
        let library = PathBuf::from(packages.trim()).join("nvidia/cu13/lib/libnvrtc.so.13");
        // SAFETY: there is no other thread yet. Only this check starts any, and by then the variable is set.
        unsafe { std::env::set_var("ATTN_NVRTC", library) };
    }
    Ok(Compiler::load()?)
}

/// Of every spec file, whatever the Cargo features. `ATTN_KERNELS` narrows them, for work on a few.
fn all_kernels() -> Result<Vec<Kernel>> {
    let mut keys = HashSet::new();
    for folder in SPEC_FOLDERS {
        for entry in root().join(folder).read_dir().with_context(|| format!("can't read {folder}/"))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "toml") {
                keys.extend(Spec::read(&path)?.keys());
            }
        }
    }
    let mut all: Vec<Kernel> = keys.iter().flat_map(kernels).collect();
    all.sort_by(|a, b| a.name.cmp(&b.name));
    let wanted = std::env::var("ATTN_KERNELS").unwrap_or_default();
    all.retain(|kernel| kernel.name.contains(&wanted));
    ensure!(!all.is_empty(), "no kernel's name contains `{wanted}`");
    Ok(all)
}

/// Every kernel for its first architecture, and one of each tiling for the others, whose instructions are the same.
/// An f16 kernel differs from its bf16 twin only in the names of a few instructions, so unless it is checked for spills,
/// one of each tiling is enough there too.
fn jobs(kernels: &[Kernel]) -> Vec<(&Kernel, &'static str)> {
    let has_twin = |kernel: &Kernel| {
        let twin = kernel.name.replacen("_f16_", "_bf16_", 1);
        twin != kernel.name && kernels.iter().any(|other| other.name == twin)
    };
    let mut seen = Vec::new();
    let mut jobs = Vec::new();
    for kernel in kernels {
        let kind = (kernel.launch, has_twin(kernel));
        let is_new = !seen.contains(&kind);
        seen.push(kind);
        let archs = match (is_new, kind.1) {
            (true, false) => kernel.archs,
            (false, true) if !kernel.tuned => &[],
            _ => &kernel.archs[..1],
        };
        jobs.extend(archs.iter().map(|&arch| (kernel, arch)));
    }
    jobs
}
