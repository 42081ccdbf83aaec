//! The steps around attention that an NPU has: the cache write, the merge, and dropout's counter.

use std::ptr::from_ref;

use attn_npu::Launcher;
use attn_spec::DType;
use attn_spec::steps::{Append, Work};

use super::loader::Origin;
use super::nz::Pages;
use super::{Card, Npu};
use crate::Result;
use crate::device::Uses;
use crate::error::fail;
use crate::steps::StepKernels;
use crate::table::Table;

pub struct Launchers {
    card: &'static Card,
    append: Launcher,
    merge: Launcher,
    advance_rng: Launcher,
}

impl Launchers {
    pub fn load(card: &'static Card, table: &Table) -> Result<Self> {
        let origin = table.rows().find_map(|(_, row)| row.npu.get(1)).map(|embedded| Origin::Table(embedded));
        #[cfg(feature = "jit")]
        let origin = origin.or(Some(Origin::Generator(None)));
        let Some(origin) = origin else {
            fail!(NoKernel, "the NPU's steps come with its attention kernels; enable a feature `hdim...`, or `jit`");
        };
        let module = card.module(origin)?;
        let [append, merge, advance_rng] = ["append", "merge", "advance_rng"].map(|name| module.launcher(name));
        Ok(Self { card, append: append?, merge: merge?, advance_rng: advance_rng? })
    }
}

impl StepKernels<Npu> for Launchers {
    unsafe fn launch(&self, device: &Npu, work: &Work, uses: Uses<'_>) -> Result<()> {
        device.card.require_own(self.card, "the `Steps`")?;
        device.card.enter(uses)?;
        let (launcher, work, pieces) = match *work {
            Work::Append(step) => (self.append, Work::Append(cache_write(step, device.nz)?), step.tokens as usize),
            Work::Merge(step) => {
                let rows = [step.batch, step.heads, step.rows].map(|count| count as usize);
                (self.merge, *work, rows.into_iter().fold(1, usize::saturating_mul))
            }
            Work::AdvanceRng(_) => (self.advance_rng, *work, 1),
            _ => fail!(Unsupported, "the NPU has no kernel for the step `{}`", work.name()),
        };
        let (cores, nz) = (pieces.min(2 * self.card.cube_cores) as u32, i32::from(device.nz));
        let step = work.bytes().as_ptr().cast();
        // SAFETY: the kernel takes this step's struct, whose addresses the caller vouches for, and checks each slot.
        self.card.launch(|| unsafe { launcher(cores, device.stream(), step, from_ref(&nz).cast()) })
    }
}

/// The step as the kernel takes it.
fn cache_write(mut step: Append, nz: bool) -> Result<Append> {
    let (k, v) = (step.cache.k, step.cache.v);
    if step.rope.cos.is_given() {
        fail!(Unsupported, "the NPU has no kernel with `rope`; turn Q and K before the cache write");
    }
    if !matches!(k.dtype(), DType::F16 | DType::Bf16) {
        fail!(Unsupported, "the NPU's caches are f16 or bf16, not {}", k.dtype());
    }
    if nz && step.cache.pages > 0 {
        let (page_size, heads) = (step.cache.page_size as usize, step.kv_heads as usize);
        let is_latent = (k.address, k.outer, k.row, k.head) == (v.address + 2 * v.dim as u64, v.outer, v.row, v.head);
        for (name, part) in [("k_cache", k), ("v_cache", v)] {
            let dim = if is_latent { k.dim + v.dim } else { part.dim } as usize;
            Pages { page_size, heads, dim, row: part.row as usize, head: part.head as usize }
                .require_nz(name, part.dim as usize)?;
        }
        if is_latent {
            step.cache.k.address = v.address + 2 * v.dim as u64 * page_size as u64;
        }
    }
    Ok(step)
}
