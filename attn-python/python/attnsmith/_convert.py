"""Arguments in the types that the native module takes. What isn't understood is left for it to refuse."""

import torch
from torch import Tensor

LARGEST_SCALE = torch.finfo(torch.float32).max


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"`{name}` must be a torch.Tensor, not {type(value).__name__}")


def require_axes(name: str, tensor: object, *axes: str) -> torch.Size:
    """The shape of a tensor that must have these axes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}` must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dim() != len(axes):
        raise ValueError(f"`{name}` has shape {list(tensor.shape)}, but it must be [{', '.join(axes)}]")
    return tensor.shape


def as_int32(indices: Tensor) -> Tensor:
    if isinstance(indices, Tensor) and indices.dtype == torch.int64:
        # Saturating keeps a value that is out of range from wrapping into it.
        return indices.clamp(-(2**31), 2**31 - 1).int()
    return indices


def as_float32(values: Tensor) -> Tensor:
    return values.float() if isinstance(values, Tensor) and values.is_floating_point() else values


def as_scale(name: str, scale: Tensor | float | None, beside: Tensor) -> Tensor:
    """An FP8 cache's scale as [1] or [kv_heads]."""
    if scale is None or isinstance(scale, int | float):
        # A GPU call can't read a tensor's values, but it can a number's.
        if scale is not None and not abs(scale) <= LARGEST_SCALE:
            raise ValueError(f"`{name}` is {scale}, but a scale must be finite in float32")
        return beside.new_full((1,), 1.0 if scale is None else scale, dtype=torch.float32)
    scale = as_float32(scale)
    return scale[None] if isinstance(scale, Tensor) and scale.dim() == 0 else scale


def as_scales(
    k_scale: Tensor | float | None, v_scale: Tensor | float | None, k: Tensor, is_latent: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Both scales, or neither. A latent cache's values are channels of its keys, so by default they share one."""
    if k_scale is None and v_scale is None:
        return None, None
    require_tensors(k=k)
    k_scale = as_scale("k_scale", k_scale, k)
    return k_scale, k_scale if is_latent and v_scale is None else as_scale("v_scale", v_scale, k)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")
