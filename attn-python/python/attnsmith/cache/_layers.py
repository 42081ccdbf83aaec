"""The memory of a cache: for each layer, tensors of [pages, page_size, kv_heads, dim]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnsmith import steps
from attnsmith._attention import attention

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
Scale = Tensor | Sequence[float] | float


@dataclass(frozen=True)
class CacheShape:
    """What a cache holds for each token.

    `dtype` is the queries' type, or FP8. `v_dim` is `qk_dim` by default. In a `latent` cache the values are the first
    `v_dim` channels of the keys, and are stored once.
    """

    layers: int
    kv_heads: int
    qk_dim: int
    dtype: torch.dtype
    v_dim: int | None = None
    latent: bool = False

    def __post_init__(self) -> None:
        require_counts(1, layers=self.layers, kv_heads=self.kv_heads, qk_dim=self.qk_dim)
        if self.v_dim is not None:
            require_counts(1, v_dim=self.v_dim)
        if self.dtype not in (*FLOATS, *FP8):
            raise TypeError(f"`dtype` is {self.dtype}, but a cache holds float32, float16, bfloat16 or FP8")
        if self.latent and (self.v_dim or self.qk_dim) >= self.qk_dim:
            raise ValueError(f"`v_dim` is {self.v_dim}, but in a latent cache it must be under {self.qk_dim}")


def require_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int):
            raise TypeError(f"`{name}` must be an int, not {type(count).__name__}")
        if count < least:
            raise ValueError(f"`{name}` is {count}, but it must be at least {least}")


class Layers:
    def __init__(self, shape: CacheShape, pages: int, page_size: int, device: torch.device | str | None) -> None:
        self.shape = shape
        dims = [shape.qk_dim] if shape.latent else [shape.qk_dim, shape.v_dim or shape.qk_dim]
        # K and V, or the one tensor of a latent cache.
        self.tensors = [
            [torch.zeros(pages, page_size, shape.kv_heads, dim, dtype=shape.dtype, device=device) for dim in dims]
            for _ in range(shape.layers)
        ]
        self.device = self.tensors[0][0].device
        ones = torch.ones(shape.layers, 2, shape.kv_heads, dtype=torch.float32, device=device)
        self.scales: list[Any] = [both.unbind() if shape.dtype in FP8 else (None, None) for both in ones]

    def pair(self, layer: int) -> tuple[Tensor, Tensor | None]:
        if not 0 <= layer < self.shape.layers:
            raise ValueError(f"`layer` is {layer}, but the cache has {self.shape.layers} layers, numbered from 0")
        tensors = self.tensors[layer]
        return tensors[0], None if self.shape.latent else tensors[1]

    def integers(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def set_scales(self, layer: int, k: Scale, v: Scale, is_empty: bool) -> None:
        self.pair(layer)
        if self.shape.dtype not in FP8:
            raise ValueError(f"scales are for a cache in FP8, but this one is {self.shape.dtype}")
        if not is_empty:
            raise ValueError("new scales would change the keys that the cache holds; free them first")
        given = [torch.as_tensor(scale, dtype=torch.float32).detach().flatten() for scale in (k, v)]
        for name, scale in zip("kv", given, strict=True):
            if len(scale) not in (1, self.shape.kv_heads) or not (scale.isfinite() & (scale > 0)).all():
                raise ValueError(
                    f"`{name}` is {scale.tolist()}, but it must be 1 or {self.shape.kv_heads} positive numbers"
                )
        for kept, scale in zip(self.scales[layer], given, strict=True):
            kept.copy_(scale)

    def destination(self, layer: int, slots: Tensor) -> steps.Destination:
        return steps.Destination(*self.pair(layer), slots, *self.scales[layer])

    def attention(self, layer: int, q: Tensor, **options: Any) -> Any:
        (k, v), (k_scale, v_scale) = self.pair(layer), self.scales[layer]
        v_dim = self.shape.v_dim if v is None else None
        return attention(q, k, v, v_dim=v_dim, k_scale=k_scale, v_scale=v_scale, **options)

    def restore(self, layer: int, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        (k, v), (k_scale, v_scale) = self.pair(layer), self.scales[layer]
        if v is not None:
            return steps.restore(k, dtype, slots, k_scale), steps.restore(v, dtype, slots, v_scale)
        values = steps.restore(k[..., : self.shape.v_dim], dtype, slots, v_scale)
        return steps.restore(k, dtype, slots, k_scale), values

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            for tensors in self.tensors:
                for tensor in tensors:
                    tensor[target] = tensor[source]

    def resize_pages(self, page_size: int) -> None:
        """One tensor at a time, so that little more memory is needed."""
        for tensors in self.tensors:
            for which, old in enumerate(tensors):
                if old.size(1) != page_size:
                    new, rows = old.new_zeros(len(old), page_size, *old.shape[2:]), min(page_size, old.size(1))
                    new[:, :rows] = old[:, :rows]
                    tensors[which] = new

    def select(self, mass: Sequence[Tensor], lens: list[int], keep: int, recent: int, **pooling: Any) -> list[Tensor]:
        """Each layer's keys to keep. It changes nothing."""
        if len(mass) != self.shape.layers:
            raise ValueError(f"`mass` has {len(mass)} tensors, but the cache has {self.shape.layers} layers")
        needed = [len(lens), self.shape.kv_heads]
        for layer, its in enumerate(mass):
            if its.dim() != 3 or list(its.shape[:2]) != needed or its.size(2) < max(lens):
                raise ValueError(
                    f"mass[{layer}] has shape {list(its.shape)}, but it must be {needed} and at least {max(lens)} keys"
                )
        kv_lens = self.integers(lens)
        return [steps.select_keys(its, keep, recent, kv_lens, **pooling)[0] for its in mass]

    def compact(self, kept: list[Tensor], page_table: Tensor | None) -> None:
        for layer, its in enumerate(kept):
            steps.compact(*self.pair(layer), its, page_table)
