//! The memory of a cache.

use attn_spec::DType;
use attn_spec::limits::MAX_HEAD_DIM;

use crate::copy::copy_parts;
use crate::device::Uses;
use crate::error::{ensure, fail};
use crate::steps::{Compact, Compression, Destination, Restore, SelectKeys, Steps, require_slots};
use crate::{Device, Inputs, Result, Tensor, View, ViewMut};

/// What a cache holds for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CacheShape {
    layers: usize,
    kv_heads: usize,
    qk_dim: usize,
    v_dim: usize,
    latent: bool,
    dtype: DType,
}

impl CacheShape {
    /// `dtype` is that of the model's queries, or FP8.
    pub fn new(layers: usize, kv_heads: usize, head_dim: usize, dtype: DType) -> Self {
        Self { layers, kv_heads, qk_dim: head_dim, v_dim: head_dim, latent: false, dtype }
    }

    /// For MLA: one head of latent channels and then rotary ones, which serves as both keys and values.
    pub fn latent(layers: usize, latent_dim: usize, rotary_dim: usize, dtype: DType) -> Self {
        Self { latent: true, ..Self::new(layers, 1, latent_dim.saturating_add(rotary_dim), dtype).v_dim(latent_dim) }
    }

    /// Gives the values another dim than the keys.
    pub fn v_dim(self, v_dim: usize) -> Self {
        Self { v_dim, ..self }
    }

    fn check(&self) -> Result<()> {
        let Self { layers, kv_heads, qk_dim, v_dim, latent, dtype } = *self;
        ensure!(dtype.is_float() || dtype.is_fp8(), "a cache can't hold {dtype}; use f32, f16, bf16, e4m3 or e5m2");
        ensure!(
            layers > 0 && kv_heads > 0,
            "the cache has {layers} layers and {kv_heads} heads, but needs at least one of each"
        );
        for dim in [qk_dim, v_dim] {
            ensure!(
                (1..=MAX_HEAD_DIM).contains(&dim),
                "the cache has head dim {dim}, but it must be 1 to {MAX_HEAD_DIM}"
            );
        }
        ensure!(!latent || v_dim < qk_dim, "a latent cache needs at least one rotary channel");
        Ok(())
    }
}

/// For each layer, tensors of `[pages, page_size, kv_heads, dim]`.
#[derive(Debug)]
pub struct Layers<D: Device> {
    pub steps: Steps<D>,
    shape: CacheShape,
    layers: Vec<Layer<D>>,
}

#[derive(Debug)]
struct Layer<D: Device> {
    k: Tensor<D>,
    /// None in a latent cache.
    v: Option<Tensor<D>>,
    /// Of an FP8 cache's K and V, with one for each head.
    scales: Option<[Tensor<D, f32>; 2]>,
}

impl<D: Device> Layer<D> {
    fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor<D>> {
        std::iter::once(&mut self.k).chain(&mut self.v)
    }
}

impl<D: Device> Layers<D> {
    pub fn new(steps: &Steps<D>, shape: CacheShape, pages: usize, page_size: usize) -> Result<Self> {
        shape.check()?;
        require_slots(pages, page_size)?;
        let (device, heads) = (steps.device(), shape.kv_heads);
        let zeros = |dim| Tensor::zeros_of(device, shape.dtype, &[pages, page_size, heads, dim]);
        let ones = || Tensor::from_slice(device, &vec![1.0; heads], &[heads]);
        let layer = |_| {
            let (k, v) = (zeros(shape.qk_dim)?, (!shape.latent).then(|| zeros(shape.v_dim)).transpose()?);
            Ok(Layer { k, v, scales: if shape.dtype.is_fp8() { Some([ones()?, ones()?]) } else { None } })
        };
        Ok(Self { steps: steps.clone(), shape, layers: (0..shape.layers).map(layer).collect::<Result<_>>()? })
    }

    fn require(&self, layer: usize) -> Result<usize> {
        ensure!(
            layer < self.layers.len(),
            "`layer` is {layer}, but the cache has {}, numbered from 0",
            self.layers.len()
        );
        Ok(layer)
    }

    pub fn set_scales(&mut self, layer: usize, given: [&[f32]; 2]) -> Result<()> {
        let (CacheShape { kv_heads, dtype, latent, .. }, layer) = (self.shape, self.require(layer)?);
        let Some(scales) = &mut self.layers[layer].scales else {
            fail!(Invalid, "scales belong to a cache in FP8, but this one is {dtype}")
        };
        for (name, given) in ["k", "v"].into_iter().zip(given) {
            let len = given.len();
            ensure!(
                len == 1 || len == kv_heads,
                "`{name}` has {len} scales, but it must have 1, or one for each of {kv_heads} heads"
            );
            if let Some(at) = given.iter().position(|scale| *scale <= 0.0 || !scale.is_normal()) {
                fail!(Invalid, "{name}[{at}] is {}, but a scale must be positive and finite", given[at]);
            }
        }
        ensure!(
            !latent || given[0] == given[1],
            "a latent cache is both keys and values, so its two scales must be equal"
        );
        scales
            .iter_mut()
            .zip(given)
            .try_for_each(|(to, given)| to.copy_from_slice(&given.repeat(kv_heads / given.len())))
    }

    pub fn destination<'a>(&'a mut self, layer: usize, slots: View<'a, D, i32>) -> Result<Destination<'a, D>> {
        let layer = self.require(layer)?;
        let Layer { k, v, scales } = &mut self.layers[layer];
        let to = match v {
            Some(v) => Destination::new(k.view_mut(), v.view_mut(), slots),
            None => Destination::latent(k.view_mut(), self.shape.v_dim, slots),
        };
        Ok(if let Some([k, v]) = scales { to.scales(k.view(), v.view()) } else { to })
    }

