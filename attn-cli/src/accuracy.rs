//! `attnsmith accuracy`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use attn_spec::Quant;
use attnsmith::{Device, ErrorKind, Implementation, Inputs, Kernels, Options, Plan, QkQuant, Tensor};

use crate::case::Case;
use crate::device::OnDevice;
use crate::workload::{decode, time};

/// Options that are varied here, or that ask for more than the output.
const IGNORED: [&str; 4] = ["qk_quant", "pv_dtype", "return_probs", "key_mass"];
/// Options that the exact kernel refuses.
const REFINEMENTS: [&str; 2] = ["pv_accum", "smooth_k"];

#[derive(clap::Args)]
pub struct Accuracy {
    /// Holds q, k and v, with options as its metadata
    case: PathBuf,
}

impl OnDevice for Accuracy {
    fn run<D: Device>(&self, device: &D, implementation: Implementation) -> Result<()> {
        let table = self.table(device, implementation).with_context(|| self.case.display().to_string())?;
        say!("{}\n{}", device.name(), table.join("\n"));
        Ok(())
    }
}

impl Accuracy {
    fn table<D: Device>(&self, device: &D, implementation: Implementation) -> Result<Vec<String>> {
        let case = Case::load(device, &self.case)?;
        let (inputs, kernels) = (case.inputs()?, Kernels::builtin());
        let options = |ignored: &[&str]| anyhow::Ok(case.options_without(ignored)?.implementation(implementation));
        let plan = kernels.plan(device, &options(&[&IGNORED[..], &REFINEMENTS].concat())?, &inputs)?;
        plan.check_indices(device, &inputs)?;
        let exact = Trial::new(device, &case, &plan, &inputs)?;
        ensure!(exact.out.iter().all(|x| x.is_finite()), "the exact result is not finite, so no error can be measured");
        ensure!(exact.out.iter().any(|&x| x != 0.0), "the exact result is all zeros, so no error can be measured");

        let mut table = vec![
            format!(
                "{:10}  {:8}  {:>8}  {:>11}  {:>10}  speed-up",
                "qk_quant", "pv_dtype", "cosine", "relative L1", "time"
            ),
            exact.line("none", "", &exact),
        ];
        let (shared, mut served, mut refusal) = (options(&IGNORED)?, 0, None);
        for pv_dtype in Quant::PV_DTYPES {
            for granularity in [QkQuant::PerBlock, QkQuant::PerWarp, QkQuant::PerThread] {
                let options: Options = shared.clone().qk_quant(granularity).pv_dtype(pv_dtype);
                let (granularity, pv_dtype) = (granularity.to_string(), pv_dtype.name());
                match kernels.plan(device, &options, &inputs) {
                    // A card may serve one type of P·V and not the other.
                    Err(error) if error.kind() == ErrorKind::Unsupported => {
                        table.push(format!("{granularity:10}  {pv_dtype:8}  {error}"));
                        refusal.get_or_insert(error);
                    }
                    plan => {
                        table.push(Trial::new(device, &case, &plan?, &inputs)?.line(&granularity, pv_dtype, &exact));
                        served += 1;
                    }
                }
            }
        }
        refusal.filter(|_| served == 0).map_or(Ok(table), |error| Err(error.into()))
    }
}

struct Trial {
    out: Vec<f32>,
    time: Duration,
}

impl Trial {
    fn new<D: Device>(device: &D, case: &Case<D>, plan: &Plan<D>, inputs: &Inputs<'_, D>) -> Result<Self> {
        let mut out = Tensor::zeros_of(device, case.dtype()?, plan.out_shape())?;
        let time = time(device, plan, inputs, &mut out)?;
        Ok(Self { out: decode(out.dtype(), &out.to_bytes()?), time })
    }

    fn line(&self, granularity: &str, pv_dtype: &str, exact: &Self) -> String {
        let [cosine, relative_l1] = compare(&self.out, &exact.out);
        let (time, gain) = (self.time, exact.time.div_duration_f64(self.time));
        format!("{granularity:10}  {pv_dtype:8}  {cosine:8.6}  {relative_l1:11.5}  {time:>10.2?}  {gain:8.2}")
    }
}

/// The cosine, and the sum of the errors' magnitudes over that of the exact values.
fn compare(found: &[f32], exact: &[f32]) -> [f64; 2] {
    let sum = |term: fn(f64, f64) -> f64| found.iter().zip(exact).map(|(&a, &b)| term(a.into(), b.into())).sum::<f64>();
    [
        sum(|a, b| a * b) / (sum(|a, _| a * a) * sum(|_, b| b * b)).sqrt(),
        sum(|a, b| (a - b).abs()) / sum(|_, b| b.abs()),
    ]
}

#[test]
fn cosine_and_relative_l1_follow_their_definitions() {
    assert_eq!(compare(&[4.0, 3.0], &[3.0, 4.0]), [24.0 / 25.0, 2.0 / 7.0]);
    assert_eq!(compare(&[-2.0, 0.0], &[1.0, 0.0]), [-1.0, 3.0]);
}
