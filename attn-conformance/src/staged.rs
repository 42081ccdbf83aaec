//! A case's inputs, on a device.

use anyhow::{Result, ensure};
use attnsmith::{Argument, DType, Device, Inputs, Saved, View};

use crate::cache;
use crate::case::Case;
use crate::data::Data;
use crate::features::Latent;
use crate::host::Host;
use crate::memory::{Stored, Strides};

pub struct Staged<'a, D: Device> {
    case: &'a Case,
    data: &'a Data,
    /// `v`, which is the rotary part of a latent cache, is missing if it shares K's buffer.
    tensors: Vec<(&'static str, Stored<D>)>,
}

impl<'a, D: Device> Staged<'a, D> {
    pub fn new(device: &D, case: &'a Case, data: &'a Data) -> Result<Self> {
        let (memory, compact, saved) = (case.memory, Strides::Compact, data.saved.as_ref());
        // An engine's tables are often views of wider ones.
        let tables = if memory.k == Strides::Gapped { Strides::OddGaps } else { compact };
        let (k, v) = cache::stored(case, data);
        let mut tensors = Vec::new();
        let mut separate = vec![
            ("q", Some(&data.q), memory.q),
            ("q_offsets", data.offsets.as_ref().map(|[q, _]| q), compact),
            ("kv_offsets", data.offsets.as_ref().filter(|_| case.pages.is_none()).map(|[_, kv]| kv), compact),
            ("kv_lens", data.kv_lens.as_ref(), compact),
            ("page_table", data.page_table.as_ref().map(|table| &table.entries), tables),
            ("indices", data.lists.as_ref().map(|lists| &lists.indices), tables),
            ("k_scale", data.kv_scales.as_ref().map(|[k, _]| k), compact),
            ("v_scale", data.kv_scales.as_ref().map(|[_, v]| v), compact),
            ("mask", data.mask.as_ref(), memory.mask),
            ("key_padding", data.key_padding.as_ref(), memory.mask),
            ("tree_mask", data.tree.as_ref(), tables),
            ("sinks", data.sinks.as_ref(), compact),
            ("alibi_slopes", data.alibi_slopes.as_ref(), compact),
            ("rng", data.rng.as_ref(), compact),
            ("out", saved.map(|saved| &saved.out), memory.out),
            ("lse", saved.map(|saved| &saved.lse), memory.stats),
            ("grad_out", saved.map(|saved| &saved.grad_out), memory.grad_out),
            ("grad_lse", saved.and_then(|saved| saved.grad_lse.as_ref()), memory.stats),
        ];
        if let (Strides::Interleaved(_), Some(v)) = (memory.k, &v) {
            tensors.push(("k", Stored::together(device, &[(&k, memory.k), (v, memory.v)])?));
        } else {
            separate.extend([("k", Some(&k), memory.k), ("v", v.as_ref(), memory.v)]);
        }
        separate.extend(
            params(case, data)
                .filter(|(_, value)| !value.shape.is_empty())
                .map(|(name, value)| (name, Some(value), compact)),
        );
        for (name, host, strides) in separate {
            if let Some(host) = host {
                tensors.push((name, Stored::new(device, host, strides)?));
            }
        }
        Ok(Self { case, data, tensors })
    }

    fn view(&self, name: &str, part: usize) -> Option<Result<View<'_, D>>> {
        self.tensors.iter().find(|(known, _)| *known == name).map(|(_, stored)| stored.view(part))
    }

    fn required(&self, name: &str) -> Result<View<'_, D>> {
        self.view(name, 0).expect("every call of its kind has it")
    }

    pub fn inputs(&self) -> Result<Inputs<'_, D>> {
        let (q, k) = (self.required("q")?, self.required("k")?);
        let v = || self.view("v", 0).or_else(|| self.view("k", 1)).expect("K is always there");
        let mut inputs = match self.case.latent {
            None => Inputs::new(q, k, v()?),
            Some(Latent::Joined) => Inputs::latent(q, k, self.case.v_dim),
            Some(Latent::Apart) => Inputs::latent_parts(q, k, v()?),
        };
        for (name, stored) in &self.tensors {
            let view = stored.view(0)?;
            inputs = match *name {
                "q" | "k" | "v" | "kv_offsets" | "v_scale" | "out" | "lse" | "grad_out" | "grad_lse" => inputs,
                "q_offsets" if self.case.pages.is_some() => inputs.q_offsets(view.typed()?),
                "q_offsets" => inputs.offsets(view.typed()?, self.required("kv_offsets")?.typed()?),
                "kv_lens" => inputs.kv_lens(view.typed()?),
                "page_table" => inputs.page_table(view.typed()?),
                "indices" => inputs.indices(view.typed()?),
                "k_scale" => inputs.kv_scales(view.typed()?, self.required("v_scale")?.typed()?),
                "mask" => inputs.mask(view),
                "key_padding" => inputs.key_padding(view.typed()?),
                "tree_mask" => inputs.tree_mask(view.typed()?),
                "sinks" => inputs.sinks(view.typed()?),
                "alibi_slopes" => inputs.alibi_slopes(view.typed()?),
                "rng" => inputs.rng(view.typed()?),
                param => inputs.param(param, view),
            };
        }
        let scalars = params(self.case, self.data).filter(|(_, value)| value.shape.is_empty());
        Ok(scalars.fold(inputs, |inputs, (name, value)| inputs.param(name, scalar(value))))
    }

    pub fn saved(&self) -> Result<Saved<'_, D>> {
        let saved = Saved::new(self.required("out")?, self.required("lse")?.typed()?, self.required("grad_out")?);
        self.view("grad_lse", 0).into_iter().try_fold(saved, |saved, gradient| Ok(saved.grad_lse(gradient?.typed()?)))
    }

    /// Takes the contents of a case with the same shapes, and keeps its addresses.
    #[cfg(any(feature = "cuda", feature = "npu"))]
    pub fn overwrite(&mut self, device: &D, other: &Staged<'_, D>) -> Result<()> {
        self.tensors.iter_mut().zip(&other.tensors).try_for_each(|((_, to), (_, from))| to.overwrite(device, from))
    }

    pub fn require_unchanged(&self) -> Result<()> {
        for (name, stored) in &self.tensors {
            ensure!(stored.is_unchanged()?, "the input `{name}` was written");
        }
        Ok(())
    }
}

fn params<'a>(case: &Case, data: &'a Data) -> impl Iterator<Item = (&'static str, &'a Host)> + use<'a> {
    case.custom.map_or(&[][..], |custom| custom.params).iter().copied().zip(&data.params)
}

fn scalar<'a, D>(value: &Host) -> Argument<'a, D> {
    match (value.dtype, value.values[0]) {
        (DType::I32, value) => (value as i32).into(),
        (DType::Bool, value) => (value != 0.0).into(),
        (_, value) => value.into(),
    }
}
