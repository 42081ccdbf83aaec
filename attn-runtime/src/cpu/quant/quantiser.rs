//! Rounds a block's queries, and each tile's keys and values, on their way to the loops. No rounded copy of K or V
//! outlives its tile, so the memory doesn't grow with the lengths.

use std::ops::Range;

use attn_spec::{DType, Quant};

use super::groups::{Groups, MOST_GROUPS};
use super::lanes::{self, QueryScale};
use super::rounding::{Precision, int8_scale, magnitude, value_scale, weight_boost};
use crate::cpu::Isa;
use crate::cpu::block::{Block, cut};
use crate::cpu::job::row_address;
use crate::cpu::kernel::Kernel;
use crate::cpu::loops::{KEY_STEP, SCORE_STRIDE, TILE_KEYS, Word, row_stride};
use crate::cpu::product::Dots;
use crate::cpu::rows::{Rows, dot};
use crate::cpu::scorer::Visit;
use crate::cpu::scratch::{Arena, slice_at};
use crate::cpu::simd::MAX_LANES;
use crate::cpu::state::State;
use crate::plan::Problem;
use crate::shape::Shape;

/// Makes the keys' codes unsigned, as VNNI wants one side.
const KEY_BIAS: f32 = 128.0;

/// What is known of one KV head of one sequence before any tile. Each list has a place for each channel.
#[derive(Clone, Copy)]
pub struct Statistics<'a> {
    /// Of the keys, and zeros if they aren't smoothed.
    mean: &'a [f32],
    /// What the values are multiplied by.
    factors: &'a [f32],
}

impl Statistics<'_> {
    /// The address of those of every KV head and sequence.
    pub fn reserve(arena: &mut Arena<'_>, problem: &Problem) -> usize {
        let (shape, heads) = (&problem.shape, problem.shape.batch.saturating_mul(problem.shape.kv_heads));
        arena.reserve::<f32>(problem.key.quant.map_or(0, |_| heads.saturating_mul(2 * widest(shape))))
    }

    /// # Safety
    /// `all` must be from [`reserve`](Self::reserve), and the block's [survey](Quantiser::survey) be over.
    pub unsafe fn of(all: usize, shape: &Shape, block: &Block) -> Self {
        let start = std::ptr::with_exposed_provenance(Self::address(all, shape, block));
        // SAFETY: this function's own conditions.
        let (mean, factors) = unsafe { std::slice::from_raw_parts(start, 2 * widest(shape)) }.split_at(widest(shape));
        Self { mean, factors }
    }

    fn address(all: usize, shape: &Shape, block: &Block) -> usize {
        all + (block.batch * shape.kv_heads + block.kv_head) * 2 * widest(shape) * size_of::<f32>()
    }
}

/// The larger head dim, in whole vectors.
fn widest(shape: &Shape) -> usize {
    shape.qk_dim.max(shape.v_dim).next_multiple_of(MAX_LANES)
}

/// One worker's buffers. Its unsafe methods have the conditions of a [`Scorer`](crate::cpu::scorer::Scorer)'s.
pub struct Quantiser<'a> {
    isa: Isa,
    quant: Quant,
    /// What the QK loop multiplies, and the PV loop.
    words: [Word; 2],
    /// A tile of floats, `stride` apart.
    floats: &'a mut [f32],
    stride: usize,
    /// A tile of the keys' codes, likewise.
    codes: &'a mut [f32],
    query_scales: &'a mut [QueryScale],
    /// By position in the tile.
    key_scales: [f32; TILE_KEYS],
}

impl<'a> Quantiser<'a> {
    pub fn new(arena: &mut Arena<'a>, kernel: &Kernel, shape: &Shape, quant: Quant) -> Self {
        let stride = row_stride(widest(shape));
        let (floats, codes) = (arena.take(TILE_KEYS * stride), arena.take(TILE_KEYS * stride));
        let (words, query_scales) = (kernel.loops.packed.map(|loops| loops.word), arena.take(kernel.limits.block_rows));
        Self { isa: kernel.isa, quant, words, floats, stride, codes, query_scales, key_scales: [0.0; _] }
    }

