"""attnsmith as a plugin for peers.py. ATTN_BENCH_IMPLEMENTATION forces an implementation, such as `portable`."""

import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

import attnsmith

GROUPS = ("prefill", "varlen", "masked", "wide")


def prepare(case: Any, data: Any) -> Callable[[], Tensor] | None:
    if case.group not in GROUPS:
        return None
    q, k, v = data.q, data.k, data.v
    options = {
        "layout": "BSND",
        "causal": case.causal,
        "implementation": os.environ.get("ATTN_BENCH_IMPLEMENTATION", "auto"),
    }
    if case.lens:
        q, k, v = q[0], k[0], v[0]
        options |= {"layout": "TND", "q_offsets": data.cu, "kv_offsets": data.cu}
    if case.window:
        options["window_left"] = case.window - 1
    if case.mask == "padding":
        options["key_padding"] = data.mask[:, 0, 0]
    if case.mask == "additive":
        options["mask"] = data.mask
    return lambda: attnsmith.attention(q, k, v, **options)
