"""Arguments in the types that the native module takes. What isn't understood is left for it to refuse."""

import torch
from torch import Tensor


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"`{name}` must be a torch.Tensor, not {type(value).__name__}")


def as_int32(indices: Tensor) -> Tensor:
    if isinstance(indices, Tensor) and indices.dtype == torch.int64:
        # Saturating keeps a value that is out of range from wrapping into it.
        return indices.clamp(-(2**31), 2**31 - 1).int()
    return indices


def as_float32(values: Tensor) -> Tensor:
    return values.float() if isinstance(values, Tensor) and values.is_floating_point() else values


def as_scale(scale: Tensor | float | None, beside: Tensor) -> Tensor:
    """An FP8 cache's scale as [1] or [kv_heads]."""
    if scale is None or isinstance(scale, int | float):
        return beside.new_full((1,), 1.0 if scale is None else scale, dtype=torch.float32)
    scale = as_float32(scale)
    return scale[None] if isinstance(scale, Tensor) and scale.dim() == 0 else scale


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")
