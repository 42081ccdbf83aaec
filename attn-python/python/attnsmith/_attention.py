"""attnsmith's own call, on which the other entry points are built."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnsmith import _native, _op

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


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_probs: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, return_probs: bool = False, **options: Unpack[Options]
) -> Any: ...
def attention(  # type: ignore[misc]  # The overloads' keywords are these, which mypy can't see.
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    return_lse: bool = False,
    return_probs: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Attention, with every variant that attnsmith has.

    Args:
        q, k, v: float32, float16 or bfloat16. K and V may have fewer heads than Q, and V another head dim.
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
        return_lse: Also returns the log of each softmax denominator: float32 [batch, q_heads, q_len], or
            [q_heads, tokens] for TND.
        return_probs: Also returns the weights: float32 [batch, q_heads, q_len, kv_len].

    Returns:
        The output, in the type and layout of `q`; or a tuple of it, the LSE and the weights, as far as they are asked
        for. A query that sees no key gets zeros, and an LSE of -inf.
    """
    names, tensors, scalars = _split_params(params) if params else ([], [], [])
    args = (
        q,
        k,
        v,
        None if isinstance(mask, str) else mask,
        key_padding,
        None if q_offsets is None else _as_int32(q_offsets),
        None if kv_offsets is None else _as_int32(kv_offsets),
        None if kv_lens is None else _as_int32(kv_lens),
        None if sinks is None else _as_float32(sinks),
        None if alibi_slopes is None else _as_float32(alibi_slopes),
        names,
        tensors,
        scalars,
        layout,
        causal,
        align if isinstance(align, str) else "top_left",
        None if isinstance(align, str) else _not_none("align", align),
        softcap,
        window_left,
        window_right,
        true_hides,
        return_probs,
        return_lse,
        implementation,
        scale,
        score,
        mask if isinstance(mask, str) else None,
    )
    out, lse, probs = _op.run(args)
    if lse is None and probs is None:
        return out
    return tuple(result for result in (out, lse, probs) if result is not None)


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """The standard ALiBi slopes for any number of heads."""
    return torch.tensor(_native.alibi_slopes(heads), dtype=torch.float32, device=device)


def explain() -> str | None:
    """The kernel that served this thread's latest call, with the reason if the device has a faster one."""
    return _native.explain()


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"`{name}` must be a torch.Tensor, not {type(value).__name__}")


def _not_none(name: str, value: int | None) -> int:
    if value is None:
        raise TypeError(f"`{name}` must be a name or an integer, not None")
    return value


def _split_params(params: Mapping[str, Param]) -> tuple[list[str], list[Tensor], list[Param]]:
    """The names, then the tensors that the first of them stand for, then the scalars."""
    tensors = {name: value for name, value in params.items() if isinstance(value, Tensor)}
    scalars = {name: value for name, value in params.items() if not isinstance(value, Tensor)}
    return [*tensors, *scalars], list(tensors.values()), list(scalars.values())


def _as_int32(indices: Tensor) -> Tensor:
    if isinstance(indices, Tensor) and indices.dtype == torch.int64:
        # Saturating keeps a value that is out of range from wrapping into it.
        return indices.clamp(-(2**31), 2**31 - 1).int()
    return indices


def _as_float32(values: Tensor) -> Tensor:
    return values.float() if isinstance(values, Tensor) and values.is_floating_point() else values
