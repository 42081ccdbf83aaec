//! One block's gradients.

use super::BLOCK_ROWS;
use super::tile::Differentiator;
use super::turns::Turn;
use crate::backward::GradientCall;
use crate::cpu::epilogue::write_row;
use crate::cpu::gradients::{Softmax, add_to_mask};
use crate::cpu::job::row_address;
use crate::cpu::kernel::Kernel;
use crate::cpu::loops::{BAND_ROWS, SCORE_STRIDE, TILE_KEYS, row_stride};
use crate::cpu::product::{Method, Mixer, pack};
use crate::cpu::rows;
use crate::cpu::scorer::{Context, Scorer, Tile, Visit};
use crate::cpu::scratch::{Arena, slice_at};
use crate::cpu::softmax::{Rescale, recover};
use crate::cpu::visibility::Span;
use crate::plan::Problem;

/// A tile's keys in whole bands, for the products in which they are the rows.
const KEY_ROWS: usize = TILE_KEYS.next_multiple_of(BAND_ROWS);
const UNCHANGED: Rescale = [1.0; _];

/// One thread's buffers. Its unsafe methods have the conditions of a [`Scorer`]'s.
pub struct Worker<'a> {
    scorer: Scorer<'a>,
    tile: Differentiator<'a>,
    /// Sums the tile's keys into `grad_q`.
    keys: Mixer<'a>,
    grad_q: &'a mut [f32],
    /// Sums the block's queries into one tile's dK, and its gradients of the output into dV.
    rows: [(Mixer<'a>, &'a mut [f32]); 2],
    transposed: &'a mut [f32],
}

impl<'a> Worker<'a> {
    pub fn new(arena: &mut Arena<'a>, kernel: &Kernel, problem: &Problem) -> Self {
        let (shape, method) = (&problem.shape, Method::Packed(kernel.loops.packed[0]));
        Self {
            scorer: Scorer::new(arena, kernel, problem),
            tile: Differentiator::new(arena, kernel, problem),
            keys: Mixer::new(arena, method, shape.qk_dim),
            grad_q: arena.take(BLOCK_ROWS * row_stride(shape.qk_dim)),
            rows: [shape.qk_dim, shape.v_dim]
                .map(|dim| (Mixer::new(arena, method, dim), arena.take(KEY_ROWS * row_stride(dim)))),
            transposed: arena.take(KEY_ROWS * SCORE_STRIDE),
        }
    }

    /// `all_sums` is the address of every chain's dK and dV.
    pub unsafe fn perform(
        &mut self,
        context: &Context<'_>,
        gradients: &GradientCall,
        mut turn: Turn<'_>,
        all_sums: usize,
    ) {
        let (Context { kernel, job, .. }, visit) = (context, Visit::new(context, turn.block.clone()));
        let (problem, shape, block) = (job.problem, &job.problem.shape, &visit.block);
        let (kv_len, dims) = (block.sequence.kv_len, shape.qk_dim + shape.v_dim);
        let first_key = job.rows_before(block.batch)[1] * shape.kv_heads + block.kv_head * kv_len;
        let address = |key: usize| all_sums + (first_key + key) * dims * size_of::<f32>();
        // SAFETY: the type's conditions. No block adds to a chain's sums before the first has passed a key, each then
        // has a tile to itself in its turn, and the last to end has them all.
        unsafe {
            if turn.is_first {
                slice_at::<f32>(address(0), kv_len * dims).fill(0.0);
            }
            let mut left = self.scorer.keys_of(&visit, block);
            self.start(&visit, gradients, &left);
            while let Some(tile) = self.scorer.next_tile(&visit, &mut left) {
                let keys = &tile.span.keys;
                turn.pass(keys.start);
                self.differentiate(&visit, &tile);
                turn.wait(keys.end);
                self.add_tile(&visit, gradients, &tile, slice_at(address(keys.start), keys.len() * dims));
                turn.pass(keys.end);
            }
            let is_last = turn.end();
            for (row, totals) in block.rows.clone().zip(self.grad_q.chunks_mut(row_stride(shape.qk_dim))) {
                let [batch, head, row] = block.place(row);
                let to = row_address(&gradients.q, shape.dtype, batch, head, row);
                write_row(kernel.isa, &mut totals[..shape.qk_dim], [1.0, problem.scale], shape.dtype, to);
            }
            let boost = problem.dropout.map_or(1.0, |rate| rate.boost);
            for key in 0..if is_last { kv_len } else { 0 } {
                let (of_key, of_value) = slice_at(address(key), dims).split_at_mut(shape.qk_dim);
                write_row(kernel.isa, of_key, [1.0, problem.scale], shape.dtype, visit.cache.row(&gradients.k, key));
                write_row(kernel.isa, of_value, [1.0, boost], shape.dtype, visit.cache.row(&gradients.v, key));
            }
        }
    }

