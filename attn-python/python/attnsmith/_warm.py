"""Compiling ahead of time."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnsmith import _host
from attnsmith._attention import attention, explain


def warm(
    head_dims: Iterable[int | tuple[int, int]] = (64, 128),
    dtypes: Iterable[torch.dtype] = (torch.bfloat16,),
    variants: Iterable[Mapping[str, Any]] = ({}, {"causal": True}),
    *,
    device: torch.device | str | int | None = None,
    progress: bool = True,
) -> list[str]:
    """Compiles and loads the kernels for every combination, so that no later call has to wait for one.

    Args:
        head_dims: Each is one dim, or a pair of `qk_dim` and `v_dim`.
        dtypes: The types of Q, K and V.
        variants: Each holds keywords of `attention`. Only the presence of an option and the type of a tensor count.
        device: By default the current GPU, or the CPU without one. A CPU has nothing to compile.
        progress: Shows a progress bar.

    Returns:
        What `explain` says of each combination.
    """
    from tqdm import tqdm  # Only this needs it, and it is slow to import.

    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    combinations = list(itertools.product(head_dims, dtypes, variants))
    kernels = []
    # The bar already says why the caller waits.
    pending, _host.notice_pending = _host.notice_pending, False
    try:
        for dim, dtype, variant in tqdm(combinations, desc="attnsmith", unit="kernel", disable=not progress):
            qk_dim, v_dim = (dim, dim) if isinstance(dim, int) else dim
            _call_once(qk_dim, v_dim, dtype, variant, device)
            kernels.append(str(explain()))
    finally:
        _host.notice_pending = pending
    return kernels


def _call_once(qk_dim: int, v_dim: int, dtype: torch.dtype, variant: Mapping[str, Any], device: torch.device) -> None:
    """One query and one key are enough, since the choice of kernel doesn't depend on lengths."""

    def small(value: Any) -> Any:
        return value.new_zeros((1,) * value.dim(), device=device) if isinstance(value, Tensor) else value

    options = {name: small(value) for name, value in variant.items()}
    options["params"] = {name: small(value) for name, value in (variant.get("params") or {}).items()}
    is_ragged = variant.get("layout", "").upper() == "TND"
    if is_ragged:
        options["q_offsets"] = options["kv_offsets"] = torch.arange(2, dtype=torch.int32, device=device)
    outer = (1, 1) if is_ragged else (1, 1, 1)
    q, k, v = (torch.zeros(*outer, dim, dtype=dtype, device=device) for dim in (qk_dim, qk_dim, v_dim))
    attention(q, k, v, **options)
