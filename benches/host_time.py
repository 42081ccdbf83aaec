#!/usr/bin/env python3
"""The host's time to enqueue one decode-sized call from Python, beside torch's own attention."""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import attnsmith

# Few enough calls a round that the GPU's queue never fills, which would make the host wait for it.
CALLS, ROUNDS = 100, 31
Q_HEADS, KV_HEADS, DIM = 32, 8, 128


def microseconds(call: Callable[[], object], device: str) -> float:
    """The median of the rounds' means."""
    rounds = []
    for _ in range(ROUNDS):
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(rounds)


def calls(device: str, kv_len: int) -> dict[str, Callable[[], object]]:
    q = torch.randn(1, Q_HEADS, 1, DIM, dtype=torch.bfloat16, device=device)
    cache = torch.randn(2, 1, KV_HEADS, kv_len + CALLS, DIM, dtype=torch.bfloat16, device=device)
    k, v = cache[..., :kv_len, :]
    bsnd = [t.transpose(1, 2) for t in (q, k, v)]
    growing = itertools.cycle([cache[..., : kv_len + step, :].unbind() for step in range(CALLS)])
    return {
        "attention": lambda: attnsmith.attention(q, k, v),
        "attention, a new length each call": lambda: attnsmith.attention(q, *next(growing)),
        "scaled_dot_product_attention": lambda: attnsmith.scaled_dot_product_attention(q, k, v, enable_gqa=True),
        "flash_attn_func": lambda: attnsmith.flash_attn_func(bsnd[0], bsnd[1], bsnd[2], causal=True),
        "torch": lambda: torch_sdpa(q, k, v, enable_gqa=True),
    }


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU's time includes the work")
    cli.add_argument("--kv-len", type=int, default=1024)
    cli.add_argument("--at-most", type=float, help="fail if one of attnsmith's calls takes more microseconds")
    args = cli.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        cli.error("torch finds no GPU")
    print(torch.cuda.get_device_name() if args.device == "cuda" else "cpu", f"| torch {torch.__version__}")
    times = {name: microseconds(call, args.device) for name, call in calls(args.device, args.kv_len).items()}
    for name, value in times.items():
        print(f"{value:8.1f} µs  {name}")
    del times["torch"]
    return int(args.at_most is not None and max(times.values()) > args.at_most)


if __name__ == "__main__":
    sys.exit(main())
