//! The steps around attention. Their kernels are in the host library.

use attn_spec::steps::Work;
use attn_spec::sycl::{LANES, STEP_BANDS, STEPS, step_symbol};
use attn_sycl::Kernel;

use super::card::Card;
use super::scratch::count;
use super::{During, Sycl};
use crate::Result;
use crate::device::Uses;
use crate::error::fail;
use crate::steps::StepKernels;

/// By the step's name.
pub struct Kernels(Vec<(&'static str, Kernel)>);

impl Kernels {
    pub fn load(card: &Card) -> Result<Self> {
        let load = |&(name, _): &(&'static str, _)| Ok((name, card.host_kernel(&step_symbol(name))?));
        STEPS.iter().map(load).collect::<Result<_>>().map(Self)
    }
}

impl StepKernels<Sycl> for Kernels {
    unsafe fn launch(&self, Sycl(card): &Sycl, work: &Work, uses: Uses<'_>) -> Result<()> {
        card.require_own(&uses)?;
        let Some(&(name, kernel)) = self.0.iter().find(|(name, _)| *name == work.name()) else {
            fail!(Unsupported, "SYCL has no kernel for the step `{}`", work.name());
        };
        // SAFETY: the struct has the layout that the kernel asserts, and the caller vouches for the addresses in it. A
        // step has no slots, so any bytes will do for them.
        unsafe { card.queue.launch(kernel, work.bytes(), work.bytes(), groups(work)?) }.during(name)
    }
}

/// Each kernel says whether a work-item, a sub-group or a work-group takes one piece of it.
fn groups(work: &Work) -> Result<u32> {
    let size = |count: i32| count as usize;
    let (pieces, pieces_a_group) = match work {
        Work::Append(step) => ([size(step.tokens), size(step.q_heads) + 2 * size(step.kv_heads), 1], STEP_BANDS),
        Work::Project(step) => {
            let couples = |dim: i32| size(dim).div_ceil(2);
            let cached = size(step.kv_heads) * (couples(step.cache.k.dim) + couples(step.cache.v.dim));
            ([size(step.tokens), size(step.q_heads) * couples(step.q_out.dim) + cached, 1], STEP_BANDS)
        }
        Work::Restore(step) => ([step.tokens, step.heads, 1].map(size), STEP_BANDS),
        Work::Merge(step) => ([step.batch, step.rows, step.heads].map(size), STEP_BANDS),
        Work::Compact(step) => ([step.batch, step.heads, 2].map(size), STEP_BANDS),
        Work::Locate(step) => ([step.tokens, 1, 1].map(size), STEP_BANDS * LANES),
        Work::PageTable(step) => ([step.batch, 1, 1].map(size), 1),
        Work::SelectKeys(step) => ([step.batch, step.heads, 1].map(size), 1),
        Work::AdvanceRng(_) => ([1; 3], 1),
    };
    Ok(count(pieces)?.cast_unsigned().div_ceil(pieces_a_group))
}
