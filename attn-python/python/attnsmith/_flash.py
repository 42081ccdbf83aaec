"""flash-attn 2's functions."""

import math
from typing import Any

from torch import Tensor

from attnsmith._attention import Options, attention
from attnsmith._convert import require_tensors

ALIBI_BY_SEQUENCE = "score - slopes[batch][head] * (q_pos - kv_pos).abs() as f32"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As flash-attn 2's. Tensors are [batch, len, heads, dim].

    Masks put the last query at the last key. With `return_attn_probs` the result is the output, the LSE, and an empty
    tensor in place of the dropout mask.
    """
    options = variant(q, None, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["layout"], options["dropout"], options["deterministic"] = "BSND", dropout_p, deterministic
    return _with_lse(q, k, v, options) if return_attn_probs else attention(q, k, v, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """As `flash_attn_func`, for sequences that lie end to end in [tokens, heads, dim] tensors.

    The lengths come from the offsets alone, so a `max_seqlen_q` or `max_seqlen_k` that is too small does no harm.
    With a `block_table`, K and V are [pages, page_size, heads, dim].
    """
    options = variant(q, cu_seqlens_q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"layout": "TND", "q_offsets": cu_seqlens_q, "dropout": dropout_p, "deterministic": deterministic}
    if block_table is None:
        options["kv_offsets"] = cu_seqlens_k
    else:
        require_tensors(cu_seqlens_k=cu_seqlens_k)
        options |= {"page_table": block_table, "kv_lens": cu_seqlens_k.diff()}
    return _with_lse(q, k, v, options) if return_attn_probs else attention(q, k, v, **options)


def variant(
    q: Tensor,
    q_offsets: Tensor | None,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
) -> Options:
    """flash-attn's scores and masks as keywords of `attention`."""
    left, right = window_size
    options: Options = {"scale": scale, "causal": causal or right == 0}
    if left >= 0:
        options["window_left"] = left
    if right > 0 and not causal:
        options["window_right"] = right
    if not softcap <= 0:
        options["softcap"] = softcap
    if slopes is not None:
        require_tensors(q=q, alibi_slopes=slopes)
        if slopes.dim() == 2:
            needed = [q.size(0) if q_offsets is None else len(q_offsets) - 1, q.size(-2)]
            if list(slopes.shape) != needed:
                raise ValueError(f"`alibi_slopes` has shape {list(slopes.shape)}; it must be {needed} or {needed[1:]}")
            options |= {"score": ALIBI_BY_SEQUENCE, "params": {"slopes": slopes.float()}}
        else:
            options["alibi_slopes"] = slopes
    return options


def flash_lse(lse: Tensor) -> Tensor:
    """flash-attn 2 marks a query that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _with_lse(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out, flash_lse(lse), out.new_empty(0)
