"""attnsmith's own call, on which the other entry points are built."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnsmith import _native, _op
from attnsmith._convert import as_float32, as_int32, as_scales, dtype_name, require_tensors

Param = Tensor | bool | int | float


class Options(TypedDict, total=False):
    """The keywords of `attention` that don't change what it returns."""

    layout: str
    causal: bool
    align: str | int
    scale: float | None
    softcap: float | None
    window_left: int | None
    window_right: int | None
    mask: Tensor | str | None
    key_padding: Tensor | None
    true_hides: bool
    q_offsets: Tensor | None
    kv_offsets: Tensor | None
    kv_lens: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    score: str | None
    params: Mapping[str, Param] | None
    implementation: str
    page_table: Tensor | None
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None
    v_dim: int | None
    k_rotary: Tensor | None
    indices: Tensor | None
    index_block: int | None
    tree_mask: Tensor | None
    invariant: bool
    status: Tensor | None
    check_indices: bool
    qk_quant: str | None
    pv_dtype: torch.dtype | str | None
    pv_accum: str | None
    smooth_k: bool | None
    dropout: float
    rng: Tensor | None
    deterministic: bool


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    return_probs: Literal[False] = False,
    key_mass: None = None,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    return_lse: bool = False,
    return_probs: bool = False,
    key_mass: int | None = None,
    **options: Unpack[Options],
) -> Any: ...
def attention(  # type: ignore[misc]  # The overloads' keywords are these, which mypy can't see.
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    layout: str = "BNSD",
    causal: bool = False,
    align: str | int = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    mask: Tensor | str | None = None,
    key_padding: Tensor | None = None,
    true_hides: bool = False,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    kv_lens: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    score: str | None = None,
    params: Mapping[str, Param] | None = None,
    implementation: str = "auto",
    page_table: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    v_dim: int | None = None,
    k_rotary: Tensor | None = None,
    indices: Tensor | None = None,
    index_block: int | None = None,
    tree_mask: Tensor | None = None,
    invariant: bool = False,
    status: Tensor | None = None,
    check_indices: bool = False,
    qk_quant: str | None = None,
    pv_dtype: torch.dtype | str | None = None,
    pv_accum: str | None = None,
    smooth_k: bool | None = None,
    dropout: float = 0.0,
    rng: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_probs: bool = False,
    key_mass: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Attention, with every variant that attnsmith has.

    Args:
        q, k, v: float32, float16 or bfloat16. K and V may have fewer heads than Q, and V another head dim.
            K and V may both be in FP8. A latent call has no `v`.
        layout: "BNSD" is [batch, heads, len, dim], "BSND" [batch, len, heads, dim] and "TND" [tokens, heads, dim].
        causal: Hides the keys after each query's position.
        align: Where the queries sit among the keys: "bottom_right", "top_left" or the first query's position.
        scale: The factor on each dot product; 1 / sqrt(qk_dim) by default.
        softcap: Replaces each score by softcap * tanh(score / softcap).
        window_left, window_right: Hide the keys more than this many before, or after, each query's position.
        mask: A tensor that broadcasts to [batch, q_heads, q_len, kv_len], either bool (true attends) or added to the
            scores; or an expression that is true for the visible keys.
        key_padding: [batch, kv_len] bool, true for the keys to attend to.
        true_hides: Reverses the meaning of `key_padding` and of a bool `mask` tensor.
        q_offsets, kv_offsets: For TND, [batch + 1] integers: where each sequence starts, and where the last ends.
        kv_lens: [batch] integers: the keys in use. What lies past them may be anything.
        sinks: [q_heads]: a logit for each head that joins the softmax and has no value.
        alibi_slopes: [q_heads]: each score loses its head's slope times the distance.
        score: An expression for the new score.
        params: The scalars and tensors that the expressions name.
        implementation: "auto", "reference", "portable" or "tuned".
        page_table: [batch, max_pages] integers. K and V are then [pages, page_size, kv_heads, dim] in every layout.
            It needs `kv_lens`, and takes the place of `kv_offsets`.
        k_scale, v_scale: For FP8, a number, [1] or [kv_heads]: a real value is the stored one times its scale. Each is
            1 by default, but in a latent call `v_scale` is `k_scale`.
        v_dim: Makes `k` a latent cache, whose first `v_dim` channels are the values.
        k_rotary: Makes `k` the values, and each key its row of `k` followed by its row of `k_rotary`.
        indices: [batch, q_len, top_k] integers, or [tokens, top_k] for TND: the only keys that each query reads, as
            distinct positions in its sequence, or -1. An axis before the last gives each key head its own lists.
        index_block: Makes each index name a block of this many keys.
        tree_mask: [batch, q_len, q_len] bool, for drafts that are their sequence's last keys: which each one sees.
        invariant: Gives each sequence the same bits whatever else is in the batch.
        status: [1] int32, in which a GPU sets bits for offsets, lengths, pages and indices that are out of range. See
            `check_status`.
        check_indices: Waits for the GPU, and names the first such element, as a CPU always does.
        qk_quant: Computes Q·K in INT8 with scales "per_block", "per_warp" or "per_thread". The result is approximate.
        pv_dtype, pv_accum, smooth_k: With `qk_quant`: "f16" (default) or "e4m3" for P·V; "two_level" (default) or
            "single" for its sums; and whether K loses its mean before it is rounded, which by default it does.
        dropout: The probability of dropping each weight.
        rng: [2] int64: the seed and the offset of dropout. By default they are drawn from torch's generator.
        deterministic: Gives the same gradients on every run, as `torch.use_deterministic_algorithms` does.
        return_lse: Also returns the log of each softmax denominator: float32 [batch, q_heads, q_len], or
            [q_heads, tokens] for TND.
        return_probs: Also returns the weights: float32 [batch, q_heads, q_len, kv_len].
        key_mass: Also returns the weight that each key gets from this many last queries, summed over those and over
            the heads of its group: float32 [batch, kv_heads, kv_len].

    Returns:
        The output, in the type and layout of `q`; or a tuple of it, the LSE, the weights and the keys' mass, as far as
        they are asked for. A query that sees no key gets zeros, and an LSE of -inf.
    """
    names, tensors, scalars = _split_params(params) if params else ([], [], [])
    if k_scale is not None or v_scale is not None:
        k_scale, v_scale = as_scales(k_scale, v_scale, k, is_latent=v is None)
    if dropout and rng is None:
        require_tensors(q=q)
        rng = _op.draw_rng(q)
    args = (
        q,
        k,
        v,
        None if isinstance(mask, str) else mask,
        None if sinks is None else as_float32(sinks),
        k_rotary,
        key_padding,
        tree_mask,
        None if q_offsets is None else as_int32(q_offsets),
        None if kv_offsets is None else as_int32(kv_offsets),
        None if kv_lens is None else as_int32(kv_lens),
        None if page_table is None else as_int32(page_table),
        None if indices is None else as_int32(indices),
        None if alibi_slopes is None else as_float32(alibi_slopes),
        k_scale,
        v_scale,
        rng,
        status,
        tensors,
        names,
        scalars,
        scale,
        implementation,
        layout,
        causal,
        align if isinstance(align, str) else "top_left",
        None if isinstance(align, str) else _not_none("align", align),
        softcap,
        window_left,
        window_right,
        true_hides,
        score,
        mask if isinstance(mask, str) else None,
        dropout,
        deterministic,
        invariant,
        return_probs,
        key_mass,
        qk_quant,
        None if pv_dtype is None else dtype_name(pv_dtype),
        pv_accum,
        smooth_k,
        index_block,
        v_dim,
        return_lse,
        check_indices,
    )
    results = _op.run(args)
    return results[0] if len(results) == 1 else tuple(results)


def check_status(status: Tensor) -> None:
    """Waits for the device, and raises a ValueError that names each fault in a status word, unless that is 0."""
    require_tensors(status=status)
    _native.check_status(int(status))


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """The standard ALiBi slopes for any number of heads."""
    return torch.tensor(_native.alibi_slopes(heads), dtype=torch.float32, device=device)


def explain() -> str | None:
    """The kernel that served this thread's latest call, with the reason if the device has a faster one."""
    return _native.explain()


def _not_none(name: str, value: int | None) -> int:
    if value is None:
        raise TypeError(f"`{name}` must be a name or an integer, not None")
    return value


def _split_params(params: Mapping[str, Param]) -> tuple[list[str], list[Tensor], list[Param]]:
    """The names, then the tensors that the first of them stand for, then the scalars."""
    tensors = {name: value for name, value in params.items() if isinstance(value, Tensor)}
    scalars = {name: value for name, value in params.items() if not isinstance(value, Tensor)}
    return [*tensors, *scalars], list(tensors.values()), list(scalars.values())
