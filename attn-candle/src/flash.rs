//! candle-flash-attn's functions. Their masks put the last query at the last key.

#![expect(clippy::too_many_arguments, reason = "the signatures are candle-flash-attn's")]

use attnsmith::{Layout, Options};
use candle_core::{Result, Tensor};

use crate::Attention;

/// Attention over `[batch, len, heads, dim]` tensors. K and V may have fewer heads than Q.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    let options = windowed(softmax_scale, None, causal.then_some(0));
    dense(options).forward(q, k, v)
}

/// As [`flash_attn`], with a window of keys before and after each query. A right size of 0 is causal.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, window_size_left, window_size_right);
    dense(options).forward(q, k, v)
}

/// As [`flash_attn`], with ALiBi slopes of shape `[q_heads]`.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, None, causal.then_some(0));
    dense(options).alibi_slopes(alibi_slopes).forward(q, k, v)
}

/// As [`flash_attn`], with ALiBi and a window.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, window_size_left, window_size_right);
    dense(options).alibi_slopes(alibi_slopes).forward(q, k, v)
}

/// As [`flash_attn`], with a window, ALiBi if there are slopes, and a soft cap unless it is 0.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let options =
        windowed(softmax_scale, window_size_left, window_size_right).softcap((softcap != 0.0).then_some(softcap));
    alibi_slopes.into_iter().fold(dense(options), Attention::alibi_slopes).forward(q, k, v)
}

/// Attention over sequences that lie end to end in `[tokens, heads, dim]` tensors.
///
/// `seqlens_q` and `seqlens_k` hold `batch + 1` offsets each. The lengths come from them alone.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, None, causal.then_some(0));
    ragged(options, seqlens_q, seqlens_k).forward(q, k, v)
}

/// As [`flash_attn_varlen`], with a window of keys before and after each query. A right size of 0 is causal.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, window_size_left, window_size_right);
    ragged(options, seqlens_q, seqlens_k).forward(q, k, v)
}

/// As [`flash_attn_varlen`], with ALiBi slopes of shape `[q_heads]`.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, None, causal.then_some(0));
    ragged(options, seqlens_q, seqlens_k).alibi_slopes(alibi_slopes).forward(q, k, v)
}

/// As [`flash_attn_varlen`], with ALiBi and a window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options = windowed(softmax_scale, window_size_left, window_size_right);
    ragged(options, seqlens_q, seqlens_k).alibi_slopes(alibi_slopes).forward(q, k, v)
}

/// As [`flash_attn_varlen`], with a window, ALiBi if there are slopes, and a soft cap unless it is 0.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let options =
        windowed(softmax_scale, window_size_left, window_size_right).softcap((softcap != 0.0).then_some(softcap));
    alibi_slopes.into_iter().fold(ragged(options, seqlens_q, seqlens_k), Attention::alibi_slopes).forward(q, k, v)
}

fn windowed(scale: f32, left: Option<usize>, right: Option<usize>) -> Options {
    Options::new().scale(scale).causal(right == Some(0)).window_left(left).window_right(right.filter(|&keys| keys > 0))
}

fn dense(options: Options) -> Attention {
    Attention::new(options.layout(Layout::Bsnd))
}

fn ragged(options: Options, q_offsets: &Tensor, kv_offsets: &Tensor) -> Attention {
    Attention::new(options.layout(Layout::Tnd)).offsets(q_offsets, kv_offsets)
}
