//! A case file's tensors and options, as a call.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use attn_spec::{did_you_mean, parse_name};
use attnsmith::{DType, Device, Element, Inputs, Options, Tensor, View};

use crate::tensor_file::TensorFile;

const TENSORS: [&str; 19] = [
    "q",
    "k",
    "v",
    "k_rotary",
    "mask",
    "key_padding",
    "tree_mask",
    "q_offsets",
    "kv_offsets",
    "kv_lens",
    "page_table",
    "k_scale",
    "v_scale",
    "indices",
    "sinks",
    "alibi_slopes",
    "rng",
    "grad_out",
    "grad_lse",
];

const OPTIONS: [&str; 20] = [
    "layout",
    "causal",
    "return_probs",
    "align",
    "scale",
    "softcap",
    "window_left",
    "window_right",
    "v_dim",
    "true_hides",
    "invariant",
    "key_mass",
    "index_block",
    "qk_quant",
    "pv_dtype",
    "pv_accum",
    "smooth_k",
    "dropout",
    "deterministic",
    "mask_gradient",
];

/// Names that start with this belong to whoever checks the result.
const CHECKER_PREFIX: &str = "expected.";

/// A case, in a device's memory.
pub struct Case<D: Device> {
    pub options: Options,
    pub mask_gradient: bool,
    v_dim: Option<usize>,
    metadata: BTreeMap<String, String>,
    tensors: BTreeMap<String, Tensor<D>>,
    /// For a scale that the file leaves out.
    one: Tensor<D, f32>,
}

impl<D: Device> Case<D> {
    pub fn load(device: &D, path: &Path) -> Result<Self> {
        let mut file = TensorFile::open(path)?;
        let one = Tensor::from_slice(device, &[1.0], &[1])?;
        let mut metadata = file.metadata();
        metadata.retain(|name, _| !name.starts_with(CHECKER_PREFIX));
        let Settings { options, mask_gradient, v_dim } = Settings::parse(&metadata, &[])?;
        let mut case = Self { options, mask_gradient, v_dim, metadata, tensors: BTreeMap::new(), one };
        let names: Vec<String> = file.names().into_iter().filter(|name| !name.starts_with(CHECKER_PREFIX)).collect();
        names.iter().try_for_each(|name| require_known("tensor", name, &TENSORS))?;
        for name in names {
            let tensor = file.load(device, &name)?;
            case.tensors.insert(name, tensor);
        }
        for (name, given) in [("grad_lse", case.has("grad_lse")), ("mask_gradient", case.mask_gradient)] {
            ensure!(!given || case.has("grad_out"), "`{name}` belongs to the backward pass, which needs `grad_out`");
        }
        ensure!(!case.has("grad_out") || case.has("v"), "`grad_out` asks for `grad_v`, but there is no tensor `v`");
        Ok(case)
    }

    /// As if the file didn't have the options in `ignored`.
    pub fn options_without(&self, ignored: &[&str]) -> Result<Options> {
        Ok(Settings::parse(&self.metadata, ignored)?.options)
    }

