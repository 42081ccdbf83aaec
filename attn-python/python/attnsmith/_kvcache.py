"""flash-attn 2's function for decoding."""

from typing import Any

import torch
from torch import Tensor

from attnsmith import steps
from attnsmith._attention import attention
from attnsmith._autograd import Refused
from attnsmith._convert import require_axes, require_tensors
from attnsmith._flash import flash_lse, variant
from attnsmith._route import is_recorded

WRITES = "attnsmith has no backward pass for a call that writes `k` and `v` into a cache; use `flash_attn_func`"


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As flash-attn 2's: writes `k` and `v` into the caches after `cache_seqlens` keys, and attends to them all.

    Pages may have any size. A `num_splits` above 0 asks for the invariant mode, and not for that count. A call that
    only reads contiguous caches has gradients. For any other, `backward` raises.
    """
    floats: tuple[Any, ...] = (q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes)
    refused = [] if k is None else [tensor for tensor in floats if is_recorded(tensor)]
    if refused:
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes = (_detach(tensor) for tensor in floats)
    batch, q_len, heads, dim = require_axes("q", q, "batch", "q_len", "heads", "dim")
    _, page_size, kv_heads, k_dim = require_axes("k_cache", k_cache, "batch", "kv_len", "kv_heads", "dim")
    # Attention checks these too, but only once the cache has been written.
    if dim != k_dim or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"`q` has {heads} heads of {dim} channels, but it needs a multiple of the cache's {kv_heads} heads of {k_dim}"
        )
    if isinstance(k, Tensor) and k.dtype != q.dtype:
        raise ValueError(f"`q` is {q.dtype} and `k` is {k.dtype}, but they must be alike")
    options = variant(q, None, softmax_scale, causal, window_size, softcap, alibi_slopes)
    table = _page_table(block_table, cache_batch_idx)
    if table is None and k_cache.size(0) > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    room = page_size if table is None else page_size * require_axes("block_table", table, "batch", "max_pages")[1]
    new = _new_tokens(batch, k, v, rotary_cos, rotary_sin, cache_seqlens)
    lens = _lengths(q, room if cache_seqlens is None else cache_seqlens, new, room)
    if cache_leftpad is not None:
        if require_axes("cache_leftpad", cache_leftpad, "batch") != (batch,):
            raise ValueError(f"`cache_leftpad` has shape {list(cache_leftpad.shape)}, but it must be [{batch}]")
        options["key_padding"] = torch.arange(room, device=q.device) >= cache_leftpad[:, None]
    if k is not None and v is not None:
        slots, positions = steps.locate(k_cache, lens, batch * new, table)
        rope, turned = None, None
        if rotary_cos is not None and rotary_sin is not None:
            rope = steps.Rope(rotary_cos, rotary_sin, positions, rotary_interleaved)
            # Without a mask by position, flash-attn puts every query where the first new key is.
            moves = causal or max(window_size) >= 0
            if q_len == new and (moves or new == 1):
                turned = q.flatten(0, 1)
            else:
                q_positions = (lens - new)[:, None] + torch.arange(q_len, device=q.device) * moves
                q = steps.rotate(q.flatten(0, 1), rope._replace(positions=q_positions.flatten())).view(q.shape)
        to = steps.Destination(k_cache, v_cache, slots)
        turned = steps.append(k.flatten(0, 1), v.flatten(0, 1), to, rope, turned)
        q = q if turned is None else turned.view(q.shape)
    options |= {"layout": "BSND", "page_table": table, "kv_lens": lens, "invariant": num_splits > 0}
    result = attention(q, k_cache, v_cache, return_lse=return_softmax_lse, **options)
    results = [result[0], flash_lse(result[1])] if return_softmax_lse else [result]
    if refused:
        results = [Refused.apply(tensor, WRITES, *refused) for tensor in results]
    return tuple(results) if return_softmax_lse else results[0]


def _detach(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _page_table(block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    """A sequence that lies in one row of the cache has that row as its only page."""
    if cache_batch_idx is None:
        return block_table
    if block_table is not None:
        raise ValueError("`block_table` and `cache_batch_idx` both say where each sequence is; pass only one")
    require_axes("cache_batch_idx", cache_batch_idx, "batch")
    return cache_batch_idx[:, None]


def _new_tokens(
    batch: int, k: Tensor | None, v: Tensor | None, cos: Tensor | None, sin: Tensor | None, seqlens: object
) -> int:
    """How many each sequence gets."""
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ValueError("`k` and `v` go together, as do `rotary_cos` and `rotary_sin`; pass both or neither")
    if k is None:
        if cos is not None:
            raise ValueError("`rotary_cos` turns the new keys and the queries, so it needs `k` and `v`")
        return 0
    if seqlens is None:
        raise ValueError("`k` and `v` need `cache_seqlens`, which says where they go")
    shapes = [list(require_axes(name, new, "batch", "new", "kv_heads", "dim")) for name, new in [("k", k), ("v", v)]]
    if shapes[0][0] != batch or shapes[0][:2] != shapes[1][:2]:
        raise ValueError(f"`k` and `v` have shapes {shapes}, but both must start with [{batch}, new]")
    return shapes[0][1]


def _lengths(q: Tensor, before: Tensor | int, new: int, room: int) -> Tensor:
    """The keys in use once the new ones are there."""
    if isinstance(before, int):
        if not 0 <= before <= room - new:
            raise ValueError(f"`cache_seqlens` is {before} and {new} keys are new, but the cache has room for {room}")
        return q.new_full((q.size(0),), before + new, dtype=torch.int32)
    require_tensors(cache_seqlens=before)
    if before.shape != q.shape[:1]:
        raise ValueError(f"`cache_seqlens` has shape {list(before.shape)}, but it must be [{q.size(0)}]")
    if not new:
        return before
    # A length of 0 marks padding, so a negative one must not add up to that.
    return torch.where(before < 0, before, before + new) if before.is_cpu else before + new
