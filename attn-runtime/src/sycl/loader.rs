//! Finds a kernel: among those loaded, in an embedded library, in the disk cache or by `icpx`, in that order.

use std::sync::PoisonError;

use attn_spec::Key;
use attn_spec::sycl::{Family, Launch};
use attn_sycl::Kernel;

use super::During;
use super::card::Card;
use crate::error::fail;
use crate::table::Table;
use crate::{Error, ErrorKind, Result};

/// Larger than any kernel's arguments or slots.
static ZEROS: [u64; 256] = [0; 256];

/// A kernel that is ready to run.
pub struct Module {
    pub name: String,
    pub launch: Launch,
    pub kernel: Kernel,
}

impl Card {
    /// The key's kernel of a family that serves it.
    pub fn module(&self, table: &Table, key: &Key, family: Family) -> Result<Module> {
        let rows = table.rows().filter(|(own, _)| own.covers(key));
        let rows = rows.filter_map(|(own, row)| Some((own, row.sycl.iter().find(|it| it.launch.family == family)?)));
        let Some((_, embedded)) = rows.min_by_key(|(own, _)| own.qk_dim + own.v_dim) else {
            return self.generate(table, key, family);
        };
        self.require_room(embedded.name, embedded.launch)?;
        let kernel = self.kernel(embedded.symbol, || Ok(embedded.library))?;
        Ok(Module { name: embedded.name.to_owned(), launch: embedded.launch, kernel })
    }

    #[cfg(not(feature = "jit"))]
    fn generate(&self, table: &Table, key: &Key, _: Family) -> Result<Module> {
        let Some((_, row)) = table.find(key) else { return Err(table.miss(key)) };
        fail!(
            NoKernel,
            "the spec {} has `{key}`, but no SYCL kernel was compiled for it. A macro runs no compiler, so use \
             `attn_codegen::Build`; for a shipped spec add it to ATTN_SYCL_SPECS; or let the feature `jit` compile it",
            row.specs.join(", ")
        )
    }

    pub fn require_room(&self, name: &str, launch: Launch) -> Result<()> {
        if !self.limits.allow(launch) {
            fail!(Unsupported, "{name} needs {launch:?}, but {} allows only {:?}", self.name, self.limits);
        }
        Ok(())
    }

    /// A kernel of the host library.
    pub fn host_kernel(&self, symbol: &str) -> Result<Kernel> {
        self.kernel::<&[u8]>(symbol, || fail!(Device, "the SYCL host library has no {symbol}"))
    }

    /// `library` gives a shared library that has the symbol, if none is loaded yet.
    pub fn kernel<L: AsRef<[u8]>>(&self, symbol: &str, library: impl FnOnce() -> Result<L>) -> Result<Kernel> {
        #[cfg(feature = "jit")]
        if self.deferred.is_some() {
            fail!(Unavailable, "{symbol} is deferred");
        }
        let ready = || self.ready.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&kernel) = ready().get(symbol) {
            return Ok(kernel);
        }
        let what = &format!("loading {symbol}");
        if self.driver.kernel(symbol).is_none() {
            // SAFETY: every library comes from the generator and `icpx`.
            unsafe { self.driver.load(library()?.as_ref()) }.during(what)?;
        }
        let absent = || Error::new(ErrorKind::Device, format!("the library of {symbol} lacks it"));
        let (kernel, zeros) = (self.driver.kernel(symbol).ok_or_else(absent)?, bytemuck::cast_slice(&ZEROS));
        // The driver compiles a kernel at its first launch, which a run must not wait for.
        // SAFETY: with all its arguments 0, every kernel has no work and touches no memory.
        unsafe { self.queue.launch(kernel, zeros, zeros, 1) }.during(what)?;
        ready().insert(symbol.to_owned(), kernel);
        Ok(kernel)
    }
}
