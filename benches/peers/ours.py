"""attnsmith as a plugin for peers.py.

ATTN_BENCH_OPTIONS is a JSON object of further keywords, such as `{"qk_quant": "per_warp"}`, and
ATTN_BENCH_IMPLEMENTATION forces an implementation, such as `portable`.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import attnsmith


def prepare(case: Any, data: Any) -> Callable[[], Tensor]:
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
    if case.page:
        k, v = data.k_pages, data.v_pages
        lens = torch.full((case.batch,), case.kv_len, dtype=torch.int32, device=q.device)
        options |= {"page_table": data.table, "kv_lens": lens}
    if case.group == "mla":
        v = None
        options |= {"v_dim": case.v_dim, "scale": data.scale}
    if case.group == "quantised":
        options |= {"qk_quant": "per_thread", "pv_dtype": "e4m3"}
    options |= json.loads(os.environ.get("ATTN_BENCH_OPTIONS", "{}"))
    if case.group == "backward":
        out = attnsmith.attention(q, k, v, **options)
        return lambda: torch.autograd.grad(out, (q, k, v), data.grad, retain_graph=True)[0]
    return lambda: attnsmith.attention(q, k, v, **options)
