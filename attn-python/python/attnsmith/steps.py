"""What an inference engine does around attention, each in one kernel that a graph can capture.

Lists of integers are int32 or int64. A CPU names a bad slot, position, length or page, and writes nothing. A GPU skips
what depends on it, and sets a bit in `status`; with `check_indices` it waits, and does as a CPU does.
"""

import ctypes
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnsmith import _native, _step_ops
from attnsmith._convert import as_int32, as_scale, as_scales, require_axes, require_tensors

__all__ = [
    "Destination",
    "Rope",
    "Weights",
    "append",
    "compact",
    "locate",
    "page_table",
    "project",
    "project_append",
    "quantise_weights",
    "restore",
    "rotate",
    "select_keys",
]


class Checks(TypedDict, total=False):
    """As the keywords of `attention`."""

    status: Tensor | None
    check_indices: bool


class Rope(NamedTuple):
    """A rotary embedding: [max_positions, pairs] tables in any float type, and [tokens] positions.

    It turns the first `2 * pairs` channels: `i` with `i + pairs`, or if interleaved `2 i` with `2 i + 1`.
    """

    cos: Tensor
    sin: Tensor
    positions: Tensor
    interleaved: bool = False


class Destination(NamedTuple):
    """Where new tokens go, in [pages, page_size, kv_heads, dim] caches of their type or of FP8.

    `slots` is [tokens]: `page * page_size + row`, or a negative number for padding. In a contiguous cache each sequence
    is one page. A latent cache has no `v_cache`: a row gets V, the latent channels, and then K, the rotary ones.
    """

    k_cache: Tensor
    v_cache: Tensor | None
    slots: Tensor
    k_scale: Tensor | float | None = None
    v_scale: Tensor | float | None = None


class Weights(NamedTuple):
    """A quantised [rows, hidden] matrix, and a [rows] bias in any float type.

    INT4: `codes` is uint8 [rows, hidden / 2] with the earlier weight in the low half, `scales` is float16
    [rows, hidden / block], and a weight is `(code - 8) * scale`. FP8: `codes` is float8_e5m2, and `scales` float32 [rows].
    """

    codes: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None


def rotate(q: Tensor, rope: Rope, **checks: Unpack[Checks]) -> Tensor:
    """A [tokens, heads, dim] tensor, turned."""
    require_tensors(q=q)
    out = q.new_empty(q.shape)
    _step_ops.rotate(q, out, *_rope(rope), *_checks(**checks))
    return out


def append(
    k: Tensor, v: Tensor, to: Destination, rope: Rope | None = None, q: Tensor | None = None, **checks: Unpack[Checks]
) -> Any:
    """Writes [tokens, kv_heads, dim] keys and values into a cache, with the keys turned. Returns `q`, turned too."""
    q_out = q.new_empty(q.shape) if isinstance(q, Tensor) else None
    _step_ops.append(k, v, q, q_out, *_destination(to), *_rope(rope), *_checks(**checks))
    return q_out


def restore(
    cache: Tensor,
    dtype: torch.dtype,
    slots: Tensor | None = None,
    scale: Tensor | float | None = None,
    **checks: Unpack[Checks],
) -> Tensor:
    """These slots of a cache, or all, as [tokens, kv_heads, dim] in a float type. A negative slot gives zeros."""
    pages, page_size, heads, dim = require_axes("cache", cache, "pages", "page_size", "kv_heads", "dim")
    (tokens,) = (pages * page_size,) if slots is None else require_axes("slots", slots, "tokens")
    out = cache.new_empty((tokens, heads, dim), dtype=dtype)
    _step_ops.restore(cache, out, slots, None if scale is None else as_scale("scale", scale, cache), *_checks(**checks))
    return out


def locate(
    cache: Tensor,
    kv_lens: Tensor,
    tokens: int,
    page_table: Tensor | None = None,
    q_offsets: Tensor | None = None,
    **checks: Unpack[Checks],
) -> tuple[Tensor, Tensor]:
    """The slots and the positions of new tokens, which are their sequences' last, from what `attention` is given.

    Without `q_offsets` the sequences share the tokens equally. A sequence of length 0 is padding, and gets slot -1.
    """
    pages, page_size, _, _ = require_axes("cache", cache, "pages", "page_size", "kv_heads", "dim")
    slots, positions = cache.new_empty(tokens, dtype=torch.int32), cache.new_empty(tokens, dtype=torch.int32)
    _step_ops.locate(kv_lens, pages, page_size, slots, positions, page_table, q_offsets, *_checks(**checks))
    return slots, positions


def page_table(
    token_slots: Tensor, requests: Tensor, kv_lens: Tensor, page_size: int, max_pages: int, **checks: Unpack[Checks]
) -> Tensor:
    """A batch's page table, from [requests, max_len] slots of tokens, as SGLang keeps, and each sequence's row there."""
    (batch,) = require_axes("requests", requests, "batch")
    out = requests.new_empty((batch, max_pages), dtype=torch.int32)
    _step_ops.page_table(token_slots, requests, kv_lens, page_size, out, *_checks(**checks))
    return out


