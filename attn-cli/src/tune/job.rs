//! The kernels that a command tunes.

use attn_codegen::cuda::schedule::Space;
use attn_spec::cuda::{Family, SHARED_SM90};
use attn_spec::{DType, Key};
use attnsmith::Cuda;
use serde::{Deserialize, Serialize};

/// What the parent has to know of the GPU, which only the worker opens.
#[derive(Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub arch: String,
    pub driver: u32,
    pub multiprocessors: usize,
    pub shared_bytes: u32,
}

impl Gpu {
    pub fn of(cuda: &Cuda) -> Self {
        let traits = cuda.traits();
        let (driver, shared_bytes, multiprocessors) = (traits.driver, traits.shared_bytes, traits.multiprocessors);
        Self { name: traits.name, arch: traits.arch, driver, multiprocessors: multiprocessors as usize, shared_bytes }
    }
}

/// Which of a key's kernels.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
pub enum Kind {
    /// For prompts
    Tiled,
    /// For up to 16 queries
    Decode,
}

/// One kernel of one key.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Job {
    /// Among the command's keys.
    pub key: usize,
    pub kind: Kind,
    /// Whether the tiled kernel is that of the Ampere family, whatever the GPU.
    pub portable: bool,
    /// Whether it has the other 16-bit type than the key.
    pub other_type: bool,
}

impl Job {
    pub fn space(self, keys: &[Key], gpu: &Gpu) -> Result<Space, &'static str> {
        let has_wgmma = gpu.arch == "90a" && gpu.shared_bytes >= SHARED_SM90;
        let family = match self.kind {
            Kind::Tiled if has_wgmma && !self.portable => Family::Hopper,
            Kind::Tiled => Family::Ampere,
            Kind::Decode => Family::Decode,
        };
        let key = &keys[self.key];
        let other = if key.dtype == DType::F16 { DType::Bf16 } else { DType::F16 };
        Space::new(
            &Key { dtype: if self.other_type { other } else { key.dtype }, ..key.clone() },
            family,
            gpu.shared_bytes,
        )
    }
}
