//! A key's kernels, from the table or from the generator.

use std::sync::Arc;

#[cfg(feature = "jit")]
use attn_codegen::cuda::{Kernel, Tiling, kernels, rounded};
use attn_spec::Key;
use attn_spec::cuda::{Embedded, Family, Launch};

use super::Cuda;
use super::loader::{Code, Wish};
use super::module::Module;
use super::scratch::MapReads;
use crate::Result;
use crate::error::fail;
use crate::table::Table;

/// Where a key's kernels come from.
pub enum Origin<'a> {
    Table(&'a Key, &'static [Embedded]),
    #[cfg(feature = "jit")]
    Generator(Key),
}

impl<'a> Origin<'a> {
    #[cfg(not(feature = "jit"))]
    pub fn of(_: &Cuda, table: &'a Table, key: &Key) -> Result<Self> {
        let row = table.find(key).filter(|(_, row)| !row.cuda.is_empty());
        row.map(|(key, row)| Self::Table(key, row.cuda)).ok_or_else(|| table.miss(key))
    }

    /// A row with spare channels wastes work, so it is taken only if it saves a compilation.
    #[cfg(feature = "jit")]
    pub fn of(cuda: &Cuda, table: &'a Table, key: &Key) -> Result<Self> {
        let prebuilt = |kernel: &Embedded| cuda.card.embedded(kernel.cubins).is_some();
        let row = table.find(key).filter(|(_, row)| row.cuda.iter().any(prebuilt));
        let generated = || Self::Generator(rounded(key));
        Ok(row.map_or_else(generated, |(key, row)| Self::Table(key, row.cuda)))
    }

    /// The family's kernel with the generator's own schedule.
    pub fn load(&self, cuda: &Cuda, family: Family) -> Result<Arc<Module>> {
        let wish = Wish {
            family,
            shared_bytes: cuda.shared_bytes,
            #[cfg(feature = "jit")]
            tiling: None,
        };
        let code = || {
            let Some(code) = self.code(wish) else {
                fail!(
                    Unsupported,
                    "no tiled kernel fits in {} bytes of shared memory; use `reference`",
                    wish.shared_bytes
                )
            };
            Ok(code)
        };
        cuda.card.module(self.key(), wish, true, code)
    }

    /// The forward kernel with another tiling, which must be legal for the key.
    #[cfg(feature = "jit")]
    pub fn generate(&self, cuda: &Cuda, tiling: Tiling, may_compile: bool) -> Result<Arc<Module>> {
        let wish = Wish { family: tiling.launch().family, shared_bytes: cuda.shared_bytes, tiling: Some(tiling) };
        let code = || Ok(self.generated(Kernel::new(&rounded(self.key()), &tiling)));
        cuda.card.module(self.key(), wish, may_compile, code)
    }

    /// What the kernels were made for. A row of the table may have more channels than the call.
    pub fn key(&self) -> &Key {
        match self {
            Self::Table(key, _) => key,
            #[cfg(feature = "jit")]
            Self::Generator(key) => key,
        }
    }

    /// The family's fastest kernel that fits the card.
    fn code(&self, wish: Wish) -> Option<Code> {
        let suits = |launch: Launch| launch.family == wish.family && launch.shared_bytes <= wish.shared_bytes;
        match self {
            Self::Table(_, kernels) => {
                let &Embedded { name, launch, source, cubins } = kernels.iter().find(|kernel| suits(kernel.launch))?;
                Some(Code { name: name.to_owned(), launch, map: self.map(launch), source: source.concat(), cubins })
            }
            #[cfg(feature = "jit")]
            Self::Generator(key) => kernels(key).into_iter().find(|it| suits(it.launch)).map(|it| self.generated(it)),
        }
    }

    #[cfg(feature = "jit")]
    fn generated(&self, Kernel { name, launch, source, .. }: Kernel) -> Code {
        Code { name, launch, map: self.map(launch), source, cubins: &[] }
    }

    fn map(&self, launch: Launch) -> Option<MapReads> {
        launch.family.mapped_part(&self.key().variant.program()).as_ref().map(MapReads::of)
    }
}
