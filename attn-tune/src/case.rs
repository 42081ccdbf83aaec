//! A case of the benchmark suite, and its tensors.

use attnsmith::{Cuda, Inputs, Layout, Options, Result, Tensor, View, bf16};
use rayon::prelude::*;
use serde::Deserialize;

/// As in `benches/peers/suite.toml`.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Case {
    batch: usize,
    heads: usize,
    kv_heads: Option<usize>,
    q_len: usize,
    kv_len: usize,
    dim: usize,
    v_dim: Option<usize>,
    causal: bool,
    mask: Option<String>,
    window: Option<usize>,
    softcap: Option<f32>,
    lens: Option<Vec<i32>>,
}

/// Values that every case's Q, K, V and bias are cut from.
pub struct Pool(Tensor<Cuda, bf16>);

impl Pool {
    const LEN: usize = 1 << 27;
    /// Where each tensor starts. They must not overlap, or they would share L2.
    const PARTS: usize = 4;

    /// Near enough to N(0, 1): power, and so the clock, depends on the values.
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let value = |index: usize| {
            let mix = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let bytes = mix(mix(mix(index as u64 + 1))).to_le_bytes();
            bf16::from_f32((bytes.map(f32::from).iter().sum::<f32>() - 1020.0) / 209.0)
        };
        let values: Vec<bf16> = (0..Self::PARTS * Self::LEN).into_par_iter().map(value).collect();
        Tensor::from_slice(cuda, &values, &[values.len()]).map(Self)
    }

    fn view(&self, part: usize, shape: &[usize]) -> Result<View<'_, Cuda, bf16>> {
        let strides: Vec<usize> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        self.0.view().restride(part * Self::LEN, shape, &strides)
    }
}

/// What a case needs beside the pool.
pub struct Extras {
    offsets: Option<Tensor<Cuda, i32>>,
    padding: Option<Tensor<Cuda, bool>>,
}

impl Case {
    pub fn options(&self) -> Options {
        let layout = if self.lens.is_some() { Layout::Tnd } else { Layout::Bsnd };
        let options = Options::new().layout(layout).causal(self.causal).softcap(self.softcap);
        options.window_left(self.window)
    }

    pub fn dims(&self) -> (usize, usize) {
        (self.dim, self.v_dim.unwrap_or(self.dim))
    }

    fn kept_keys(&self, sequence: usize) -> usize {
        let padded = self.mask.as_deref() == Some("padding");
        if padded { self.kv_len * (self.batch + sequence + 1) / (2 * self.batch) } else { self.kv_len }
    }

    pub fn flops(&self) -> f64 {
        let pairs = |q_len: usize, kv_len: usize| -> usize {
            let seen = |query: usize| if self.causal { (kv_len + query + 1).saturating_sub(q_len) } else { kv_len };
            (0..q_len).map(|query| seen(query).min(self.window.map_or(usize::MAX, |window| window + 1))).sum()
        };
        let pairs: usize = match &self.lens {
            Some(lens) => lens.iter().map(|&len| pairs(len as usize, len as usize)).sum(),
            None => (0..self.batch).map(|sequence| pairs(self.q_len, self.kept_keys(sequence))).sum(),
        };
        (2 * pairs * self.heads * (self.dims().0 + self.dims().1)) as f64
    }

    pub fn extras(&self, cuda: &Cuda) -> Result<Extras> {
        let offsets = self.lens.as_ref().map(|lens| {
            let offsets: Vec<i32> = (0..=lens.len()).map(|count| lens[..count].iter().sum()).collect();
            Tensor::from_slice(cuda, &offsets, &[offsets.len()])
        });
        let padding = (self.mask.as_deref() == Some("padding")).then(|| {
            let kept = |index| index % self.kv_len < self.kept_keys(index / self.kv_len);
            let flags: Vec<bool> = (0..self.batch * self.kv_len).map(kept).collect();
            Tensor::from_slice(cuda, &flags, &[self.batch, self.kv_len])
        });
        Ok(Extras { offsets: offsets.transpose()?, padding: padding.transpose()? })
    }

    pub fn inputs<'a>(&self, pool: &'a Pool, extras: &'a Extras) -> Result<Inputs<'a, Cuda>> {
        let tensor = |part, len, heads, dim| match &self.lens {
            Some(lens) => pool.view(part, &[lens.iter().sum::<i32>() as usize, heads, dim]),
            None => pool.view(part, &[self.batch, len, heads, dim]),
        };
        let (kv_heads, (dim, v_dim)) = (self.kv_heads.unwrap_or(self.heads), self.dims());
        let (k, v) = (tensor(1, self.kv_len, kv_heads, dim)?, tensor(2, self.kv_len, kv_heads, v_dim)?);
        let mut inputs = Inputs::new(tensor(0, self.q_len, self.heads, dim)?, k, v);
        if let Some(offsets) = &extras.offsets {
            inputs = inputs.offsets(offsets.view(), offsets.view());
        }
        if let Some(padding) = &extras.padding {
            inputs = inputs.key_padding(padding.view());
        }
        if self.mask.as_deref() == Some("additive") {
            inputs = inputs.mask(pool.view(3, &[self.batch, 1, self.q_len, self.kv_len])?);
        }
        Ok(inputs)
    }
}
