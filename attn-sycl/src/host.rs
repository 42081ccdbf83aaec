//! The traits, over the bindings of the generated header.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::{LazyLock, Mutex, PoisonError};

use libloading::Library;

use self::bindings::{AttnDevice, AttnError, AttnKernel, AttnQueue, Host};
use crate::{Description, Driver, Kernel, Queue, Result, library};

#[allow(dead_code, non_camel_case_types, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));

    impl Host {
        pub fn library(&self) -> &libloading::Library {
            &self.__library
        }
    }
}

pub type Launcher = AttnKernel;

struct Runtime {
    host: Host,
    /// SYCL keeps pointers into them, so they are never unloaded.
    kernels: Mutex<Vec<Library>>,
}

pub fn driver() -> Result<&'static dyn Driver> {
    static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
        // SAFETY: the build script compiled the library and made the bindings from one header.
        let host = unsafe { Host::from_library(library::open(include_bytes!(concat!(env!("OUT_DIR"), "/host.so")))?) };
        Ok(Runtime { host: host.map_err(|error| error.to_string())?, kernels: Mutex::default() })
    });
    Ok(RUNTIME.as_ref().map_err(String::clone)?)
}

/// Calls a function of the header, which gives the text of what it caught.
fn checked(call: impl FnOnce(*mut AttnError) -> c_int) -> Result<()> {
    let mut error = AttnError::default();
    if call(&raw mut error) == 0 { Ok(()) } else { Err(text(&error.text)) }
}

/// As `checked`, for a function that writes one value.
fn fetched<T>(mut value: T, call: impl FnOnce(*mut T, *mut AttnError) -> c_int) -> Result<T> {
    checked(|error| call(&raw mut value, error)).map(|()| value)
}

fn text(letters: &[c_char]) -> String {
    let bytes: Vec<u8> = letters.iter().map(|&letter| letter as u8).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

impl Driver for Runtime {
    fn device_count(&self) -> Result<u32> {
        // SAFETY: it writes only its two results.
        fetched(0, |count, error| unsafe { self.host.attn_sycl_count(count, error) })
    }

    fn open(&'static self, ordinal: u32) -> Result<Box<dyn Queue>> {
        // SAFETY: it writes only its two results, and checks the ordinal.
        let raw = fetched(null_mut(), |queue, error| unsafe { self.host.attn_sycl_open(ordinal, queue, error) })?;
        Ok(Box::new(Owned { host: &self.host, raw }))
    }

    unsafe fn share(&'static self, theirs: usize) -> Result<Box<dyn Queue>> {
        let theirs = with_exposed_provenance(theirs);
        // SAFETY: the caller vouches for the queue.
        let raw = fetched(null_mut(), |queue, error| unsafe { self.host.attn_sycl_share(theirs, queue, error) })?;
        Ok(Box::new(Owned { host: &self.host, raw }))
    }

    unsafe fn load(&self, bytes: &[u8]) -> Result<()> {
        // SAFETY: a generated library's initialisers only register its kernels.
        let library = unsafe { library::open(bytes)? };
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner).push(library);
        Ok(())
    }

    fn kernel(&self, symbol: &str) -> Option<Kernel> {
        let kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the address is only read here. Launching is `unsafe` itself.
        let find = |library: &Library| unsafe { library.get::<Launcher>(symbol) }.ok().map(|launcher| *launcher);
        kernels.iter().chain([self.host.library()]).find_map(find).map(|launcher| Kernel(launcher, ()))
    }

    fn built_with(&self) -> (&'static Path, &'static str) {
        (Path::new(env!("ATTN_BUILT_WITH")), env!("ATTN_BUILT_VERSION"))
    }
}

/// A `sycl::queue` on the heap, which is valid until this is dropped.
struct Owned {
    host: &'static Host,
    raw: *mut AttnQueue,
}

// SAFETY: SYCL's queues are thread-safe.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

impl Queue for Owned {
    fn address(&self) -> usize {
        self.raw.expose_provenance()
    }

    fn describe(&self) -> Result<Description> {
        // SAFETY: the queue is valid, and it writes only its two results.
        let describe = |about, error| unsafe { self.host.attn_sycl_describe(self.raw, about, error) };
        let about = fetched(AttnDevice::default(), describe)?;
        Ok(Description {
            name: text(&about.name),
            local_bytes: about.local_bytes,
            threads: about.threads,
            compute_units: about.compute_units,
            matrix_lanes: about.matrix_lanes,
            is_gpu: about.is_gpu != 0,
            is_in_order: about.is_in_order != 0,
            is_capable: about.has_half != 0 && about.has_16_lanes != 0,
            has_8_lanes: about.has_8_lanes != 0,
        })
    }

    fn shares_memory_with(&self, other: &dyn Queue) -> Result<bool> {
        let other = with_exposed_provenance(other.address());
        // SAFETY: both queues are valid.
        Ok(fetched(0, |same, error| unsafe { self.host.attn_sycl_compare(self.raw, other, same, error) })? != 0)
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        // SAFETY: the queue is valid, and it writes only its two results.
        let allocate = |memory, error| unsafe { self.host.attn_sycl_allocate(self.raw, bytes as u64, memory, error) };
        Ok(fetched(null_mut(), allocate)?.expose_provenance())
    }

    unsafe fn free(&self, memory: usize) -> Result<()> {
        // SAFETY: these are this function's own conditions.
        checked(|error| unsafe { self.host.attn_sycl_free(self.raw, pointer(memory), error) })
    }

    unsafe fn clear(&self, memory: usize, bytes: usize) -> Result<()> {
        // SAFETY: these are this function's own conditions.
        checked(|error| unsafe { self.host.attn_sycl_clear(self.raw, pointer(memory), bytes as u64, error) })
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: these are this function's own conditions.
        checked(|error| unsafe { self.host.attn_sycl_copy(self.raw, pointer(to), pointer(from), bytes as u64, error) })
    }

    unsafe fn launch(&self, kernel: Kernel, arguments: &[u8], slots: &[u8], groups: u32) -> Result<()> {
        let launcher = kernel.0.ok_or("the kernel's address is null")?;
        // SAFETY: these are this function's own conditions, and the launcher copies both before it returns.
        checked(|error| unsafe { launcher(self.raw, arguments.as_ptr().cast(), slots.as_ptr().cast(), groups, error) })
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the queue is valid.
        checked(|error| unsafe { self.host.attn_sycl_wait(self.raw, error) })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the queue is not used again. After a failure there is nothing else to do with it.
        let _ = checked(|error| unsafe { self.host.attn_sycl_close(self.raw, error) });
    }
}
