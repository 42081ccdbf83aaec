//! Dropout in a tile. Each row is hashed once for its block, and each key once for each head.

use std::ops::Range;

use attn_spec::dropout::draw;

use super::Isa;
use super::block::Block;
use super::isa::per_isa;
use super::job::Job;
use super::kernel::Kernel;
use super::loops::{SCORE_STRIDE, TILE_KEYS};
use super::scratch::Arena;
use crate::plan::Problem;

/// The draws of a block's rows with one tile's keys. Every unsafe method needs the kernel's instruction set.
pub struct Dropout<'a> {
    isa: Isa,
    threshold: u32,
    rows: &'a mut [[u32; 2]],
    /// For the heads of the block's first rows, after which the heads repeat.
    columns: &'a mut [[u32; TILE_KEYS]],
}

impl<'a> Dropout<'a> {
    /// If the problem has dropout.
    pub fn new(arena: &mut Arena<'a>, kernel: &Kernel, problem: &Problem) -> Option<Self> {
        let (threshold, rows) = (problem.dropout?.threshold, kernel.limits.block_rows);
        let columns = arena.take(rows.min(problem.shape.group()));
        Some(Self { isa: kernel.isa, threshold, rows: arena.take(rows), columns })
    }

    pub fn start(&mut self, job: &Job<'_>, block: &Block) {
        for ((head, q_idx), hashes) in block.rows.clone().map(|row| block.query(row)).zip(&mut *self.rows) {
            *hashes = job.draws(block.batch, head).row(q_idx as u32);
        }
    }

    pub unsafe fn load_tile(&mut self, job: &Job<'_>, block: &Block, first_key: usize) {
        for (row, columns) in block.rows.clone().zip(&mut *self.columns) {
            // SAFETY: the type's conditions.
            unsafe { hash_keys(self.isa, job.draws(block.batch, block.query(row).0), first_key as u32, columns) };
        }
    }

    /// Zeroes a band's dropped elements. Its rows count from the block's first, and its keys from the tile's.
    pub unsafe fn apply(&self, rows: &Range<usize>, keys: &Range<usize>, band: &mut [f32]) {
        for (index, row) in rows.clone().zip(band.chunks_mut(SCORE_STRIDE)) {
            let columns = &self.columns[index % self.columns.len()][keys.clone()];
            // SAFETY: the type's conditions.
            unsafe { drop_some(self.isa, self.rows[index], columns, self.threshold, row) };
        }
    }
}

per_isa! {
    unsafe fn hash_keys<V>(stream: attn_spec::dropout::Stream, first: u32, columns: &mut [u32; TILE_KEYS]) {
        for (step, column) in columns.iter_mut().enumerate() {
            *column = stream.column(first + step as u32);
        }
    }
}

per_isa! {
    unsafe fn drop_some<V>(row: [u32; 2], columns: &[u32], threshold: u32, elements: &mut [f32]) {
        for (element, &column) in elements.iter_mut().zip(columns) {
            *element = if draw(row, column) >= threshold { *element } else { 0.0 };
        }
    }
}
