#!/usr/bin/env python3
"""The CPU's 8-bit attention, caches and sparse lists, each beside the plain call that it replaces."""

import sys
import timeit
from collections.abc import Mapping
from functools import partial

import torch
from timing import Call, Figures, main
from torch import Tensor

from attnsmith import attention

ROUNDS = 5
PAGE = 16


def noise(*shape: int) -> Tensor:
    return torch.randn(*shape).bfloat16()


def compare(calls: Mapping[str, Call]) -> Figures:
    """The fastest of some runs in turn, and each time divided by the first."""
    rounds = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(ROUNDS)]
    seconds = dict(zip(calls, map(min, zip(*rounds, strict=True)), strict=True))
    first, *others = calls
    ratios = {f"{name}/{first}": round(seconds[name] / seconds[first], 3) for name in others}
    return {"ms": {name: round(1e3 * time, 2) for name, time in seconds.items()}, **ratios}


def int8() -> Figures:
    """4096 tokens and a head for each thread, with the quantisation included."""
    figures: Figures = {"threads": torch.get_num_threads()}
    for dim, causal in [(64, False), (64, True), (128, False), (128, True)]:
        exact = partial(attention, *noise(3, 1, torch.get_num_threads(), 4096, dim), causal=causal)
        quantised = partial(exact, qk_quant="per_thread", pv_dtype="f16")
        torch.testing.assert_close(quantised(), exact(), atol=0.08, rtol=0.05)
        figures[f"d{dim}-causal" if causal else f"d{dim}"] = compare({"bf16": exact, "int8": quantised})
    return figures


def caches() -> Figures:
    """Decoding two sequences of 8192 keys, with 32 heads on 8, from pages in a random order."""
    q, (k, v) = noise(2, 32, 1, 128), noise(2, 2, 8, 8192, 128)
    pages = [tensor.view(-1, PAGE, 8, 128) for tensor in (k, v)]
    table, lens = torch.randperm(len(pages[0]), dtype=torch.int32).view(2, -1), torch.full((2,), 8192).int()
    paged = partial(attention, q, page_table=table, kv_lens=lens)
    calls: dict[str, Call] = {"dense": partial(attention, q, k, v), "paged": partial(paged, *pages)}
    calls["invariant"] = partial(paged, *pages, invariant=True)
    for name, dtype in [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]:
        calls[name] = partial(paged, *(tensor.to(dtype) for tensor in pages), k_scale=1.0, v_scale=1.0)
    return compare(calls)


def sparse() -> Figures:
    """Latent attention for 16 queries with 128 heads, which each list 1024 keys of a shorter or a longer context."""
    q = noise(1, 128, 16, 576)
    calls: dict[str, Call] = {}
    for keys in (2048, 32768):
        lists = torch.rand(1, 16, keys).topk(1024).indices.int()
        calls[f"k{keys}"] = partial(attention, q, noise(1, 1, keys, 576), v_dim=512, indices=lists)
    return compare(calls)


if __name__ == "__main__":
    sys.exit(main(__doc__, {"cpu-int8": int8, "cpu-caches": caches, "cpu-sparse": sparse}))
