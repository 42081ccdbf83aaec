//! `attnsmith warm`.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use attn_spec::Key;
use attnsmith::{Device, ErrorKind, Implementation, Kernels, Layout, Tensor};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use crate::catalog::Filter;
use crate::device::{OnDevice, is_cpu};
use crate::mock::{Mock, Sizes};

/// Queries and keys of a prompt and of a decoding step, which a device may serve with different kernels.
const LENGTHS: [(usize, usize); 2] = [(256, 256), (1, 4096)];

#[derive(clap::Args)]
pub struct Warm {
    /// Names of shipped specs, or spec files [default: every shipped spec]
    #[arg(value_name = "SPEC")]
    specs: Vec<String>,
    #[command(flatten)]
    filter: Filter,
}

impl OnDevice for Warm {
    fn run<D: Device>(&self, device: &D, implementation: Implementation) -> Result<()> {
        let (keys, kernels, start) = (self.filter.keys(&self.specs)?, Kernels::builtin(), Instant::now());
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} keys, {eta} left  {wide_msg}")?;
        let bar = ProgressBar::new(keys.len() as u64).with_style(style);
        let warm = |key: &Key| {
            bar.set_message(key.to_string());
            let result = LENGTHS.iter().try_for_each(|&lens| plan(&kernels, device, implementation, key, lens));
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
        ensure!(!crate::warnings::any_about_kernels(), "some kernels are not in the cache; see the warnings above");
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

/// Plans one sequence of zeros with one head. Planning compiles and reads no tensor, so that builds the kernels.
fn plan<D: Device>(
    kernels: &Kernels,
    device: &D,
    implementation: Implementation,
    key: &Key,
    (q_len, kv_len): (usize, usize),
) -> attnsmith::Result<()> {
    let sizes = Sizes { batch: 1, q_heads: 1, kv_heads: 1, q_len, kv_len, page_size: kv_len, window: 1 };
    let mock = Mock { key, sizes, layout: Layout::Bnsd };
    let zeros = |(role, dtype, shape): (_, _, Vec<_>)| Ok((role, Tensor::zeros_of(device, dtype, &shape)?));
    let tensors = mock.tensors().into_iter().map(zeros).collect::<attnsmith::Result<Vec<_>>>()?;
    let views: Vec<_> = tensors.iter().map(|(role, tensor)| (*role, tensor.view())).collect();
    let (options, inputs) = (mock.options().implementation(implementation), mock.inputs(&views, |_| None)?);
    if key.backward {
        kernels.plan_backward(device, &options, &inputs).map(drop)
    } else {
        kernels.plan(device, &options, &inputs).map(drop)
    }
}
