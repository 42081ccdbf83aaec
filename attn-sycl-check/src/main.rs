//! The parts of `cargo xtask sycl` that need the back end in their own process.

mod batches;
mod queues;
mod variant;

use anyhow::{Result, bail};
use attnsmith::Sycl;

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let (words, device) = (words.iter().map(String::as_str).collect::<Vec<_>>(), &Sycl::new(0)?);
    match words[..] {
        ["precompile", ref keys @ ..] => batches::precompile(device, keys),
        ["variant"] => variant::matches_the_reference(device),
        ["exception"] => variant::fails_without_xmx(device),
        ["overrun"] => variant::overrun(device),
        ["queues"] => queues::check(device),
        ["require-gpu"] if device.is_gpu() => Ok(()),
        ["require-gpu"] => bail!("SYCL finds no Intel GPU, only {device:?}; `sycl-ls` lists what it finds"),
        _ => bail!("unknown arguments {words:?}; `cargo xtask sycl` runs this program"),
    }
}
