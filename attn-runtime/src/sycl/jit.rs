//! Kernels for keys outside the table.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Instant;

use attn_codegen::sycl::{INSTALL, Jit, Kernel};
use attn_spec::Key;
use attn_spec::sycl::Family;
use rayon::prelude::*;

use super::Sycl;
use super::card::Card;
use super::loader::Module;
use crate::error::fail;
use crate::loading::{OncePerKey, is_compiling_forbidden};
use crate::table::Table;
use crate::{Error, ErrorKind, Result};

/// Its lock is held while it is compiled, so threads that want it wait for one compilation.
type Generated = Arc<Mutex<Kernel>>;

static GENERATED: LazyLock<OncePerKey<(Key, Family), Generated>> = LazyLock::new(OncePerKey::default);

impl Card {
    pub(super) fn generate(&self, _: &Table, key: &Key, family: Family) -> Result<Module> {
        if let Some(deferred) = &self.deferred {
            deferred.lock().unwrap_or_else(PoisonError::into_inner).insert((key.clone(), family));
            fail!(Unavailable, "the kernel for `{key}` is deferred");
        }
        let generate = || Ok(Arc::new(Mutex::new(Kernel::new(key, family).expect("the family serves the key"))));
        let generated = GENERATED.get_or_make((key.clone(), family), generate)?;
        let code = &*generated.lock().unwrap_or_else(PoisonError::into_inner);
        self.require_room(&code.name, code.launch)?;
        let kernel = self.kernel(&code.symbol, || {
            let jit = self.jit()?;
            jit.cached(code).map_or_else(|| compile(&jit, std::slice::from_ref(code)), Ok)
        })?;
        Ok(Module { name: code.name.clone(), launch: code.launch, kernel })
    }

    fn jit(&self) -> Result<Jit> {
        let (compiler, version) = self.driver.built_with();
        Jit::new(compiler, version).map_err(|message| Error::new(ErrorKind::Invalid, message))
    }
}

#[doc(hidden)]
impl Sycl {
    /// Fills the disk cache with these kernels, many to a file. That is several times faster than planning each.
    pub fn precompile(&self, wanted: &[(Key, Family)]) -> Result<()> {
        let jit = self.0.jit()?;
        let mut kernels: Vec<Kernel> = wanted.iter().filter_map(|(key, family)| Kernel::new(key, *family)).collect();
        kernels.retain(|kernel| jit.cached(kernel).is_none());
        jit.batches(kernels).par_iter().try_for_each(|batch| compile(&jit, batch).map(drop))
    }

    /// As `precompile`, for the kernels that `work` plans. Its device only takes notes, and fails each such plan.
    pub fn precompile_for(&self, work: impl FnOnce(&Self)) -> Result<()> {
        // SAFETY: it is our own queue, so all work stays in order.
        let card = unsafe { Card::share(self.raw_queue())? };
        let dry = Self(Arc::new(Card { deferred: Some(Mutex::default()), ..card }));
        work(&dry);
        let noted = dry.0.deferred.iter().flat_map(|list| list.lock().unwrap_or_else(PoisonError::into_inner).clone());
        self.precompile(&noted.collect::<Vec<_>>())
    }
}

fn compile(jit: &Jit, kernels: &[Kernel]) -> Result<Vec<u8>> {
    let (name, start) = (&kernels[0].name, Instant::now());
    if is_compiling_forbidden() {
        fail!(
            Unavailable,
            "{name} is neither embedded nor cached, and ATTN_NO_COMPILE forbids compiling it; fill the cache with \
             `attnsmith warm --device sycl`"
        );
    }
    if !jit.can_compile() {
        fail!(Unavailable, "{name} is neither embedded nor cached, and there is no compiler; {INSTALL}");
    }
    let failed = |cause| Error::new(ErrorKind::Device, format!("{name} could not be compiled: {cause}"));
    let library = jit.compile(kernels).map_err(failed)?;
    tracing::info!(kernel = name, count = kernels.len(), seconds = start.elapsed().as_secs_f32(), "compiled");
    if let Err(error) = kernels.iter().try_for_each(|kernel| jit.keep(kernel, &library)) {
        tracing::warn!(kernel = name, %error, "not cached; set ATTN_CACHE_DIR to a folder that can be written");
    }
    Ok(library)
}
