//! Shared libraries that are loaded from memory.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use libloading::Library;

use crate::Result;

/// # Safety
/// The library's initialisers are run.
pub unsafe fn open(bytes: &[u8]) -> Result<Library> {
    // The loader takes a path that it has seen for the same library, so no name may come twice.
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    let prefix = format!("attnsmith-{}-", OPENED.fetch_add(1, Ordering::Relaxed));
    let written = tempfile::Builder::new().prefix(&prefix).suffix(".so").tempfile();
    let file = written.and_then(|mut file| file.write_all(bytes).map(|()| file));
    let file = file.map_err(|error| format!("the temporary folder can't be written: {error}; set TMPDIR"))?;
    // SAFETY: this is the function's own condition. The mapping outlives the file's name.
    unsafe { Library::new(file.path()) }.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        format!(
            "a SYCL library can't be loaded: {cause}. Install the runtime of DPC++ {} (intel-sycl-rt) and put it on the \
             loader's path; TMPDIR must allow programs to run",
            env!("ATTN_BUILT_VERSION")
        )
    })
}
