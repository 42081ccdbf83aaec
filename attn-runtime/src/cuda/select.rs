//! Chooses the kernels for a problem. Lengths play no part, so one warm-up serves them all.

use std::sync::Arc;

use attn_spec::cuda::{Embedded, Family, Launch, entry};
use attn_spec::ir::TileRule;
use attn_spec::{DType, Implementation, Key};

use super::Cuda;
use super::module::{Code, Function, Module};
use super::scratch::{MapReads, Scratch};
use crate::Result;
use crate::device::Selection;
use crate::error::fail;
use crate::plan::Problem;
use crate::table::Table;

/// What a run launches, in this order.
pub struct Kernels {
    pub(super) prepare: Option<Function>,
    pub(super) map: Option<(Function, MapReads)>,
    pub(super) main: Function,
    pub(super) probs: Option<Function>,
    pub(super) scratch: Scratch,
}

pub fn select(cuda: &Cuda, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
    let best = if cuda.card.has_wgmma() { Family::Hopper } else { Family::Ampere };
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
    let tiled_mask = problem.program.mask.as_ref().filter(|_| family != Family::Simple);
    let map_reads = tiled_mask.and_then(|mask| TileRule::new(mask).mapped).map(|mapped| MapReads::of(&mapped));
    let scratch = Scratch::new(&problem.shape, module.launch, map_reads.as_ref())?;
    let probs = problem.return_probs.then(|| origin.load(cuda, Family::Simple)?.function(entry::PROBS));
    let kernels = Kernels {
        prepare: problem.shape.is_ragged().then(|| module.function(entry::PREPARE)).transpose()?,
        map: map_reads.map(|reads| Ok((module.function(entry::MAP)?, reads))).transpose()?,
        main: module.function(entry::MAIN)?,
        probs: probs.transpose()?,
        scratch,
    };
    Ok(Selection {
        name: module.name.clone(),
        fallback: fallback.map(str::to_owned),
        workspace_bytes: scratch.bytes,
        kernels,
    })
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
        let [qk_dim, v_dim] = [key.qk_dim, key.v_dim].map(|dim| dim.next_multiple_of(16));
        let generated = || Self::Generator(Key { qk_dim, v_dim, ..key.clone() });
        Ok(row.map_or_else(generated, |(key, row)| Self::Table(key, row.cuda)))
    }

    /// The fastest kernel that fits the card, of `family` or, failing that, of the next tiled one.
    fn load(&self, cuda: &Cuda, family: Family) -> Result<Arc<Module>> {
        let suits = |launch: Launch| {
            let allowed = launch.family == family || (family, launch.family) == (Family::Hopper, Family::Ampere);
            allowed && launch.shared_bytes <= cuda.shared_bytes
        };
        let module = match self {
            Self::Table(key, kernels) => kernels.iter().find(|kernel| suits(kernel.launch)).map(|kernel| {
                let code =
                    || Code { name: kernel.name.to_owned(), source: kernel.source.concat(), cubins: kernel.cubins };
                cuda.card.module(key, kernel.name.to_owned(), kernel.launch, code)
            }),
            #[cfg(feature = "jit")]
            Self::Generator(key) => {
                let mut tilings = cuda.tiling.into_iter().chain(attn_codegen::cuda::tilings(key));
                tilings.find(|tiling| suits(tiling.launch())).map(|tiling| {
                    cuda.card.module(key, format!("{tiling:?}"), tiling.launch(), || {
                        let attn_codegen::cuda::Kernel { name, source, .. } =
                            attn_codegen::cuda::Kernel::new(key, &tiling);
                        Code { name, source, cubins: &[] }
                    })
                })
            }
        };
        let Some(module) = module else {
            fail!(Unsupported, "no tiled kernel fits in {} bytes of shared memory; use `reference`", cuda.shared_bytes)
        };
        module
    }
}
