//! Opens the device that the command line names.

use std::any::Any;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use attnsmith::{Cpu, Device, Implementation};

/// The value of `--device`.
#[derive(Clone, Copy, Debug)]
pub enum DeviceName {
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase();
        match (name.as_str(), name.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            _ => bail!("this version has no back end for `{text}`; use cpu, cuda or cuda:N"),
        }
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

    pub fn run(&self, command: &impl OnDevice) -> Result<()> {
        let implementation = self.implementation.unwrap_or_default();
        let names_gpu = matches!(self.device, Some(DeviceName::Cuda(_)));
        ensure!(names_gpu || self.shared_memory.is_none(), "`--shared-memory` needs `--device cuda`");
        match self.device {
            Some(DeviceName::Cpu) => command.run(&Cpu::new(), implementation),
            Some(DeviceName::Cuda(ordinal)) => command.run(&open_cuda(ordinal, self.shared_memory)?, implementation),
            None => match open_cuda(0, None) {
                Ok(gpu) => command.run(&gpu, implementation),
                Err(reason) => {
                    eprintln!("note: using the CPU: {reason}");
                    command.run(&Cpu::new(), implementation)
                }
            },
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
