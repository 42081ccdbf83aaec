//! Chooses the kernels for a problem. Lengths play no part, so one warm-up serves them all.

use std::sync::Arc;

use attn_spec::cuda::{Embedded, Family, Launch, SHARED_SM90};
use attn_spec::{DType, Implementation, Key};

use super::Cuda;
use super::loader::{Code, Wish};
use super::module::Module;
use super::scratch::Scratch;
use crate::Result;
use crate::device::Selection;
use crate::error::fail;
use crate::plan::Problem;
use crate::table::Table;

/// What a run launches.
pub struct Kernels {
    pub(super) module: Arc<Module>,
    /// The simple family's module, if the plan computes the weights.
    pub(super) probs: Option<Arc<Module>>,
    pub(super) scratch: Scratch,
}

pub fn select(cuda: &Cuda, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
    let unbuilt = ["paged", "sparse", "latent", "kv_", "int8", "backward", "dropout", "key_mass", "invariant"];
    problem.require("CUDA", |word| !unbuilt.iter().any(|start| word.starts_with(start)))?;
    let best = if cuda.card.has_wgmma() && cuda.shared_bytes >= SHARED_SM90 { Family::Hopper } else { Family::Ampere };
    let (family, fallback) = match (problem.implementation, obstacle(problem)) {
        (Implementation::Reference, _) => (Family::Simple, Some("the reference implementation was asked for")),
        (Implementation::Auto, Some(obstacle)) => (Family::Simple, Some(obstacle)),
        (forced, Some(obstacle)) => {
            fail!(Unsupported, "implementation `{forced}` can't serve this call: {obstacle}; use `auto` or `reference`")
        }
        (Implementation::Portable, None) => {
            (Family::Ampere, (best != Family::Ampere).then_some("the portable implementation was asked for"))
        }
        (_, None) => (best, None),
    };
    let origin = Origin::of(cuda, table, &problem.key)?;
    let module = origin.load(cuda, family)?;
    let map = module.map.as_ref().map(|(_, reads)| reads);
    let scratch = Scratch::new(&problem.shape, module.launch, map, cuda.card.multiprocessors)?;
    let probs = problem.return_probs.then(|| origin.load(cuda, Family::Simple)).transpose()?;
    let (name, fallback) = (module.name.clone(), fallback.map(str::to_owned));
    Ok(Selection { name, fallback, workspace_bytes: scratch.bytes, kernels: Kernels { module, probs, scratch } })
}

/// What keeps a problem off the tensor cores.
fn obstacle(problem: &Problem) -> Option<&'static str> {
    let shape = &problem.shape;
    if shape.dtype == DType::F32 {
        Some("the tensor-core kernels take f16 and bf16")
    } else if !(shape.qk_dim | shape.v_dim).is_multiple_of(8) {
        Some("the tensor-core kernels need head dims that are multiples of 8")
    } else if !problem.aligned {
        Some("the tensor-core kernels need every row of `q`, `k` and `v` to start on a 16-byte boundary")
    } else {
        None
    }
}

/// Where a key's kernels come from.
enum Origin<'a> {
    Table(&'a Key, &'static [Embedded]),
    #[cfg(feature = "jit")]
    Generator(Key),
}

impl<'a> Origin<'a> {
    #[cfg(not(feature = "jit"))]
    fn of(_: &Cuda, table: &'a Table, key: &Key) -> Result<Self> {
        let row = table.find(key).filter(|(_, row)| !row.cuda.is_empty());
        row.map(|(key, row)| Self::Table(key, row.cuda)).ok_or_else(|| table.miss(key))
    }

    /// A row with spare channels wastes work, so it is taken only if it saves a compilation.
    #[cfg(feature = "jit")]
    fn of(cuda: &Cuda, table: &'a Table, key: &Key) -> Result<Self> {
        let prebuilt = |kernel: &Embedded| cuda.card.embedded(kernel.cubins).is_some();
        let row = table.find(key).filter(|(_, row)| cuda.tiling.is_none() && row.cuda.iter().any(prebuilt));
        let generated = || Self::Generator(attn_codegen::cuda::rounded(key));
        Ok(row.map_or_else(generated, |(key, row)| Self::Table(key, row.cuda)))
    }

    fn load(&self, cuda: &Cuda, family: Family) -> Result<Arc<Module>> {
        let wish = Wish {
            family,
            shared_bytes: cuda.shared_bytes,
            #[cfg(feature = "jit")]
            tiling: cuda.tiling,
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
        match self {
            Self::Table(key, _) => cuda.card.module(key, wish, code),
            #[cfg(feature = "jit")]
            Self::Generator(key) => cuda.card.module(key, wish, code),
        }
    }

    /// The family's fastest kernel that fits the card.
    fn code(&self, wish: Wish) -> Option<Code> {
        let suits = |launch: Launch| launch.family == wish.family && launch.shared_bytes <= wish.shared_bytes;
        match self {
            Self::Table(_, kernels) => {
                let &Embedded { name, launch, source, cubins } = kernels.iter().find(|kernel| suits(kernel.launch))?;
                Some(Code { name: name.to_owned(), launch, source: source.concat(), cubins })
            }
            #[cfg(feature = "jit")]
            Self::Generator(key) => {
                use attn_codegen::cuda::{Kernel, tilings};
                let tiling = wish.tiling.into_iter().chain(tilings(key)).find(|tiling| suits(tiling.launch()))?;
                let Kernel { name, launch, source, .. } = Kernel::new(key, &tiling);
                Some(Code { name, launch, source, cubins: &[] })
            }
        }
    }
}
