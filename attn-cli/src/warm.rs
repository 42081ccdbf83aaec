//! `attnsmith warm`.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use attn_codegen::Spec;
use attn_spec::ir::Type;
use attn_spec::{Key, ParamKind};
use attnsmith::{Argument, DType, Device, Implementation, Inputs, Kernels, Options, Tensor};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use crate::catalog;
use crate::device::{OnDevice, is_cpu};

/// Queries and keys of a prompt and of a decoding step, which a device may serve with different kernels.
const LENGTHS: [(usize, usize); 2] = [(256, 256), (1, 4096)];

#[derive(clap::Args)]
pub struct Warm {
    /// Names of shipped specs, or spec files [default: every shipped spec]
    #[arg(value_name = "SPEC")]
    specs: Vec<String>,
    /// Only these types
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<DType>,
    /// Only these head dims
    #[arg(long, value_delimiter = ',')]
    dim: Vec<usize>,
}

impl OnDevice for Warm {
    fn run<D: Device>(&self, device: &D, implementation: Implementation) -> Result<()> {
        let (keys, kernels, start) = (self.keys()?, Kernels::builtin(), Instant::now());
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} keys, {eta} left  {wide_msg}")?;
        let bar = ProgressBar::new(keys.len() as u64).with_style(style);
        let result = keys.par_iter().try_for_each(|key| {
            bar.set_message(key.to_string());
            LENGTHS
                .iter()
                .try_for_each(|&lens| plan(&kernels, device, implementation, key, lens))
                .with_context(|| format!("`{key}`"))?;
            bar.inc(1);
            anyhow::Ok(())
        });
        bar.finish_and_clear();
        result?;
        ensure!(!crate::warnings::any(), "some kernels are not in the cache; see the warnings above");
        let remark = if is_cpu(device) { "; a CPU has nothing to compile" } else { "" };
        say!("{} keys are ready on {} after {:.1?}{remark}", keys.len(), device.name(), start.elapsed());
        Ok(())
    }
}

impl Warm {
    fn keys(&self) -> Result<Vec<Key>> {
        let keys_of = |entries: Vec<catalog::Entry>| entries.into_iter().map(|entry| entry.key).collect::<Vec<_>>();
        let mut keys = if self.specs.is_empty() { keys_of(catalog::entries()) } else { Vec::new() };
        for spec in &self.specs {
            let is_file = spec.contains(['.', '/', '\\']);
            let mut more = if is_file { Spec::read(Path::new(spec))?.keys() } else { keys_of(catalog::of_spec(spec)?) };
            more.retain(|key| !keys.contains(key));
            keys.extend(more);
        }
        keys.retain(|key| self.dtype.is_empty() || self.dtype.contains(&key.dtype));
        keys.retain(|key| self.dim.is_empty() || self.dim.contains(&key.qk_dim));
        ensure!(!keys.is_empty(), "no key has that type and head dim; `attnsmith list` prints the shipped ones");
        Ok(keys)
    }
}

/// Planning compiles. It reads no tensor, so zeros serve for all of them.
fn plan<D: Device>(
    kernels: &Kernels,
    device: &D,
    implementation: Implementation,
    key: &Key,
    (q_len, kv_len): (usize, usize),
) -> Result<()> {
    let (features, custom) = (key.variant.features, &key.variant.custom);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros_of(device, dtype, shape);
    let q = zeros(key.dtype, &[1, 1, q_len, key.qk_dim])?;
    let (k, v) = (zeros(key.dtype, &[1, 1, kv_len, key.qk_dim])?, zeros(key.dtype, &[1, 1, kv_len, key.v_dim])?);
    let (per_head, padding) = (Tensor::zeros(device, &[1])?, Tensor::zeros(device, &[1, kv_len])?);
    let mask = features.mask.map(|dtype| zeros(dtype, &[q_len, kv_len])).transpose()?;
    let params = custom.as_deref().map_or(&[][..], |custom| &custom.params);
    let tensor_for = |kind| match kind {
        ParamKind::Tensor { dtype, rank } => zeros(dtype, &vec![1; rank]).map(Some),
        ParamKind::Scalar(_) => Ok(None),
    };
    let tensors = params.iter().map(|param| tensor_for(param.kind)).collect::<Result<Vec<_>, _>>()?;

    let mut inputs = Inputs::new(q.view(), k.view(), v.view());
    inputs = mask.iter().map(Tensor::view).fold(inputs, Inputs::mask);
    inputs = features.key_padding.then(|| padding.view()).into_iter().fold(inputs, Inputs::key_padding);
    inputs = features.alibi.then(|| per_head.view()).into_iter().fold(inputs, Inputs::alibi_slopes);
    inputs = features.sinks.then(|| per_head.view()).into_iter().fold(inputs, Inputs::sinks);
    for (param, tensor) in params.iter().zip(&tensors) {
        let value = match (tensor, param.kind) {
            (Some(tensor), _) => Argument::Tensor(tensor.view()),
            (_, ParamKind::Scalar(Type::Float)) => Argument::F32(1.0),
            (_, ParamKind::Scalar(Type::Bool)) => Argument::Bool(true),
            _ => Argument::I32(1),
        };
        inputs = inputs.param(&param.name, value);
    }
    let options = Options::new()
        .causal(features.causal)
        .window_left(features.window_left.then_some(1))
        .window_right(features.window_right.then_some(1))
        .softcap(features.softcap.then_some(1.0))
        .true_hides(features.true_hides)
        .with_custom(custom.clone())
        .implementation(implementation);
    kernels.plan(device, &options, &inputs)?;
    Ok(())
}