    pub fn inputs<'a>(&'a self, layer: usize, q: View<'a, D>) -> Result<Inputs<'a, D>> {
        let Layer { k, v, scales } = &self.layers[self.require(layer)?];
        let inputs = match v {
            Some(v) => Inputs::new(q, k.view(), v.view()),
            None => Inputs::latent(q, k.view(), self.shape.v_dim),
        };
        Ok(if let Some([k, v]) = scales { inputs.kv_scales(k.view(), v.view()) } else { inputs })
    }

    /// The first `len` keys and values of these pages.
    pub fn restore(&self, layer: usize, pages: &[i32], len: usize, dtype: DType) -> Result<[Tensor<D>; 2]> {
        let (Layer { k, v, scales }, device) = (&self.layers[self.require(layer)?], self.steps.device());
        let part = |which: usize, cache: View<'_, D>, dim: usize| {
            let cache = cache.restride(0, &[&cache.shape()[..3], &[dim]].concat(), cache.strides())?;
            let size = cache.shape()[1] as i32;
            let slots: Vec<i32> = pages.iter().flat_map(|page| page * size..(page + 1) * size).take(len).collect();
            let list = Tensor::from_slice(device, &slots, &[len])?;
            let mut out = Tensor::zeros_of(device, dtype, &[len, self.shape.kv_heads, dim])?;
            let step = Restore::new(cache, out.view_mut()).slots(list.view());
            self.steps.run(if let Some(scales) = scales { step.scale(scales[which].view()) } else { step })?;
            Ok(out)
        };
        Ok([part(0, k.view(), self.shape.qk_dim)?, part(1, v.as_ref().unwrap_or(k).view(), self.shape.v_dim)?])
    }

    /// Copies whole pages, given as `(from, to)`. Those that are written are distinct, and none of them is read.
    pub fn copy_pages(&mut self, copies: &[(usize, usize)]) -> Result<()> {
        for tensor in self.layers.iter_mut().flat_map(Layer::tensors).filter(|_| !copies.is_empty()) {
            let ViewMut { geometry, owner, .. } = tensor.view_mut();
            let (bytes, mut uses) = (geometry.strides()[0] * geometry.dtype.size(), Uses::default());
            assert!(copies.iter().all(|&(from, to)| from != to && from.max(to) < geometry.shape()[0]));
            let page = |page| geometry.address + page * bytes;
            uses.writes.push(owner);
            let pieces: Vec<_> = copies.iter().map(|&(from, to)| (page(from), page(to), bytes)).collect();
            // SAFETY: each piece is two different pages of a tensor that is borrowed.
            unsafe { self.steps.device().copy(&pieces, uses)? };
        }
        Ok(())
    }

    /// Gives every page another length, one tensor at a time so that little memory is needed twice.
    ///
    /// After a failure some tensors are longer than others, so this comes before any use of slots.
    pub fn resize_pages(&mut self, page_size: usize) -> Result<()> {
        let device = self.steps.device();
        for old in self.layers.iter_mut().flat_map(Layer::tensors).filter(|old| old.shape()[1] != page_size) {
            let &[pages, rows, heads, dim] = old.shape() else { unreachable!("a cache has four axes") };
            require_slots(pages, page_size)?;
            let mut new = Tensor::zeros_of(device, old.dtype(), &[pages, page_size, heads, dim])?;
            let (from, to, shape) = (old.view(), new.view_mut(), [pages, rows.min(page_size), heads, dim]);
            let part =
                (from.geometry.restride(0, &shape, from.strides())?, to.geometry.restride(0, &shape, to.strides())?);
            // SAFETY: the shape is within that of each tensor.
            unsafe { copy_parts(device, from, to, &[part])? };
            *old = new;
        }
        Ok(())
    }

    /// For each layer, the keys to keep. Nothing is changed.
    pub fn select(
        &self,
        compression: Compression,
        mass: &[View<'_, D, f32>],
        lens: &[i32],
    ) -> Result<Vec<Tensor<D, i32>>> {
        compression.check()?;
        let (device, CacheShape { layers, kv_heads, .. }, batch) = (self.steps.device(), self.shape, lens.len());
        ensure!(mass.len() == layers, "`mass` has {} tensors, but the cache has {layers} layers", mass.len());
        let (longest, lens) =
            (lens.iter().max().map_or(0, |&len| len as usize), Tensor::from_slice(device, lens, &[batch])?);
        let select = |(layer, mass): (usize, &View<'_, D, f32>)| {
            ensure!(
                matches!(*mass.shape(), [rows, heads, keys] if (rows, heads) == (batch, kv_heads) && keys >= longest),
                "mass[{layer}] has shape {:?}, but it must be [{batch}, {kv_heads}, at least {longest}]",
                mass.shape()
            );
            let mut kept = Tensor::zeros(device, &[batch, kv_heads, compression.keep])?;
            self.steps.run(SelectKeys::new(compression, *mass, kept.view_mut()).kv_lens(lens.view()))?;
            Ok(kept)
        };
        mass.iter().enumerate().map(select).collect()
    }

    pub fn compact(&mut self, kept: &[Tensor<D, i32>], page_table: Option<View<'_, D, i32>>) -> Result<()> {
        self.layers.iter_mut().zip(kept).try_for_each(|(Layer { k, v, .. }, kept)| {
            let step = match v {
                Some(v) => Compact::new(k.view_mut(), v.view_mut(), kept.view()),
                None => Compact::latent(k.view_mut(), kept.view()),
            };
            self.steps.run(if let Some(table) = page_table { step.page_table(table) } else { step })
        })
    }
}
