//! What a block has gathered from its keys so far.

use attn_spec::DType;

use super::Isa;
use super::loops::{BAND_ROWS, row_stride};
use super::math;
use super::rows::is_finite;
use super::simd::MAX_LANES;
use super::softmax::shift;

/// Each row's largest score, and its sums of weights and of weighted values relative to that.
pub struct State<'a> {
    pub maxima: &'a mut [f32],
    pub sums: &'a mut [f32],
    /// Rows that are `stride` apart, with room for whole bands.
    pub totals: &'a mut [f32],
    pub stride: usize,
    pub channels: usize,
}

impl<'a> State<'a> {
    /// The memory for `rows`.
    pub fn floats(rows: usize, channels: usize) -> usize {
        2 * rows.next_multiple_of(MAX_LANES) + rows.next_multiple_of(BAND_ROWS) * row_stride(channels)
    }

    /// The state that `memory` holds.
    pub fn over(memory: &'a mut [f32], rows: usize, channels: usize) -> Self {
        let (maxima, rest) = memory[..Self::floats(rows, channels)].split_at_mut(rows.next_multiple_of(MAX_LANES));
        let (sums, totals) = rest.split_at_mut(maxima.len());
        Self { maxima: &mut maxima[..rows], sums: &mut sums[..rows], totals, stride: row_stride(channels), channels }
    }

    /// The state before any key, and zeros in the totals up to a multiple of `strip` rows.
    pub fn clear(&mut self, strip: usize) {
        self.maxima.fill(f32::NEG_INFINITY);
        self.sums.fill(0.0);
        self.totals[..self.maxima.len().next_multiple_of(strip) * self.stride].fill(0.0);
    }

    /// Gives a cleared row one logit that has no value.
    pub fn add_sink(&mut self, row: usize, logit: f32) {
        (self.maxima[row], self.sums[row]) = (logit, if logit == f32::NEG_INFINITY { 0.0 } else { 1.0 });
    }

    pub fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.totals[row * self.stride..][..self.channels]
    }

    /// # Safety
    /// The machine must have `isa`.
    pub unsafe fn is_finite(&self, isa: Isa) -> bool {
        let mut rows = self.totals.chunks(self.stride).take(self.maxima.len());
        // SAFETY: this function's own conditions, and each row has the channels.
        rows.all(|row| unsafe { is_finite(isa, DType::F32, row.as_ptr().expose_provenance(), self.channels) })
    }

    /// Adds what the same rows gathered from other keys.
    pub fn merge(&mut self, other: &mut State<'_>) {
        for row in 0..self.maxima.len() {
            let max = self.maxima[row].max(other.maxima[row]);
            let [ours, theirs] = [self.maxima[row], other.maxima[row]].map(|before| math::exp(before - shift(max)));
            (self.maxima[row], self.sums[row]) = (max, ours * self.sums[row] + theirs * other.sums[row]);
            for (total, more) in self.row(row).iter_mut().zip(other.row(row)) {
                *total = ours * *total + theirs * *more;
            }
        }
    }
}