    pub fn inputs(&self) -> Result<Inputs<'_, D>> {
        let mut inputs = self.queries_keys_and_values()?;
        match (self.typed("q_offsets")?, self.typed("kv_offsets")?) {
            (Some(q), Some(kv)) => inputs = inputs.offsets(q, kv),
            (Some(q), None) if self.has("page_table") => inputs = inputs.q_offsets(q),
            (None, None) => {}
            _ => bail!("without a `page_table`, `q_offsets` and `kv_offsets` come together, but the file has only one"),
        }
        let (k_scale, v_scale) = (self.typed("k_scale")?, self.typed("v_scale")?);
        // Values that are channels of the keys have the keys' scale, unless they are given their own.
        let v_scale = v_scale.or(k_scale.filter(|_| !self.has("v")));
        if k_scale.or(v_scale).is_some() {
            inputs = inputs.kv_scales(k_scale.unwrap_or(self.one.view()), v_scale.unwrap_or(self.one.view()));
        }
        inputs = self.view("mask").into_iter().fold(inputs, Inputs::mask);
        inputs = self.typed("key_padding")?.into_iter().fold(inputs, Inputs::key_padding);
        inputs = self.typed("tree_mask")?.into_iter().fold(inputs, Inputs::tree_mask);
        inputs = self.typed("kv_lens")?.into_iter().fold(inputs, Inputs::kv_lens);
        inputs = self.typed("page_table")?.into_iter().fold(inputs, Inputs::page_table);
        inputs = self.typed("indices")?.into_iter().fold(inputs, Inputs::indices);
        inputs = self.typed("rng")?.into_iter().fold(inputs, Inputs::rng);
        inputs = self.typed("sinks")?.into_iter().fold(inputs, Inputs::sinks);
        Ok(self.typed("alibi_slopes")?.into_iter().fold(inputs, Inputs::alibi_slopes))
    }

    /// The values are `v`, or all of `k` if the keys go on in `k_rotary`, or else the first `v_dim` channels of `k`.
    fn queries_keys_and_values(&self) -> Result<Inputs<'_, D>> {
        let (q, k) = (self.required("q")?, self.required("k")?);
        let channels = |view: View<'_, D>| view.shape().last().copied().unwrap_or(0);
        let require_v_dim = |name: &str, values| match self.v_dim {
            Some(v_dim) if channels(values) != v_dim => {
                bail!("option `v_dim` is {v_dim}, but `{name}` has shape {:?}; leave the option out", values.shape())
            }
            _ => Ok(values),
        };
        match (self.view("v"), self.view("k_rotary"), self.v_dim) {
            (Some(_), Some(_), _) => bail!("with `k_rotary` the values are `k`, so leave `v` out"),
            (Some(v), None, _) => Ok(Inputs::new(q, k, require_v_dim("v", v)?)),
            (None, Some(rotary), _) => Ok(Inputs::latent_parts(q, require_v_dim("k", k)?, rotary)),
            (None, None, Some(v_dim)) => {
                ensure!(v_dim <= channels(k), "option `v_dim` is {v_dim}, but `k` has only {} channels", channels(k));
                if self.has("page_table") || self.has("indices") || k.dtype().is_fp8() {
                    return Ok(Inputs::latent(q, k, v_dim));
                }
                // Outside a cache it is an ordinary call, which every device and every option serves.
                let mut shape = k.shape().to_vec();
                shape.iter_mut().rev().take(1).for_each(|last| *last = v_dim);
                Ok(Inputs::new(q, k, k.restride(0, &shape, k.strides())?))
            }
            (None, None, None) => bail!("there is no tensor `v`; add it, or set `v_dim` to take the values from `k`"),
        }
    }

    /// Of Q and the output.
    pub fn dtype(&self) -> Result<DType> {
        Ok(self.required("q")?.dtype())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn view(&self, name: &str) -> Option<View<'_, D>> {
        self.tensors.get(name).map(Tensor::view)
    }

    pub fn required(&self, name: &str) -> Result<View<'_, D>> {
        self.view(name).with_context(|| format!("there is no tensor `{name}`"))
    }

    pub fn typed<T: Element>(&self, name: &str) -> Result<Option<View<'_, D, T>>> {
        self.view(name).map(View::typed).transpose().with_context(|| format!("`{name}`"))
    }
}

/// What the metadata says.
#[derive(Default)]
struct Settings {
    options: Options,
    mask_gradient: bool,
    v_dim: Option<usize>,
}

impl Settings {
    fn parse(metadata: &BTreeMap<String, String>, ignored: &[&str]) -> Result<Self> {
        let mut settings = Self::default();
        for (name, value) in metadata.iter().filter(|(name, _)| !ignored.contains(&name.as_str())) {
            require_known("option", name, &OPTIONS)?;
            settings.set(name, value.trim()).with_context(|| format!("option `{name}`"))?;
        }
        Ok(settings)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let flag = || parse_name("value", value, &[("true", true), ("false", false)]);
        let (count, real) = (|| number::<usize>(value, "a whole number from 0"), || number::<f32>(value, "a number"));
        let options = self.options.clone();
        self.options = match name {
            "layout" => options.layout(value.parse()?),
            "causal" => options.causal(flag()?),
            "return_probs" => options.return_probs(flag()?),
            "align" => options.align(value.parse()?),
            "scale" => options.scale(real()?),
            "softcap" => options.softcap(real()?),
            "window_left" => options.window_left(count()?),
            "window_right" => options.window_right(count()?),
            "true_hides" => options.true_hides(flag()?),
            "invariant" => options.invariant(flag()?),
            "key_mass" => options.key_mass(count()?),
            "index_block" => options.index_block(count()?),
            "qk_quant" => options.qk_quant(Some(value.parse()?)),
            "pv_dtype" => options.pv_dtype(value.parse()?),
            "pv_accum" => options.pv_accum(value.parse()?),
            "smooth_k" => options.smooth_k(flag()?),
            "dropout" => options.dropout(real()?),
            "deterministic" => options.deterministic(flag()?),
            "mask_gradient" => {
                self.mask_gradient = flag()?;
                options
            }
            "v_dim" => {
                self.v_dim = Some(count()?);
                options
            }
            _ => unreachable!("`{name}` is in OPTIONS"),
        };
        Ok(())
    }
}

fn require_known(what: &str, name: &str, known: &[&str]) -> Result<()> {
    ensure!(
        known.contains(&name),
        "unknown {what} `{:.80}`; {}",
        name.escape_debug().to_string(),
        did_you_mean(name, known)
    );
    Ok(())
}

fn number<T: FromStr>(text: &str, kind: &str) -> Result<T> {
    text.parse().ok().with_context(|| format!("`{:.80}` is not {kind}", text.escape_debug().to_string()))
}