    /// Loads the block's rows in every form, and finds their softmaxes.
    unsafe fn start(&mut self, visit: &Visit<'_>, gradients: &GradientCall, keys: &Span) {
        let (Context { kernel, job, .. }, block) = (visit.context, &visit.block);
        let (shape, Differentiator { dots, dropout, softmaxes, weights, .. }) = (&job.problem.shape, &mut self.tile);
        let (softmaxes, parts) =
            (&mut softmaxes[..block.rows.len()], [(&job.call.q, shape.qk_dim), (&gradients.out, shape.v_dim)]);
        self.grad_q[..block.rows.len().next_multiple_of(BAND_ROWS) * row_stride(shape.qk_dim)].fill(0.0);
        dropout.iter_mut().for_each(|dropout| dropout.start(job, block));
        // SAFETY: the type's conditions, and a block's rows are in its sequence.
        unsafe {
            self.scorer.start(visit);
            dots.start(visit.methods()[1], block.rows.len());
            block.locate(job, parts[1], &mut dots.source[0]);
            dots.load_queries(0);
            for (row, softmax) in block.rows.clone().zip(&mut *softmaxes) {
                *softmax = Softmax::of(kernel.isa, job, gradients, block.place(row));
            }
            for ((mixer, _), part) in self.rows.iter_mut().zip(parts) {
                block.locate(job, part, &mut mixer.source);
                // A row that sees nothing may hold anything.
                let blind = softmaxes.iter().enumerate().filter(|(_, softmax)| softmax.lse == f32::NEG_INFINITY);
                blind.for_each(|(index, _)| mixer.source.make_zero(index));
                mixer.load(false);
            }
            if softmaxes.iter().any(Softmax::is_coarse) {
                let mut sums = [0.0; BLOCK_ROWS];
                self.scorer.each_row(visit, keys.clone(), weights, &mut |index, keys, row| {
                    recover(kernel.isa, row, keys.len(), softmaxes[index].lse, 1.0);
                    sums[index] += row[..keys.len()].iter().sum::<f32>();
                });
                let coarse = softmaxes.iter_mut().zip(sums).filter(|(softmax, _)| softmax.is_coarse());
                coarse.for_each(|(softmax, sum)| softmax.renormalise(sum));
            }
        }
    }

    /// Adds a tile's part to dQ, and leaves the block's parts of its dK and dV.
    unsafe fn differentiate(&mut self, visit: &Visit<'_>, tile: &Tile) {
        let (Context { kernel, job, .. }, Visit { block, cache, .. }) = (visit.context, visit);
        let (shape, height, width) = (&job.problem.shape, block.rows.len(), tile.span.keys.len());
        // SAFETY: the type's conditions. The cache gives only rows of live keys, and every buffer has whole bands.
        unsafe {
            tile.locate(cache, (&job.call.v, shape.v_dim), &mut self.tile.dots.source[0]);
            self.tile.dots.load_keys();
            tile.locate(cache, (&job.call.k, shape.qk_dim), &mut self.keys.source);
            self.keys.load(tile.span.is_masked() || kernel.score.is_some());
            self.tile.dropout.iter_mut().for_each(|dropout| dropout.load_tile(job, block, tile.span.keys.start));
            for (rows, band) in block.bands(BAND_ROWS) {
                let seen = self.scorer.narrow(visit, &band, tile);
                let keys = seen.as_ref().map_or(0..0, |seen| tile.within(seen));
                if let Some(seen) = &seen {
                    self.tile.band(&mut self.scorer, visit, &band, tile, seen);
                    let flows = &self.tile.flows[rows.start * SCORE_STRIDE + keys.start..];
                    self.keys.mix(
                        rows.len(),
                        &keys,
                        flows,
                        &UNCHANGED,
                        &mut self.grad_q[rows.start * row_stride(shape.qk_dim)..],
                    );
                }
                self.tile.clear(&rows, 0..keys.start);
                self.tile.clear(&rows, keys.end..width);
            }
            let sides = [(&*self.tile.flows, shape.qk_dim), (&*self.tile.weights, shape.v_dim)];
            for ((mixer, totals), (weights, dim)) in self.rows.iter_mut().zip(sides) {
                pack::transpose(kernel.isa, weights, height, width, self.transposed);
                let bands = self
                    .transposed
                    .chunks(BAND_ROWS * SCORE_STRIDE)
                    .zip(totals.chunks_mut(BAND_ROWS * row_stride(dim)));
                for (first, (weights, totals)) in (0..width).step_by(BAND_ROWS).zip(bands) {
                    totals.fill(0.0);
                    mixer.mix(BAND_ROWS.min(width - first), &(0..height), weights, &UNCHANGED, totals);
                }
            }
        }
    }

    /// Adds what [`differentiate`](Self::differentiate) left to the tile's `sums`, and to the mask's gradient.
    unsafe fn add_tile(&self, visit: &Visit<'_>, gradients: &GradientCall, tile: &Tile, sums: &mut [f32]) {
        let (Context { kernel, job, .. }, block, keys) = (visit.context, &visit.block, &tile.span.keys);
        let (qk_dim, v_dim, [(_, grad_k), (_, grad_v)]) =
            (job.problem.shape.qk_dim, job.problem.shape.v_dim, &self.rows);
        let parts = grad_k.chunks(row_stride(qk_dim)).zip(grad_v.chunks(row_stride(v_dim)));
        // SAFETY: the type's conditions, and it is this block's turn with the tile's keys.
        unsafe {
            for (sums, (grad_k, grad_v)) in sums.chunks_mut(qk_dim + v_dim).zip(parts) {
                rows::add(kernel.isa, &mut sums[..qk_dim], grad_k);
                rows::add(kernel.isa, &mut sums[qk_dim..], grad_v);
            }
            let flows = self.tile.mask_flows.iter().flat_map(|flows| flows.chunks(SCORE_STRIDE));
            for ((head, q_idx), flows) in block.rows.clone().map(|row| block.query(row)).zip(flows) {
                add_to_mask(gradients, [block.batch, head, q_idx, keys.start], &flows[..keys.len()]);
            }
        }
    }
}
