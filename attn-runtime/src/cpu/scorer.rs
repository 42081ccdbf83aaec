//! A block's way through its keys, which every pass shares: the tiles to visit, and each band's final scores.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::block::{Block, cut};
use super::cache::Cache;
use super::job::Job;
use super::kernel::Kernel;
use super::loops::{SCORE_STRIDE, TILE_KEYS};
use super::modify::Modifier;
use super::product::{Dots, Method};
use super::quant::{Encoded, Quantiser, Store};
use super::rows::Rows;
use super::scratch::{Arena, Evaluation};
use super::visibility::{Span, Visibility};
use crate::call::Operand;
use crate::plan::Problem;

/// What all of a run's workers know.
pub struct Context<'a> {
    pub kernel: &'a Kernel,
    pub job: &'a Job<'a>,
    pub visibility: Visibility<'a>,
    /// In an 8-bit call.
    pub store: Option<Store>,
}

/// A block, and where its keys are.
pub struct Visit<'a> {
    pub context: &'a Context<'a>,
    pub block: Block,
    pub cache: Cache<'a>,
    /// In an 8-bit call.
    pub encoded: Option<Encoded>,
}

impl<'a> Visit<'a> {
    pub fn new(context: &'a Context<'a>, block: Block) -> Self {
        let cache = Cache::new(context.job, block.batch, &block.sequence, block.kv_head);
        let encoded = context.store.map(|store| store.of(&context.job.problem.shape, &block));
        Self { context, block, cache, encoded }
    }

    /// For the products over `qk_dim`, and for those over `v_dim`.
    pub fn methods(&self) -> [Method; 2] {
        self.context.kernel.loops.methods(self.block.sharers())
    }
}

/// Up to [`TILE_KEYS`] keys.
pub struct Tile {
    /// In a sparse call its keys count from 0.
    pub span: Span,
    /// Their positions in a sparse call, and otherwise none.
    listed: ArrayVec<i32, TILE_KEYS>,
}

impl Tile {
    /// Some of its keys, counted from its first.
    pub fn within(&self, span: &Span) -> Range<usize> {
        span.keys.start - self.span.keys.start..span.keys.end - self.span.keys.start
    }

    /// Makes `rows` its rows in a tensor with so many columns.
    pub fn locate(&self, cache: &Cache<'_>, part: (&Operand, usize), rows: &mut Rows) {
        match &self.listed[..] {
            _ if part.1 == 0 => rows.columns = 0,
            [] => cache.locate(part, &self.span.keys, rows),
            listed => cache.locate_listed(part, listed, rows),
        }
    }

    /// Takes a query's live keys from the places that are `left` on its list, until the tile is full.
    fn gather(&mut self, list: &[i32], block: usize, live: &Range<usize>, left: &mut Range<usize>) {
        let (mut entry, mut within) = (left.start / block, left.start % block);
        while left.start < left.end && !self.listed.is_full() {
            let count = (block - within).min(left.len()).min(self.listed.remaining_capacity());
            if let Ok(index) = usize::try_from(list[entry]) {
                let first = index * block + within;
                self.listed.extend(first.max(live.start) as i32..live.end.min(first + count) as i32);
            }
            left.start += count;
            (entry, within) = if within + count == block { (entry + 1, 0) } else { (entry, within + count) };
        }
        self.span.keys = 0..self.listed.len();
    }
}

/// Takes a row's index in its block, some keys, and its final scores for them, padded to whole steps.
type TakeRow<'a> = dyn FnMut(usize, &Range<usize>, &mut [f32]) + 'a;

/// One worker's means of scoring.
///
/// Every unsafe method needs a visit whose kernel was selected on this machine for its job and made this scorer. All
/// but [`start`](Self::start) need the visit that was last started, and the tile that was last returned.
pub struct Scorer<'a> {
    dots: Dots<'a>,
    evaluation: Evaluation<'a>,
    pub quantiser: Option<Quantiser<'a>>,
}

impl<'a> Scorer<'a> {
    pub fn new(arena: &mut Arena<'a>, kernel: &Kernel, problem: &Problem) -> Self {
        let (shape, rows, loops) = (&problem.shape, kernel.limits.block_rows, kernel.loops.packed);
        Self {
            dots: Dots::new(arena, Method::Packed(loops[0]), rows, shape.qk_dim, shape.kv_dtype),
            evaluation: Evaluation::new(arena, &kernel.needs),
            quantiser: problem.key.quant.map(|quant| Quantiser::new(arena, kernel, shape, quant)),
        }
    }

    pub fn band_rows(&self) -> usize {
        self.dots.band_rows()
    }

    /// The keys that some rows have to visit.
    pub fn keys_of(&mut self, visit: &Visit<'_>, block: &Block) -> Span {
        visit.context.visibility.of_block(block, &mut self.evaluation)
    }

    /// In an 8-bit call, encodes the live keys among these whole tiles, which must be no other thread's. It needs no start.
    pub unsafe fn encode_keys(&mut self, visit: &Visit<'_>, keys: Range<usize>) {
        let (Some(quantiser), live) = (&mut self.quantiser, &visit.cache.live) else { return };
        for keys in cut(keys.start.max(live.start)..keys.end.min(live.end), TILE_KEYS) {
            // SAFETY: this function's own conditions, and the type's.
            unsafe { quantiser.encode_keys(visit, &keys, &mut self.dots) };
        }
    }

