#!/usr/bin/env python3
"""Serving on a GPU: the invariant mode's cost, a mixed batch against its parts, paged and sparse MLA prefill."""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from timing import Call, Figures, draw, main, microseconds
from torch import Tensor

import attnsmith

Q_HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
MLA_HEADS, LATENT, ROTARY, MLA_PAGE = 128, 512, 64, 64


def integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def shuffled_pages(batch: int, kv_len: int, page: int) -> Tensor:
    return torch.randperm(batch * kv_len // page, device="cuda").view(batch, -1).int()


def invariant() -> Figures:
    """The suite's decode-b64-k4096."""
    table = shuffled_pages(64, 4096, PAGE)
    q, (k, v) = draw(64, 1, Q_HEADS, DIM), draw(2, table.numel(), PAGE, KV_HEADS, DIM)
    call = partial(attnsmith.attention, q, k, v, layout="BSND", page_table=table, kv_lens=integers([4096] * 64))
    times = microseconds({"default": call, "invariant": partial(call, invariant=True)})
    return {"us": times, "cost": round(times["invariant"] / times["default"] - 1, 3)}


def mixed(chunks: Sequence[int], rows: int, kv_len: int) -> Figures:
    """Prefill chunks and decode rows, all of which end at `kv_len` keys."""
    table = shuffled_pages(len(chunks) + rows, kv_len, PAGE)
    k, v = draw(2, table.numel(), PAGE, KV_HEADS, DIM)

    def ragged(q_lens: Sequence[int]) -> Call:
        q, offsets = draw(sum(q_lens), Q_HEADS, DIM), integers([0, *itertools.accumulate(q_lens)])
        pages, lens = table[: len(q_lens)], integers([kv_len] * len(q_lens))
        return partial(
            attnsmith.attention, q, k, v, layout="TND", causal=True, q_offsets=offsets, page_table=pages, kv_lens=lens
        )

    prefill, q, lens = ragged(chunks), draw(rows, 1, Q_HEADS, DIM), integers([kv_len] * rows)
    decode = partial(attnsmith.attention, q, k, v, layout="BSND", page_table=table[len(chunks) :], kv_lens=lens)
    together = ragged([*chunks, *[1] * rows])
    times = microseconds({"mixed": together, "in_turn": lambda: (prefill(), decode()), "decode": decode})
    return {"us": times, "mixed/in_turn": round(times["mixed"] / times["in_turn"], 3)}


def paged_prefill(batch: int = 2, q_len: int = 2048, kv_len: int = 8192) -> Figures:
    """Causal chunks at the end of their caches."""
    table, q = shuffled_pages(batch, kv_len, PAGE), draw(batch, q_len, Q_HEADS, DIM)
    cache = draw(2, table.numel(), PAGE, KV_HEADS, DIM)
    attend = partial(attnsmith.attention, q, layout="BSND", causal=True)
    paged = partial(attend, page_table=table, kv_lens=integers([kv_len] * batch))
    times = microseconds(
        {
            "contiguous": partial(attend, *cache.view(2, batch, kv_len, KV_HEADS, DIM)),
            "paged": partial(paged, *cache),
            "paged-fp8": partial(paged, *cache.to(torch.float8_e4m3fn)),
        }
    )
    flops = 4 * batch * Q_HEADS * DIM * sum(range(kv_len - q_len + 1, kv_len + 1))
    return {"us": times, "tflops": {name: round(flops / us / 1e6, 1) for name, us in times.items()}}


def sparse_mla(q_len: int = 4096, top_k: int = 2048) -> Figures:
    """Each query reads `top_k` distinct keys, drawn from the whole context, in a random order."""
    q, calls = draw(1, q_len, MLA_HEADS, LATENT + ROTARY), {}
    for kv_len in (8192, 131072):
        table = shuffled_pages(1, kv_len, MLA_PAGE)
        cache = draw(table.numel(), MLA_PAGE, 1, LATENT + ROTARY)
        indices = torch.rand(1, q_len, kv_len, device="cuda").topk(top_k).indices.int()
        paging = {"page_table": table, "kv_lens": integers([kv_len])}
        calls[f"k{kv_len}"] = partial(
            attnsmith.attention, q, cache, layout="BSND", v_dim=LATENT, scale=192**-0.5, indices=indices, **paging
        )
    times, flops = microseconds(calls), 2 * q_len * MLA_HEADS * top_k * (2 * LATENT + ROTARY)
    tflops = {name: round(flops / us / 1e6, 1) for name, us in times.items()}
    return {"us": times, "tflops": tflops, "growth": round(times["k131072"] / times["k8192"] - 1, 3)}


BENCHMARKS: dict[str, Callable[[], Figures]] = {
    "invariant": invariant,
    "mixed-2x1024+62": partial(mixed, [1024, 1024], 62, 4096),
    "mixed-512+16": partial(mixed, [512], 16, 8192),
    "paged-prefill": paged_prefill,
    "sparse-mla": sparse_mla,
}

if __name__ == "__main__":
    sys.exit(main(__doc__, BENCHMARKS))
