#!/usr/bin/env python3
"""SmolLM2's perplexity with FP8 and compressed caches, and with 8-bit attention, as Markdown tables."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from paged_llama import SMOLLM2, PagedLlama
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnsmith

Rows = Iterator[tuple[str, Tensor]]

# The last queries, whose weights choose the keys to keep, and whose own keys stay.
RECENT = 32


def default_text() -> str:
    return " ".join((topics["objects"] + topics["execmodel"]).split())


def caches(model: Any, ids: list[int], prompt: int) -> Rows:
    """The logits after a prompt. Attention is in bfloat16, and the FP8 scales are 1."""
    capacity = {"pages": 2 * len(ids) // 16 + 4, "max_len": len(ids), "max_tokens": len(ids)}
    for name, kv_dtype in [("bf16", torch.bfloat16), ("E4M3", torch.float8_e4m3fn), ("E5M2", torch.float8_e5m2)]:
        llama = PagedLlama(model, torch.bfloat16, kv_dtype, **capacity)
        whole = llama.cache.create()
        llama.step({whole: ids[:prompt]}, key_mass=RECENT)
        mass = llama.mass
        for keep in (prompt, prompt // 2, prompt // 4, prompt // 8) if name == "bf16" else (prompt,):
            sequence = llama.cache.fork(whole, prompt)
            llama.cache.compress(sequence, mass, keep, RECENT)
            (hidden,) = llama.step({sequence: ids[prompt:]})
            llama.cache.free(sequence)
            yield name if keep == prompt else f"{name}, compressed to {keep} keys", llama.logits(hidden)


def eight_bits(model: Any, ids: list[int]) -> Rows:
    """The logits of the whole text. Attention's inputs are bfloat16, as a GPU needs."""

    def attend(options: dict[str, Any], module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        out = attnsmith.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=True, **options)
        return out.transpose(1, 2).to(q.dtype), None

    variants: dict[str, dict[str, Any]] = {"exact": {}}
    for pv_dtype, granularity in itertools.product(("f16", "e4m3"), ("per_thread", "per_warp", "per_block")):
        variants[f"`{granularity}`, P·V in {pv_dtype}"] = {"qk_quant": granularity, "pv_dtype": pv_dtype}
    variants["`per_thread`, P·V in f16, K not smoothed"] = {"qk_quant": "per_thread", "smooth_k": False}
    for name, options in variants.items():
        AttentionInterface.register("measured", partial(attend, options))
        model.set_attn_implementation("measured")
        yield name, model(torch.tensor([ids], device=model.device), use_cache=False).logits[0]


def print_table(title: str, rows: Rows, ids: list[int]) -> None:
    """Each row is compared with the first. Its logits are those of the text's last tokens."""
    print(f"| {title} | Perplexity | Change | KL divergence |\n| --- | --- | --- | --- |")
    first = None
    for name, logits in rows:
        log_p = logits[:-1].log_softmax(-1)
        perplexity = torch.nn.functional.nll_loss(log_p, torch.tensor(ids[-len(log_p) :], device=log_p.device)).exp()
        first = first or (log_p, perplexity)
        divergence = torch.nn.functional.kl_div(log_p, first[0], reduction="batchmean", log_target=True)
        print(f"| {name} | {perplexity:.3f} | {perplexity / first[1] - 1:+.2%} | {divergence:.4f} |", flush=True)
    print()


@torch.no_grad()
def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--only", choices=["caches", "int8"])
    cli.add_argument("--text", type=Path, help="by default, two chapters of the language reference that Python ships")
    cli.add_argument("--tokens", type=int, default=2048)
    cli.add_argument("--device", default="cpu")
    args = cli.parse_args()
    text = args.text.read_text() if args.text else default_text()
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    ids = tokenizer(text)["input_ids"]
    if not 12 * RECENT <= args.tokens <= len(ids):
        cli.error(f"--tokens must be at least {12 * RECENT}, and at most the text's {len(ids)}")
    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    model, ids = model.to(args.device), ids[: args.tokens]
    if args.only != "int8":
        print_table("Cache", caches(model, ids, prompt=len(ids) * 3 // 4), ids)
    if args.only != "caches":
        print_table("Attention", eight_bits(model, ids), ids)


if __name__ == "__main__":
    main()
