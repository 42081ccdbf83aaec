//! Dot products of a block's rows with a tile's.

use std::ops::Range;

use attn_spec::DType;

#[cfg(target_arch = "x86_64")]
use super::pairs;
use super::{Method, pack};
use crate::cpu::Isa;
use crate::cpu::loops::{
    BAND_ROWS, Codes, DIRECT_ROWS, SCORE_STRIDE, Scores, TILE_KEYS, Word, panel_depth, row_stride,
};
use crate::cpu::rows::{self, Rows};
use crate::cpu::scratch::Arena;

/// A block's queries and one tile of keys, in the form that the loops read.
///
/// Every unsafe method needs the instruction set of the method that was last [started](Self::start).
pub struct Dots<'a> {
    /// What is loaded next. Keys may have a second part, which otherwise has no columns.
    pub source: [Rows; 2],
    method: Method,
    dim: usize,
    /// The words in a query.
    depth: usize,
    queries: &'a mut [f32],
    keys: &'a mut [f32],
    /// Holds FP8 keys as `bf16`s on their way to the panels.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 has loops over pairs"))]
    rounded: &'a mut [f32],
}

impl<'a> Dots<'a> {
    /// For up to `rows` queries of `dim` channels, and keys of `dtype`.
    pub fn new(arena: &mut Arena<'a>, method: Method, rows: usize, dim: usize, dtype: DType) -> Self {
        let queries = arena.take(rows.next_multiple_of(BAND_ROWS) * row_stride(dim));
        let keys = arena.take(TILE_KEYS * row_stride(dim));
        let rounded = arena.take(if dtype.is_fp8() { TILE_KEYS * row_stride(dim / 2) } else { 0 });
        Self { source: [Rows::new(), Rows::new()], method, dim, depth: 0, queries, keys, rounded }
    }

    /// Begins a block of `rows` queries.
    pub fn start(&mut self, method: Method, rows: usize) {
        self.method = method;
        self.depth = match method {
            Method::Direct(loops) => self.dim.next_multiple_of(loops.lanes),
            Method::Packed(loops) => loops.word.depth(self.dim),
        };
        let stride = row_stride(self.depth);
        self.queries[rows * stride..rows.next_multiple_of(method.band_rows()) * stride].fill(0.0);
    }

    pub fn band_rows(&self) -> usize {
        self.method.band_rows()
    }

    /// The words of one query, and their padding.
    pub fn query_mut(&mut self, index: usize) -> &mut [f32] {
        let stride = row_stride(self.depth);
        &mut self.queries[index * stride..][..stride]
    }

    /// Makes the source the queries from `first` on.
    ///
    /// # Safety
    /// It must be readable.
    pub unsafe fn load_queries(&mut self, first: usize) {
        let ([source, _], stride) = (&mut self.source, row_stride(self.depth));
        if self.method.is_in_pairs() {
            source.pair_up();
        }
        let to = &mut self.queries[first * stride..][..source.count * stride];
        // SAFETY: this function's own conditions, and a stride is whole vectors.
        unsafe { pack::widen(self.method.isa(), source, to.as_mut_ptr(), stride) };
    }

