"""The torch op behind every entry point."""

from typing import Any

import torch
from torch import Tensor

from attnsmith import _autograd, _native
from attnsmith._route import AUTOGRAD, DIRECT, require_one_device, route
from attnsmith._schema import ARGUMENTS, AT, NAMES, TENSORS, replaced


def run(args: tuple[Any, ...]) -> list[Tensor]:
    """The output, and then the LSE, the weights and the keys' mass as far as they are asked for."""
    way = route(args[:TENSORS])
    if way == DIRECT:
        return _native.attend(args)
    # The backward pass needs the LSE.
    with_lse = replaced(args, return_lse=True)
    if way == AUTOGRAD:
        results = list(_autograd.Attention.apply(*with_lse))
    else:
        results = list(torch.ops.attnsmith.attention.default(*with_lse))
        if args[AT["status"]] is not None:
            args[AT["status"]].bitwise_or_(results.pop())
    return results if args[AT["return_lse"]] else [results[0], *results[2:]]


def run_dense(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: str, causal: bool, align: str, scale: float | None,
    dropout: float,
) -> Tensor:  # fmt: skip
    """What SDPA needs, without the time that `attention` takes over its many keywords."""
    args: tuple[Any, ...] = (
        q, k, v, mask, None, None, None, None, None, None, None, None, None, None, None, None,
        draw_rng(q) if dropout else None, None, [], [], [], scale, "auto", layout, causal, align, None, None, None,
        None, False, None, None, dropout, False, False, False, None, None, None, None, None, None, None, False, False,
    )  # fmt: skip
    return run(args)[0]


def draw_rng(beside: Tensor) -> Tensor:
    """A seed and an offset from the device's own generator, which seeding, checkpoints and graphs all know about."""
    return torch.randint(2**62, (2,), dtype=torch.int64, device=beside.device)


@torch.library.custom_op("attnsmith::attention", mutates_args=(), schema=f"({' '.join(ARGUMENTS.split())}) -> Tensor[]")
def _attention(*args: Any) -> list[Tensor]:
    """An op with gradients can't change an argument, so it returns a status word of its own."""
    if args[AT["status"]] is None:
        return _native.attend(args)
    word = torch.zeros_like(args[AT["status"]])
    return [*_native.attend(replaced(args, status=word)), word]


@_attention.register_fake
def _attention_shapes(*args: Any) -> list[Tensor]:
    given = dict(zip(NAMES, args, strict=False))
    q, k, v, table = given["q"], given["k"], given["v"], given["page_table"]
    require_one_device("q", q, args[:TENSORS])
    layout = given["layout"].strip().upper()
    if layout not in ("BNSD", "BSND", "TND"):
        raise ValueError(f"unknown layout `{given['layout']}`; use one of BNSD, BSND, TND")
    kv_layout = layout if table is None else "BSND"
    for name, tensor, axes in [("q", q, layout), ("k", k, kv_layout), ("v", k if v is None else v, kv_layout)]:
        if tensor.dim() != len(axes):
            raise ValueError(f"`{name}` has {tensor.dim()} axes, but {axes} needs {len(axes)}")
    (q_heads, q_len), (kv_heads, kv_len) = _heads_and_rows(q, layout), _heads_and_rows(k, kv_layout)
    batch = q.size(0)
    if table is not None:
        batch, kv_len = table.size(0), table.size(1) * kv_len
    v_dim = (k if v is None else v).size(-1) if given["v_dim"] is None else given["v_dim"]
    lse_shape = (*q.shape[: len(layout) - 3], q_heads, q_len)
    floats = [
        (given["return_lse"], lse_shape),
        (given["return_probs"], (*lse_shape, kv_len)),
        (given["key_mass"] is not None, (batch, kv_heads, kv_len)),
    ]
    results = [q.new_empty((*q.shape[:-1], v_dim))]
    results += [q.new_empty(shape, dtype=torch.float32) for is_wanted, shape in floats if is_wanted]
    return results if given["status"] is None else [*results, torch.empty_like(given["status"])]


def _heads_and_rows(tensor: Tensor, layout: str) -> tuple[int, int]:
    return tensor.size(layout.index("N")), tensor.size(layout.replace("T", "S").index("S"))


_attention.register_autograd(
    lambda ctx, grads: _autograd.gradients(ctx, grads, has_lists=True), setup_context=_autograd.save
)