    /// Writes the block's [`Statistics`], which must be no other thread's.
    pub unsafe fn survey(&mut self, visit: &Visit<'_>, all: usize) {
        let (job, Visit { block, cache, .. }) = (visit.context.job, visit);
        let (shape, mut rows) = (&job.problem.shape, Rows::new());
        let is_own = |key: &usize| !job.is_padding(block.batch, *key);
        let share = (cache.live.clone().filter(is_own).count().max(1) as f32).recip();
        // SAFETY: this function's own conditions.
        unsafe {
            let own = slice_at::<f32>(Statistics::address(all, shape, block), 2 * widest(shape));
            own.fill(0.0);
            let (mean, largest) = own.split_at_mut(widest(shape));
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
                add((&job.call.v, shape.v_dim), &keys, unused, largest);
            }
            largest.iter_mut().for_each(|largest| *largest = value_scale(self.quant.pv_dtype, *largest).recip());
        }
    }

    /// Gives `dots` the codes of the block's queries. Their groups may reach outside the block.
    pub unsafe fn encode_queries(&mut self, visit: &Visit<'_>, dots: &mut Dots<'_>) {
        let (job, block, groups) = (visit.context.job, &visit.block, Groups::of_queries(self.quant.qk));
        let (shape, mut rows, mut scales) = (&job.problem.shape, Rows::new(), [0.0; TILE_KEYS]);
        let mean = statistics(visit).mean.as_ptr().expose_provenance();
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
                        let row = &self.floats[(q_idx - spans.start) * self.stride..][..self.width(shape)];
                        let sum = lanes::encode(self.isa, row, scale, self.words[0], 0.0, dots.query_mut(index));
                        let offset = dot(self.isa, DType::F32, [row.as_ptr().expose_provenance(), mean], shape.qk_dim);
                        self.query_scales[index] = QueryScale {
                            correction: if self.words[0] == Word::Bytes { -KEY_BIAS * sum } else { 0.0 },
                            scale: scale * job.problem.scale,
                            offset: offset * job.problem.scale,
                        };
                    }
                }
            }
        }
    }

    /// Makes `rows` the codes of some keys of one tile. The whole tile has a part in their scales.
    pub unsafe fn encode_keys(&mut self, visit: &Visit<'_>, keys: &Range<usize>, rows: &mut Rows) {
        let (job, Visit { block, cache, .. }, groups) = (visit.context.job, visit, Groups::of_keys(self.quant.qk));
        let (shape, tile) = (&job.problem.shape, groups.span_of(keys.start, &(0..cache.live.end)));
        let (width, word) = (self.width(shape), self.words[0]);
        let words = if word == Word::Bytes { shape.qk_dim.div_ceil(4) } else { shape.qk_dim };
        cache.locate((&job.call.k, shape.qk_dim), &tile, rows);
        // SAFETY: the type's conditions, and the mean has every channel.
        unsafe {
            lanes::centre(
                self.isa,
                rows,
                statistics(visit).mean.as_ptr(),
                self.floats,
                self.stride,
                &mut self.key_scales,
            );
            share_scales(groups, &tile, &mut self.key_scales, |key| {
                key >= cache.live.start && !job.is_padding(block.batch, key)
            });
            for (key, to) in keys.clone().map(|key| key - tile.start).zip(self.codes.chunks_mut(row_stride(words))) {
                lanes::encode(
                    self.isa,
                    &self.floats[key * self.stride..][..width],
                    self.key_scales[key],
                    word,
                    KEY_BIAS,
                    to,
                );
            }
        }
        rows.count = keys.len();
        rows.follow(self.codes, row_stride(words), DType::F32, words);
    }

    /// Turns a band's products of codes into scaled dot products.
    pub unsafe fn decode(&self, rows: &Range<usize>, keys: &Range<usize>, scores: &mut [f32]) {
        let key_scales = &self.key_scales[keys.start % TILE_KEYS..][..keys.len().next_multiple_of(KEY_STEP)];
        // SAFETY: the type's conditions.
        unsafe { lanes::decode(self.isa, &self.query_scales[rows.clone()], key_scales, scores) };
    }

    /// Moves `rows`, which are a tile's values, to a scaled and rounded copy that lasts until the next tile.
    pub unsafe fn round_values(&mut self, visit: &Visit<'_>, rows: &mut Rows) {
        let precision = Precision::of(self.quant.pv_dtype);
        // SAFETY: the type's conditions.
        unsafe { lanes::round_values(self.isa, rows, statistics(visit).factors, precision, self.floats, self.stride) };
        rows.follow(self.floats, self.stride, DType::F32, rows.columns);
    }

    pub unsafe fn round_weights(&self, rows: usize, keys: usize, weights: &mut [f32]) {
        let (dtype, weights) = (self.quant.pv_dtype, &mut weights[..rows * SCORE_STRIDE]);
        // No CPU has dot products of f16s. The loops over pairs round 16-bit weights themselves, to `bf16`.
        if dtype == DType::E4M3 || self.words[1] != Word::Pair {
            // SAFETY: the type's conditions.
            unsafe { lanes::round_weights(self.isa, weights, keys, weight_boost(dtype), Precision::of(dtype)) };
        }
    }

    /// Undoes the factors on the weights and the values.
    pub fn restore(&self, visit: &Visit<'_>, state: &mut State<'_>) {
        let (share, factors) = (weight_boost(self.quant.pv_dtype).recip(), statistics(visit).factors);
        for row in 0..visit.block.rows.len() {
            state.row(row).iter_mut().zip(factors).for_each(|(total, factor)| *total = *total * share / factor);
        }
    }

    /// The channels of a query or a key, in the vectors that [`lanes::centre`] writes.
    fn width(&self, shape: &Shape) -> usize {
        shape.qk_dim.next_multiple_of(self.isa.lanes())
    }
}

fn statistics<'a>(visit: &Visit<'a>) -> Statistics<'a> {
    visit.statistics.expect("an 8-bit call surveys its keys first")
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