    /// Makes the source the tile.
    ///
    /// # Safety
    /// It must be readable until the next tile is loaded, and not empty.
    pub unsafe fn load_keys(&mut self) {
        let (isa, to, parts) =
            (self.method.isa(), self.keys.as_mut_ptr(), self.source.each_ref().map(|part| part.columns));
        let mut before = 0;
        // SAFETY: this function's own conditions, and each buffer holds a tile with a vector to spare in each row.
        unsafe {
            match self.method {
                Method::Packed(loops) => {
                    for part in self.source.iter_mut().filter(|part| part.columns > 0) {
                        #[cfg(target_arch = "x86_64")]
                        if loops.word == Word::Pair && part.dtype.is_fp8() {
                            pairs::round_rows(part, self.rounded.as_mut_ptr(), row_stride(self.dim / 2));
                            part.follow(self.rounded, row_stride(self.dim / 2), DType::Bf16, part.columns);
                        }
                        if loops.word == Word::Pair {
                            part.pair_up();
                        }
                        pack::pack_keys(isa, part, to.add(before * loops.panel), panel_depth(self.depth));
                        before += part.columns;
                    }
                    if isa == Isa::Amx {
                        // Tiles read whole vectors of words.
                        let panels = self.keys.chunks_exact_mut(loops.panel * panel_depth(self.depth));
                        panels.take(TILE_KEYS / loops.panel).for_each(|panel| panel[before * loops.panel..].fill(0.0));
                    }
                }
                Method::Direct(loops) if loops.dtype == self.source[0].dtype && loops.fits(parts) => {}
                Method::Direct(_) => {
                    let ([head, tail], stride) = (&mut self.source, row_stride(self.dim));
                    pack::widen(isa, head, to, stride);
                    if tail.columns > 0 {
                        pack::widen(isa, tail, to.add(head.columns), stride);
                        let rows = self.keys.chunks_mut(stride).take(head.count);
                        rows.for_each(|row| row[self.dim..self.depth].fill(0.0));
                    }
                    head.follow(self.keys, stride, DType::F32, self.depth);
                    tail.columns = 0;
                }
            }
        }
    }

    /// The dot products of a band with some of the tile's keys, times `scale`.
    ///
    /// # Safety
    /// `rows` must be one of the block's bands, and `keys` start at a multiple of
    /// [`KEY_STEP`](crate::cpu::loops::KEY_STEP). `scores` must hold a whole band's.
    pub unsafe fn scores(&self, rows: &Range<usize>, keys: &Range<usize>, scale: f32, scores: &mut [f32]) {
        let args = |before: usize, depth: usize, from: *const (), scores: &mut [f32]| {
            let args = self.args(rows, keys, from, scores);
            Scores { queries: args.queries.wrapping_add(before), depth, scale, ..args }
        };
        // SAFETY: this function's own conditions, and the tile is loaded in the loop's form.
        unsafe {
            let loops = match self.method {
                Method::Direct(loops) => loops,
                Method::Packed(loops) => {
                    let panels = &self.keys[keys.start * panel_depth(self.depth)..];
                    return (loops.scores)(&args(0, self.depth, panels.as_ptr().cast(), scores));
                }
            };
            let (function, [head, tail]) = (loops.scores[rows.len() - 1], &self.source);
            function(&args(0, head.columns, head.addresses[keys.start..].as_ptr().cast(), scores));
            if tail.columns > 0 {
                let more = &mut [0.0; DIRECT_ROWS * SCORE_STRIDE];
                function(&args(head.columns, tail.columns, tail.addresses[keys.start..].as_ptr().cast(), more));
                for (scores, more) in scores.chunks_mut(SCORE_STRIDE).zip(more.chunks(SCORE_STRIDE)).take(rows.len()) {
                    rows::add(loops.isa, scores, &more[..keys.len()]);
                }
            }
        }
    }

    /// The panels that were last loaded.
    pub fn panels(&self) -> &[f32] {
        &self.keys[..TILE_KEYS * panel_depth(self.depth)]
    }

    /// As [`scores`](Self::scores), for codes whose `panels` were loaded earlier.
    ///
    /// # Safety
    /// As there, and the panels and `codes` must start at these rows and keys.
    pub unsafe fn scores_of_codes(
        &self,
        rows: &Range<usize>,
        keys: &Range<usize>,
        (panels, codes): (*const f32, Codes),
        scores: &mut [f32],
    ) {
        let Method::Packed(loops) = self.method else { unreachable!("codes are always packed") };
        // SAFETY: this function's own conditions.
        unsafe { (loops.scores)(&Scores { codes, ..self.args(rows, keys, panels.cast(), scores) }) };
    }

    fn args(&self, rows: &Range<usize>, keys: &Range<usize>, from: *const (), scores: &mut [f32]) -> Scores {
        let query_stride = row_stride(self.depth);
        Scores {
            queries: self.queries[rows.start * query_stride..].as_ptr(),
            query_stride,
            rows: rows.len(),
            depth: self.depth,
            keys: from,
            key_count: keys.len(),
            scale: 1.0,
            codes: Codes::default(),
            scores: scores.as_mut_ptr(),
        }
    }
}
