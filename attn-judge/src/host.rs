//! Tensors of any type on the host.

use std::ops::Range;

use attn_spec::DType;
use fastrand::Rng;
use float8::{F8E4M3 as E4M3, F8E5M2 as E5M2};
use half::{bf16, f16};

/// A row-major tensor. `f32` holds every value that the checks use exactly, whatever the type.
#[derive(Clone, Debug)]
pub struct Host {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Host {
    /// From each element's flat index, rounded to the type.
    pub fn from_fn(dtype: DType, shape: &[usize], value: impl FnMut(usize) -> f32) -> Self {
        let round = |value: f32| match dtype {
            DType::F16 => f16::from_f32(value).to_f32(),
            DType::Bf16 => bf16::from_f32(value).to_f32(),
            DType::E4M3 => E4M3::from_f32(value).to_f32(),
            DType::E5M2 => E5M2::from_f32(value).to_f32(),
            _ => value,
        };
        let values = (0..shape.iter().product()).map(value).map(round).collect();
        Self { dtype, shape: shape.to_vec(), values }
    }

    pub fn filled(dtype: DType, shape: &[usize], value: f32) -> Self {
        Self { dtype, shape: shape.to_vec(), values: vec![value; shape.iter().product()] }
    }

    /// The length of the last axis.
    pub fn dim(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// A part of the last axis.
    pub fn channels(&self, range: Range<usize>) -> Self {
        let shape = [&self.shape[..self.shape.len() - 1], &[range.len()]].concat();
        let values = self.values.chunks(self.dim()).flat_map(|row| &row[range.clone()]).copied().collect();
        Self { dtype: self.dtype, shape, values }
    }

    /// Roughly normal values.
    pub fn normal(dtype: DType, shape: &[usize], deviation: f32, rng: &mut Rng) -> Self {
        Self::from_fn(dtype, shape, |_| deviation * normal(rng))
    }

    pub fn integers(values: &[usize]) -> Self {
        Self::from_fn(DType::I32, &[values.len()], |at| values[at] as f32)
    }

    pub fn scalar(dtype: DType, value: f32) -> Self {
        Self::from_fn(dtype, &[], |_| value)
    }

    /// The element at the last of `index`'s entries, one an axis. Each is clamped, so an axis of length 1 broadcasts.
    pub fn at(&self, index: &[i32]) -> f64 {
        let axes = self.shape.iter().zip(&index[index.len() - self.shape.len()..]);
        self.values[axes.fold(0, |flat, (&len, &at)| flat * len + (at.max(0) as usize).min(len - 1))].into()
    }

    /// Makes every entry along `axis` equal to the first.
    pub fn repeat_along(&mut self, axis: usize) {
        let inner: usize = self.shape[axis + 1..].iter().product();
        for at in 0..self.values.len() {
            self.values[at] = self.values[at - at / inner % self.shape[axis] * inner];
        }
    }
}

/// The sum of four uniform numbers, scaled to a variance of 1.
pub fn normal(rng: &mut Rng) -> f32 {
    let bits = rng.u64(..);
    let sum: u64 = (0..4).map(|part| (bits >> (16 * part)) & 0xffff).sum();
    (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
}

pub fn encode(dtype: DType, value: f32, bytes: &mut [u8]) {
    match dtype {
        DType::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_ne_bytes()),
        DType::Bf16 => bytes.copy_from_slice(&bf16::from_f32(value).to_ne_bytes()),
        DType::I32 => bytes.copy_from_slice(&(value as i32).to_ne_bytes()),
        DType::I64 => bytes.copy_from_slice(&(value as i64).to_ne_bytes()),
        DType::E4M3 => bytes[0] = E4M3::from_f32(value).to_bits(),
        DType::E5M2 => bytes[0] = E5M2::from_f32(value).to_bits(),
        DType::Bool => bytes[0] = u8::from(value != 0.0),
        _ => bytes.copy_from_slice(&value.to_ne_bytes()),
    }
}

pub fn decode(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::F16 => f16::from_ne_bytes([bytes[0], bytes[1]]).to_f32(),
        DType::Bf16 => bf16::from_ne_bytes([bytes[0], bytes[1]]).to_f32(),
        DType::E4M3 => E4M3::from_bits(bytes[0]).to_f32(),
        DType::E5M2 => E5M2::from_bits(bytes[0]).to_f32(),
        DType::I32 => i32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as f32,
        _ => f32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
    }
}
