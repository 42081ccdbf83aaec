//! A BSND problem with random tensors, to time and to check against the reference.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use attn_reference::{Attention, Errors, Precision, Query, Rows};
use attnsmith::{
    DType, Device, Implementation, Inputs, Kernels, Layout, Options, Outputs, Plan, Tensor, Workspace, bf16, f16,
};
use fastrand::Rng;

/// The rows that are compared with the reference.
const CHECKED_ROWS: usize = 48;
const ROUNDS: usize = 7;
/// Long enough to hide the wait for the device at its end.
const ROUND_TIME: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub dtype: DType,
    pub batch: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub q_len: usize,
    pub kv_len: usize,
    pub qk_dim: usize,
    pub v_dim: usize,
    pub causal: bool,
    pub window_left: Option<usize>,
    pub softcap: Option<f32>,
    pub sinks: bool,
}

pub struct Measurement {
    pub kernel: String,
    pub explanation: String,
    /// The median of the rounds, for one call.
    pub time: Duration,
    pub errors: Errors,
}

impl Workload {
    /// Fails if the result is wrong.
    pub fn measure<D: Device>(&self, device: &D, implementation: Implementation) -> Result<Measurement> {
        let rng = &mut Rng::with_seed(0);
        let shapes = [
            [self.batch, self.q_len, self.q_heads, self.qk_dim],
            [self.batch, self.kv_len, self.kv_heads, self.qk_dim],
            [self.batch, self.kv_len, self.kv_heads, self.v_dim],
        ];
        let [q, k, v] = shapes.map(|shape| random(device, self.dtype, shape, rng));
        let (q, k, v) = (q?, k?, v?);
        let sinks: Vec<f32> = (0..self.q_heads).map(|_| 4.0 * rng.f32()).collect();
        let device_sinks = Tensor::from_slice(device, &sinks, &[self.q_heads])?;
        let inputs = Inputs::new(q.0.view(), k.0.view(), v.0.view());
        let inputs = if self.sinks { inputs.sinks(device_sinks.view()) } else { inputs };
        let options = Options::new().layout(Layout::Bsnd).causal(self.causal).window_left(self.window_left);
        let plan =
            Kernels::builtin().plan(device, &options.softcap(self.softcap).implementation(implementation), &inputs)?;
        let mut out = Tensor::zeros_of(device, self.dtype, plan.out_shape())?;
        let time = time(device, &plan, &inputs, &mut out)?;

        let reference = Attention {
            causal: self.causal,
            window_left: self.window_left,
            softcap: self.softcap.map(f64::from),
            sinks: self.sinks.then_some(&sinks),
            ..Attention::new(Rows::bsnd(&q.1, shapes[0]), Rows::bsnd(&k.1, shapes[1]), Rows::bsnd(&v.1, shapes[2]))
        };
        let errors = self.check(&reference, &out, rng).with_context(|| format!("{} is wrong", plan.kernel_name()))?;
        Ok(Measurement { kernel: plan.kernel_name().to_owned(), explanation: plan.explain(), time, errors })
    }

    fn check<D: Device>(&self, reference: &Attention<'_>, out: &Tensor<D>, rng: &mut Rng) -> Result<Errors> {
        let query = |_| Query {
            batch: rng.usize(..self.batch),
            head: rng.usize(..self.q_heads),
            q_idx: rng.usize(..self.q_len),
        };
        let expected = reference.expect((0..CHECKED_ROWS).map(query).collect(), precision(self.dtype));
        let values = decode(self.dtype, &out.to_bytes()?);
        let rows = Rows::bsnd(&values, [self.batch, self.q_len, self.q_heads, self.v_dim]);
        expected.check_out(|at, channel| values[rows.offset(at.batch, at.head, at.q_idx) + channel]).map_err(Error::msg)
    }

    /// The visible keys of a query.
    fn keys_seen(&self, q_idx: usize) -> usize {
        let after_query = (self.kv_len + q_idx + 1).saturating_sub(self.q_len);
        let first = self.window_left.map_or(0, |left| after_query.saturating_sub(left.saturating_add(1)));
        (if self.causal { after_query } else { self.kv_len }) - first
    }

