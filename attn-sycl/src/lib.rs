//! SYCL's runtime, through a generated host library.
//!
//! The library is embedded and loaded at first use, so a program starts on a machine without SYCL. The traits exist in
//! every build, and the code behind them only where DPC++ was configured.
//!
//! This crate is private to attnsmith.

#[cfg(dpcpp)]
mod host;
#[cfg(dpcpp)]
mod library;

use std::path::Path;

/// An error is the runtime's own message.
pub type Result<T> = std::result::Result<T, String>;

/// The process's runtime, or what is missing and how to get it.
pub fn driver() -> Result<&'static dyn Driver> {
    #[cfg(dpcpp)]
    return host::driver();
    #[cfg(not(dpcpp))]
    Err(option_env!("ATTN_NOT_BUILT").unwrap_or("attn-sycl was built without its feature `driver`").to_owned())
}

/// Devices and kernels.
pub trait Driver: Sync {
    /// Intel's GPUs, and then CPUs.
    fn device_count(&self) -> Result<u32>;

    /// A new in-order queue, in the default context.
    fn open(&'static self, ordinal: u32) -> Result<Box<dyn Queue>>;

    /// A reference of our own to another library's queue.
    ///
    /// # Safety
    /// `queue` must be the address of a `sycl::queue` of the runtime that is loaded.
    unsafe fn share(&'static self, queue: usize) -> Result<Box<dyn Queue>>;

    /// Loads a shared library for good.
    ///
    /// # Safety
    /// It must have been compiled from generated kernels.
    unsafe fn load(&self, library: &[u8]) -> Result<()>;

    /// The launcher of this name, in the host library or in one that was loaded.
    fn kernel(&self, symbol: &str) -> Option<Kernel>;

    /// The compiler of the host library, and its version.
    fn built_with(&self) -> (&'static Path, &'static str);
}

/// A `sycl::queue`. Addresses are those of unified shared memory.
pub trait Queue: Send + Sync {
    /// Of the `sycl::queue`.
    fn address(&self) -> usize;

    /// Asks the device.
    fn describe(&self) -> Result<Description>;

    /// Whether both have one device and one context.
    fn shares_memory_with(&self, other: &dyn Queue) -> Result<bool>;

    /// Device memory, aligned to 64 bytes.
    fn allocate(&self, bytes: usize) -> Result<usize>;

    /// Waits for the queue, and frees.
    ///
    /// # Safety
    /// `memory` must come from `allocate`, and not be used again.
    unsafe fn free(&self, memory: usize) -> Result<()>;

    /// Enqueues a fill with zeros.
    ///
    /// # Safety
    /// The bytes must be writable until it has finished.
    unsafe fn clear(&self, memory: usize, bytes: usize) -> Result<()>;

    /// Enqueues a copy. Either side may be the host's.
    ///
    /// # Safety
    /// Both must stay allocated until it has finished, and they must not overlap.
    unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()>;

    /// Enqueues a kernel.
    ///
    /// # Safety
    /// `arguments` must be the kernel's struct, with valid addresses in it, and `slots` hold at least its slots. Both
    /// must be aligned to 8 bytes.
    unsafe fn launch(&self, kernel: Kernel, arguments: &[u8], slots: &[u8], groups: u32) -> Result<()>;

    /// Waits for the work so far, and gives its first failure.
    fn wait(&self) -> Result<()>;
}

/// A launcher in a library that is never unloaded.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(#[cfg(dpcpp)] host::Launcher, ());

/// What a queue's device has.
#[derive(Clone, Debug)]
pub struct Description {
    /// For people.
    pub name: String,
    /// Local memory of a work-group.
    pub local_bytes: u32,
    /// Work-items of a work-group.
    pub threads: u32,
    /// On a GPU, its vector engines.
    pub compute_units: u32,
    /// The columns of its `joint_matrix` tiles, or 0 without XMX.
    pub matrix_lanes: u32,
    /// If not, it is a CPU.
    pub is_gpu: bool,
    /// Of the queue.
    pub is_in_order: bool,
    /// Whether it has f16, and sub-groups of 16.
    pub is_capable: bool,
    /// Whether it also has sub-groups of 8.
    pub has_8_lanes: bool,
}
