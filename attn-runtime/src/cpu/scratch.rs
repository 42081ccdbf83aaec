//! The workspace: each worker's buffers, then the states of split tasks, then the block map.

use std::ptr::with_exposed_provenance_mut;
use std::slice::from_raw_parts_mut;
use std::sync::atomic::AtomicU8;

use attn_spec::ir::Value;

use super::evaluator::Register;
use super::loops::{BAND_ROWS, SCORE_STRIDE, TILE_KEYS, row_stride};
use super::schedule::Schedule;
use super::state::State;
use crate::shape::Shape;

/// Every buffer starts on a cache line.
pub const ALIGNMENT: usize = 64;

/// The buffers that the matrix loops work in.
pub struct Operands<'a> {
    pub queries: &'a mut [f32],
    pub keys: &'a mut [f32],
    pub values: &'a mut [f32],
}

/// The buffers that expressions are evaluated in.
pub struct Evaluation<'a> {
    pub registers: &'a mut [Register],
    pub values: &'a mut [Value],
}

/// One worker's own memory.
pub struct Scratch<'a> {
    pub operands: Operands<'a>,
    pub evaluation: Evaluation<'a>,
    pub scores: &'a mut [f32],
    pub state: &'a mut [f32],
}

/// What a variant's expressions need room for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    pub registers: usize,
    pub values: usize,
    pub map_cells: usize,
}

/// Sizes in elements, and offsets in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    needs: Needs,
    /// Of the queries, keys, values, scores and state.
    floats: [usize; 5],
    worker_bytes: usize,
    state_bytes: usize,
    states_at: usize,
    map_at: usize,
}

fn padded<T>(len: usize) -> usize {
    (len * size_of::<T>()).next_multiple_of(ALIGNMENT)
}

/// Takes `len` elements from the memory at `address`.
unsafe fn take<'a, T>(address: &mut usize, len: usize) -> &'a mut [T] {
    let start = std::mem::replace(address, *address + padded::<T>(len));
    // SAFETY: the caller has this memory to itself, and it holds valid elements.
    unsafe { from_raw_parts_mut(with_exposed_provenance_mut(start), len) }
}

impl Layout {
    pub fn new(shape: &Shape, schedule: &Schedule, needs: Needs) -> Self {
        let (rows, qk_stride, v_stride) = (schedule.block_rows, row_stride(shape.qk_dim), row_stride(shape.v_dim));
        let state = State::floats(rows, shape.v_dim);
        let floats = [rows * qk_stride, TILE_KEYS * qk_stride, TILE_KEYS * v_stride, BAND_ROWS * SCORE_STRIDE, state];
        let worker_bytes = floats.map(padded::<f32>).iter().sum::<usize>()
            + padded::<Register>(needs.registers)
            + padded::<Value>(needs.values);
        let (state_bytes, states_at) = (padded::<f32>(state), schedule.workers * worker_bytes);
        let states = if schedule.splits > 1 { schedule.tasks() } else { 0 };
        Self { needs, floats, worker_bytes, state_bytes, states_at, map_at: states_at + states * state_bytes }
    }

    pub fn bytes(&self) -> usize {
        self.map_at.saturating_add(self.needs.map_cells)
    }

    /// # Safety
    /// `workspace` must be aligned and have [`bytes`](Self::bytes) for `'a`, and `worker` be one of the schedule's
    /// that no other thread is.
    pub unsafe fn worker<'a>(&self, workspace: usize, worker: usize) -> Scratch<'a> {
        let at = &mut (workspace + worker * self.worker_bytes);
        // SAFETY: this function's own conditions. Any bits are floats or registers, and the values are written first.
        unsafe {
            let [queries, keys, values, scores, state] = self.floats.map(|len| take(at, len));
            let registers = take(at, self.needs.registers);
            (0..self.needs.values)
                .for_each(|id| with_exposed_provenance_mut::<Value>(*at).add(id).write(Value::Int(0)));
            let evaluation = Evaluation { registers, values: take(at, self.needs.values) };
            Scratch { operands: Operands { queries, keys, values }, evaluation, scores, state }
        }
    }

    /// # Safety
    /// As for [`worker`](Self::worker), with a task of a schedule that splits keys.
    pub unsafe fn split_state<'a>(&self, workspace: usize, task: usize) -> &'a mut [f32] {
        let [.., len] = self.floats;
        // SAFETY: this function's own conditions.
        unsafe { take(&mut (workspace + self.states_at + task * self.state_bytes), len) }
    }

    /// # Safety
    /// As for [`worker`](Self::worker), once a run.
    pub unsafe fn map_cells<'a>(&self, workspace: usize) -> &'a mut [AtomicU8] {
        // SAFETY: this function's own conditions.
        unsafe { take(&mut (workspace + self.map_at), self.needs.map_cells) }
    }
}