    /// Operations on visible pairs a second or, for one query, which memory limits, bytes of K and V a second.
    pub fn speed(&self, time: Duration) -> String {
        let pairs: usize = (0..self.q_len).map(|q_idx| self.keys_seen(q_idx)).sum();
        let giga = (self.batch * (self.qk_dim + self.v_dim)) as f64 * pairs as f64 / time.as_secs_f64() / 1e9;
        match 2.0 * self.q_heads as f64 * giga {
            _ if self.q_len == 1 => format!("{:.1} GB/s", giga * (self.kv_heads * self.dtype.size()) as f64),
            gflops if gflops < 1e4 => format!("{gflops:.1} GFLOP/s"),
            gflops => format!("{:.1} TFLOP/s", gflops / 1e3),
        }
    }
}

/// The median of the rounds, for one call.
pub fn time<D: Device>(device: &D, plan: &Plan<D>, inputs: &Inputs<'_, D>, out: &mut Tensor<D>) -> Result<Duration> {
    let mut workspace = Workspace::new(device, plan.workspace_bytes())?;
    let mut round = |calls: u32| -> Result<Duration> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| plan.run(device, inputs, Outputs::new(out.view_mut()), &mut workspace))?;
        device.synchronize()?;
        Ok(start.elapsed() / calls)
    };
    round(1)?;
    let calls = ROUND_TIME.div_duration_f64(round(1)?).clamp(1.0, 1000.0) as u32;
    let mut times = (0..ROUNDS).map(|_| round(calls)).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[ROUNDS / 2])
}

/// Values in [-2, 2), on the device and on the host.
fn random<D: Device>(device: &D, dtype: DType, shape: [usize; 4], rng: &mut Rng) -> Result<(Tensor<D>, Vec<f32>)> {
    ensure!(dtype.is_float(), "the type is {dtype}, but it must be f32, f16 or bf16");
    let size = shape.into_iter().try_fold(dtype.size(), usize::checked_mul).unwrap_or(usize::MAX);
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).ok().with_context(|| format!("a tensor of shape {shape:?} doesn't fit in memory"))?;
    while bytes.len() < size {
        encode(dtype, 4.0 * rng.f32() - 2.0, &mut bytes);
    }
    Ok((Tensor::from_bytes(device, dtype, &bytes, &shape)?, decode(dtype, &bytes)))
}

/// Appends a value as f16, bf16 or f32.
pub fn encode(dtype: DType, value: f32, bytes: &mut Vec<u8>) {
    match dtype {
        DType::F16 => bytes.extend(f16::from_f32(value).to_ne_bytes()),
        DType::Bf16 => bytes.extend(bf16::from_f32(value).to_ne_bytes()),
        _ => bytes.extend(value.to_ne_bytes()),
    }
}

pub fn precision(dtype: DType) -> Precision {
    match dtype {
        DType::F16 => Precision::F16,
        DType::Bf16 => Precision::Bf16,
        _ => Precision::F32,
    }
}

pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    match dtype {
        DType::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_ne_bytes(value).to_f32()).collect(),
        DType::Bf16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_ne_bytes(value).to_f32()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&value| f32::from_ne_bytes(value)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_visible_keys_count_as_work() {
        let seen = |q_len, kv_len, causal, window_left| {
            let workload = Workload { q_len, kv_len, causal, window_left, ..crate::demo::LLAMA };
            (0..q_len).map(|q_idx| workload.keys_seen(q_idx)).collect::<Vec<_>>()
        };
        assert_eq!(seen(2, 5, false, None), [5, 5]);
        assert_eq!(seen(4, 2, true, None), [0, 0, 1, 2]);
        assert_eq!(seen(4, 4, true, Some(1)), [1, 2, 2, 2]);
        assert_eq!(seen(4, 4, false, Some(1)), [4, 4, 3, 2]);
    }
}
