"""The way round torch's dispatcher, which costs more than a whole decode call, for calls that nothing observes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from attnsmith import _native

DIRECT, AUTOGRAD, DISPATCHER = range(3)
Function = TypeVar("Function", bound=Callable[..., object])

# torch is retiring its TorchScript tracer.
_is_jit_tracing = getattr(_C, "_is_tracing", lambda: False)


def route(tensors: tuple[object, ...]) -> int:
    """What a call with these tensors, and lists of tensors, has to go through."""
    if is_compiling():
        return DISPATCHER
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    if _is_jit_tracing():
        raise NotImplementedError("torch.jit.trace can't record attnsmith; use torch.compile or torch.export")
    if _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or _C._are_functorch_transforms_active():
        return DISPATCHER
    return _native.route(tensors)


def is_recorded(*tensors: object) -> bool:
    """Whether autograd would follow a call with these."""
    return torch.is_grad_enabled() and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work, which may ask for more than a backward pass."""
    return not is_compiling() and (_C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def constant_result(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which takes seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def require_one_device(name: str, first: Tensor, others: Sequence[object]) -> None:
    """One meta tensor sends a call to its fake, whose result on a real device would be uninitialised memory."""
    for other in others:
        if isinstance(other, list):
            require_one_device(name, first, other)
        elif isinstance(other, Tensor) and other.device != first.device:
            raise ValueError(
                f"a tensor is on {other.device} and `{name}` is on {first.device}; move them to one device"
            )


def _refuse_tangents(args: Sequence[object]) -> None:
    """A custom op would drop them without a word."""
    for arg in args:
        if isinstance(arg, list):
            _refuse_tangents(arg)
        elif isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None:
            raise NotImplementedError("attnsmith can't give gradients in forward mode; use backward()")