def select_keys(
    mass: Tensor,
    keep: int,
    recent: int,
    kv_lens: Tensor | None = None,
    *,
    pool: int = 7,
    average: bool = False,
    **checks: Unpack[Checks],
) -> tuple[Tensor, Tensor]:
    """Chooses `keep` keys for each head, as SnapKV does: the last `recent`, and those with the most mass near them.

    `mass` is attention's `key_mass`. `pool` neighbours are pooled by their largest, or by their `average`.

    Returns:
        [batch, kv_heads, keep] positions in rising order, followed by -1 in a shorter sequence; and [batch] counts.
    """
    batch, heads, _ = require_axes("mass", mass, "batch", "kv_heads", "kv_len")
    kept = mass.new_empty((batch, heads, max(keep, 0)), dtype=torch.int32)
    kept_lens = kept.new_empty(batch)
    _step_ops.select_keys(mass, kv_lens, keep, recent, pool, average, kept, kept_lens, *_checks(**checks))
    return kept, kept_lens


def compact(
    k_cache: Tensor, v_cache: Tensor | None, kept: Tensor, page_table: Tensor | None = None, **checks: Unpack[Checks]
) -> None:
    """Moves the keys that `select_keys` chose, and their values, to the start of their sequence's own pages."""
    _step_ops.compact(k_cache, v_cache, as_int32(kept), page_table, *_checks(**checks))


def quantise_weights(matrix: Tensor, dtype: str = "int4", block: int | None = None) -> Weights:
    """Rounds a [rows, hidden] matrix, on the host, to "int4" in blocks of 32 (default) or 64, or to "e5m2"."""
    rows, hidden = require_axes("matrix", matrix, "rows", "hidden")
    if dtype not in ("int4", "e5m2") or (dtype == "e5m2" and block is not None):
        raise ValueError(f'`dtype` is {dtype!r} and `block` is {block}; use "int4", or "e5m2" with no block')
    if matrix.numel() == 0:
        raise ValueError(f"`matrix` has shape {list(matrix.shape)}, so there is nothing to round")
    floats = matrix.detach().to("cpu", torch.float32).resolve_neg().contiguous()
    block = 32 if dtype == "int4" and block is None else block
    parts = _native.pack_weights(ctypes.string_at(floats.data_ptr(), floats.nbytes), (rows, hidden), block)
    codes, scales = (
        torch.frombuffer(bytearray(part), dtype=torch.uint8).to(matrix.device, copy=True) for part in parts
    )
    if dtype == "int4":
        return Weights(codes.view(rows, -1), scales.view(torch.float16).view(rows, -1))
    return Weights(codes.view(torch.float8_e5m2).view(rows, -1), scales.view(torch.float32))


def project(hidden: Tensor, weights: Weights) -> Tensor:
    """[tokens, hidden] times the weights' transpose. Each token reads all the weights, so it is for very few."""
    tokens, rows = _projected_shape(hidden, weights)
    out = hidden.new_empty((tokens, rows))
    _step_ops.project(hidden, *weights, out, *_checks())
    return out


def project_append(
    hidden: Tensor, weights: Weights, to: Destination, rope: Rope | None = None, **checks: Unpack[Checks]
) -> Tensor:
    """`project` and `append` in one kernel. The weights' rows are Q's, K's and V's. Returns [tokens, q_heads, dim]."""
    tokens, rows = _projected_shape(hidden, weights)
    _, _, kv_heads, dim = require_axes("k_cache", to.k_cache, "pages", "page_size", "kv_heads", "dim")
    _, _, _, v_dim = require_axes("v_cache", to.v_cache, "pages", "page_size", "kv_heads", "dim")
    q_rows = rows - kv_heads * (dim + v_dim)
    if dim == 0 or q_rows <= 0 or q_rows % dim:
        raise ValueError(f"the weights have {rows} rows, and K and V leave Q {q_rows}, not whole heads of {dim}")
    q = hidden.new_empty((tokens, q_rows // dim, dim))
    _step_ops.project_append(hidden, *weights, q, *_destination(to), *_rope(rope), *_checks(**checks))
    return q


def _projected_shape(hidden: Tensor, weights: Weights) -> tuple[int, int]:
    tokens, _ = require_axes("hidden", hidden, "tokens", "hidden")
    return tokens, require_axes("codes", weights.codes, "rows", "bytes")[0]


def _checks(status: Tensor | None = None, check_indices: bool = False) -> tuple[Tensor | None, bool]:
    return status, check_indices


def _rope(rope: Rope | None) -> tuple[Any, ...]:
    return (None, None, None, False) if rope is None else rope


def _destination(to: Destination) -> tuple[Any, ...]:
    k_cache, v_cache, slots, k_scale, v_scale = to
    return k_cache, v_cache, slots, *as_scales(k_scale, v_scale, k_cache, is_latent=v_cache is None)
