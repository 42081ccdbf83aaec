#!/usr/bin/env python3
"""The lengths from which 8-bit attention pays: the exact call's time over the 8-bit one's, rounding included."""

import itertools
import sys
import timeit
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from timing import Call, Figures, main, microseconds

import attnsmith


def fastest(calls: Mapping[str, Call]) -> dict[str, float]:
    rounds = [{name: timeit.timeit(call, number=1) for name, call in calls.items()} for _ in range(3)]
    return {name: min(times[name] for times in rounds) for name in calls}


def speedups(
    device: str,
    heads: int,
    pv_dtype: str,
    lengths: Sequence[tuple[int, int]],
    time: Callable[[Mapping[str, Call]], dict[str, float]],
) -> Figures:
    """One sequence in bf16, without a mask."""
    figures: Figures = {}
    for dim, (q_len, kv_len) in itertools.product((64, 128), lengths):
        q, k, v = (torch.randn(1, heads, rows, dim, device=device).bfloat16() for rows in (q_len, kv_len, kv_len))
        exact = partial(attnsmith.attention, q, k, v)
        times = time({"exact": exact, "int8": partial(exact, qk_quant="per_thread", pv_dtype=pv_dtype)})
        figures[f"d{dim}-q{q_len}-k{kv_len}"] = round(times["exact"] / times["int8"], 2)
    return figures


GPU_LENGTHS = [(1024, 8192), (8192, 1024), *((length, length) for length in (1024, 2048, 4096, 8192, 16384))]
CPU_LENGTHS = [(256, 2048), (2048, 128), *((length, length) for length in (256, 512, 1024, 2048))]
BENCHMARKS = {
    "gpu": partial(speedups, "cuda", 16, "e4m3", GPU_LENGTHS, microseconds),
    "cpu": partial(speedups, "cpu", 8, "f16", CPU_LENGTHS, fastest),
}

if __name__ == "__main__":
    sys.exit(main(__doc__, BENCHMARKS))