    /// Loads the block's queries.
    pub unsafe fn start(&mut self, visit: &Visit<'_>) {
        let (job, block) = (visit.context.job, &visit.block);
        self.dots.start(visit.methods()[0], block.rows.len());
        // SAFETY: the type's conditions, and a block's rows are in its sequence.
        unsafe {
            if let Some(quantiser) = &mut self.quantiser {
                return quantiser.encode_queries(visit, &mut self.dots);
            }
            for (rows, part) in block.bands(TILE_KEYS) {
                part.locate(job, (&job.call.q, job.problem.shape.qk_dim), &mut self.dots.source[0]);
                self.dots.load_queries(rows.start);
            }
        }
    }

    /// Takes the next tile that the block sees any of from the keys that are `left`, and loads its keys.
    pub unsafe fn next_tile(&mut self, visit: &Visit<'_>, left: &mut Span) -> Option<Tile> {
        let (Context { job, visibility, .. }, block) = (visit.context, &visit.block);
        let mut tile = Tile { span: left.part(0..0), listed: ArrayVec::new() };
        if let Some(list) = job.indices.selected(block.batch, block.kv_head, block.place(block.rows.start)[2]) {
            tile.gather(list, job.problem.index_block, &visit.cache.live, &mut left.keys);
        }
        while tile.span.keys.is_empty() {
            let Range { start, end } = Some(left.keys.clone()).filter(|keys| !keys.is_empty())?;
            left.keys.start = end.min((start + 1).next_multiple_of(TILE_KEYS));
            let seen = visibility.narrow(block, &left.part(start..left.keys.start), &mut self.evaluation);
            tile.span = seen.unwrap_or(tile.span);
        }
        if self.quantiser.is_none() {
            for (part, rows) in visit.cache.key_parts().into_iter().zip(&mut self.dots.source) {
                tile.locate(&visit.cache, part, rows);
            }
            // SAFETY: the type's conditions, and the cache gives only rows of live keys.
            unsafe { self.dots.load_keys() };
        }
        Some(tile)
    }

    /// What a band sees of the tile, unless that is nothing.
    pub fn narrow(&mut self, visit: &Visit<'_>, band: &Block, tile: &Tile) -> Option<Span> {
        if band.rows == visit.block.rows {
            return Some(tile.span.clone());
        }
        visit.context.visibility.narrow(band, &tile.span, &mut self.evaluation)
    }

    /// The scaled dot products of a band. `scores` must hold a whole band's.
    pub unsafe fn multiply(&mut self, visit: &Visit<'_>, band: &Block, tile: &Tile, seen: &Span, scores: &mut [f32]) {
        let (first, keys) = (visit.block.rows.start, tile.within(seen));
        let (rows, scale) = (band.rows.start - first..band.rows.end - first, visit.context.job.problem.scale);
        // SAFETY: the type's conditions, and spans start at whole steps.
        unsafe {
            match &self.quantiser {
                Some(quantiser) => {
                    self.dots.scores_of_codes(&rows, &keys, quantiser.codes(visit, &rows, &seen.keys), scores)
                }
                None => self.dots.scores(&rows, &keys, scale * visit.cache.scales[0], scores),
            }
        }
    }

    /// Makes a band's scaled dot products its final scores.
    pub unsafe fn finish(&mut self, visit: &Visit<'_>, band: &Block, tile: &Tile, seen: &Span, scores: &mut [f32]) {
        let Kernel { score, mask, .. } = visit.context.kernel;
        for modifier in score.iter().chain(mask.iter().filter(|_| seen.is_masked())) {
            // SAFETY: the type's conditions.
            unsafe { self.apply(modifier, visit, band, (&seen.keys, &tile.listed), scores) };
        }
    }

    /// As [`Modifier::apply`].
    pub unsafe fn apply(
        &mut self,
        modifier: &Modifier,
        visit: &Visit<'_>,
        band: &Block,
        keys: (&Range<usize>, &[i32]),
        scores: &mut [f32],
    ) {
        let Context { kernel, job, .. } = visit.context;
        // SAFETY: the type's conditions.
        unsafe { modifier.apply(kernel.isa, job, band, keys, scores, self.evaluation.registers) };
    }

    /// Scores the keys that are `left`, for each row of the block.
    pub unsafe fn each_row(&mut self, visit: &Visit<'_>, mut left: Span, scores: &mut [f32], take: &mut TakeRow<'_>) {
        // SAFETY: the type's conditions.
        unsafe {
            while let Some(tile) = self.next_tile(visit, &mut left) {
                for (rows, band) in visit.block.bands(self.band_rows()) {
                    let Some(seen) = self.narrow(visit, &band, &tile) else { continue };
                    self.multiply(visit, &band, &tile, &seen, scores);
                    self.finish(visit, &band, &tile, &seen, scores);
                    rows.zip(scores.chunks_mut(SCORE_STRIDE)).for_each(|(index, row)| take(index, &seen.keys, row));
                }
            }
        }
    }
}
