//! Rounds the keys once for a call, and a block's queries and each tile's values and weights on their way to the loops.

use std::ops::Range;

use attn_spec::{DType, Quant};

use super::encoded::{Encoded, widest};
use super::groups::{Groups, MOST_GROUPS};
use super::lanes;
use super::rounding::{Precision, int8_scale, magnitude, value_scale, weight_boost};
use crate::cpu::Isa;
use crate::cpu::block::cut;
use crate::cpu::job::row_address;
use crate::cpu::kernel::Kernel;
use crate::cpu::loops::{Codes, QueryScale, SCORE_STRIDE, TILE_KEYS, Word, row_stride};
use crate::cpu::product::Dots;
use crate::cpu::rows::{Rows, dot};
use crate::cpu::scorer::Visit;
use crate::cpu::scratch::Arena;
use crate::cpu::state::State;
use crate::shape::Shape;

/// One worker's buffers. Its unsafe methods have the conditions of a [`Scorer`](crate::cpu::scorer::Scorer)'s.
pub struct Quantiser<'a> {
    isa: Isa,
    quant: Quant,
    /// What the QK loop multiplies.
    word: Word,
    /// Values of 16 bits are as good as f16s already.
    rounds_values: bool,
    /// A tile of floats, `stride` apart.
    floats: &'a mut [f32],
    stride: usize,
    /// A tile of the keys' codes, likewise.
    codes: &'a mut [f32],
    query_scales: &'a mut [QueryScale],
}

impl<'a> Quantiser<'a> {
    pub fn new(arena: &mut Arena<'a>, kernel: &Kernel, shape: &Shape, quant: Quant) -> Self {
        let stride = row_stride(widest(shape));
        let (floats, codes) = (arena.take(TILE_KEYS * stride), arena.take(TILE_KEYS * stride));
        let (word, query_scales) = (kernel.loops.packed[0].word, arena.take(kernel.limits.block_rows));
        let rounds_values = quant.pv_dtype == DType::E4M3 || shape.dtype == DType::F32;
        Self { isa: kernel.isa, quant, word, rounds_values, floats, stride, codes, query_scales }
    }

    /// Writes the [statistics](Encoded::statistics) of the block's KV head, which must be no other thread's.
    pub unsafe fn survey(&mut self, visit: &Visit<'_>) {
        let (job, Visit { block, cache, .. }) = (visit.context.job, visit);
        let (shape, mut rows) = (&job.problem.shape, Rows::new());
        let is_own = |key: &usize| !job.is_padding(block.batch, *key);
        let share = (cache.live.clone().filter(is_own).count().max(1) as f32).recip();
        // SAFETY: this function's own conditions.
        unsafe {
            let (mean, largest) = encoded(visit).statistics_mut();
            mean.fill(0.0);
            largest.fill(0.0);
            let unused = &mut self.floats[..self.stride];
            let mut add = |part, keys: &Range<usize>, mean: &mut [f32], largest: &mut [f32]| {
                cache.locate(part, keys, &mut rows);
                keys.clone().filter(|key| !is_own(key)).for_each(|key| rows.make_zero(key - keys.start));
                lanes::survey(self.isa, &rows, share, mean, largest);
            };
            for keys in cut(cache.live.clone(), TILE_KEYS) {
                if job.problem.smooth_k {
                    add((&job.call.k, shape.qk_dim), &keys, mean, unused);
                }
                if self.rounds_values {
                    add((&job.call.v, shape.v_dim), &keys, unused, largest);
                }
            }
            largest.iter_mut().for_each(|largest| *largest = value_scale(self.quant.pv_dtype, *largest).recip());
        }
    }

    /// Gives `dots` the codes of the block's queries. Their groups may reach outside the block.
    pub unsafe fn encode_queries(&mut self, visit: &Visit<'_>, dots: &mut Dots<'_>) {
        let (job, block, groups) = (visit.context.job, &visit.block, Groups::of_queries(self.quant.qk));
        let (shape, mut rows, mut scales) = (&job.problem.shape, Rows::new(), [0.0; TILE_KEYS]);
        // SAFETY: the survey is over.
        let mean = unsafe { encoded(visit).statistics()[0] }.as_ptr().expose_provenance();
        for (first_index, first_row) in block.rows.clone().enumerate().take(block.group) {
            let (head, first) = block.query(first_row);
            for part in cut(first..first + (block.rows.end - first_row).div_ceil(block.group), TILE_KEYS) {
                let all = 0..block.sequence.q_len;
                let spans = groups.span_of(part.start, &all).start..groups.span_of(part.end - 1, &all).end;
                let address =
                    |q_idx| row_address(&job.call.q, shape.dtype, block.batch, head, block.sequence.q_start + q_idx);
                rows.set(shape.dtype, shape.qk_dim, spans.clone().map(address));
                // SAFETY: the type's conditions. The queries are their sequence's, and the mean has every channel.
                unsafe {
                    lanes::centre(self.isa, &rows, Rows::zeros(), self.floats, self.stride, &mut scales);
                    share_scales(groups, &spans, &mut scales, |_| true);
                    for q_idx in part {
                        let (index, scale) = (first_index + (q_idx - first) * block.group, scales[q_idx - spans.start]);
                        let row =
                            &self.floats[(q_idx - spans.start) * self.stride..][..shape.qk_dim.next_multiple_of(4)];
                        let start = lanes::encode(self.isa, row, scale, self.word, false, dots.query_mut(index));
                        let offset = dot(self.isa, DType::F32, [row.as_ptr().expose_provenance(), mean], shape.qk_dim);
                        self.query_scales[index] =
                            QueryScale { start, scale: scale * job.problem.scale, offset: offset * job.problem.scale };
                    }
                }
            }
        }
    }

