//! The driver and one GPU's properties.

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use cudarc::driver::{CudaContext, sys};

use super::During;
use super::loader::Modules;
use crate::error::fail;
use crate::{Error, ErrorKind, Result};

/// TMA came with CUDA 12.
const OLDEST_DRIVER: u32 = 12;
const INSTALL: &str = "install an NVIDIA driver of version 525 or later; in a container, also give it the GPU";

/// What a `Cuda` and its clones share.
pub struct Card {
    pub context: Arc<CudaContext>,
    pub name: String,
    /// Major and minor.
    pub capability: (u32, u32),
    /// The newest major version of CUDA that the driver supports.
    pub driver: u32,
    driver_minor: u32,
    pub multiprocessors: u32,
    /// The most that a thread block can have.
    pub shared_bytes: u32,
    pub l2_bytes: u32,
    pub modules: Modules,
    pub steps: super::steps::Loaded,
}

/// A card as a `Cuda` sees it, for attnsmith's own tools.
pub struct Traits {
    pub name: String,
    pub arch: String,
    pub driver: u32,
    pub multiprocessors: u32,
    pub shared_bytes: u32,
}

impl Card {
    pub fn new(context: Arc<CudaContext>) -> Result<Self> {
        let what = "reading the GPU's properties";
        let attribute = |which| context.attribute(which).during(what).map(i32::cast_unsigned);
        let (name, (major, minor)) = (context.name().during(what)?, context.compute_capability().during(what)?);
        if major < 8 {
            fail!(Unsupported, "{name} has compute capability {major}.{minor}, but attnsmith needs 8.0 or later");
        }
        let (driver, driver_minor) = driver_version()?;
        Ok(Self {
            name,
            capability: (major as u32, minor as u32),
            driver,
            driver_minor,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            modules: Modules::default(),
            steps: Default::default(),
            context,
        })
    }

    /// What to compile for.
    pub fn arch(&self) -> String {
        let (major, minor) = self.capability;
        format!("{major}{minor}{}", if self.has_wgmma() { "a" } else { "" })
    }

    /// Whether a kernel can overlap the one before it. Graphs can capture that from CUDA 12.3 on.
    pub fn starts_early(&self) -> bool {
        self.capability.0 >= 9 && (self.driver, self.driver_minor) >= (12, 3)
    }

    pub fn has_wgmma(&self) -> bool {
        self.capability == (9, 0)
    }
}

/// The primary context of a GPU.
pub fn open(ordinal: usize) -> Result<Arc<CudaContext>> {
    // cudarc panics if the library is missing.
    let library = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: the driver's library runs nothing harmful when it loads.
    let Ok(_loaded) = (unsafe { libloading::Library::new(library) }) else {
        fail!(Unavailable, "there is no CUDA driver ({library} was not found); {INSTALL}");
    };
    let unavailable = |error: Error| Error::new(ErrorKind::Unavailable, format!("{error}; {INSTALL}"));
    let count = CudaContext::device_count().during("looking for a GPU").map_err(unavailable)?;
    if ordinal >= count as usize {
        fail!(Unavailable, "there is no GPU {ordinal}: CUDA sees {count}, numbered from 0; check CUDA_VISIBLE_DEVICES");
    }
    CudaContext::new(ordinal).during("opening the GPU")
}

/// Major and minor.
fn driver_version() -> Result<(u32, u32)> {
    let mut version: c_int = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().during("reading the driver's version")?;
    let major = version as u32 / 1000;
    if major < OLDEST_DRIVER {
        fail!(Unavailable, "the driver supports CUDA {major}, but attnsmith needs {OLDEST_DRIVER}; {INSTALL}");
    }
    Ok((major, version as u32 % 1000 / 10))
}
