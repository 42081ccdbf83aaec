//! Quantised weights of a projection.

use attn_spec::DType;
use attn_spec::limits::MAX_LEN;
use attn_spec::steps::{self as raw, Array, INT4_BLOCKS, INT4_ZERO};
use half::f16;

use super::bind::{Binder, FLOATS};
use crate::error::{ensure, fail};
use crate::{Device, E5M2, Result, Tensor, View};

/// A matrix of `[rows, hidden]` weights in 4 or 8 bits. `hidden` is a multiple of 32.
#[derive(Clone, Debug)]
#[must_use]
pub struct Weights<'a, D> {
    codes: View<'a, D>,
    scales: Option<View<'a, D>>,
    bias: Option<View<'a, D>>,
}

impl<'a, D> Weights<'a, D> {
    /// Symmetric INT4: a weight is `(code - 8) * scale`.
    ///
    /// `codes` is `[rows, hidden / 2]`, with the earlier weight in the low half of each byte. `scales` is
    /// `[rows, hidden / block]`, for blocks of 32 or 64.
    pub fn int4(codes: View<'a, D, u8>, scales: View<'a, D, f16>) -> Self {
        Self { codes: codes.untyped(), scales: Some(scales.untyped()), bias: None }
    }

    /// `codes` is `[rows, hidden]`, and `scales`, if given, has a factor for each row.
    pub fn e5m2(codes: View<'a, D, E5M2>, scales: Option<View<'a, D, f32>>) -> Self {
        Self { codes: codes.untyped(), scales: scales.map(View::untyped), bias: None }
    }

    /// `[rows]`, in any float type: added to the products.
    pub fn bias<T>(self, bias: View<'a, D, T>) -> Self {
        Self { bias: Some(bias.untyped()), ..self }
    }

    /// Fills in the weights of a step that has its other tensors.
    pub(super) fn bind(self, binder: &mut Binder<'a>, step: raw::Project) -> Result<raw::Project> {
        let (rows, hidden) = (step.rows(), step.hidden.dim as usize);
        require_hidden(hidden, INT4_BLOCKS[0])?;
        let (codes, int4) = (binder.read("codes", self.codes), self.codes.dtype() == DType::U8);
        codes.shape::<2>("[rows, bytes]")?;
        let weights = codes.rows(&[rows, if int4 { hidden / 2 } else { hidden }], [None, Some(0), None])?;
        ensure!(
            weights.is_aligned(16),
            "the rows of `codes` must start on 16-byte boundaries; copy it to a new tensor"
        );
        let (scales, block) = match self.scales.map(|scales| binder.read("scales", scales)) {
            Some(scales) if int4 => {
                let [_, blocks] = scales.shape("[rows, blocks]")?;
                let Some(block) = INT4_BLOCKS.into_iter().find(|block| block * blocks == hidden) else {
                    fail!(Invalid, "`scales` has {blocks} blocks for {hidden} weights, but a block must have 32 or 64");
                };
                (scales.rows(&[rows, blocks], [None, Some(0), None])?, block as i32)
            }
            Some(scales) => (scales.list(rows)?, 0),
            None => (Array::default(), 0),
        };
        let is_near = |array: &Array| array.row <= MAX_LEN as i64;
        ensure!(
            is_near(&weights) && is_near(&scales),
            "the rows of `codes` and `scales` can be at most {MAX_LEN} elements apart"
        );
        let bias = self.bias.map(|bias| binder.read("bias", bias).of(FLOATS)?.list(rows)).transpose()?;
        Ok(raw::Project { weights, scales, block, bias: bias.unwrap_or_default(), ..step })
    }
}

fn require_hidden(hidden: usize, multiple: usize) -> Result<()> {
    ensure!(
        hidden > 0 && hidden.is_multiple_of(multiple),
        "the hidden size is {hidden}, but it must be a positive multiple of {multiple}"
    );
    Ok(())
}

/// How [`PackedWeights`] rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightFormat {
    /// Symmetric INT4, with an f16 scale for each block of this many weights: 32 or 64.
    Int4(usize),
    /// FP8 E5M2, with an f32 scale for each row.
    E5M2,
}

