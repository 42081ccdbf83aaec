//! Kernels for keys outside the table.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Instant;

use attn_codegen::sycl::{BATCH, INSTALL, Jit, Kernel};
use attn_spec::Key;
use attn_spec::sycl::Family;
use rayon::prelude::*;

use super::card::Card;
use super::loader::Module;
use crate::error::fail;
use crate::table::Table;
use crate::{Error, ErrorKind, Result};

/// Threads that want the same kernel wait for one compilation, and others don't wait at all.
type Slot = Arc<Mutex<Option<Kernel>>>;

static GENERATED: LazyLock<Mutex<HashMap<(Key, Family), Slot>>> = LazyLock::new(Mutex::default);

impl Card {
    pub(super) fn generate(&self, _: &Table, key: &Key, family: Family) -> Result<Module> {
        let mut slots = GENERATED.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = slots.entry((key.clone(), family)).or_default().clone();
        drop(slots);
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        let code = slot.get_or_insert_with(|| Kernel::new(key, family).expect("the family serves the key"));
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

/// Those of `families` that the card can run and the cache lacks, many to a file.
pub fn precompile(card: &Card, keys: &[Key], families: &[Family]) -> Result<()> {
    let jit = card.jit()?;
    let lacking = |&family: &Family| {
        let mut kernels: Vec<Kernel> = keys.iter().filter_map(|key| Kernel::new(key, family)).collect();
        kernels.sort_by(|a, b| a.symbol.cmp(&b.symbol));
        kernels.dedup_by(|a, b| a.symbol == b.symbol);
        kernels.retain(|kernel| card.limits.allow(kernel.launch) && jit.cached(kernel).is_none());
        kernels
    };
    let families: Vec<Vec<Kernel>> = families.iter().map(lacking).collect();
    families
        .par_iter()
        .flat_map(|kernels| kernels.par_chunks(BATCH))
        .try_for_each(|batch| compile(&jit, batch).map(drop))
}

fn compile(jit: &Jit, kernels: &[Kernel]) -> Result<Vec<u8>> {
    let (name, start) = (&kernels[0].name, Instant::now());
    if std::env::var_os("ATTN_NO_COMPILE").is_some_and(|value| !value.is_empty() && value != "0") {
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
