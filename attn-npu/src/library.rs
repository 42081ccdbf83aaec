//! What bisheng makes of a generated source.

use std::ffi::c_void;
use std::io::Write;

use libloading::Library;

use crate::acl::{Handle, cause};

/// Enqueues a kernel, given its blocks, its stream and a pointer to each of its one or two arguments.
pub type Launcher = unsafe extern "C" fn(u32, Handle, *const c_void, *const c_void);

/// Kernels with their launchers. It is never unloaded, since a captured graph may outlive any owner.
pub struct KernelLibrary(&'static Library);

impl KernelLibrary {
    /// # Safety
    /// The bytes must be a shared library that was compiled from a generated source.
    pub unsafe fn load(bytes: &[u8]) -> Result<Self, String> {
        // The loader takes a name that it has seen for the same library, so the name is long enough never to repeat.
        let file = tempfile::Builder::new().prefix("attnsmith-").rand_bytes(24).suffix(".so").tempfile();
        let file = file.and_then(|mut file| file.write_all(bytes).map(|()| file));
        let file = file.map_err(|error| format!("can't write a kernel to the temporary folder: {error}"))?;
        // SAFETY: this is the function's own condition.
        let library = unsafe { Library::new(file.path()) }.map_err(|error| cause(&error))?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// The launcher of the kernel with this name.
    pub fn launcher(&self, kernel: &str) -> Result<Launcher, String> {
        // SAFETY: every symbol with this prefix is a launcher.
        let symbol = unsafe { self.0.get::<Launcher>(&*format!("attnsmith_{kernel}")) };
        symbol.map(|symbol| *symbol).map_err(|error| cause(&error))
    }
}
