"""Attention over two sets of keys, from attention over each."""

import math
from typing import Any

import torch
from torch import Tensor

from attnsmith import _step_ops
from attnsmith._convert import require_tensors
from attnsmith._route import is_recorded

Partial = tuple[Tensor, Tensor]


def merge(first: Partial, second: Partial, *, layout: str = "BNSD") -> Partial:
    """Merges two pairs of an output and its LSE, as `attention` returns them.

    The result has the type of the first output, so a running result can stay in float32. A sink counts in the LSE, so
    give it to only one of the parts.
    """
    (first_out, first_lse), (second_out, second_lse) = first, second
    require_tensors(first_out=first_out, first_lse=first_lse, second_out=second_out, second_lse=second_lse)
    if is_recorded(*first, *second):
        return _Merge.apply(*first, *second, layout)
    out, lse = first_out.new_empty(first_out.shape), first_lse.new_empty(first_lse.shape)
    _step_ops.merge(second_out, second_lse, first_out, first_lse, out, lse, layout, None, False)
    return out, lse


def merge_into(total: Partial, part: Partial, layout: str) -> None:
    _step_ops.merge(*part, None, None, *total, layout, None, False)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(first_out: Tensor, first_lse: Tensor, second_out: Tensor, second_lse: Tensor, layout: str) -> Partial:
        return merge((first_out, first_lse), (second_out, second_lse), layout=layout)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Partial) -> None:
        ctx.save_for_backward(*inputs[:4], *output)
        ctx.lse_has_heads_first = inputs[4].strip().upper() != "BNSD"

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        def swap(rows: Tensor) -> Tensor:
            return rows.mT if ctx.lse_has_heads_first else rows

        *parts, out, lse = ctx.saved_tensors
        grads = []
        for part_out, part_lse in (parts[:2], parts[2:]):
            # The output of a part with no keys may be anything.
            is_empty = part_lse == -math.inf
            share = (part_lse - lse).exp().masked_fill(is_empty, 0)
            pull = swap((grad_out.float() * (part_out.float() - out)).sum(-1)).masked_fill(is_empty, 0)
            grads += [(grad_out * swap(share)[..., None]).to(part_out.dtype), share * (pull + grad_lse)]
        return *grads, None
