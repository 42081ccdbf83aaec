//! Finds NVRTC and binds the few calls that we make.

use std::env::consts::DLL_PREFIX;
use std::ffi::{c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::Error;

pub type Program = *mut c_void;
type Strings = *const *const c_char;

/// Each returns 0 on success.
pub struct Api {
    pub version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int,
    pub create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    pub compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    pub destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    pub log: Output,
    pub cubin: Output,
}

/// The pair of calls that fetches one result of a compilation.
pub struct Output {
    pub size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    pub bytes: unsafe extern "C" fn(Program, *mut u8) -> c_int,
}

const MAJOR_VERSIONS: [u32; 2] = [13, 12];

/// Loads `ATTN_NVRTC`, or else the newest NVRTC whose major version is at most `newest_major`.
pub fn load(newest_major: u32) -> Result<Api, Error> {
    if let Some(path) = std::env::var_os("ATTN_NVRTC").filter(|path| !path.is_empty()) {
        let unusable = |cause| Error::Missing(format!("ATTN_NVRTC={} can't be loaded ({cause})", path.display()));
        return open(Path::new(&path)).map_err(unusable);
    }
    let names: Vec<String> = MAJOR_VERSIONS.into_iter().filter(|&major| major <= newest_major).map(file_name).collect();
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let toolkits = toolkits.chain(["/usr/local/cuda".into()]);
    let in_toolkits = toolkits.flat_map(|root| ["lib64", "lib", "bin"].map(|folder| root.join(folder)));
    // Under an empty folder a name stays bare, and the loader searches for it.
    let folders: Vec<PathBuf> = [PathBuf::new()].into_iter().chain(in_toolkits).collect();
    let mut candidates = names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    let not_found = || Error::Missing(format!("none of {names:?} was found"));
    candidates.find_map(|path| open(&path).ok()).ok_or_else(not_found)
}

fn file_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

fn open(path: &Path) -> Result<Api, String> {
    bind(path).map_err(|error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
}

fn bind(path: &Path) -> Result<Api, libloading::Error> {
    // NVRTC asks the loader for its builtins by name, which finds the ones beside it only if they are already loaded.
    let siblings = path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let builtins = format!("{DLL_PREFIX}nvrtc-builtins{}", if cfg!(windows) { "64" } else { ".so" });
    for file in siblings.filter(|file| file.file_name().to_string_lossy().starts_with(&builtins)) {
        // SAFETY: it is a part of the NVRTC that the user installed, which runs nothing harmful when it loads.
        std::mem::forget(unsafe { Library::new(file.path()) });
    }
    // SAFETY: likewise. The types are those of `nvrtc.h`, and the library is leaked, so the pointers stay valid.
    unsafe {
        let library: &'static Library = Box::leak(Box::new(Library::new(path)?));
        Ok(Api {
            version: *library.get("nvrtcVersion")?,
            create: *library.get("nvrtcCreateProgram")?,
            compile: *library.get("nvrtcCompileProgram")?,
            destroy: *library.get("nvrtcDestroyProgram")?,
            log: Output { size: *library.get("nvrtcGetProgramLogSize")?, bytes: *library.get("nvrtcGetProgramLog")? },
            cubin: Output { size: *library.get("nvrtcGetCUBINSize")?, bytes: *library.get("nvrtcGetCUBIN")? },
        })
    }
}