/// Weights that were quantised on the host, in a device's memory.
#[derive(Debug)]
pub struct PackedWeights<D: Device> {
    codes: Tensor<D>,
    scales: Tensor<D>,
}

impl<D: Device> PackedWeights<D> {
    /// Rounds a row-major `[rows, hidden]` matrix to the nearest codes.
    pub fn new(device: &D, weights: &[f32], [rows, hidden]: [usize; 2], format: WeightFormat) -> Result<Self> {
        let len = weights.len();
        ensure!(rows.checked_mul(hidden) == Some(len), "there are {len} weights, but the shape is [{rows}, {hidden}]");
        // An INT4 scale is an eighth of a weight, and has to fit an f16.
        let largest = if format == WeightFormat::E5M2 { f32::MAX } else { f16::MAX.to_f32() * f32::from(INT4_ZERO) };
        if let Some(at) = weights.iter().position(|weight| weight.is_nan() || weight.abs() > largest) {
            fail!(
                Invalid,
                "weights[{}, {}] is {}, but it must be within ±{largest:e}",
                at / hidden,
                at % hidden,
                weights[at]
            );
        }
        let upload = |dtype, bytes: &[u8], shape: &[usize]| Tensor::from_bytes(device, dtype, bytes, shape);
        let mut codes = Vec::new();
        let (codes, scales) = match format {
            WeightFormat::Int4(block) => {
                ensure!(INT4_BLOCKS.contains(&block), "the block is {block}, but it must be 32 or 64");
                require_hidden(hidden, block)?;
                let scales: Vec<f16> = weights.chunks(block).map(|block| pack_int4(block, &mut codes)).collect();
                let scales = upload(DType::F16, bytemuck::cast_slice(&scales), &[rows, hidden / block])?;
                (upload(DType::U8, &codes, &[rows, hidden / 2])?, scales)
            }
            WeightFormat::E5M2 => {
                require_hidden(hidden, INT4_BLOCKS[0])?;
                let scales: Vec<f32> = weights.chunks(hidden).map(|row| pack_e5m2(row, &mut codes)).collect();
                (
                    upload(DType::E5M2, &codes, &[rows, hidden])?,
                    upload(DType::F32, bytemuck::cast_slice(&scales), &[rows])?,
                )
            }
        };
        Ok(Self { codes, scales })
    }

    /// Borrows them for a step.
    pub fn view(&self) -> Weights<'_, D> {
        Weights { codes: self.codes.view(), scales: Some(self.scales.view()), bias: None }
    }

    /// The codes, as [`Weights`] describes them.
    pub fn codes(&self) -> &Tensor<D> {
        &self.codes
    }

    /// The scales, as [`Weights`] describes them.
    pub fn scales(&self) -> &Tensor<D> {
        &self.scales
    }
}

/// The weight of the largest magnitude, with its sign.
fn extreme(weights: &[f32]) -> f32 {
    weights.iter().fold(0.0, |extreme, &weight| if weight.abs() > extreme.abs() { weight } else { extreme })
}

/// The extreme weight becomes -8, so that all sixteen codes are used. The scale may be negative for that.
fn pack_int4(block: &[f32], codes: &mut Vec<u8>) -> f16 {
    let zero = f32::from(INT4_ZERO);
    let scale = f16::from_f32(extreme(block) / -zero);
    let step = if scale.to_f32() == 0.0 { f32::INFINITY } else { scale.to_f32() };
    let code = |weight: f32| ((weight / step).round_ties_even() + zero).clamp(0.0, 15.0) as u8;
    codes.extend(block.chunks_exact(2).map(|pair| code(pair[0]) | code(pair[1]) << 4));
    scale
}

fn pack_e5m2(row: &[f32], codes: &mut Vec<u8>) -> f32 {
    let scale = (extreme(row).abs() / E5M2::MAX).max(f32::MIN_POSITIVE);
    codes.extend(row.iter().map(|weight| E5M2::from_f32(weight / scale).to_bits()));
    scale
}
