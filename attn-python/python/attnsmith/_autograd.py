"""Attention's gradients, for the op and for eager calls that go round it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnsmith import _native
from attnsmith._route import DIRECT, route
from attnsmith._schema import ARGUMENTS, AT, NAMES, SAVED, TENSORS, replaced

DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks")
LIST = AT["param_tensors"]


def save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    # Other calls write the status word meanwhile, which autograd would take for a fault.
    inputs = replaced(inputs, status=None)
    ctx.save_for_backward(*output[:2], *inputs[:LIST], *inputs[LIST])
    ctx.options = inputs[TENSORS:]
    ctx.set_materialize_grads(False)


def gradients(ctx: Any, grads: Sequence[Tensor | None], has_lists: bool) -> tuple[Any, ...]:
    """One for each argument. With `has_lists`, an empty list or a list of tensors gets a list."""
    out, lse, *tensors = ctx.saved_tensors
    args = (*tensors[:LIST], tensors[LIST:], *ctx.options)
    needed = dict(zip(NAMES, ctx.needs_input_grad, strict=False))
    grad_out = torch.zeros_like(out) if grads[0] is None else grads[0]
    # A refusal depends on an incoming gradient, or a compiler would move it into the forward pass.
    incoming = next((grad for grad in reversed(grads) if grad is not None), grad_out)
    found: dict[str, Any] = {}
    if any(needed[name] for name in DIFFERENTIABLE):
        present = [name for name in DIFFERENTIABLE if args[AT[name]] is not None and (name != "mask" or needed[name])]
        results = run_backward((*args, out, lse, grad_out, grads[1], needed["mask"]))
        found = {name: grad.to(args[AT[name]].dtype) for name, grad in zip(present, results, strict=True)}
    if any(grad is not None for grad in grads[2:]):
        found = {name: _missing(incoming, grad, "the weights or the keys' mass") for name, grad in found.items()}
    for name in NAMES[:LIST]:
        if needed[name] and name not in found:
            found[name] = _missing(incoming, args[AT[name]], f"`{name}`")
    if has_lists:
        found |= {name: [] for name in ("param_names", "param_scalars") if not args[AT[name]]}
        found["param_tensors"] = [
            _missing(incoming, tensor, f"the parameter `{name}`") if is_needed else None
            for tensor, name, is_needed in zip(
                args[LIST], args[AT["param_names"]], needed["param_tensors"], strict=False
            )
        ]
    return tuple(found.get(name) if need is not False else None for name, need in needed.items())


class Attention(torch.autograd.Function):
    """The op's autograd, at a fraction of its host time."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        results = _native.attend(args)
        save(ctx, args, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return gradients(ctx, grads, has_lists=False)


def run_backward(args: tuple[Any, ...]) -> list[Tensor]:
    """The gradients of Q, K and V, then in float32 that of the mask if it is asked for, and that of any sinks."""
    if route(args) == DIRECT:
        return _compute(args)
    return torch.ops.attnsmith.attention_backward.default(*args)


def _compute(args: tuple[Any, ...]) -> list[Tensor]:
    if torch.are_deterministic_algorithms_enabled():
        args = replaced(args, deterministic=True)
    return _native.attend_backward(args)


@torch.library.custom_op(
    "attnsmith::attention_backward", mutates_args=(), schema=f"({' '.join(ARGUMENTS.split())}, {SAVED}) -> Tensor[]"
)
def _attention_backward(*args: Any) -> list[Tensor]:
    return _compute(args)


@_attention_backward.register_fake
def _gradient_shapes(*args: Any) -> list[Tensor]:
    q, k, v, mask, sinks = (args[AT[name]] for name in DIFFERENTIABLE)
    floats = [mask if args[AT["mask_gradient"]] else None, sinks]
    results = [q.new_empty(tensor.shape) for tensor in (q, k, v) if tensor is not None]
    return results + [q.new_empty(tensor.shape, dtype=torch.float32) for tensor in floats if tensor is not None]


def _refuse_second_order(ctx: Any, grads: object) -> None:
    raise NotImplementedError("attnsmith has no gradients of gradients; use torch's attention with its MATH back end")


_attention_backward.register_autograd(_refuse_second_order)


class Refused(torch.autograd.Function):
    """Ties a result to the inputs that it was computed from outside autograd, so that `backward` raises."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, message: str, *inputs: Tensor) -> Tensor:
        ctx.message, ctx.kinds = message, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(_missing_gradient(grad, shape, dtype, ctx.message) for shape, dtype in ctx.kinds)


def _missing(beside: Tensor, like: Tensor, what: str) -> Tensor:
    message = f"attnsmith has no backward pass for {what}; detach it. A learnt bias can be passed as an additive `mask`"
    return _missing_gradient(beside, like.shape, like.dtype, message)


# An op of its own, so that torch.compile can trace the backward pass, and only running it fails.
@torch.library.custom_op("attnsmith::missing_gradient", mutates_args=())
def _missing_gradient(beside: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    raise NotImplementedError(message)


@_missing_gradient.register_fake
def _missing_gradient_shape(beside: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    return beside.new_empty(shape, dtype=dtype)
