#!/usr/bin/env python3
"""Training: the deterministic mode's cost and dropout against cuDNN on a GPU, and the CPU's backward against torch."""

import itertools
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch
from timing import Call, Figures, draw, main, microseconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import attnsmith

# name: batch, heads, len, dim, causal
GPU_CASES = {
    "d64-s4096": (4, 32, 4096, 64, False),
    "d64-s4096-causal": (4, 32, 4096, 64, True),
    "d128-s4096": (4, 16, 4096, 128, False),
    "d128-s4096-causal": (4, 16, 4096, 128, True),
}
# name: batch, heads, kv_heads, len, dim, causal
CPU_CASES = {
    "smollm2-s1024": (1, 9, 3, 1024, 64, True),
    "llama-s2048": (1, 8, 2, 2048, 128, True),
    "bert-s512": (2, 12, 12, 512, 64, False),
}


def backward(out: Tensor, inputs: list[Tensor], grad: Tensor) -> Call:
    return partial(torch.autograd.grad, out, inputs, grad, retain_graph=True)


def on_gpu(times: Callable[[list[Tensor], Tensor, bool], dict[str, float]]) -> Figures:
    """Each case's two times, and the first divided by the second. Memory is BSND, as in the suite."""
    figures: Figures = {}
    for name, (batch, heads, length, dim, causal) in GPU_CASES.items():
        grad, *qkv = (draw(batch, length, heads, dim).transpose(1, 2) for _ in range(4))
        us = times([tensor.requires_grad_() for tensor in qkv], grad, causal)
        first, second = us.values()
        figures[name] = {"us": us, "/".join(us): round(first / second, 3)}
    return figures


def deterministic(qkv: list[Tensor], grad: Tensor, causal: bool) -> dict[str, float]:
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    calls = {
        name: backward(attnsmith.flash_attn_func(q, k, v, causal=causal, deterministic=on), qkv, grad.transpose(1, 2))
        for name, on in [("deterministic", True), ("default", False)]
    }
    return microseconds(calls, as_graphs=False)


def deterministic_ragged() -> Figures:
    """The suite's ragged lengths, causal, with 16 heads of 128 channels."""
    lens = [4096, 37, 1200, 2900, 511, 1, 3333, 800, 129, 2048, 64, 1265]
    offsets = torch.tensor([0, *itertools.accumulate(lens)], dtype=torch.int32, device="cuda")
    grad, *qkv = (draw(sum(lens), 16, 128) for _ in range(4))
    q, k, v = (tensor.requires_grad_() for tensor in qkv)
    attend = partial(attnsmith.flash_attn_varlen_func, q, k, v, offsets, offsets, max(lens), max(lens), causal=True)
    modes = {"deterministic": True, "default": False}
    us = microseconds(
        {name: backward(attend(deterministic=on), qkv, grad) for name, on in modes.items()}, as_graphs=False
    )
    return {"us": us, "deterministic/default": round(us["deterministic"] / us["default"], 3)}


def dropout(qkv: list[Tensor], grad: Tensor, causal: bool) -> dict[str, float]:
    def both_passes(sdpa: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(sdpa(*qkv, dropout_p=0.1, is_causal=causal), qkv, grad)

    contenders = {"attnsmith": attnsmith.scaled_dot_product_attention, "cudnn": torch_sdpa}
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return microseconds({name: partial(both_passes, sdpa) for name, sdpa in contenders.items()}, as_graphs=False)


def cpu_backward() -> Figures:
    """The fastest of five runs in turn."""
    figures: Figures = {}
    for name, (batch, heads, kv_heads, length, dim, causal) in CPU_CASES.items():
        for dtype in (torch.float32, torch.bfloat16):
            grad, *qkv = (torch.randn(batch, n, length, dim).to(dtype) for n in (heads, heads, kv_heads, kv_heads))
            q, k, v = (tensor.requires_grad_() for tensor in qkv)
            contenders = (attnsmith.scaled_dot_product_attention, torch_sdpa)
            calls = [backward(sdpa(q, k, v, is_causal=causal, enable_gqa=True), qkv, grad) for sdpa in contenders]
            torch.testing.assert_close(calls[0](), calls[1](), atol=0.2, rtol=0.05)
            rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(5)]
            ours, theirs = (1e3 * min(times) for times in zip(*rounds, strict=True))
            ms = {"attnsmith": round(ours, 2), "torch": round(theirs, 2)}
            figures[f"{name}-{dtype}".replace("torch.", "")] = {"ms": ms, "attnsmith/torch": round(ours / theirs, 3)}
    mean = statistics.geometric_mean(case["attnsmith/torch"] for case in figures.values())
    return figures | {"threads": torch.get_num_threads(), "attnsmith/torch": round(mean, 3)}


BENCHMARKS: dict[str, Callable[[], Figures]] = {
    "deterministic": partial(on_gpu, deterministic),
    "deterministic-ragged": deterministic_ragged,
    "dropout": partial(on_gpu, dropout),
    "cpu-backward": cpu_backward,
}

if __name__ == "__main__":
    sys.exit(main(__doc__, BENCHMARKS))
