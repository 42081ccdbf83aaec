#!/usr/bin/env python3
"""Time the fastest attention libraries on suite.toml, in one process on one GPU.

Usage: peers.py [--only REGEX] [--skip PEER ...] [--plugin FILE] [--json FILE]

A plugin is a Python file with `prepare(case, data)`, shaped like the peers below: it
returns a function of no arguments to time, or None where it doesn't serve the case.
Its column is named attnsmith. Every contender's output is checked against
float32 attention on sampled rows, and the worst relative error is recorded.
"""

import argparse
import json
import math
import re
import runpy
import statistics
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

ROUNDS = 3
FP8 = torch.float8_e4m3fn

Data = SimpleNamespace  # the tensors that `make_data` draws for a case
Call = Callable[[], Any]


@dataclass
class Case:
    name: str
    group: str
    heads: int
    dim: int
    batch: int = 1
    q_len: int = 0
    kv_len: int = 0
    kv_heads: int = 0
    v_dim: int = 0
    causal: bool = False
    mask: str = ""
    window: int = 0
    page: int = 0
    dtype: str = "bfloat16"
    kv_dtype: str = ""
    lens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.kv_heads = self.kv_heads or (1 if self.group == "mla" else self.heads)
        self.v_dim = self.v_dim or self.dim
        if self.lens:
            self.q_len = self.kv_len = sum(self.lens)

    def kept_keys(self) -> list[int]:
        return [self.kv_len * (self.batch + i + 1) // (2 * self.batch) for i in range(self.batch)]

    def flops(self) -> float:
        """Operations on visible (query, key) pairs only."""
        if self.lens:
            pairs = sum(n * (n + 1) // 2 for n in self.lens)
        elif self.mask == "padding":
            pairs = self.q_len * sum(self.kept_keys())
        elif self.causal:
            reach = self.window or self.kv_len
            first = self.kv_len - self.q_len + 1
            pairs = self.batch * sum(min(first + i, reach) for i in range(self.q_len))
        else:
            pairs = self.batch * self.q_len * self.kv_len
        return 2 * pairs * self.heads * (self.dim + self.v_dim) * (2.5 if self.group == "backward" else 1)

    def cache_bytes(self) -> int:
        row = self.dim if self.group == "mla" else self.dim + self.v_dim
        return self.batch * self.kv_len * self.kv_heads * row * (1 if self.kv_dtype else 2)


Prepare = Callable[[Case, Data], Call | None]


def make_data(c: Case) -> Data:
    def draw(*shape: int) -> Tensor:
        return torch.randn(*shape, device="cuda", dtype=getattr(torch, c.dtype))

    d = SimpleNamespace(mask=None, scale=1 / math.sqrt(192 if c.group == "mla" else c.dim))
    d.q = draw(c.batch, c.q_len, c.heads, c.dim)
    d.k = draw(c.batch, c.kv_len, c.kv_heads, c.dim)
    d.v = d.k[..., : c.v_dim] if c.group == "mla" else draw(c.batch, c.kv_len, c.kv_heads, c.v_dim)
    if c.kv_dtype:
        d.k, d.v = d.k.to(FP8), d.v.to(FP8)
    if c.mask == "padding":
        kept = torch.tensor(c.kept_keys(), device="cuda")
        d.mask = (torch.arange(c.kv_len, device="cuda") < kept[:, None])[:, None, None]
    if c.mask == "additive":
        d.mask = draw(c.batch, 1, c.q_len, c.kv_len)
    if c.lens:
        d.cu = torch.tensor([0, *c.lens], device="cuda").cumsum(0).int()
    if c.group == "backward":
        d.grad = draw(c.batch, c.q_len, c.heads, c.v_dim)
        for t in (d.q, d.k, d.v):
            t.requires_grad_()
    if c.page:
        order = torch.randperm(c.batch * c.kv_len // c.page, device="cuda")
        d.table = order.view(c.batch, -1).int()

        def paged(t: Tensor) -> Tensor:
            pages = t.contiguous().view(torch.uint8).view(len(order), c.page, c.kv_heads, -1)
            return pages[order.argsort()].view(t.dtype)

        d.k_pages, d.v_pages = paged(d.k), paged(d.v)
    return d


def error(c: Case, d: Data, out: Tensor) -> float:
    """Relative L2 error of the last sequence's last 32 rows (of dQ, for backward)."""
    rows = min(32, c.q_len)
    q = d.q[-1, -rows:].detach().float().requires_grad_()
    k, v = (t[-1].detach().float().repeat_interleave(c.heads // c.kv_heads, 1) for t in (d.k, d.v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * d.scale
    i = torch.arange(c.kv_len - rows, c.kv_len, device="cuda")[:, None]
    j = torch.arange(c.kv_len, device="cuda")
    hidden = (j > i) & c.causal
    if c.window:
        hidden |= j <= i - c.window
    if c.lens:
        hidden |= j < c.kv_len - c.lens[-1]
    if c.mask == "padding":
        hidden |= ~d.mask[-1, 0]
    if c.mask == "additive":
        scores = scores + d.mask[-1, :, -rows:]
    want = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -math.inf).softmax(-1), v)
    if c.group == "backward":
        (want,) = torch.autograd.grad(want, q, d.grad[-1, -rows:].float())
    got = out.reshape(c.batch, c.q_len, c.heads, -1)[-1, -rows:].float()
    return ((got - want).norm() / want.norm()).item()


def sdpa(backend: SDPBackend) -> Prepare:
    def prepare(c: Case, d: Data) -> Call | None:
        if c.lens or c.window or c.kv_dtype or c.group == "mla" or (c.causal and c.q_len != c.kv_len):
            return None
        q, k, v = (t.transpose(1, 2) for t in (d.q, d.k, d.v))

        def forward() -> Tensor:
            with sdpa_kernel(backend):
                out = F.scaled_dot_product_attention(
                    q, k, v, d.mask, is_causal=c.causal, enable_gqa=c.heads != c.kv_heads
                )
            return out.transpose(1, 2)

        if c.group != "backward":
            return forward
        out = forward()
        return lambda: torch.autograd.grad(out, (d.q, d.k, d.v), d.grad, retain_graph=True)[0]

    return prepare


def flex(c: Case, d: Data) -> Call | None:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if c.group != "masked":
        return None
    q, k, v = (t.transpose(1, 2) for t in (d.q, d.k, d.v))
    how: dict[str, Any]
    if c.mask == "additive":
        how = {"score_mod": lambda s, b, h, i, j: s + d.mask[b, 0, i, j]}
    else:
        rule = (
            (lambda b, h, i, j: (j <= i) & (j > i - c.window)) if c.window else (lambda b, h, i, j: d.mask[b, 0, 0, j])
        )
        how = {"block_mask": create_block_mask(rule, c.batch, None, c.q_len, c.kv_len)}
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, enable_gqa=c.heads != c.kv_heads, **how).transpose(1, 2)


def fa3(c: Case, d: Data) -> Call | None:
    """This build has no backward, window or paging, so it decodes from a contiguous cache."""
    import fa3_fwd_interface as fa

    if c.mask or c.kv_dtype or c.group in ("backward", "wide"):
        return None
    if c.lens:
        longest = max(c.lens)
        return lambda: fa.flash_attn_varlen_func(d.q[0], d.k[0], d.v[0], d.cu, d.cu, longest, longest, causal=c.causal)
    if c.group == "mla":
        q_latent, q_rope = (t.contiguous() for t in d.q.split([c.v_dim, c.dim - c.v_dim], -1))
        k_rope = d.k[..., c.v_dim :]
        return lambda: fa.flash_attn_with_kvcache(q_rope, k_rope, d.v, qv=q_latent, softmax_scale=d.scale)
    if c.page:
        return lambda: fa.flash_attn_with_kvcache(d.q, d.k, d.v, causal=c.causal)
    return lambda: fa.flash_attn_func(d.q, d.k, d.v, causal=c.causal)


def fa3_fp8(c: Case, d: Data) -> Call | None:
    """The kernel alone: the cast to FP8 is not timed."""
    import fa3_fwd_interface as fa

    if c.group != "quantised":
        return None
    q, k, v = (t.to(FP8) for t in (d.q, d.k, d.v))
    return lambda: fa.flash_attn_func(q, k, v, causal=c.causal)


def sage1(c: Case, d: Data) -> Call | None:
    if c.group != "quantised":
        return None
    from sageattention import sageattn

    k = d.k.clone()  # it smooths K in place
    return lambda: sageattn(d.q, k, d.v, tensor_layout="NHD", is_causal=c.causal)


def flashinfer(c: Case, d: Data) -> Call | None:
    if not (c.window or c.page):
        return None
    import flashinfer as fi

    if c.window:
        return lambda: fi.single_prefill_with_kv_cache(d.q[0], d.k[0], d.v[0], causal=True, window_left=c.window - 1)

    def steps(n: int) -> Tensor:
        return torch.arange(c.batch + 1, device="cuda", dtype=torch.int32) * n

    def each(n: int) -> Tensor:
        return torch.full((c.batch,), n, device="cuda", dtype=torch.int32)

    scratch = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    pages = (steps(c.kv_len // c.page), d.table.flatten())
    q = d.q.flatten(0, 1)
    if c.group == "mla":
        rope = c.dim - c.v_dim
        op = fi.mla.BatchMLAPagedAttentionWrapper(scratch)
        op.plan(steps(1), *pages, each(c.kv_len), c.heads, c.v_dim, rope, c.page, False, d.scale, q.dtype, q.dtype)
        parts = (*q.split([c.v_dim, rope], -1), *d.k_pages[:, :, 0].split([c.v_dim, rope], -1))
        return lambda: op.run(*parts)
    shape = (*pages, each(c.page), c.heads, c.kv_heads, c.dim, c.page)
    types = {"q_data_type": q.dtype, "kv_data_type": d.k.dtype}
    if c.q_len == 1:
        op = fi.BatchDecodeWithPagedKVCacheWrapper(scratch, use_tensor_cores=True)
        op.plan(*shape, **types)
    else:
        op = fi.BatchPrefillWithPagedKVCacheWrapper(scratch, backend="fa2")
        op.plan(steps(c.q_len), *shape, causal=c.causal, **types)
    return lambda: op.run(q, (d.k_pages, d.v_pages))


PEERS: dict[str, Prepare] = {
    "cudnn": sdpa(SDPBackend.CUDNN_ATTENTION),
    "fa2": sdpa(SDPBackend.FLASH_ATTENTION),
    "efficient": sdpa(SDPBackend.EFFICIENT_ATTENTION),
    "flex": flex,
    "fa3": fa3,
    "fa3-fp8": fa3_fp8,
    "sage1": sage1,
    "flashinfer": flashinfer,
}


def replay(call: Call) -> Call:
    """The call as a CUDA graph, so that a short kernel's time is not its Python wrapper's."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def host_us(call: Call, repeats: int = 20) -> float:
    """Host time to enqueue one call."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats * 1e6


def measure(c: Case, contenders: dict[str, Prepare]) -> dict[str, dict[str, Any]]:
    """Median microseconds over interleaved rounds, with the L2 cache cleared before each call."""
    d = make_data(c)
    calls, ready = [], {}
    row: dict[str, dict[str, Any]] = {}
    for name, prepare in contenders.items():
        if name == "efficient" and c.group not in ("wide", "masked"):
            continue
        try:
            if call := prepare(c, d):
                row[name] = {"error": error(c, d, call()), "host_us": host_us(call)}
                calls.append(call)  # a graph does not keep its inputs alive
                ready[name] = call if c.group == "backward" else replay(call)
        except Exception as refusal:  # noqa: BLE001 (each peer refuses in its own way)
            row[name] = {"refused": f"{type(refusal).__name__}: {refusal}"[:300]}
    # Whoever runs after a pause gets a cooler chip, so the order rotates.
    names, rounds = list(ready), []
    for turn in range(max(ROUNDS, len(names))):
        order = names[turn:] + names[:turn]
        rounds.append({n: do_bench(ready[n], warmup=5, rep=30, return_mode="median") for n in order})
    for name in ready:
        us = 1e3 * statistics.median(r[name] for r in rounds)
        row[name] |= {"us": us, "tflops": c.flops() / us / 1e6, "gbps": c.cache_bytes() / us / 1e3}
    return row


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--suite", type=Path, default=Path(__file__).with_name("suite.toml"))
    cli.add_argument("--only", default="", help="regular expression on group/name")
    cli.add_argument("--skip", nargs="*", default=[])
    cli.add_argument("--plugin", type=Path)
    cli.add_argument("--json", type=Path, help="result file; cases that are not run keep their rows")
    args = cli.parse_args()
    contenders = {n: p for n, p in PEERS.items() if n not in args.skip}
    if args.plugin:
        contenders["attnsmith"] = runpy.run_path(str(args.plugin))["prepare"]
    setup = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    print(setup)
    earlier = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    results = (earlier if earlier.get("gpu") == setup["gpu"] else {}) | setup
    for group, cases in tomllib.loads(args.suite.read_text()).items():
        for name, fields in cases.items():
            if not re.search(args.only, f"{group}/{name}"):
                continue
            c = Case(name, group, **fields)
            row = results[f"{group}/{name}"] = measure(c, contenders)
            unit = "gbps" if c.page else "tflops"
            cells = (
                f"{n} {r['us']:.0f}us {r[unit]:.0f} e={r['error']:.0e}" if "us" in r else f"{n} refused"
                for n, r in row.items()
            )
            print(f"{name} [{unit}]", *cells, sep=" | ", flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
