//! The weights of a block with one tile, and the gradients of its scores.

use std::ops::Range;

use super::BLOCK_ROWS;
use crate::cpu::block::Block;
use crate::cpu::dropout::Dropout;
use crate::cpu::gradients::Softmax;
use crate::cpu::isa::per_isa;
use crate::cpu::kernel::Kernel;
use crate::cpu::loops::{BAND_ROWS, KEY_STEP, SCORE_STRIDE, TILE_KEYS};
use crate::cpu::product::{Dots, Method};
use crate::cpu::scorer::{Scorer, Tile, Visit};
use crate::cpu::scratch::Arena;
use crate::cpu::softmax::recover;
use crate::cpu::visibility::Span;
use crate::plan::Problem;

/// Computes them. Its unsafe methods have the conditions of a [`Scorer`]'s.
pub struct Differentiator<'a> {
    /// The gradient of the output with the values.
    pub dots: Dots<'a>,
    pub dropout: Option<Dropout<'a>>,
    pub softmaxes: &'a mut [Softmax],
    /// After dropout, but for its boost. This and the next two have a row for each of the block's.
    pub weights: &'a mut [f32],
    /// The gradients of the scaled dot products.
    pub flows: &'a mut [f32],
    /// The gradients of the final scores, if the mask's is wanted.
    pub mask_flows: Option<&'a mut [f32]>,
    /// Of one band's final scores.
    slopes: &'a mut [f32],
}

impl<'a> Differentiator<'a> {
    pub fn new(arena: &mut Arena<'a>, kernel: &Kernel, problem: &Problem) -> Self {
        let shape = &problem.shape;
        Self {
            dots: Dots::new(arena, Method::Packed(kernel.loops.packed[1]), BLOCK_ROWS, shape.v_dim, shape.dtype),
            dropout: Dropout::new(arena, kernel, problem),
            softmaxes: arena.take(BLOCK_ROWS),
            weights: arena.take(TILE_KEYS * SCORE_STRIDE),
            flows: arena.take(TILE_KEYS * SCORE_STRIDE),
            mask_flows: problem.mask_gradient.then(|| arena.take(BLOCK_ROWS * SCORE_STRIDE)),
            slopes: arena.take(kernel.derivative.as_ref().map_or(0, |_| BAND_ROWS * SCORE_STRIDE)),
        }
    }

    /// Writes zeros for the keys of a tile that some rows don't see.
    pub fn clear(&mut self, rows: &Range<usize>, keys: Range<usize>) {
        let all = [&mut self.weights, &mut self.flows].into_iter().chain(&mut self.mask_flows);
        for buffer in all.filter(|_| !keys.is_empty()) {
            buffer.chunks_mut(SCORE_STRIDE).take(rows.end).skip(rows.start).for_each(|row| row[keys.clone()].fill(0.0));
        }
    }

    /// Fills in the keys that a band has `seen`. The tile's values must be loaded.
    pub unsafe fn band(&mut self, scorer: &mut Scorer<'_>, visit: &Visit<'_>, band: &Block, tile: &Tile, seen: &Span) {
        let (kernel, keys, first) = (visit.context.kernel, tile.within(seen), visit.block.rows.start);
        let rows = band.rows.start - first..band.rows.end - first;
        let (corner, width) = (rows.start * SCORE_STRIDE + keys.start, keys.len().next_multiple_of(KEY_STEP));
        let (weights, flows) = (&mut self.weights[corner..], &mut self.flows[corner..]);
        // SAFETY: the type's conditions, and the buffers have a whole band from every corner on.
        unsafe {
            scorer.multiply(visit, band, tile, seen, weights);
            if let Some(derivative) = &kernel.derivative {
                self.slopes.copy_from_slice(&weights[..BAND_ROWS * SCORE_STRIDE]);
                scorer.apply(derivative, visit, band, (&seen.keys, &[]), self.slopes);
            }
            scorer.finish(visit, band, tile, seen, weights);
            self.dots.scores(&rows, &keys, visit.context.job.problem.dropout.map_or(1.0, |rate| rate.boost), flows);
            self.dropout.iter().for_each(|dropout| dropout.apply(&rows, &keys, flows));
            for (index, softmax) in self.softmaxes[rows.clone()].iter().enumerate() {
                let row = index * SCORE_STRIDE..index * SCORE_STRIDE + width;
                let (weights, flows) = (&mut weights[row.clone()], &mut flows[row.clone()]);
                recover(kernel.isa, weights, keys.len(), softmax.lse, softmax.share);
                through_softmax(kernel.isa, weights, softmax.delta, flows);
                if let Some(mask_flows) = &mut self.mask_flows {
                    mask_flows[corner..][row.clone()].copy_from_slice(flows);
                }
                if kernel.derivative.is_some() {
                    through_score(kernel.isa, weights, &self.slopes[row], flows);
                }
            }
            self.dropout.iter().for_each(|dropout| dropout.apply(&rows, &keys, weights));
        }
    }
}

per_isa! {
    /// From the gradients of a row's weights to those of its scores. A key without weight gets 0, whatever it holds.
    unsafe fn through_softmax<V>(weights: &[f32], delta: f32, flows: &mut [f32]) {
        for (weights, flows) in weights.chunks_exact(V::LANES).zip(flows.chunks_exact_mut(V::LANES)) {
            // SAFETY: each chunk is a whole vector.
            unsafe {
                let (weights, excess) = (V::load(weights.as_ptr()), V::load(flows.as_ptr()).sub(V::splat(delta)));
                excess.mul(weights).zero_below(weights, V::splat(f32::MIN_POSITIVE)).store(flows.as_mut_ptr());
            }
        }
    }
}

per_isa! {
    /// From the gradients of the final scores to those of the scaled dot products.
    unsafe fn through_score<V>(weights: &[f32], slopes: &[f32], flows: &mut [f32]) {
        for ((flow, slope), &weight) in flows.iter_mut().zip(slopes).zip(weights) {
            *flow = if weight == 0.0 { 0.0 } else { *flow * slope };
        }
    }
}
