"""flash-attn 2's functions."""

import math
from typing import Any

from torch import Tensor

from attnsmith._attention import attention, require_tensors
from attnsmith._sdpa import refuse_dropout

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
    """As flash-attn 2's, without dropout and gradients. Tensors are [batch, len, heads, dim].

    Masks put the last query at the last key. `deterministic` concerns the backward pass only. With
    `return_attn_probs` the result is the output, the LSE, and an empty tensor in place of the dropout mask.
    """
    return _flash(
        q, k, v, "BSND", None, None, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs,
    )  # fmt: skip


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
    """
    if block_table is not None:
        raise NotImplementedError("`block_table` is given, but attnsmith has no paged cache; gather the pages first")
    return _flash(
        q, k, v, "TND", cu_seqlens_q, cu_seqlens_k, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, return_attn_probs,
    )  # fmt: skip


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    return_lse: bool,
) -> Any:
    if dropout_p:
        refuse_dropout(dropout_p)
    params = None
    if slopes is not None:
        require_tensors(q=q, alibi_slopes=slopes)
        if slopes.dim() == 2:
            needed = [q.size(0) if q_offsets is None else len(q_offsets) - 1, q.size(-2)]
            if list(slopes.shape) != needed:
                raise ValueError(f"`alibi_slopes` has shape {list(slopes.shape)}; it must be {needed} or {needed[1:]}")
            params, slopes = {"slopes": slopes.float()}, None
    left, right = window_size
    result = attention(
        q,
        k,
        v,
        layout=layout,
        q_offsets=q_offsets,
        kv_offsets=kv_offsets,
        scale=scale,
        causal=causal or right == 0,
        window_left=None if left < 0 else left,
        window_right=None if causal or right <= 0 else right,
        softcap=None if softcap <= 0 else softcap,
        alibi_slopes=slopes,
        score=None if params is None else ALIBI_BY_SEQUENCE,
        params=params,
        return_lse=return_lse,
    )
    if not return_lse:
        return result
    out, lse = result
    # flash-attn 2 marks a query that sees no key with +inf.
    return out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0)
