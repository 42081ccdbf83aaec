//! A case file's tensors and options, as a call.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use attn_spec::{did_you_mean, parse_name};
use attnsmith::{Device, Element, Inputs, Options, Tensor, View};

use crate::tensor_file::TensorFile;

const TENSORS: [&str; 10] =
    ["q", "k", "v", "mask", "key_padding", "q_offsets", "kv_offsets", "kv_lens", "sinks", "alibi_slopes"];

const OPTIONS: [&str; 9] =
    ["layout", "causal", "return_probs", "align", "scale", "softcap", "window_left", "window_right", "v_dim"];

/// Names that the format reserves, with what each asks for.
const UNSUPPORTED: [(&str, &str); 7] = [
    ("page_table", "a paged cache"),
    ("k_scale", "a scaled cache"),
    ("v_scale", "a scaled cache"),
    ("indices", "sparse attention"),
    ("grad_out", "the backward pass"),
    ("qk_quant", "quantised attention"),
    ("pv_dtype", "quantised attention"),
];

/// Names that start with this belong to whoever checks the result.
const CHECKER_PREFIX: &str = "expected.";

/// A case, in a device's memory.
pub struct Case<D: Device> {
    pub options: Options,
    v_dim: Option<usize>,
    tensors: BTreeMap<String, Tensor<D>>,
}

impl<D: Device> Case<D> {
    pub fn load(device: &D, path: &Path) -> Result<Self> {
        let mut file = TensorFile::open(path)?;
        let mut case = Self { options: Options::new(), v_dim: None, tensors: BTreeMap::new() };
        for (name, value) in file.metadata().iter().filter(|(name, _)| !name.starts_with(CHECKER_PREFIX)) {
            require_known("option", name, &OPTIONS)?;
            case.set(name, value.trim()).with_context(|| format!("option `{name}`"))?;
        }
        let names: Vec<String> = file.names().into_iter().filter(|name| !name.starts_with(CHECKER_PREFIX)).collect();
        names.iter().try_for_each(|name| require_known("tensor", name, &TENSORS))?;
        for name in names {
            let tensor = file.load(device, &name)?;
            case.tensors.insert(name, tensor);
        }
        Ok(case)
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
            "v_dim" => {
                self.v_dim = Some(count()?);
                options
            }
            _ => unreachable!("`{name}` is in OPTIONS"),
        };
        Ok(())
    }

    pub fn inputs(&self) -> Result<Inputs<'_, D>> {
        let required = |name| self.view(name).with_context(|| format!("there is no tensor `{name}`"));
        let (q, k) = (required("q")?, required("k")?);
        let mut inputs = Inputs::new(q, k, self.values(k)?);
        match (self.typed("q_offsets")?, self.typed("kv_offsets")?) {
            (Some(q), Some(kv)) => inputs = inputs.offsets(q, kv),
            (None, None) => {}
            _ => bail!("`q_offsets` and `kv_offsets` come together, but the file has only one of them"),
        }
        inputs = self.view("mask").into_iter().fold(inputs, Inputs::mask);
        inputs = self.typed("key_padding")?.into_iter().fold(inputs, Inputs::key_padding);
        inputs = self.typed("kv_lens")?.into_iter().fold(inputs, Inputs::kv_lens);
        inputs = self.typed("sinks")?.into_iter().fold(inputs, Inputs::sinks);
        Ok(self.typed("alibi_slopes")?.into_iter().fold(inputs, Inputs::alibi_slopes))
    }

    /// `v`, or else the first `v_dim` channels of `k`.
    fn values<'a>(&'a self, k: View<'a, D>) -> Result<View<'a, D>> {
        let channels = |view: View<'_, D>| view.shape().last().copied().unwrap_or(0);
        match (self.view("v"), self.v_dim) {
            (Some(v), Some(v_dim)) if channels(v) != v_dim => {
                bail!("option `v_dim` is {v_dim}, but `v` has shape {:?}; leave the option out", v.shape())
            }
            (Some(v), _) => Ok(v),
            (None, Some(v_dim)) => {
                ensure!(v_dim <= channels(k), "option `v_dim` is {v_dim}, but `k` has only {} channels", channels(k));
                let mut shape = k.shape().to_vec();
                shape.iter_mut().rev().take(1).for_each(|last| *last = v_dim);
                Ok(k.restride(0, &shape, k.strides())?)
            }
            (None, None) => bail!("there is no tensor `v`; add it, or set `v_dim` to take the values from `k`"),
        }
    }

    pub fn view(&self, name: &str) -> Option<View<'_, D>> {
        self.tensors.get(name).map(Tensor::view)
    }

    fn typed<T: Element>(&self, name: &str) -> Result<Option<View<'_, D, T>>> {
        self.view(name).map(View::typed).transpose().with_context(|| format!("`{name}`"))
    }
}

fn require_known(what: &str, name: &str, known: &[&str]) -> Result<()> {
    if let Some((_, feature)) = UNSUPPORTED.iter().find(|(reserved, _)| *reserved == name) {
        bail!("{what} `{name}` asks for {feature}, which this version doesn't have");
    }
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
