//! Opens the device that the command line names.

use std::any::Any;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use attn_spec::did_you_mean;
use attnsmith::{Cpu, Device, Implementation};

/// Each but the first needs the Cargo feature of its name.
const KINDS: [&str; 5] = ["cpu", "cuda", "sycl", "npu", "npu-model"];

/// The value of `--device`: `KIND` or `KIND:N`.
#[derive(Clone, Copy, Debug)]
pub struct DeviceName {
    kind: &'static str,
    ordinal: usize,
}

impl FromStr for DeviceName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase();
        let (kind, ordinal) = name.split_once(':').unwrap_or((&name, "0"));
        let Some(kind) = KINDS.into_iter().find(|known| *known == kind) else {
            bail!("there is no back end for `{text}`; {}", did_you_mean(kind, &KINDS));
        };
        let ordinal = ordinal.parse().ok().with_context(|| format!("`{ordinal}` is not a device's number"))?;
        ensure!(kind != "cpu" || ordinal == 0, "there is only one `cpu`");
        Ok(Self { kind, ordinal })
    }
}

/// A command that works on any device.
pub trait OnDevice {
    fn run<D: Device>(&self, device: &D, implementation: Implementation) -> Result<()>;
}

/// Where, and with which kernels, a command runs.
pub struct Target {
    pub device: Option<DeviceName>,
    pub implementation: Option<Implementation>,
    pub shared_memory: Option<usize>,
}

impl Target {
    /// For a command that opens no device.
    pub fn require_unset(&self) -> Result<()> {
        ensure!(
            self.device.is_none() && self.implementation.is_none() && self.shared_memory.is_none(),
            "this command runs no kernel, so options such as `--device` and `--implementation` don't apply to it"
        );
        Ok(())
    }

    /// For a command that needs an NVIDIA GPU: a way to open it.
    #[cfg(feature = "cuda")]
    pub fn cuda(&self) -> Result<impl FnOnce() -> Result<attnsmith::Cuda>> {
        let DeviceName { kind, ordinal } = self.device.unwrap_or(DeviceName { kind: "cuda", ordinal: 0 });
        ensure!(kind == "cuda", "this command is for NVIDIA GPUs, and `--device` is `{kind}`");
        Ok(move || open_cuda(ordinal, self.shared_memory))
    }

    pub fn run(&self, command: &impl OnDevice) -> Result<()> {
        let implementation = self.implementation.unwrap_or_default();
        let names_cuda = self.device.is_some_and(|name| name.kind == "cuda");
        ensure!(names_cuda || self.shared_memory.is_none(), "`--shared-memory` needs `--device cuda`");
        let Some(DeviceName { kind, ordinal }) = self.device else {
            return match open_cuda(0, None) {
                Ok(gpu) => command.run(&gpu, implementation),
                Err(reason) => {
                    eprintln!("note: using the CPU: {reason}");
                    command.run(&Cpu::new(), implementation)
                }
            };
        };
        match kind {
            "cpu" => command.run(&Cpu::new(), implementation),
            "cuda" => command.run(&open_cuda(ordinal, self.shared_memory)?, implementation),
            #[cfg(feature = "sycl")]
            "sycl" => command.run(&attnsmith::Sycl::new(ordinal)?, implementation),
            #[cfg(feature = "npu")]
            "npu" => command.run(&attnsmith::Npu::new(ordinal)?, implementation),
            #[cfg(feature = "npu")]
            "npu-model" => command.run(&attnsmith::Npu::through(&attn_npu_model::install()?, ordinal)?, implementation),
            _ => bail!("this program was built without the `{}` feature", kind.trim_end_matches("-model")),
        }
    }
}

pub fn is_cpu(device: &impl Device) -> bool {
    (device as &dyn Any).is::<Cpu>()
}

#[cfg(feature = "cuda")]
fn open_cuda(ordinal: usize, shared_memory: Option<usize>) -> Result<attnsmith::Cuda> {
    Ok(attnsmith::Cuda::new(ordinal)?.with_shared_memory(shared_memory.unwrap_or(usize::MAX)))
}

#[cfg(not(feature = "cuda"))]
fn open_cuda(_: usize, _: Option<usize>) -> Result<Cpu> {
    bail!("this program was built without the `cuda` feature")
}
