//! Projections by quantised weights, alone and fused with the append.

use anyhow::{Context, Result, ensure};
use attnsmith::DType::{Bf16, E4M3, E5M2, F16, F32, I64};
use attnsmith::steps::{PackedWeights, Project, ProjectAppend, WeightFormat, Weights};
use attnsmith::{DType, Device, Tensor};
use fastrand::Rng;

use super::runner::{Runner, require_close};
use super::sink::{Bad, Recipe, Sink};
use super::{Check, check};
use crate::features::Scales;
use crate::host::Host;
use crate::memory::{Stored, Strides};

const FORMATS: [WeightFormat; 3] = [WeightFormat::Int4(32), WeightFormat::Int4(64), WeightFormat::E5M2];
/// What an f32 sum may lose of a product whose size is about 1.
const SLACK: f64 = 3e-5;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![
        check("steps::project", project),
        check("steps::project_magnitudes", magnitudes),
        check("steps::project_append", |runner| fused(runner, &recipes())).quick(),
        check("steps::project_append_bad_values", |runner| {
            let base = Recipe { tokens: 3, heads: [1, 1], dims: [16, 16], pairs: 8, ..Recipe::new(Bf16) };
            fused(runner, &base.with_each(&[&Bad::POSITIONS[..], &Bad::slots(&base)].concat()))
        }),
        check("steps::project_packed_weights", packed_weights),
    ]
}

/// Random codes, and the weights that they stand for. Products with normal values are about 1.
struct Matrix<D: Device> {
    codes: Tensor<D>,
    scales: Option<Stored<D>>,
    bias: Option<(Stored<D>, Host)>,
    weights: Vec<f64>,
}

impl<D: Device> Matrix<D> {
    /// `extras` gives it a bias, and FP8 codes their scales.
    fn new(runner: &Runner<D>, format: WeightFormat, [rows, len]: [usize; 2], extras: bool) -> Result<Self> {
        let (device, rng, size) = (runner.device(), &mut Rng::with_seed(4), (len as f32).sqrt().recip());
        let (codes, scales, weights) = if let WeightFormat::Int4(block) = format {
            let bytes: Vec<u8> = (0..rows * len / 2).map(|_| rng.u8(..)).collect();
            let scales = Host::normal(F16, &[rows, len / block], size / 4.0, rng);
            let code = |at: usize| f64::from((bytes[at / 2] >> (at % 2 * 4)) & 15);
            let weights = (0..rows * len).map(|at| (code(at) - 8.0) * f64::from(scales.values[at / block])).collect();
            (Tensor::from_bytes(device, DType::U8, &bytes, &[rows, len / 2])?, Some(scales), weights)
        } else {
            let (codes, scales) = (Host::normal(E5M2, &[rows, len], size, rng), Host::normal(F32, &[rows], 1.0, rng));
            let bytes: Vec<u8> = codes.values.iter().map(|&code| attnsmith::E5M2::from_f32(code).to_bits()).collect();
            let scale = |at: usize| if extras { f64::from(scales.values[at / len]) } else { 1.0 };
            let weights = (0..rows * len).map(|at| f64::from(codes.values[at]) * scale(at)).collect();
            (Tensor::from_bytes(device, E5M2, &bytes, &[rows, len])?, extras.then_some(scales), weights)
        };
        let strides = if extras { Strides::OddGaps } else { Strides::Compact };
        let scales = scales.map(|scales| Stored::new(device, &scales, strides)).transpose()?;
        let bias = Host::normal(Bf16, &[rows], 1.0, rng);
        Ok(Self { codes, scales, weights, bias: if extras { Some((runner.store(&bias)?, bias)) } else { None } })
    }

    fn view(&self) -> Result<Weights<'_, D>> {
        let (codes, scales) = (self.codes.view(), self.scales.as_ref().map(|scales| scales.view(0)).transpose()?);
        let weights = match scales {
            Some(scales) if codes.dtype() == DType::U8 => Weights::int4(codes.typed()?, scales.typed()?),
            _ => Weights::e5m2(codes.typed()?, scales.map(|scales| scales.typed()).transpose()?),
        };
        Ok(if let Some((bias, _)) = &self.bias { weights.bias(bias.view(0)?) } else { weights })
    }

    /// `[tokens, rows]`.
    fn times(&self, hidden: &Host) -> Vec<f64> {
        let mut products = multiply(&self.weights, hidden);
        let bias = self.bias.iter().flat_map(|(_, bias)| &bias.values).cycle();
        products.iter_mut().zip(bias).for_each(|(product, &bias)| *product += f64::from(bias));
        products
    }
}

fn multiply(weights: &[f64], hidden: &Host) -> Vec<f64> {
    let dot = |row: &[f64], token: &[f32]| row.iter().zip(token).map(|(weight, &x)| weight * f64::from(x)).sum();
    hidden
        .values
        .chunks(hidden.dim())
        .flat_map(|token| weights.chunks(token.len()).map(move |row| dot(row, token)))
        .collect()
}

fn projected<D: Device>(
    runner: &Runner<D>,
    weights: Weights<'_, D>,
    hidden: &Host,
    rows: usize,
    strides: Strides,
) -> Result<Host> {
    let stored = Stored::new(runner.device(), hidden, strides)?;
    let out = Stored::unwritten(runner.device(), hidden.dtype, &[hidden.shape[0], rows], strides)?;
    let got =
        runner.run([out], None, &|[out], launch| launch.run(Project::new(stored.view(0)?, weights.clone(), out)))?;
    got.map(|[got]| got).context("there is no result")
}

