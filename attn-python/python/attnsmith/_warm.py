"""Compiling ahead of time."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnsmith import _host
from attnsmith._attention import attention, explain

# A GPU has one kernel for a few queries, and another for many.
Q_LENS = (1, 64)


def warm(
    head_dims: Iterable[int | tuple[int, int]] = (64, 128),
    dtypes: Iterable[torch.dtype] = (torch.bfloat16,),
    variants: Iterable[Mapping[str, Any]] = ({}, {"causal": True}),
    *,
    kv_dtype: torch.dtype | None = None,
    backward: bool = False,
    device: torch.device | str | int | None = None,
    progress: bool = True,
) -> list[str]:
    """Compiles and loads the kernels for every combination, so that no later call has to wait for one.

    Args:
        head_dims: Each is one dim, or a pair of `qk_dim` and `v_dim`.
        dtypes: The types of Q, K and V.
        variants: Each holds keywords of `attention`. Only the presence of an option and the type of a tensor count.
        kv_dtype: The type of K and V, for a cache in FP8.
        backward: Also compiles the backward pass.
        device: By default the current GPU, or the CPU without one. A CPU has nothing to compile.
        progress: Shows a progress bar.

    Returns:
        What `explain` says of each combination, with many queries.
    """
    for name, values in [("head_dims", head_dims), ("dtypes", dtypes), ("variants", variants)]:
        if isinstance(values, Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"`{name}` is {values!r}, but it must be a list; put it in brackets")
    from tqdm import tqdm  # Only this needs it, and it is slow to import.

    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    combinations = list(itertools.product(head_dims, dtypes, variants))
    kernels = []
    # The bar already says why the caller waits.
    pending, _host.notice_pending = _host.notice_pending, False
    try:
        for dim, dtype, variant in tqdm(combinations, desc="attnsmith", unit="kernel", disable=not progress):
            dims, types = (dim, dim) if isinstance(dim, int) else dim, (dtype, kv_dtype or dtype)
            for q_len in Q_LENS:
                _call_once(q_len, dims, types, variant, device, backward)
            kernels.append(str(explain()))
    finally:
        _host.notice_pending = pending
    return kernels


@torch.inference_mode(False)
def _call_once(
    q_len: int,
    dims: tuple[int, int],
    dtypes: tuple[torch.dtype, torch.dtype],
    variant: Mapping[str, Any],
    device: torch.device,
    backward: bool,
) -> None:
    """With one sequence, one head and one key."""
    is_ragged, is_paged = variant.get("layout", "").upper() == "TND", variant.get("page_table") is not None

    def zeros(rows: int, dim: int, dtype: torch.dtype, is_cache: bool) -> Tensor:
        tensor = torch.zeros(rows, 1, dim, dtype=dtype, device=device)
        if is_ragged and not (is_cache and is_paged):
            return tensor
        return tensor[None] if variant.get("layout", "").upper() == "BSND" else tensor[None].transpose(1, 2)

    def small(value: Any, *first_axes: int) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.new_zeros((*first_axes, *[1] * (value.dim() - len(first_axes))), device=device)

    unbroadcast = {"tree_mask": [1, q_len, q_len], "indices": [q_len] if is_ragged else [1, q_len]}
    options = {name: small(value, *unbroadcast.get(name, [])) for name, value in variant.items()}
    options["params"] = {name: small(value) for name, value in (variant.get("params") or {}).items()}
    if is_ragged:
        options["q_offsets"] = torch.tensor([0, q_len], dtype=torch.int32, device=device)
        options["kv_offsets"] = None if is_paged else torch.arange(2, dtype=torch.int32, device=device)
    if is_paged or variant.get("kv_lens") is not None:
        options["kv_lens"] = torch.ones(1, dtype=torch.int32, device=device)
    q, (k, v) = zeros(q_len, dims[0], dtypes[0], False), (zeros(1, dim, dtypes[1], True) for dim in dims)
    kv = [k, v] if variant.get("v_dim") is None else [k]
    if variant.get("k_rotary") is not None:
        kv, options["k_rotary"] = [v], zeros(1, dims[0] - dims[1], dtypes[1], True)
    if options.get("dropout"):
        # Drawing a seed would change the caller's random numbers.
        options["rng"] = torch.zeros(2, dtype=torch.int64, device=device)
    with torch.set_grad_enabled(backward):
        result = attention(q.requires_grad_(backward), *kv, **options)
        if backward:
            (result if isinstance(result, Tensor) else result[0]).sum().backward(inputs=[q])
