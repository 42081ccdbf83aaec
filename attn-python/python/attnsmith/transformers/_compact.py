"""A query-by-key mask that takes linear memory until something other than attnsmith reads it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from typing_extensions import Self

PARTS = ("padding", "kv_lens", "documents")


class Pattern(NamedTuple):
    """The part of a mask that follows from positions alone. The last query is at the last key in use."""

    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A bool mask as eager attention takes it."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)


class CompactMask(Tensor):
    """To a model, an ordinary [batch, 1, q_len, kv_len] mask: bool, or else additive.

    Models pass masks round as tensors, and some slice or edit them. Any such operation builds the dense mask, which
    from then on is the truth.
    """

    pattern: Pattern
    # [batch, kv_len] bool.
    padding: Tensor | None
    # [batch] int32.
    kv_lens: Tensor | None
    # [batch, len] int32: a query sees only the keys with its own number.
    documents: Tensor | None
    built: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pattern: Pattern, **parts: Tensor | None
    ) -> Self:
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.pattern = pattern
        for name in (*PARTS, "built"):
            setattr(mask, name, parts.get(name))
        return mask

    def __init__(self, *args: Any, **parts: Any) -> None:
        pass

    def dense(self) -> Tensor:
        if self.built is not None:
            return self.built
        visible = self._visible()
        dense = visible if self.dtype == torch.bool else additive(visible, self.dtype)
        # What a compiler traces must not outlive the trace.
        if type(dense) is Tensor and not torch.compiler.is_compiling():
            self.built = dense
        return dense

    def _visible(self) -> Tensor:
        batch, _, q_len, kv_len = self.shape
        in_use = kv_len if self.kv_lens is None else self.kv_lens[:, None, None]
        q_pos = torch.arange(q_len, device=self.device)[:, None] + (in_use - q_len)
        kv_pos = torch.arange(kv_len, device=self.device)
        visible = (kv_pos < in_use).expand(batch, q_len, kv_len)
        if self.pattern.causal:
            visible = visible & (kv_pos <= q_pos)
        if self.pattern.window_left is not None:
            visible = visible & (kv_pos >= q_pos - self.pattern.window_left)
        if self.pattern.window_right is not None:
            visible = visible & (kv_pos <= q_pos + self.pattern.window_right)
        if self.padding is not None:
            visible = visible & self.padding[:, None]
        if self.documents is not None:
            visible = visible & (self.documents[:, :, None] == self.documents[:, None])
        return visible[:, None].contiguous()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    # With a static cache, `generate` makes the mask outside a compiled model. These let the compiler take it in.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in (*PARTS, "built") if getattr(self, name) is not None]
        return names, (self.dtype, tuple(self.pattern))

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], fixed: Any, shape: Any, strides: Any) -> "CompactMask":
        dtype, pattern = fixed
        return CompactMask(shape, dtype, next(iter(parts.values())).device, Pattern(*pattern), **parts)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({list(self.shape)}, {self.dtype}, {self.pattern})"
