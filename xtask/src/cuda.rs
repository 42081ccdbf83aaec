//! Compiles the CUDA kernels, which needs no GPU.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use attn_codegen::Spec;
use attn_codegen::cuda::schedule::shipped_schedules;
use attn_codegen::cuda::{Kernel, kernels, steps};
use attn_nvrtc::Compiler;
use attn_spec::cuda::Family;
use attn_spec::{DType, Features, Key, Variant};
use rayon::prelude::*;

use crate::tools::{Python, output, root};

const SPEC_FOLDERS: [&str; 2] = ["specs", "examples"];

/// A kernel and an architecture.
type Job<'a> = (&'a Kernel, &'static str);
/// A kernel, with the words of its key.
type Described = (Kernel, Vec<String>);

pub fn check_all() -> Result<()> {
    let kernels = all_kernels()?;
    let (shipped, wanted) = (shipped_schedules().map_err(Error::msg)?, wanted());
    let tuned: Vec<Kernel> = shipped.iter().map(|(space, schedule)| space.kernel(*schedule)).collect();
    let jobs = kernels.iter().flat_map(|(kernel, _)| kernel.archs.iter().map(move |&arch| (kernel, arch)));
    let tuned = tuned.iter().filter(|kernel| kernel.name.contains(&wanted)).map(|kernel| (kernel, "90a"));
    compile(&jobs.chain(tuned).collect::<Vec<_>>())
}

pub fn check_sample() -> Result<()> {
    let (kernels, probes) = (all_kernels()?, [probe(Family::Ampere, "sm80.cu")?, probe(Family::Hopper, "sm90.cu")?]);
    let probes = probes.iter().map(|probe| (probe, probe.archs[0]));
    compile(&sample(&kernels).into_iter().chain(probes).collect::<Vec<_>>())
}

/// A test kernel that the GPU's checks append to a generated one, and that a change to the templates can break.
fn probe(family: Family, file: &str) -> Result<Kernel> {
    let variant = Variant { features: Features { causal: true, ..Features::default() }, custom: None };
    let mut kernels = kernels(&Key::new(DType::Bf16, 128, 128, variant)).into_iter();
    let mut kernel = kernels.find(|kernel| kernel.launch.family == family).context("no such kernel")?;
    for name in ["common.cu", file] {
        kernel.source += &std::fs::read_to_string(root().join("attn-conformance/src/checks/ptx").join(name))?;
    }
    (kernel.name, kernel.tuned) = (format!("{}_probe", kernel.name), false);
    Ok(kernel)
}

fn compile(jobs: &[Job]) -> Result<()> {
    let compiler = compiler()?;
    let compile = |&(kernel, arch): &Job| match compiler.compile(&kernel.name, &kernel.source, arch) {
        Ok(compiled) if kernel.tuned && compiled.spill_bytes > 0 => {
            Some(format!("{} spills {} bytes on sm_{arch}", kernel.name, compiled.spill_bytes))
        }
        Ok(_) => None,
        Err(error) => Some(error.to_string()),
    };
    let faults: Vec<String> = jobs.par_iter().filter_map(compile).inspect(|fault| eprintln!("{fault}")).collect();
    ensure!(faults.is_empty(), "{} of {} compilations failed or spilled", faults.len(), jobs.len());
    println!("NVRTC {} compiled {} cubins", compiler.version(), jobs.len());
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

/// What a kernel's name must contain, for work on a few.
fn wanted() -> String {
    std::env::var("ATTN_KERNELS").unwrap_or_default()
}

/// Of every spec file, whatever the Cargo features.
fn all_kernels() -> Result<Vec<Described>> {
    let mut keys = HashSet::new();
    for folder in SPEC_FOLDERS {
        for entry in root().join(folder).read_dir().with_context(|| format!("can't read {folder}/"))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "toml") {
                keys.extend(Spec::read(&path)?.keys());
            }
        }
    }
    let described = keys.iter().flat_map(|key| kernels(key).into_iter().map(|kernel| (kernel, key.words())));
    let mut all: Vec<Described> = described.chain([(steps::module(), Vec::new())]).collect();
    all.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    let wanted = wanted();
    all.retain(|(kernel, _)| kernel.name.contains(&wanted));
    ensure!(!all.is_empty(), "no kernel's name contains `{wanted}`");
    Ok(all)
}

/// A few jobs in which each kind of kernel has each of its architectures, types and features, and each tuned
/// kind each of its tilings, at least once.
fn sample(kernels: &[Described]) -> Vec<Job<'_>> {
    let mut candidates = Vec::new();
    for (kernel, words) in kernels {
        // Kernels of one kind are printed from the same main template.
        let (kind, launch) = (kernel.fragments().last().map(|(name, _)| name), kernel.launch);
        // Head dims and tile sizes change only numbers, and with them the registers of a kernel that must not spill.
        let is_dims = |word: &str| word.strip_prefix('d').is_some_and(|rest| rest.starts_with(char::is_numeric));
        let words = words.iter().filter(|word| kernel.tuned || !is_dims(word)).cloned();
        let tile = kernel.tuned.then_some((launch.rows, launch.keys));
        let tiling = format!("{:?}", (tile, launch.threads, launch.slices > 1));
        for &arch in kernel.archs {
            let traits = words.clone().chain([tiling.clone(), arch.to_owned()]);
            candidates.push(((kernel, arch), traits.map(|it| (kind, launch.family, it)).collect::<HashSet<_>>()));
        }
    }
    let mut jobs = Vec::new();
    while let Some((job, covered)) = candidates.iter().max_by_key(|(_, traits)| traits.len()).cloned() {
        jobs.push(job);
        candidates.retain_mut(|(_, traits)| {
            traits.retain(|it| !covered.contains(it));
            !traits.is_empty()
        });
    }
    jobs
}
