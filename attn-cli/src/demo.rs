//! `attnsmith demo`.

use anyhow::{Context, Result};
use attnsmith::{DType, Device, Implementation};

use crate::device::{OnDevice, is_cpu};
use crate::workload::{Measurement, Workload};

/// How many times longer the sequences are on a GPU.
const GPU_LENGTH_FACTOR: usize = 8;

pub const LLAMA: Workload = Workload {
    dtype: DType::Bf16,
    batch: 1,
    q_heads: 16,
    kv_heads: 4,
    q_len: 1024,
    kv_len: 1024,
    qk_dim: 128,
    v_dim: 128,
    causal: true,
    window_left: None,
    softcap: None,
    sinks: false,
};

const NARROW: Workload = Workload { qk_dim: 64, v_dim: 64, ..LLAMA };

/// Each has a key of the shipped spec that it is named for.
const SHOWN: [(&str, Workload); 6] = [
    ("llama", LLAMA),
    ("llama", Workload { batch: 4, q_len: 1, kv_len: 2048, ..LLAMA }),
    ("bert", Workload { dtype: DType::F16, batch: 2, kv_heads: 16, q_len: 512, kv_len: 512, causal: false, ..NARROW }),
    ("mistral", Workload { window_left: Some(255), ..LLAMA }),
    ("gemma2", Workload { softcap: Some(50.0), ..LLAMA }),
    ("gpt_oss", Workload { sinks: true, ..NARROW }),
];

#[derive(clap::Args)]
pub struct Demo {}

impl OnDevice for Demo {
    fn run<D: Device>(&self, device: &D, implementation: Implementation) -> Result<()> {
        let factor = if is_cpu(device) { 1 } else { GPU_LENGTH_FACTOR };
        say!("{}. Errors are the largest on sampled rows, against attention in f64.\n", device.name());
        say!(
            "{:8} {:>14} {:>8} {:>8} {:>9} {:>14}  kernel",
            "spec",
            "queries x keys",
            "error",
            "allowed",
            "time",
            "speed"
        );
        for (spec, workload) in SHOWN {
            let q_len = if workload.q_len == 1 { 1 } else { workload.q_len * factor };
            let window_left = workload.window_left.map(|left| (left + 1) * factor - 1);
            let workload = Workload { q_len, kv_len: workload.kv_len * factor, window_left, ..workload };
            let Measurement { kernel, time, errors, .. } = workload.measure(device, implementation).context(spec)?;
            let (size, speed) = (format!("{q_len} x {}", workload.kv_len), workload.speed(time));
            say!(
                "{spec:8} {size:>14} {:8.1e} {:8.1e} {time:>9.2?} {speed:>14}  {kernel}",
                errors.max,
                errors.max_allowed
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use attn_spec::{Features, Key, Variant};

    use super::*;

    #[test]
    fn each_workload_has_a_key_of_its_spec() {
        for (spec, Workload { dtype, qk_dim, v_dim, causal, window_left, softcap, sinks, .. }) in SHOWN {
            let (window_left, softcap) = (window_left.is_some(), softcap.is_some());
            let features = Features { causal, window_left, softcap, sinks, ..Features::default() };
            let key = Key::new(dtype, qk_dim, v_dim, Variant { features, custom: None });
            assert!(crate::catalog::of_spec(spec).unwrap().iter().any(|entry| entry.key == key), "{spec}: {key}");
        }
    }
}
