//! The calls of ACL that attnsmith makes.
//!
//! They are declared here so that a program builds, and starts, without CANN. Where CANN is configured, the build fails
//! unless each has the type, and each constant the value, that bindgen reads from the installed `acl.h`.

#![allow(non_snake_case, missing_docs, reason = "the names are the vendor's, who documents them")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libloading::Library;

use crate::{Cann, INSTALL};

#[cfg(acl_headers)]
#[allow(warnings, clippy::all, reason = "it is generated")]
mod bound {
    include!(concat!(env!("OUT_DIR"), "/acl.rs"));
}

/// An address on the device, a stream or a graph.
pub type Handle = *mut c_void;

macro_rules! declare {
    ($(const $constant:ident: $type:ty = $value:literal;)* $(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        $(pub const $constant: $type = $value;)*

        /// The loaded library.
        pub struct Acl {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        #[cfg(acl_headers)]
        const _: () = {
            $(assert!($constant == bound::$constant);)*
            $(let _: unsafe extern "C" fn($($argument),*) -> $result = bound::$name;)*
        };

        /// # Safety
        /// The library must be ACL, and stay loaded.
        unsafe fn resolve(library: &Library) -> Result<Acl, libloading::Error> {
            // SAFETY: these are the types that `acl.h` gives the symbols.
            unsafe { Ok(Acl { $($name: *library.get(stringify!($name))?,)* }) }
        }
    };
}

declare! {
    const ACL_ERROR_REPEAT_INITIALIZE: c_int = 100002;
    const ACL_MEM_MALLOC_HUGE_FIRST: c_uint = 0;
    const ACL_MEMCPY_HOST_TO_DEVICE: c_uint = 1;
    const ACL_MEMCPY_DEVICE_TO_HOST: c_uint = 2;
    const ACL_MEMCPY_DEVICE_TO_DEVICE: c_uint = 3;
    const ACL_DEV_ATTR_CUBE_CORE_NUM: c_uint = 102;
    const ACL_RT_THREAD_LEVEL: c_uint = 0;
    const ACL_MODEL_RI_CAPTURE_MODE_GLOBAL: c_uint = 0;

    fn aclInit(*const c_char) -> c_int;
    fn aclGetRecentErrMsg() -> *const c_char;
    fn aclrtGetLastError(c_uint) -> c_int;
    fn aclrtGetSocName() -> *const c_char;
    fn aclrtSetDevice(i32) -> c_int;
    fn aclrtGetDeviceInfo(u32, c_uint, *mut i64) -> c_int;
    fn aclrtCreateStream(*mut Handle) -> c_int;
    fn aclrtSynchronizeStream(Handle) -> c_int;
    fn aclrtSynchronizeDevice() -> c_int;
    fn aclrtMalloc(*mut Handle, usize, c_uint) -> c_int;
    fn aclrtFree(Handle) -> c_int;
    fn aclrtMemcpy(Handle, usize, *const c_void, usize, c_uint) -> c_int;
    fn aclrtMemcpyAsync(Handle, usize, *const c_void, usize, c_uint, Handle) -> c_int;
    fn aclrtMemset(Handle, usize, i32, usize) -> c_int;
    fn aclrtMemsetAsync(Handle, usize, i32, usize, Handle) -> c_int;

    // Graphs are the caller's business. Only the conformance suite makes these calls.
    fn aclmdlRICaptureBegin(Handle, c_uint) -> c_int;
    fn aclmdlRICaptureEnd(Handle, *mut Handle) -> c_int;
    fn aclmdlRIExecuteAsync(Handle, Handle) -> c_int;
    fn aclmdlRIDestroy(Handle) -> c_int;
}

impl Acl {
    /// Loads an installation's library for the rest of the process.
    pub fn load(cann: &Cann) -> Result<Self, String> {
        let path = cann.0.join("lib64/libascendcl.so");
        let unusable = |error| format!("{} can't be used ({}); {INSTALL}", path.display(), cause(&error));
        // SAFETY: the user names this folder as CANN's, and the library is never unloaded.
        unsafe { resolve(Box::leak(Box::new(Library::new(&path).map_err(unusable)?))).map_err(unusable) }
    }

    /// The name of the current device's chip.
    pub fn chip(&self) -> String {
        // SAFETY: the call has no argument, and gives null or a C string.
        unsafe { text((self.aclrtGetSocName)()) }
    }

    /// What went wrong in this thread's last call that failed.
    pub fn recent_error(&self) -> String {
        // SAFETY: as in `chip`.
        unsafe { text((self.aclGetRecentErrMsg)()) }
    }
}

/// The loader's own words, which libloading keeps as the source.
pub(crate) fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller gives null or a C string.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
}