fn project<D: Device>(runner: &Runner<D>) -> Result<()> {
    let cases = [
        (Bf16, 1, [24, 4096], Strides::Compact),
        (F16, 3, [13, 576], Strides::Gapped),
        (F32, 2, [1, 64], Strides::OddGaps),
        (Bf16, 2, [9, 8256], Strides::OffByOne),
        (F32, 1, [1100, 128], Strides::Compact),
    ];
    for (at, case @ (dtype, tokens, shape, strides)) in cases.into_iter().enumerate() {
        let hidden = Host::normal(dtype, &[tokens, shape[1]], 1.0, &mut Rng::with_seed(5));
        for format in FORMATS {
            let matrix = Matrix::new(runner, format, shape, at % 2 == 1)?;
            projected(runner, matrix.view()?, &hidden, shape[0], strides)
                .and_then(|got| require_close("out", &got, &matrix.times(&hidden), SLACK))
                .with_context(|| format!("{format:?} {case:?}"))?;
        }
    }
    Ok(())
}

/// Large and small hidden states, and one far from a mean of 0, keep their precision.
fn magnitudes<D: Device>(runner: &Runner<D>) -> Result<()> {
    for (dtype, size, mean) in
        [(Bf16, 1e12, 0.0), (Bf16, 1e-12, 0.0), (F32, 1e9, 0.0), (F16, 3e3, 0.0), (F16, 1.0, 3.0)]
    {
        let rng = &mut Rng::with_seed(6);
        let hidden = Host::from_fn(dtype, &[1, 1024], |_| size * (mean + crate::host::normal(rng)));
        for format in FORMATS {
            let matrix = Matrix::new(runner, format, [16, 1024], false)?;
            projected(runner, matrix.view()?, &hidden, 16, Strides::Compact)
                .and_then(|got| {
                    require_close("out", &got, &matrix.times(&hidden), SLACK * f64::from(size * (1.0 + mean)))
                })
                .with_context(|| format!("{format:?}, {dtype} of size {size} about {mean}"))?;
        }
    }
    Ok(())
}

fn recipes() -> Vec<Recipe> {
    let base = Recipe { tokens: 1, heads: [3, 1], ..Recipe::turning(Bf16) };
    vec![
        base,
        Recipe { tokens: 3, interleaved: true, angles: F16, dtype: F16, cached: F16, integers: I64, ..base },
        Recipe { dims: [22, 9], pairs: 5, dtype: F32, cached: F32, strides: Strides::OddGaps, ..base },
        Recipe { heads: [2, 2], cached: E4M3, scales: Scales::PerHead, strides: Strides::Exchanged(1, 2), ..base },
        Recipe { tokens: 4, dims: [7, 32], pairs: 0, cached: E5M2, latent: true, ..base },
    ]
}

fn fused<D: Device>(runner: &Runner<D>, recipes: &[Recipe]) -> Result<()> {
    for (at, &recipe) in recipes.iter().enumerate() {
        for format in FORMATS {
            project_append(runner, recipe, format, at % 2 == 1).with_context(|| format!("{format:?} {recipe:?}"))?;
        }
    }
    Ok(())
}

fn project_append<D: Device>(runner: &Runner<D>, recipe: Recipe, format: WeightFormat, extras: bool) -> Result<()> {
    let (rng, shapes, len) = (&mut Rng::with_seed(7), recipe.shapes(), 192);
    let [q_rows, k_rows, v_rows] = shapes.map(|[_, heads, dim]| heads * dim);
    let (sink, rows) = (Sink::new(runner, recipe, rng)?, q_rows + k_rows + v_rows);
    let (matrix, host) = (
        Matrix::new(runner, format, [rows, len], extras)?,
        Host::normal(recipe.dtype, &[recipe.tokens, len], 1.0, rng),
    );
    let hidden = runner.store(&host)?;
    let outputs = sink.outputs(runner.device(), &Host::filled(recipe.dtype, &shapes[0], f32::NAN))?;
    let got = runner.run(outputs, recipe.fault(), &|[q_out, k, v], launch| {
        let step = ProjectAppend::new(hidden.view(0)?, matrix.view()?, q_out, sink.destination(k, v)?);
        launch.run(if let Some(rope) = sink.rope()? { step.rope(rope) } else { step })
    })?;
    let products = matrix.times(&host);
    let heads = [0..q_rows, q_rows..q_rows + k_rows, q_rows + k_rows..rows]
        .map(|part| products.chunks(rows).flat_map(|token| token[part.clone()].to_vec()).collect());
    got.map_or(Ok(()), |got| sink.judge(heads, &got, SLACK))
}

/// The identity matrix as the hidden states reads the weights back. Each is within its format's step.
fn packed_weights<D: Device>(runner: &Runner<D>) -> Result<()> {
    let (rows, len) = (4, 64);
    let mut weights = Host::normal(F32, &[rows, len], 0.02, &mut Rng::with_seed(8)).values;
    weights[..len].fill(0.0);
    let identity = Host::from_fn(F32, &[len, len], |at| f32::from(at / len == at % len));
    for format in FORMATS {
        let packed = PackedWeights::new(runner.device(), &weights, [rows, len], format)?;
        let got = projected(runner, packed.view(), &identity, rows, Strides::Compact)?;
        for (at, &weight) in weights.iter().enumerate() {
            let allowed = match format {
                // Half a step, or a whole one for a weight that mirrors the block's extreme.
                WeightFormat::Int4(block) => {
                    let step =
                        weights[at / block * block..][..block].iter().fold(0.0, |most, x| x.abs().max(most)) / 8.0;
                    (step / 2.0).max(weight.abs() - 7.0 * step)
                }
                _ => weight.abs() / 8.0,
            };
            let back = got.values[at % len * rows + at / len];
            ensure!((back - weight).abs() <= 1.02 * allowed, "{format:?} turns weight {at} from {weight} to {back}");
        }
    }
    Ok(())
}
