//! `attnsmith warm`.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use attn_codegen::Spec;
use attn_spec::Key;
use attnsmith::{DType, Device, ErrorKind, Implementation, Kernels};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use crate::device::{OnDevice, is_cpu};
use crate::{blank, catalog};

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
        let warm = |key: &Key| {
            bar.set_message(key.to_string());
            let result = LENGTHS.iter().try_for_each(|&lens| blank::plan(&kernels, device, implementation, key, lens));
            bar.inc(1);
            match result {
                // A device may lack some shipped keys, but one that is asked for by name must be served.
                Err(error) if self.specs.is_empty() && error.kind() == ErrorKind::Unsupported => Ok(Some(error)),
                result => result.map(|()| None).with_context(|| format!("`{key}`")),
            }
        };
        let refusals: Result<Vec<_>> = keys.par_iter().map(warm).collect();
        bar.finish_and_clear();
        let refusals: Vec<_> = refusals?.into_iter().flatten().collect();
        if let Some(first) = refusals.first() {
            ensure!(refusals.len() < keys.len(), "{first}");
            eprintln!("note: left out {} keys that the device refuses, the first because {first}", refusals.len());
        }
        ensure!(!crate::warnings::any(), "some kernels are not in the cache; see the warnings above");
        let remark = if is_cpu(device) { "; a CPU has nothing to compile" } else { "" };
        say!(
            "{} keys are ready on {} after {:.1?}{remark}",
            keys.len() - refusals.len(),
            device.name(),
            start.elapsed()
        );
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
