//! `attnsmith run`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use attnsmith::{DType, Device, Implementation, Kernels, Outputs, Tensor, Workspace};

use crate::case::Case;
use crate::device::OnDevice;
use crate::tensor_file;

#[derive(clap::Args)]
pub struct Run {
    /// Holds q, k and v, with options as its metadata
    case: PathBuf,
    /// Where to write out, lse and, on request, probs
    #[arg(long, value_name = "RESULT")]
    out: PathBuf,
}

impl OnDevice for Run {
    fn run<D: Device>(&self, device: &D, implementation: Implementation) -> Result<()> {
        let [case, out] = [&self.case, &self.out].map(|path| path.canonicalize().ok());
        ensure!(case.is_none() || case != out, "`--out` is the case file itself; choose another path");
        let results = Case::load(device, &self.case).and_then(|case| compute(device, &case, implementation));
        let results = results.with_context(|| self.case.display().to_string())?;
        tensor_file::write(&self.out, &results).with_context(|| format!("can't write {}", self.out.display()))
    }
}

fn compute<D: Device>(
    device: &D,
    case: &Case<D>,
    implementation: Implementation,
) -> Result<Vec<(&'static str, Tensor<D>)>> {
    let inputs = case.inputs()?;
    let plan = Kernels::builtin().plan(device, &case.options.clone().implementation(implementation), &inputs)?;
    plan.check_indices(device, &inputs)?;

    let dtype = case.view("q").context("there is no tensor `q`")?.dtype();
    let mut out = Tensor::zeros_of(device, dtype, plan.out_shape())?;
    let mut lse = Tensor::zeros_of(device, DType::F32, plan.lse_shape())?;
    let mut probs = plan.probs_shape().map(|shape| Tensor::zeros_of(device, DType::F32, shape)).transpose()?;
    let mut outputs = Outputs::new(out.view_mut()).lse(lse.view_mut().typed()?);
    if let Some(probs) = &mut probs {
        outputs = outputs.probs(probs.view_mut().typed()?);
    }
    plan.run(device, &inputs, outputs, &mut Workspace::new(device, plan.workspace_bytes())?)?;
    device.synchronize()?;
    eprintln!("{}: {}", device.name(), plan.explain());
    Ok([("out", out), ("lse", lse)].into_iter().chain(probs.map(|probs| ("probs", probs))).collect())
}
