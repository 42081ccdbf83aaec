//! The steps around attention on the CPU.
//!
//! Every function here that is `unsafe` needs a step that is bound, whose lists have been checked, and indices that
//! are within its counts.

#![allow(unsafe_op_in_unsafe_fn, reason = "every body reads and writes a step's arrays, under the conditions above")]

mod append;
mod compress;
mod merge;
mod project;
mod rows;
mod tables;

use std::ptr::with_exposed_provenance_mut;

use attn_spec::steps::Work;

use super::Cpu;
use super::team::{Queue, Team};
use crate::Result;
use crate::device::Uses;
use crate::steps::StepKernels;

/// Elements that are worth waking a thread for.
const ELEMENTS_A_THREAD: usize = 1 << 16;

pub struct Kernels;

impl StepKernels<Cpu> for Kernels {
    fn needs_host_check(&self) -> bool {
        true
    }

    unsafe fn launch(&self, cpu: &Cpu, work: &Work, _: Uses<'_>) -> Result<()> {
        match work {
            Work::Append(step) => append::append(step, cpu.team),
            Work::Project(step) => project::project(step, cpu.isa, cpu.team),
            Work::Restore(step) => append::restore(step, cpu.team),
            Work::Locate(step) => tables::locate(step),
            Work::PageTable(step) => tables::page_table(step),
            Work::Merge(step) => merge::merge(step, cpu.team),
            Work::SelectKeys(step) => compress::select_keys(step, cpu.team),
            Work::Compact(step) => compress::compact(step, cpu.team),
            Work::AdvanceRng(step) => {
                let offset = with_exposed_provenance_mut::<u64>(step.state as usize).add(1);
                *offset = (*offset).wrapping_add(step.by);
            }
        }
        Ok(())
    }
}

/// Calls `task` with each index below `tasks`, on as many threads as their `size` in elements is worth.
fn share(team: Team, tasks: usize, size: usize, task: impl Fn(usize) + Sync) {
    let (queue, threads) = (Queue::new(tasks), tasks.saturating_mul(size) / ELEMENTS_A_THREAD);
    team.run(threads.min(tasks), &|| std::iter::from_fn(|| queue.take()).for_each(&task));
}
