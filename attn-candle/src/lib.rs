//! attnsmith's attention kernels for candle tensors, on the CPU and, with the `cuda` feature, on NVIDIA GPUs.
//!
//! ```
//! use attn_candle::{Attention, Options};
//! use candle_core::{Device, Tensor};
//!
//! let q = Tensor::randn(0f32, 1.0, (1, 8, 16, 64), &Device::Cpu)?;
//! let kv = Tensor::randn(0f32, 1.0, (1, 2, 100, 64), &Device::Cpu)?;
//! let out = Attention::new(Options::new().causal(true)).forward(&q, &kv, &kv)?;
//! assert_eq!(out.dims(), q.dims());
//! # Ok::<(), candle_core::Error>(())
//! ```

mod attention;
mod autograd;
mod call;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod flash;
mod memory;

pub use attention::Attention;
pub use attnsmith::{Align, Implementation, Layout, Options};
pub use flash::{
    flash_attn, flash_attn_alibi, flash_attn_alibi_windowed, flash_attn_alibi_windowed_softcap, flash_attn_varlen,
    flash_attn_varlen_alibi, flash_attn_varlen_alibi_windowed, flash_attn_varlen_alibi_windowed_softcap,
    flash_attn_varlen_windowed, flash_attn_windowed,
};
