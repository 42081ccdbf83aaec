#!/usr/bin/env python3
"""Masks that a user writes as expressions, against the built-in causal mask and against no mask, on a GPU."""

import statistics
import sys
from collections.abc import Callable

import torch

import attnsmith

TOKENS, HEADS, DIM, DOCUMENTS = 16384, 16, 128, 8
ROUNDS = 40
# What is compared with what, and the most that the ratio of their times may be.
LIMITS = {("own causal", "causal"): 1.03, ("documents", "unmasked"): 0.2}


def microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Medians, with L2 cleared before each call. The order alternates, since the clock depends on what ran before."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events: dict[str, list[list[torch.Event]]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for turn in range(ROUNDS):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            calls[name]()
            end.record()
            events[name].append([start, end])
    torch.cuda.synchronize()
    return {name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) for name, pairs in events.items()}


def main() -> int:
    q, k, v = torch.randn(3, 1, TOKENS, HEADS, DIM, dtype=torch.bfloat16, device="cuda")
    document = (torch.arange(TOKENS, device="cuda") * DOCUMENTS // TOKENS).int()
    same_document = "document[q_pos] == document[kv_pos]"
    calls: dict[str, Callable[[], object]] = {
        "unmasked": lambda: attnsmith.attention(q, k, v, layout="BSND"),
        "causal": lambda: attnsmith.attention(q, k, v, layout="BSND", causal=True),
        "own causal": lambda: attnsmith.attention(q, k, v, layout="BSND", mask="q_pos >= kv_pos"),
        "documents": lambda: attnsmith.attention(
            q, k, v, layout="BSND", mask=same_document, params={"document": document}
        ),
    }
    print(torch.cuda.get_device_name())
    within = True
    for (name, base), limit in LIMITS.items():
        times = microseconds({name: calls[name], base: calls[base]})
        ratio = times[name] / times[base]
        within &= ratio <= limit
        print(f"{name}: {times[name]:.0f} µs, {ratio:.3f} of {base} (at most {limit})")
    return int(not within)


if __name__ == "__main__":
    sys.exit(main())
