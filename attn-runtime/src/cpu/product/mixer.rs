//! Weighted sums of a tile's rows.

use std::ops::Range;

use arrayvec::ArrayVec;
use attn_spec::DType;

#[cfg(target_arch = "x86_64")]
use super::pairs;
use super::{Method, pack};
use crate::cpu::Isa;
use crate::cpu::isa::per_isa;
use crate::cpu::job::read;
use crate::cpu::loops::{BAND_ROWS, Mix, SCORE_STRIDE, TILE_KEYS, row_stride};
use crate::cpu::rows::{Rows, is_finite};
use crate::cpu::scratch::Arena;
use crate::cpu::softmax::Rescale;

/// One tile of values, in the form that the loops read.
///
/// Every unsafe method needs the instruction set of its `method`.
pub struct Mixer<'a> {
    /// What is loaded next.
    pub source: Rows,
    pub method: Method,
    /// Whether each sum goes on from its total, and is not added to that at the tile's end. Packed loops only.
    pub carries: bool,
    channels: usize,
    values: &'a mut [f32],
    /// A band's weights as pairs.
    rounded: &'a mut [f32],
    /// The keys, types and addresses of the rows that the loops see as zeros.
    set_aside: ArrayVec<(u8, DType, usize), TILE_KEYS>,
}

impl<'a> Mixer<'a> {
    pub fn new(arena: &mut Arena<'a>, method: Method, channels: usize) -> Self {
        let values = arena.take(TILE_KEYS * row_stride(channels));
        let rounded = arena.take(if method.is_in_pairs() { BAND_ROWS * SCORE_STRIDE } else { 0 });
        // Tiles go on from their totals at no cost, and the error of one long sum is far below that of a `bf16`.
        let carries = method.isa() == Isa::Amx;
        Self { source: Rows::new(), method, carries, channels, values, rounded, set_aside: ArrayVec::new() }
    }

    /// Makes the source the tile. If it is `guarded`, a row with NaN or an infinity reaches only the totals in which it
    /// has weight, and the others get the bits that they would with any finite row in its place.
    ///
    /// # Safety
    /// The source must be readable until the next tile is loaded.
    pub unsafe fn load(&mut self, guarded: bool) {
        let (isa, source, to) = (self.method.isa(), &mut self.source, self.values.as_mut_ptr());
        self.set_aside.clear();
        // SAFETY: this function's own conditions, and the buffer holds a tile with its rows padded to whole panels.
        unsafe {
            for key in 0..if guarded { source.count } else { 0 } {
                if !is_finite(isa, source.dtype, source.addresses[key], source.columns) {
                    self.set_aside.push((key as u8, source.dtype, source.addresses[key]));
                    source.make_zero(key);
                }
            }
            match self.method {
                #[cfg(target_arch = "x86_64")]
                method if method.is_in_pairs() => pairs::pack_values(source, to),
                Method::Packed(_) => pack::pack_values(isa, source, to),
                Method::Direct(loops) if loops.fits([self.channels, 0]) => {}
                Method::Direct(loops) => {
                    let stride = row_stride(self.channels);
                    pack::widen(isa, source, to, stride);
                    source.follow(self.values, stride, DType::F32, self.channels.next_multiple_of(loops.lanes));
                }
            }
        }
    }

    /// Rescales a band's `totals`, and adds some of the tile's values with these weights.
    ///
    /// # Safety
    /// `keys` must start at a multiple of [`KEY_STEP`](crate::cpu::loops::KEY_STEP). `weights` and `totals` must
    /// hold a whole band's.
    pub unsafe fn mix(
        &mut self,
        rows: usize,
        keys: &Range<usize>,
        weights: &[f32],
        rescale: &Rescale,
        totals: &mut [f32],
    ) {
        let stride = row_stride(self.channels);
        let carries = self.carries && matches!(self.method, Method::Packed(_));
        if carries {
            // SAFETY: the type's conditions.
            unsafe { rescale_rows(self.method.isa(), totals, self.channels, &rescale[..rows]) };
        }
        let keys_per_word = if self.method.is_in_pairs() { 2 } else { 1 };
        let (function, values, channels) = match self.method {
            Method::Packed(loops) => {
                (loops.mix, self.values[keys.start / keys_per_word * loops.panel..].as_ptr().cast(), self.channels)
            }
            Method::Direct(loops) => {
                (loops.mix[rows - 1], self.source.addresses[keys.start..].as_ptr().cast(), self.source.columns)
            }
        };
        // SAFETY: this function's own conditions, and the tile is loaded in the loop's form.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if self.method.is_in_pairs() {
                pairs::round_weights(weights.as_ptr(), rows, keys.len(), self.rounded.as_mut_ptr());
            }
            function(&Mix {
                weights: if self.method.is_in_pairs() { self.rounded.as_ptr() } else { weights.as_ptr() },
                rows,
                depth: keys.len().div_ceil(keys_per_word),
                values,
                channels,
                rescale: if carries { &[0.0; _] } else { rescale }.as_ptr(),
                totals: totals.as_mut_ptr(),
                carries,
            });
            for &(key, dtype, address) in self.set_aside.iter().filter(|(key, ..)| keys.contains(&usize::from(*key))) {
                let weights = weights[usize::from(key) - keys.start..].iter().step_by(SCORE_STRIDE).take(rows);
                for (totals, weight) in totals.chunks_mut(stride).zip(weights).filter(|(_, weight)| **weight != 0.0) {
                    (0..self.channels).for_each(|at| totals[at] += weight * read(dtype, address, at));
                }
            }
        }
    }
}

per_isa! {
    /// After the first tiles, few rows have a new largest score.
    unsafe fn rescale_rows<V>(totals: &mut [f32], channels: usize, factors: &[f32]) {
        for (totals, &factor) in totals.chunks_mut(row_stride(channels)).zip(factors).filter(|row| *row.1 != 1.0) {
            for chunk in totals[..channels.next_multiple_of(V::LANES)].chunks_exact_mut(V::LANES) {
                // SAFETY: the chunk is a whole vector.
                unsafe { V::load(chunk.as_ptr()).mul(V::splat(factor)).store(chunk.as_mut_ptr()) };
            }
        }
    }
}
