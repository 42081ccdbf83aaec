//! From a padded batch to TND, and back.

use attn_spec::limits::MAX_LEN;

use crate::copy::copy_parts;
use crate::error::{ensure, fail};
use crate::geometry::Geometry;
use crate::{Device, Result, Tensor, View};

/// Which tokens of a padded batch are real. Build it once and use it for every tensor and layer.
///
/// Padded tensors are `[batch, len, heads, dim]`, and packed ones `[tokens, heads, dim]`. For a BNSD tensor pass
/// `view.transpose(1, 2)`, which on a GPU costs one transfer a row instead of one a sequence.
///
/// ```
/// use attnsmith::{Cpu, Packing, View};
///
/// let packing = Packing::from_lens(&[2, 1], 2)?;
/// let packed = packing.unpad(&Cpu::new(), View::new(&[1f32, 2.0, 3.0, f32::NAN], &[2, 2, 1, 1])?)?;
/// assert_eq!((packing.offsets(), packed.to_vec()?), (&[0, 2, 3][..], vec![1.0, 2.0, 3.0]));
/// # Ok::<(), attnsmith::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    padded_len: usize,
    offsets: Vec<i32>,
    runs: Vec<Run>,
}

/// Real tokens that are neighbours in both forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    batch: usize,
    padded_start: usize,
    packed_start: usize,
    len: usize,
}

impl Packing {
    /// For sequences of the given lengths, each padded on the right to `padded_len`.
    pub fn from_lens(lens: &[usize], padded_len: usize) -> Result<Self> {
        let mut packing = Self::empty(padded_len);
        for (batch, &len) in lens.iter().enumerate() {
            ensure!(len <= padded_len, "lens[{batch}] is {len}, but the padded length is only {padded_len}");
            packing.push_sequence([(0, len)])?;
        }
        Ok(packing)
    }

    /// For a row-major `[batch, padded_len]` mask that is true for real tokens. Padding may be anywhere.
    pub fn from_mask(mask: &[bool], [batch, padded_len]: [usize; 2]) -> Result<Self> {
        ensure!(
            batch <= MAX_LEN && batch.checked_mul(padded_len) == Some(mask.len()),
            "the mask has {} elements, but its shape is given as [{batch}, {padded_len}]",
            mask.len()
        );
        let mut packing = Self::empty(padded_len);
        for sequence in 0..batch {
            let mut end = 0;
            let runs = mask[sequence * padded_len..][..padded_len].chunk_by(PartialEq::eq);
            packing.push_sequence(runs.filter_map(|run| {
                end += run.len();
                run[0].then_some((end - run.len(), run.len()))
            }))?;
        }
        Ok(packing)
    }

    fn empty(padded_len: usize) -> Self {
        Self { padded_len, offsets: vec![0], runs: Vec::new() }
    }

    /// `runs` are starts and lengths.
    fn push_sequence(&mut self, runs: impl IntoIterator<Item = (usize, usize)>) -> Result<()> {
        let (batch, mut tokens) = (self.batch(), self.tokens());
        for (padded_start, len) in runs {
            ensure!(len <= MAX_LEN - tokens, "the batch has more than {MAX_LEN} real tokens; split it");
            self.runs.push(Run { batch, padded_start, packed_start: tokens, len });
            tokens += len;
        }
        self.offsets.push(tokens as i32);
        Ok(())
    }

    /// `[batch + 1]`, for [`Inputs::offsets`](crate::Inputs::offsets).
    pub fn offsets(&self) -> &[i32] {
        &self.offsets
    }

    /// The number of real tokens.
    pub fn tokens(&self) -> usize {
        self.offsets[self.batch()] as usize
    }

    fn batch(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The real tokens of `padded`, end to end.
    pub fn unpad<D: Device, T>(&self, device: &D, padded: View<'_, D, T>) -> Result<Tensor<D, T>> {
        let (batch, len) = (self.batch(), self.padded_len);
        let (heads, dim) = match *padded.shape() {
            [its_batch, its_len, heads, dim] if (its_batch, its_len) == (batch, len) => (heads, dim),
            ref shape => fail!(Invalid, "`padded` has shape {shape:?}, but it must be [{batch}, {len}, heads, dim]"),
        };
        let mut packed = Tensor::zeros_like(device, padded, &[self.tokens(), heads, dim])?;
        let to = packed.view_mut();
        let parts = self.parts(&padded.geometry, &to.geometry)?;
        // SAFETY: the runs lie inside the two shapes, and no two share a token.
        unsafe { copy_parts(device, padded, to, &parts)? };
        Ok(packed)
    }

    /// The tokens of `packed` in their places in the batch, with zeros as padding.
    pub fn pad<D: Device, T>(&self, device: &D, packed: View<'_, D, T>) -> Result<Tensor<D, T>> {
        let (heads, dim) = match *packed.shape() {
            [tokens, heads, dim] if tokens == self.tokens() => (heads, dim),
            ref shape => fail!(Invalid, "`packed` has shape {shape:?}, but it must be [{}, heads, dim]", self.tokens()),
        };
        let mut padded = Tensor::zeros_like(device, packed, &[self.batch(), self.padded_len, heads, dim])?;
        let to = padded.view_mut();
        let parts = self.parts(&to.geometry, &packed.geometry)?;
        let parts: Vec<_> = parts.into_iter().map(|(padded, packed)| (packed, padded)).collect();
        // SAFETY: the runs lie inside the two shapes, and no two share a token.
        unsafe { copy_parts(device, packed, to, &parts)? };
        Ok(padded)
    }

    /// Each run, in the padded tensor and in the packed one.
    fn parts(&self, padded: &Geometry, packed: &Geometry) -> Result<Vec<(Geometry, Geometry)>> {
        let part = |run: &Run| {
            let shape = [run.len, packed.shape()[1], packed.shape()[2]];
            let padded_offset = run.batch * padded.step(0) + run.padded_start * padded.step(1);
            let in_padded = padded.restride(padded_offset, &shape, &padded.strides()[1..])?;
            Ok((in_padded, packed.restride(run.packed_start * packed.step(0), &shape, packed.strides())?))
        };
        self.runs.iter().filter(|run| run.len > 0).map(part).collect()
    }
}