    /// Writes the codes of the tile that has these live `keys`, which must be no other thread's. `dots` packs them.
    pub unsafe fn encode_keys(&mut self, visit: &Visit<'_>, keys: &Range<usize>, dots: &mut Dots<'_>) {
        let (job, Visit { block, cache, .. }, groups) = (visit.context.job, visit, Groups::of_keys(self.quant.qk));
        let (dim, tile) = (job.problem.shape.qk_dim, groups.span_of(keys.start, &(0..keys.end)));
        let depth = self.word.depth(dim);
        dots.start(visit.methods()[0], 0);
        let rows = &mut dots.source[0];
        cache.locate((&job.call.k, dim), &tile, rows);
        // SAFETY: this function's own conditions and the type's. The survey is over, and its mean has every channel.
        unsafe {
            let ([mean, _], [scales, starts, panels]) =
                (encoded(visit).statistics(), encoded(visit).tile_mut(tile.start));
            lanes::centre(self.isa, rows, mean.as_ptr(), self.floats, self.stride, scales);
            scales[tile.len()..].fill(0.0);
            share_scales(groups, &tile, scales, |key| key >= keys.start && !job.is_padding(block.batch, key));
            let from_to = self.floats.chunks(self.stride).zip(self.codes.chunks_mut(row_stride(depth)));
            for (key, (from, to)) in from_to.take(tile.len()).enumerate() {
                starts[key] =
                    lanes::encode(self.isa, &from[..dim.next_multiple_of(4)], scales[key], self.word, true, to);
            }
            rows.follow(self.codes, row_stride(depth), DType::F32, depth);
            dots.load_keys();
            panels.copy_from_slice(dots.panels());
        }
    }

    /// The panels of some keys of one tile, and what makes scores of their products with a band.
    pub fn codes(&self, visit: &Visit<'_>, rows: &Range<usize>, keys: &Range<usize>) -> (*const f32, Codes) {
        let [key_scales, key_starts, panels] = encoded(visit).keys(keys);
        (panels, Codes { queries: self.query_scales[rows.start..].as_ptr(), key_scales, key_starts })
    }

    /// Moves `rows`, which are a tile's values, to a scaled and rounded copy that lasts until the next tile.
    pub unsafe fn round_values(&mut self, visit: &Visit<'_>, rows: &mut Rows) {
        if self.rounds_values {
            let precision = Precision::of(self.quant.pv_dtype);
            // SAFETY: the type's conditions, and the survey is over.
            unsafe {
                lanes::round_values(
                    self.isa,
                    rows,
                    encoded(visit).statistics()[1],
                    precision,
                    self.floats,
                    self.stride,
                );
            }
            rows.follow(self.floats, self.stride, DType::F32, rows.columns);
        }
    }

    /// No CPU path multiplies f16s, so weights of 16 bits stay as the PV loop takes them.
    pub unsafe fn round_weights(&self, rows: usize, keys: usize, weights: &mut [f32]) {
        let (dtype, weights) = (self.quant.pv_dtype, &mut weights[..rows * SCORE_STRIDE]);
        if dtype == DType::E4M3 {
            // SAFETY: the type's conditions.
            unsafe { lanes::round_weights(self.isa, weights, keys, weight_boost(dtype), Precision::of(dtype)) };
        }
    }

    /// Undoes the factors on the weights and the values.
    pub unsafe fn restore(&self, visit: &Visit<'_>, state: &mut State<'_>) {
        // SAFETY: the survey is over.
        let (share, [_, factors]) = (weight_boost(self.quant.pv_dtype).recip(), unsafe { encoded(visit).statistics() });
        for row in 0..if self.rounds_values { visit.block.rows.len() } else { 0 } {
            state.row(row).iter_mut().zip(factors).for_each(|(total, factor)| *total = *total * share / factor);
        }
    }
}

fn encoded(visit: &Visit<'_>) -> Encoded {
    visit.encoded.expect("an 8-bit call has a store")
}

/// Replaces each row's largest magnitude by its group's scale, which follows the rows that `counts`. A row that isn't
/// finite keeps NaN, so that its own scores are NaN and no others.
fn share_scales(groups: Groups, rows: &Range<usize>, scales: &mut [f32], counts: impl Fn(usize) -> bool) {
    for span in cut(rows.clone(), groups.span) {
        let (own, mut largest) = (&mut scales[span.start - rows.start..span.end - rows.start], [0f32; MOST_GROUPS]);
        for (row, &value) in span.clone().zip(&*own).filter(|&(row, _)| counts(row)) {
            largest[groups.group(row)] = largest[groups.group(row)].max(magnitude(value));
        }
        let shared = largest.map(int8_scale);
        span.zip(own).for_each(|(row, scale)| *scale = shared[groups.group(row)] + 0.0 * *scale);
    }
}
