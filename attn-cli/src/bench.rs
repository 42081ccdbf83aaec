//! `attnsmith bench`.

use std::num::NonZeroUsize;

use anyhow::Result;
use attnsmith::{DType, Device, Implementation};

use crate::device::OnDevice;
use crate::workload::{Measurement, Workload};

#[derive(clap::Args)]
pub struct Bench {
    /// f32, f16 or bf16
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// Sequences
    #[arg(long, default_value = "1")]
    batch: NonZeroUsize,
    /// Query heads
    #[arg(long, default_value = "16")]
    heads: NonZeroUsize,
    /// Key and value heads [default: as many as query heads]
    #[arg(long)]
    kv_heads: Option<NonZeroUsize>,
    /// Keys in a sequence
    #[arg(long, default_value = "2048")]
    kv_len: NonZeroUsize,
    /// Queries in a sequence [default: as many as keys]
    #[arg(long)]
    q_len: Option<NonZeroUsize>,
    /// Channels of Q and K
    #[arg(long, default_value = "128")]
    dim: NonZeroUsize,
    /// Channels of V [default: as many as Q has]
    #[arg(long)]
    v_dim: Option<NonZeroUsize>,
    /// Hides the keys after each query
    #[arg(long)]
    causal: bool,
    /// Hides the keys more than this many before each query
    #[arg(long, value_name = "KEYS")]
    window_left: Option<usize>,
    /// Bounds the scores by this
    #[arg(long, value_name = "CAP")]
    softcap: Option<f32>,
    /// Adds a sink logit to each head
    #[arg(long)]
    sinks: bool,
}

impl OnDevice for Bench {
    fn run<D: Device>(&self, device: &D, implementation: Implementation) -> Result<()> {
        let workload = Workload {
            dtype: self.dtype,
            batch: self.batch.get(),
            q_heads: self.heads.get(),
            kv_heads: self.kv_heads.unwrap_or(self.heads).get(),
            q_len: self.q_len.unwrap_or(self.kv_len).get(),
            kv_len: self.kv_len.get(),
            qk_dim: self.dim.get(),
            v_dim: self.v_dim.unwrap_or(self.dim).get(),
            causal: self.causal,
            window_left: self.window_left,
            softcap: self.softcap,
            sinks: self.sinks,
        };
        let Measurement { explanation, time, errors, .. } = workload.measure(device, implementation)?;
        say!("{}: {explanation}", device.name());
        say!("{time:.2?}, {}, error {:.1e} of {:.1e} allowed", workload.speed(time), errors.max, errors.max_allowed);
        Ok(())
    }
}
