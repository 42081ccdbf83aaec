//! The two matrix products of a block, through the generated loops.

use std::ops::Range;

use attn_spec::DType;

use super::Isa;
use super::job::{Job, row_address};
use super::loops::{BAND_ROWS, DIRECT_ROWS, Direct, Loops, Mix, Packed, SCORE_STRIDE, Scores, panel_depth, row_stride};
use super::pack::{self, Matrix};
#[cfg(target_arch = "x86_64")]
use super::pairs;
use super::schedule::Block;
use super::scratch::Operands;
use super::softmax::Rescale;
use crate::call::Operand;
use crate::shape::Shape;

/// With more rows than this to a KV head, packing K and V pays for itself.
const MOST_DIRECT_ROWS: usize = 16;

/// The loops that a plan runs.
#[derive(Clone, Copy, Debug)]
pub struct Chosen {
    pub packed: &'static Packed,
    direct: &'static Direct,
    /// Whether the direct loops need K and V as padded `f32`s, because a head dim is not whole vectors.
    widens: bool,
}

impl Chosen {
    pub fn new(loops: &Loops, isa: Isa, shape: &Shape) -> Self {
        let plain = isa.min(Isa::Avx512);
        let in_pairs = shape.dtype == DType::Bf16 && shape.qk_dim.is_multiple_of(2);
        let in_place = loops.direct(plain, shape.dtype, shape.qk_dim);
        let widens = !shape.qk_dim.is_multiple_of(in_place.lanes) || !shape.v_dim.is_multiple_of(in_place.lanes);
        Self {
            packed: loops.packed(if in_pairs { isa } else { plain }, shape.qk_dim),
            direct: if widens { loops.direct(plain, DType::F32, shape.qk_dim) } else { in_place },
            widens,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Packed,
    /// Packed, with Q, K, V and the weights as pairs of `bf16`s.
    Pairs,
    Direct,
    /// Direct, and never reading the values of a key whose weight is 0.
    Guarded,
}

/// A block's queries and one tile of its keys and values, in the form that its loops read.
pub struct Product<'a, 'b> {
    loops: Chosen,
    method: Method,
    job: &'a Job<'a>,
    block: &'a Block,
    buffers: &'a mut Operands<'b>,
    /// The words in a query.
    depth: usize,
    /// The tile.
    keys: Range<usize>,
}

impl<'a, 'b> Product<'a, 'b> {
    /// Loads the block's queries.
    ///
    /// # Safety
    /// The machine must run `loops`. They, the block and the buffers must be for the job's problem.
    pub unsafe fn new(
        loops: Chosen,
        job: &'a Job<'a>,
        block: &'a Block,
        buffers: &'a mut Operands<'b>,
        guarded: bool,
    ) -> Self {
        let dim = job.problem.shape.qk_dim;
        let direct_depth = dim.next_multiple_of(loops.direct.lanes);
        let (method, depth) = match loops.packed.isa {
            _ if guarded => (Method::Guarded, direct_depth),
            _ if block.sequence.q_len * block.group <= MOST_DIRECT_ROWS => (Method::Direct, direct_depth),
            Isa::Avx512Bf16 => (Method::Pairs, dim / 2),
            _ => (Method::Packed, dim),
        };
        let mut product = Self { loops, method, job, block, buffers, depth, keys: 0..0 };
        product.load_queries();
        product
    }

    /// The most rows that [`scores`](Self::scores) and [`mix`](Self::mix) take. Loops may touch that many.
    pub fn band_rows(&self) -> usize {
        if self.is_packed() { BAND_ROWS } else { DIRECT_ROWS }
    }

    fn is_packed(&self) -> bool {
        matches!(self.method, Method::Packed | Method::Pairs)
    }

    fn matrix(&self, tensor: &Operand, head: usize, rows: Range<usize>, columns: usize) -> Matrix {
        let dtype = self.job.problem.shape.dtype;
        let address = row_address(tensor, dtype, self.block.batch, head, rows.start);
        Matrix { address, dtype, stride: tensor.row * dtype.size(), rows: rows.len(), columns }
    }

    /// Some of the sequence's keys, and their values.
    fn keys_and_values(&self, keys: &Range<usize>) -> [Matrix; 2] {
        let (Job { call, problem, .. }, start) = (self.job, self.block.sequence.kv_start);
        [(&call.k, problem.shape.qk_dim), (&call.v, problem.shape.v_dim)]
            .map(|(tensor, dim)| self.matrix(tensor, self.block.kv_head, start + keys.start..start + keys.end, dim))
    }

    fn load_queries(&mut self) {
        let (block, stride) = (self.block, row_stride(self.depth));
        for (index, row) in block.rows.clone().enumerate() {
            let (head, q_idx) = block.query(row);
            let at = block.sequence.q_start + q_idx;
            let query = self.matrix(&self.job.call.q, head, at..at + 1, self.job.problem.shape.qk_dim);
            let query = if self.method == Method::Pairs { query.as_pairs() } else { query };
            let to = &mut self.buffers.queries[index * stride..][..stride];
            // SAFETY: the query is in its sequence, and a stride is whole vectors.
            unsafe { pack::widen(self.loops.direct.isa, query, to.as_mut_ptr(), stride) };
        }
        let padded = block.rows.len().next_multiple_of(self.band_rows());
        self.buffers.queries[block.rows.len() * stride..padded * stride].fill(0.0);
    }

    /// Makes `keys` the tile.
    ///
    /// # Safety
    /// They must be some of the sequence's, and at most a tile.
    pub unsafe fn load_tile(&mut self, keys: Range<usize>) {
        let ([k, v], isa) = (self.keys_and_values(&keys), self.loops.direct.isa);
        let (k_to, v_to) = (self.buffers.keys.as_mut_ptr(), self.buffers.values.as_mut_ptr());
        self.keys = keys;
        // SAFETY: the rows are in the sequence, and each buffer holds a tile with its dim padded to whole panels.
        unsafe {
            match self.method {
                Method::Packed => {
                    pack::pack_keys(isa, k, k_to);
                    pack::pack_values(isa, v, v_to);
                }
                #[cfg(target_arch = "x86_64")]
                Method::Pairs => {
                    pack::pack_keys(isa, k.as_pairs(), k_to);
                    pairs::pack_values(v, v_to);
                }
                _ if self.loops.widens => {
                    pack::widen(isa, k, k_to, row_stride(k.columns));
                    pack::widen(isa, v, v_to, row_stride(v.columns));
                }
                _ => {}
            }
        }
    }

    /// Where the direct loops find K and V from key `first` on, and the elements from row to row.
    fn rows_from(&self, first: usize) -> [(*const (), usize); 2] {
        let [k, v] = self.keys_and_values(&(first..self.keys.end));
        [(k, &*self.buffers.keys), (v, &*self.buffers.values)].map(|(matrix, copy)| {
            let stride = row_stride(matrix.columns);
            if self.loops.widens {
                (copy[(first - self.keys.start) * stride..].as_ptr().cast(), stride)
            } else {
                (matrix.row(0), matrix.stride / matrix.dtype.size())
            }
        })
    }

    /// The scaled dot products of a band, whose rows are counted from the block's first.
    ///
    /// # Safety
    /// `rows` must be one of the block's bands, and `keys` some of the tile's that start a whole number of
    /// [`KEY_STEP`](super::loops::KEY_STEP)s into it. `scores` must hold a band.
    pub unsafe fn scores(&self, rows: &Range<usize>, keys: &Range<usize>, scores: &mut [f32]) {
        let (function, (from, key_stride)) = if self.is_packed() {
            let panels = &self.buffers.keys[(keys.start - self.keys.start) * panel_depth(self.depth)..];
            (self.loops.packed.scores, (panels.as_ptr().cast(), 0))
        } else {
            (self.loops.direct.scores[rows.len() - 1], self.rows_from(keys.start)[0])
        };
        let args = Scores {
            queries: self.buffers.queries[rows.start * row_stride(self.depth)..].as_ptr(),
            rows: rows.len(),
            depth: self.depth,
            keys: from,
            key_stride,
            key_count: keys.len(),
            scale: self.job.problem.scale,
            scores: scores.as_mut_ptr(),
        };
        // SAFETY: this function's own conditions, and the tile is loaded in the loop's form.
        unsafe { function(&args) };
    }

    /// Rescales a band's `totals` and adds its weighted values.
    ///
    /// # Safety
    /// As for [`scores`](Self::scores), and `totals` must hold a band too.
    pub unsafe fn mix(
        &self,
        rows: usize,
        keys: &Range<usize>,
        weights: &mut [f32],
        rescale: &Rescale,
        totals: &mut [f32],
    ) {
        let channels = self.job.problem.shape.v_dim;
        if self.method == Method::Guarded {
            // SAFETY: this function's own conditions.
            return unsafe { self.mix_guarded(keys, weights, &rescale[..rows], totals) };
        }
        let keys_per_word = if self.method == Method::Pairs { 2 } else { 1 };
        let (function, (values, value_stride), channels) = if self.is_packed() {
            let panels =
                &self.buffers.values[(keys.start - self.keys.start) / keys_per_word * self.loops.packed.panel..];
            (self.loops.packed.mix, (panels.as_ptr().cast(), 0), channels)
        } else {
            let direct = self.loops.direct;
            (direct.mix[rows - 1], self.rows_from(keys.start)[1], channels.next_multiple_of(direct.lanes))
        };
        let (weights, rescale, totals) = (weights.as_mut_ptr(), rescale.as_ptr(), totals.as_mut_ptr());
        let depth = keys.len().div_ceil(keys_per_word);
        // SAFETY: this function's own conditions, and the tile is loaded in the loop's form.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if self.method == Method::Pairs {
                pairs::round_weights(weights, rows, keys.len());
            }
            function(&Mix { weights, rows, depth, values, value_stride, channels, rescale, totals });
        }
    }

    /// As [`mix`](Self::mix), a row at a time and over each run of weights that are not 0.
    unsafe fn mix_guarded(&self, keys: &Range<usize>, weights: &[f32], rescale: &[f32], totals: &mut [f32]) {
        let channels = self.job.problem.shape.v_dim.next_multiple_of(self.loops.direct.lanes);
        for ((totals, weights), factor) in
            totals.chunks_mut(row_stride(channels)).zip(weights.chunks(SCORE_STRIDE)).zip(rescale)
        {
            totals.iter_mut().for_each(|total| *total *= factor);
            let mut first = keys.start;
            for run in weights[..keys.len()].split(|&weight| weight == 0.0) {
                if !run.is_empty() {
                    let (values, value_stride) = self.rows_from(first)[1];
                    let (weights, depth, totals) = (run.as_ptr(), run.len(), totals.as_mut_ptr());
                    let args = Mix { weights, rows: 1, depth, values, value_stride, channels, rescale: &1.0, totals };
                    // SAFETY: the run's keys are in the tile.
                    unsafe { self.loops.direct.mix[0](&args) };
                }
                first += run.len() + 1;
            }
        }
    }
}
