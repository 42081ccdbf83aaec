//! From source to a cubin.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use crate::Error;
use crate::library::{self, Api, Output, Program};

/// Beside the architecture. They are part of a cache key.
pub const OPTIONS: [&str; 3] = ["--std=c++17", "-default-device", "--ptxas-options=-v"];

/// NVRTC. Several threads may compile at once.
pub struct Compiler {
    api: Api,
    version: String,
}

/// A cubin, and what the assembler said about it.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// The machine code.
    pub cubin: Vec<u8>,
    /// The most registers that a thread of any of its kernels starts with.
    pub registers: usize,
    /// Bytes of registers that its kernels store to local memory.
    pub spill_bytes: usize,
    /// Warnings and statistics.
    pub log: String,
}

impl Compiled {
    /// Whether the assembler made each `wgmma` wait for the one before, which it does when registers are short.
    pub fn is_serialised(&self) -> bool {
        self.log.contains("instructions are serialized")
    }
}

impl Compiler {
    /// The process's NVRTC: `ATTN_NVRTC`, or the newest on the loader's path or in the toolkit.
    pub fn load() -> Result<&'static Self, Error> {
        Self::load_for_driver(u32::MAX)
    }

    /// As [`load`](Self::load), but the search passes over versions whose output this major CUDA version can't run.
    pub fn load_for_driver(major: u32) -> Result<&'static Self, Error> {
        // A failure is not kept: a caller may install NVRTC, or name it, and try again.
        static LOADED: OnceLock<Compiler> = OnceLock::new();
        if let Some(compiler) = LOADED.get() {
            return Ok(compiler);
        }
        let (api, mut version) = (library::load(major)?, (0, 0));
        // SAFETY: it writes one integer through each pointer.
        unsafe { (api.version)(&mut version.0, &mut version.1) };
        Ok(LOADED.get_or_init(|| Self { api, version: format!("{}.{}", version.0, version.1) }))
    }

    /// As in `13.0`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Compiles self-contained CUDA C++ for an architecture such as `80` or `90a`.
    pub fn compile(&self, name: &str, source: &str, arch: &str) -> Result<Compiled, Error> {
        let refused = |log| Error::Refused { name: name.into(), arch: arch.into(), version: self.version.clone(), log };
        let text = |text: &str| CString::new(text).map_err(|error| refused(error.to_string()));
        let (source, file, target) = (text(source)?, text(&format!("{name}.cu"))?, format!("-arch=sm_{arch}"));
        let options: Vec<CString> = OPTIONS.into_iter().chain([&*target]).map(text).collect::<Result<_, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the strings end in NUL and outlive the calls, and the program is used only while it exists.
        let (status, log, cubin) = unsafe {
            let status = (self.api.create)(&mut program, source.as_ptr(), file.as_ptr(), 0, null(), null());
            if status != 0 {
                return Err(refused(format!("status {status}")));
            }
            let status = (self.api.compile)(program, options.len() as _, options.as_ptr());
            let results = (status, fetch(&self.api.log, program), fetch(&self.api.cubin, program));
            (self.api.destroy)(&mut program);
            results
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        if status != 0 || cubin.is_empty() {
            return Err(refused(log));
        }
        let registers = counts(&log, " registers").max().unwrap_or(0);
        Ok(Compiled { cubin, registers, spill_bytes: counts(&log, " bytes spill stores").sum(), log })
    }
}

/// Empty if there is no such result.
///
/// # Safety
/// `program` must exist.
unsafe fn fetch(output: &Output, program: Program) -> Vec<u8> {
    let mut size = 0;
    // SAFETY: the caller vouches for the program, and the buffer has the size that NVRTC asked for.
    unsafe {
        if (output.size)(program, &mut size) != 0 || size == 0 {
            return Vec::new();
        }
        let mut bytes = vec![0; size];
        if (output.bytes)(program, bytes.as_mut_ptr()) == 0 { bytes } else { Vec::new() }
    }
}

/// The numbers that `unit` follows in `log`.
fn counts<'a>(log: &'a str, unit: &'a str) -> impl Iterator<Item = usize> + 'a {
    log.match_indices(unit).filter_map(|(at, _)| log[..at].rsplit(' ').next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_assemblers_figures_are_read_for_every_kernel() {
        let log = "  0 bytes stack frame, 24 bytes spill stores, 32 bytes spill loads\n\
                   ptxas info : Used 168 registers\n  8 bytes spill stores\nptxas info : Used 16 registers, used 1";
        assert_eq!(super::counts(log, " registers").collect::<Vec<_>>(), [168, 16]);
        assert_eq!(super::counts(log, " bytes spill stores").collect::<Vec<_>>(), [24, 8]);
    }
}
