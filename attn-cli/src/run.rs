//! `attnsmith run`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use attnsmith::{
    DType, Device, Gradients, Implementation, Kernels, Options, Outputs, Saved, Tensor, Workspace, check_status,
};

use crate::case::Case;
use crate::device::OnDevice;
use crate::tensor_file;

#[derive(clap::Args)]
pub struct Run {
    /// Holds q, k and v, with options as its metadata
    case: PathBuf,
    /// Where to write out, lse and, on request, probs, key_mass and the gradients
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

type Results<D> = Vec<(&'static str, Tensor<D>)>;

fn compute<D: Device>(device: &D, case: &Case<D>, implementation: Implementation) -> Result<Results<D>> {
    let options = case.options.clone().implementation(implementation);
    let mut results = forward(device, case, &options)?;
    if case.has("grad_out") {
        let [(_, out), (_, lse), ..] = &results[..] else { unreachable!("every call has these two results") };
        let saved = Saved::new(out.view(), lse.view().typed()?, case.required("grad_out")?);
        let saved = case.typed("grad_lse")?.into_iter().fold(saved, Saved::grad_lse);
        let options = options.return_probs(false).key_mass(None).mask_gradient(case.mask_gradient);
        let gradients = backward(device, case, &options, &saved)?;
        results.extend(gradients);
    }
    Ok(results)
}

fn forward<D: Device>(device: &D, case: &Case<D>, options: &Options) -> Result<Results<D>> {
    let inputs = case.inputs()?;
    let plan = Kernels::builtin().plan(device, options, &inputs)?;
    plan.check_indices(device, &inputs)?;

    let floats = |shape| Tensor::zeros_of(device, DType::F32, shape);
    let (mut out, mut lse) = (Tensor::zeros_of(device, case.dtype()?, plan.out_shape())?, floats(plan.lse_shape())?);
    let (mut probs, mut mass) =
        (plan.probs_shape().map(floats).transpose()?, plan.key_mass_shape().map(floats).transpose()?);
    let mut status = Tensor::zeros(device, &[1])?;
    let mut outputs = Outputs::new(out.view_mut()).lse(lse.view_mut().typed()?).status(status.view_mut());
    if let Some(probs) = &mut probs {
        outputs = outputs.probs(probs.view_mut().typed()?);
    }
    if let Some(mass) = &mut mass {
        outputs = outputs.key_mass(mass.view_mut().typed()?);
    }
    plan.run(device, &inputs, outputs, &mut Workspace::new(device, plan.workspace_bytes())?)?;
    device.synchronize()?;
    eprintln!("{}: {}", device.name(), plan.explain());
    check_status(status.to_vec()?[0])?;
    Ok(present([("out", Some(out)), ("lse", Some(lse)), ("probs", probs), ("key_mass", mass)]))
}

fn backward<D: Device>(device: &D, case: &Case<D>, options: &Options, saved: &Saved<'_, D>) -> Result<Results<D>> {
    let inputs = case.inputs()?;
    let plan = Kernels::builtin().plan_backward(device, options, &inputs)?;
    let like = |name, dtype| anyhow::Ok(Tensor::zeros_of(device, dtype, case.required(name)?.shape())?);
    let dtype = case.dtype()?;
    let (mut q, mut k, mut v) = (like("q", dtype)?, like("k", dtype)?, like("v", dtype)?);
    let mut sinks = case.has("sinks").then(|| like("sinks", DType::F32)).transpose()?;
    let mut mask = case.mask_gradient.then(|| like("mask", DType::F32)).transpose()?;
    let mut gradients = Gradients::new(q.view_mut(), k.view_mut(), v.view_mut());
    if let Some(sinks) = &mut sinks {
        gradients = gradients.sinks(sinks.view_mut().typed()?);
    }
    if let Some(mask) = &mut mask {
        gradients = gradients.mask(mask.view_mut().typed()?);
    }
    plan.run(device, &inputs, saved, gradients, &mut Workspace::new(device, plan.workspace_bytes())?)?;
    device.synchronize()?;
    eprintln!("{}: {}", device.name(), plan.explain());
    Ok(present([
        ("grad_q", Some(q)),
        ("grad_k", Some(k)),
        ("grad_v", Some(v)),
        ("grad_sinks", sinks),
        ("grad_mask", mask),
    ]))
}

fn present<D: Device>(results: impl IntoIterator<Item = (&'static str, Option<Tensor<D>>)>) -> Results<D> {
    results.into_iter().filter_map(|(name, tensor)| Some((name, tensor?))).collect()
}
