//! A Llama-style decoder with a key-value cache.

use anyhow::ensure;
use attn_candle::{Attention, Layout, Options};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::rotary_emb::rope_thd;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};
use serde::Deserialize;
use serde_json::Value;

/// What this decoder reads of `config.json`.
#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    rms_norm_eps: f64,
    #[serde(default)]
    tie_word_embeddings: bool,
    /// The keys that have more than one form.
    #[serde(flatten)]
    rest: Value,
}

impl Config {
    /// Whether a token ends the text.
    pub fn is_end(&self, token: u32) -> bool {
        let ends = &self.rest["eos_token_id"];
        *ends == token || ends.as_array().is_some_and(|ends| ends.contains(&token.into()))
    }

    fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// Refuses a model whose text would come out wrong.
    fn check(&self) -> anyhow::Result<()> {
        let rest = &self.rest;
        ensure!(self.model_type == "llama", "the model is a {}, but this example runs only Llamas", self.model_type);
        ensure!(self.num_attention_heads > 0, "the model has no attention heads");
        ensure!(rest["attention_bias"] != true && rest["mlp_bias"] != true, "this example's layers have no biases");
        ensure!(rest["hidden_act"].as_str().is_none_or(|name| name == "silu"), "this example's activation is SiLU");
        let is_plain = rest["rope_parameters"]["rope_type"].as_str().is_none_or(|kind| kind == "default");
        ensure!(is_plain && rest["rope_scaling"].is_null(), "this example has no scaled rotary embedding");
        Ok(())
    }

    /// The cosines and sines of the first `len` positions.
    fn rotations(&self, len: usize, dtype: DType, device: &Device) -> Result<[Tensor; 2]> {
        let named = [&self.rest["rope_parameters"], &self.rest].into_iter().find_map(|at| at["rope_theta"].as_f64());
        let (theta, pairs) = (named.unwrap_or(10_000.0) as f32, self.head_dim() / 2);
        let angle = |at: usize| (at / pairs) as f32 * theta.powf((at % pairs) as f32 / pairs as f32).recip();
        let angles = Tensor::from_iter((0..len * pairs).map(angle), device)?.reshape((len, pairs))?;
        Ok([angles.cos()?.to_dtype(dtype)?, angles.sin()?.to_dtype(dtype)?])
    }
}

struct Layer {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    head_dim: usize,
    cache: KvCache,
}

impl Layer {
    fn load(config: &Config, weights: &VarBuilder, capacity: usize) -> Result<Self> {
        let (hidden, inner, head_dim) = (config.hidden_size, config.intermediate_size, config.head_dim());
        let (q_width, kv_width) = (config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim);
        let linear = |from, to, name| linear_no_bias(from, to, weights.pp(name));
        let norm = |name| rms_norm(hidden, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            q: linear(hidden, q_width, "self_attn.q_proj")?,
            k: linear(hidden, kv_width, "self_attn.k_proj")?,
            v: linear(hidden, kv_width, "self_attn.v_proj")?,
            out: linear(q_width, hidden, "self_attn.o_proj")?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear(hidden, inner, "mlp.gate_proj")?,
            up: linear(hidden, inner, "mlp.up_proj")?,
            down: linear(inner, hidden, "mlp.down_proj")?,
            head_dim,
            cache: KvCache::new(1, capacity),
        })
    }

    fn forward(&mut self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let normed = self.attention_norm.forward(x)?;
        let heads = |linear: &Linear| linear.forward(&normed)?.reshape((1, x.dim(1)?, (), self.head_dim));
        let (q, k) = (rope_thd(&heads(&self.q)?, cos, sin)?, rope_thd(&heads(&self.k)?, cos, sin)?);
        let (k, v) = self.cache.append(&k, &heads(&self.v)?)?;
        // The cache is read in place: no mask, no transposes and no repeated heads.
        let attended = Attention::new(Options::new().layout(Layout::Bsnd).causal(true)).forward(&q, &k, &v)?;
        let x = (x + self.out.forward(&attended.flatten_from(2)?)?)?;
        let normed = self.mlp_norm.forward(&x)?;
        x + self.down.forward(&(self.gate.forward(&normed)?.silu()? * self.up.forward(&normed)?)?)?
    }
}

/// The model, with the tokens that it has read so far.
pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    rotations: [Tensor; 2],
    position: usize,
}

impl Llama {
    /// A model that can read `capacity` tokens.
    pub fn load(config: &Config, weights: &VarBuilder, capacity: usize) -> anyhow::Result<Self> {
        config.check()?;
        let embedding = embedding(config.vocab_size, config.hidden_size, weights.pp("model.embed_tokens"))?;
        let head = if config.tie_word_embeddings {
            Linear::new(embedding.embeddings().clone(), None)
        } else {
            linear_no_bias(config.hidden_size, config.vocab_size, weights.pp("lm_head"))?
        };
        let layer = |index| Layer::load(config, &weights.pp(format!("model.layers.{index}")), capacity);
        Ok(Self {
            embedding,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: rms_norm(config.hidden_size, config.rms_norm_eps, weights.pp("model.norm"))?,
            head,
            rotations: config.rotations(capacity, weights.dtype(), weights.device())?,
            position: 0,
        })
    }

    /// Reads more tokens, and gives the likeliest next one.
    pub fn next(&mut self, tokens: &[u32]) -> Result<u32> {
        let [cos, sin] = &self.rotations;
        let (cos, sin) = (cos.narrow(0, self.position, tokens.len())?, sin.narrow(0, self.position, tokens.len())?);
        let mut x = self.embedding.forward(&Tensor::new(tokens, cos.device())?.unsqueeze(0)?)?;
        for layer in &mut self.layers {
            x = layer.forward(&x, &cos, &sin)?;
        }
        self.position += tokens.len();
        let last = self.norm.forward(&x.narrow(1, tokens.len() - 1, 1)?)?;
        self.head.forward(&last)?.flatten_all()?.argmax(0)?.to_scalar()
    }
}
