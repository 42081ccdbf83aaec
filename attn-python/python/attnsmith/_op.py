"""The torch op behind every entry point, and the way round the dispatcher for ordinary eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from attnsmith import _native

Results = tuple[Tensor, Tensor | None, Tensor | None]

# The native module reads its arguments in this order.
SCHEMA = """(
    Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? key_padding, Tensor? q_offsets, Tensor? kv_offsets,
    Tensor? kv_lens, Tensor? sinks, Tensor? alibi_slopes, str[] param_names, Tensor[] param_tensors,
    Scalar[] param_scalars, str layout, bool causal, str align, SymInt? align_offset, float? softcap,
    SymInt? window_left, SymInt? window_right, bool true_hides, bool return_probs, bool return_lse,
    str implementation, float? scale, str? score_expression, str? mask_expression
) -> (Tensor, Tensor, Tensor)"""
TENSOR_ARGUMENTS, LAYOUT, RETURN_PROBS, RETURN_LSE = 12, 13, 21, 22

NO_GRADIENTS = (
    "attnsmith has no backward pass, so it can't give gradients; "
    "train with torch.nn.functional.scaled_dot_product_attention, or detach the inputs"
)

# torch is retiring its TorchScript tracer.
_is_jit_tracing = getattr(_C, "_is_tracing", lambda: False)


def run(args: tuple[Any, ...]) -> Results:
    """Runs the op. Its dispatch costs more than a whole decode call, so it is used only where something observes it."""
    if not is_compiling():
        if forward_ad._current_level >= 0:
            _refuse_tangents(args)
        if _is_jit_tracing():
            raise NotImplementedError("torch.jit.trace can't record attnsmith; use torch.compile or torch.export")
        is_observed = (
            _C._len_torch_dispatch_stack()
            or _C._is_torch_function_mode_enabled()
            or _C._are_functorch_transforms_active()
        )
        if not is_observed and _native.all_plain(args[:TENSOR_ARGUMENTS]):
            return _native.attend(args)
    out, lse, probs = torch.ops.attnsmith.attention.default(*args)
    return out, lse if args[RETURN_LSE] else None, probs if args[RETURN_PROBS] else None


def run_dense(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: str, causal: bool, align: str, scale: float | None
) -> Tensor:
    """What SDPA needs, without the time that `attention` takes over its many keywords."""
    args: tuple[Any, ...] = (
        q, k, v, mask, None, None, None, None, None, None, [], [], [],
        layout, causal, align, None, None, None, None, False, False, False, "auto", scale, None, None,
    )  # fmt: skip
    return run(args)[0]


def _refuse_tangents(args: Sequence[object]) -> None:
    """A custom op would drop them without a word."""
    for arg in args:
        if isinstance(arg, list):
            _refuse_tangents(arg)
        elif isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None:
            raise NotImplementedError(NO_GRADIENTS)


def _absent(q: Tensor) -> Tensor:
    """An op's result can't be None."""
    return q.new_empty(0, dtype=torch.float32)


@torch.library.custom_op("attnsmith::attention", mutates_args=(), schema=" ".join(SCHEMA.split()))
def _attention(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, probs = _native.attend(args)
    return out, _absent(out) if lse is None else lse, _absent(out) if probs is None else probs


@_attention.register_fake
def _attention_shapes(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = args[:3]
    # One meta tensor sends a call here, and a result on a real device would then be uninitialised memory.
    for tensor in (*args[: TENSOR_ARGUMENTS - 2], *args[TENSOR_ARGUMENTS - 1]):
        if tensor is not None and tensor.device != q.device:
            raise ValueError(f"a tensor is on {tensor.device} and `q` is on {q.device}; move them to one device")
    layout = args[LAYOUT].strip().upper()
    if layout not in ("BNSD", "BSND", "TND"):
        raise ValueError(f"unknown layout `{args[LAYOUT]}`; use one of BNSD, BSND, TND")
    rank = len(layout)
    if not q.dim() == k.dim() == v.dim() == rank:
        raise ValueError(f"`q`, `k` and `v` have {q.dim()}, {k.dim()} and {v.dim()} axes, but {layout} needs {rank}")
    heads, rows = layout.index("N"), layout.replace("T", "S").index("S")
    lse_shape = (*q.shape[: rank - 3], q.shape[heads], q.shape[rows])
    lse = q.new_empty(lse_shape, dtype=torch.float32) if args[RETURN_LSE] else _absent(q)
    probs = q.new_empty((*lse_shape, k.shape[rows]), dtype=torch.float32) if args[RETURN_PROBS] else _absent(q)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), lse, probs


# An op of its own, so that torch.compile can trace the backward pass, and only running it fails.
@torch.library.custom_op("attnsmith::missing_gradient", mutates_args=())
def _missing_gradient(grad_out: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError(NO_GRADIENTS)


@_missing_gradient.register_fake
def _missing_gradient_shape(grad_out: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return grad_out.new_empty(shape, dtype=dtype)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    def describe(arg: Any) -> Any:
        if isinstance(arg, list) and all(isinstance(item, Tensor) for item in arg):
            return [describe(item) for item in arg]
        return (arg.shape, arg.dtype) if isinstance(arg, Tensor) and arg.requires_grad else None

    ctx.described = [describe(arg) for arg in inputs]


def _backward(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Any, ...]:
    def gradient(described: Any) -> Any:
        if isinstance(described, list):
            return [gradient(item) for item in described]
        return None if described is None else _missing_gradient(grad_out, *described)

    return tuple(map(gradient, ctx.described))


_attention.register_autograd(_backward, setup_context=_note_inputs)
