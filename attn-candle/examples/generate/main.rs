//! Streams a language model's greedy continuation of a prompt.

mod files;
mod llama;

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use clap::Parser;
use tokenizers::Tokenizer;

use crate::llama::{Config, Llama};

/// Streams a language model's greedy continuation of a prompt.
#[derive(Parser)]
struct Arguments {
    /// The text to continue
    #[arg(default_value = "The three primary colours are")]
    prompt: String,
    /// A Llama-style model: its name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The most tokens to generate
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: u16,
    /// f32, f16 or bf16
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Runs on the CPU, even in a build with the `cuda` feature
    #[arg(long)]
    cpu: bool,
    /// Prints the tokens' numbers in place of their text
    #[arg(long)]
    ids: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let device = if arguments.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    let file = |name: &str| {
        files::find(&arguments.model, name).with_context(|| format!("can't get {name} of {}", arguments.model))
    };
    let config: Config = serde_json::from_slice(&std::fs::read(file("config.json")?)?).context("config.json")?;
    let tokenizer = Tokenizer::from_file(file("tokenizer.json")?).map_err(Error::msg).context("tokenizer.json")?;
    let prompt = tokenizer.encode(&*arguments.prompt, true).map_err(Error::msg)?.get_ids().to_vec();
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let weights = std::fs::read(file("model.safetensors")?)?;
    let weights = VarBuilder::from_buffered_safetensors(weights, arguments.dtype, &device)?;
    let mut model = Llama::load(&config, &weights, prompt.len() + usize::from(arguments.tokens))?;
    drop(weights);

    let (mut text, mut out) = (tokenizer.decode_stream(true), std::io::stdout());
    let mut show = |token: u32| -> Result<()> {
        let piece = if arguments.ids { Some(format!("{token} ")) } else { text.step(token).map_err(Error::msg)? };
        out.write_all(piece.unwrap_or_default().as_bytes())?;
        Ok(out.flush()?)
    };
    if !arguments.ids {
        prompt.iter().copied().try_for_each(&mut show)?;
    }
    let start = Instant::now();
    let mut token = model.next(&prompt)?;
    let (reading, mut steps) = (start.elapsed(), 0);
    show(token)?;
    while steps + 1 < arguments.tokens && !config.is_end(token) {
        token = model.next(&[token])?;
        show(token)?;
        steps += 1;
    }
    let rate = f64::from(steps) / (start.elapsed() - reading).as_secs_f64();
    println!();
    eprintln!("{} prompt tokens in {reading:.2?}, then {rate:.1} tokens/s on {:?}", prompt.len(), device.location());
    Ok(())
}
