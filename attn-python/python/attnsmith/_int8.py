"""Whether a call gets 8-bit arithmetic, and which."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnsmith import _stats
from attnsmith._attention import Options, attention
from attnsmith._convert import require_axes
from attnsmith._route import constant_result, is_recorded

MAX_HEAD_DIM = 256
LAYOUTS = {"HND": "BNSD", "NHD": "BSND"}
# SageAttention's names. Its f16 sums trade accuracy for speed on consumer cards; these are all summed in f32.
ACCUMULATIONS = {"fp32": "single", "fp16": "single"} | dict.fromkeys(
    ["fp32+fp32", "fp16+fp32", "fp32+fp16"], "two_level"
)
GRANULARITIES = ("per_block", "per_warp", "per_thread")


class Profile(NamedTuple):
    """A device's best 8-bit arithmetic, and the smallest call in which that repays the rounding passes."""

    pv_dtype: str
    min_q_len: int
    min_kv_len: int
    min_head_dim: int


# Timed with AVX2 and on an H100, and other devices take the same limits. See benches/thresholds.py.
CPU = Profile("f16", 2048, 2048, 1)
HOPPER = Profile("e4m3", 8192, 8192, 64)
# Hopper's limits too, where a caller asks for f16.
AMPERE = Profile("f16", 16384, 16384, 128)


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    qk_quant_gran: str = "per_thread",
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    pv_dtype: torch.dtype | str | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> Any:
    """As SageAttention's: Q·K in INT8 where that applies and pays, and exact attention elsewhere. See `stats`.

    Args:
        tensor_layout: "HND" is [batch, heads, len, dim], and "NHD" is [batch, len, heads, dim].
        is_causal: Puts the first query at the first key, as SDPA does.
        qk_quant_gran: "per_block", "per_warp" or "per_thread".
        pv_accum_dtype: "fp32" and "fp16" are one accumulator for a row, and "fp32+fp32", "fp16+fp32" and "fp32+fp16"
            are two levels. All are in float32.
        smooth_k: Whether K loses its mean before it is rounded. The caller's K is never changed.
        pv_dtype: "f16" or "e4m3". By default the faster on the device.
        attn_mask, dropout_p, scale: As SDPA's, for programs that put this function in its place.
    """
    choices = [("tensor_layout", tensor_layout, LAYOUTS), ("pv_accum_dtype", pv_accum_dtype, ACCUMULATIONS)]
    for name, value, known in [*choices, ("qk_quant_gran", qk_quant_gran, GRANULARITIES)]:
        if value not in known:
            raise ValueError(f"`{name}` is {value!r}, but it must be one of {', '.join(known)}")
    if pv_dtype not in (None, "f16", "e4m3", torch.float16, torch.float8_e4m3fn):
        raise ValueError(f"`pv_dtype` is {pv_dtype!r}, but it must be f16 or e4m3")
    if sm_scale is not None and scale is not None:
        raise ValueError("`sm_scale` and `scale` are the same factor; pass only one")
    axes = ("batch", "heads", "len", "dim") if tensor_layout == "HND" else ("batch", "len", "heads", "dim")
    for name, tensor in [("q", q), ("k", k), ("v", v)]:
        require_axes(name, tensor, *axes)
    options: Options = {"layout": LAYOUTS[tensor_layout], "causal": is_causal, "align": "top_left"}
    options |= {"scale": scale if sm_scale is None else sm_scale, "dropout": dropout_p}
    if isinstance(attn_mask, Tensor) and is_key_padding(attn_mask, q.size(0), k.size(axes.index("len"))):
        options["key_padding"] = attn_mask[:, 0, 0]
    else:
        options["mask"] = attn_mask
    chosen = decide(q, k, v, options, wants_f16=pv_dtype in ("f16", torch.float16))
    if chosen:
        options |= chosen
        options |= {"qk_quant": qk_quant_gran, "pv_accum": ACCUMULATIONS[pv_accum_dtype], "smooth_k": smooth_k}
        if pv_dtype is not None:
            options["pv_dtype"] = pv_dtype
    return attention(q, k, v, return_lse=return_lse, **options)


def is_key_padding(mask: Tensor, batch: int, kv_len: int) -> bool:
    return mask.dtype == torch.bool and mask.shape == (batch, 1, 1, kv_len)


def decide(
    q: Tensor, k: Tensor, v: Tensor, options: Options, wants_weights: bool = False, wants_f16: bool = False
) -> Options:
    """The keywords to add to a call: the device's 8-bit ones, or none. `stats` records the decision."""
    profile = CPU if q.is_cpu else HOPPER if q.is_cuda and not wants_f16 and _is_hopper(q.get_device()) else AMPERE
    reason = "weights" if wants_weights else _obstacle(q, k, v, options, profile)
    _stats.count_int8(reason)
    return {"qk_quant": "per_thread", "pv_dtype": profile.pv_dtype} if reason is None else {}


def _obstacle(q: Tensor, k: Tensor, v: Tensor, options: Options, profile: Profile) -> str | None:
    rows = options.get("layout", "BNSD").index("S")
    q_len, kv_len = q.size(rows), k.size(rows)
    if options.get("dropout") or is_recorded(q, k, v, options.get("mask"), options.get("sinks")):
        return "training"
    if q_len == 1:
        return "decode"
    if not (q.is_cpu or q.is_cuda):
        return "device"
    if k.dtype != q.dtype or (q.is_cuda and q.dtype == torch.float32):
        return "dtype"
    if q.size(-1) < profile.min_head_dim or max(q.size(-1), v.size(-1)) > MAX_HEAD_DIM:
        return "head dim"
    window = options.get("window_left")
    if window is not None and options.get("causal"):
        kv_len = min(kv_len, window + 1)
    if q_len < profile.min_q_len or kv_len < profile.min_kv_len:
        return "short"
    return None


@constant_result
def _is_hopper(gpu: int) -> bool:
    return torch.cuda.get_device_capability(gpu) == (9, 0)
