#!/usr/bin/env python3
"""Serves prompts of different lengths with continuous batching over the paged cache.

Each step is one mixed batch: a token for each sequence that is decoding, and chunks of prompts up to a budget. A request
joins as soon as another leaves.
"""

import argparse
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from paged_llama import SMOLLM2, PagedLlama
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnsmith.cache import SequenceId

PAGE_SIZE = 16
QUESTIONS = [
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue during the day and turns red in the evening.",
    "Say hello.",
    (
        "A train leaves at nine and travels sixty miles an hour. Another leaves an hour later from the same station and "
        "travels eighty miles an hour on the next track. When does the second train catch up with the first?"
    ),
    "Name three primary colours.",
]


@dataclass
class Request:
    number: int
    # The tokens that the cache doesn't have yet.
    pending: list[int]
    answer: list[int] = field(default_factory=list)


def serve(
    model: Any, prompts: Sequence[list[int]], new_tokens: int, max_batch: int = 3, budget: int = 48
) -> Iterator[Request]:
    """Yields each request when its greedy answer is complete. `budget` is the most tokens in a step."""
    max_len = max(map(len, prompts)) + new_tokens
    pages = max_batch * -(-max_len // PAGE_SIZE)
    llama = PagedLlama(model, pages=pages, page_size=PAGE_SIZE, max_len=max_len, max_batch=max_batch, max_tokens=budget)
    waiting = deque(Request(number, list(prompt)) for number, prompt in enumerate(prompts))
    running: dict[SequenceId, Request] = {}
    while waiting or running:
        while waiting and len(running) < max_batch:
            running[llama.cache.create()] = waiting.popleft()
        batch = schedule(running, budget)
        last = torch.stack([hidden[-1] for hidden in llama.step(batch)])
        for sequence, token in zip(batch, llama.logits(last).argmax(-1).tolist(), strict=True):
            request = running[sequence]
            del request.pending[: len(batch[sequence])]
            if request.pending:
                continue
            request.pending.append(token)
            request.answer.append(token)
            if token == model.config.eos_token_id or len(request.answer) == new_tokens:
                llama.cache.free(sequence)
                yield running.pop(sequence)


def schedule(running: dict[SequenceId, Request], budget: int) -> dict[SequenceId, list[int]]:
    """The shortest first, so that a long prompt never holds up decoding."""
    batch = {}
    for sequence, request in sorted(running.items(), key=lambda item: len(item[1].pending)):
        if budget > 0:
            batch[sequence] = request.pending[:budget]
            budget -= len(batch[sequence])
    return batch


def encode(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("questions", nargs="*", default=QUESTIONS)
    cli.add_argument("--device", default="cpu")
    cli.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    cli.add_argument("--new-tokens", type=int, default=32)
    args = cli.parse_args()
    if args.new_tokens < 1:
        cli.error("--new-tokens must be at least 1")
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=args.dtype)
    prompts = [encode(tokenizer, question) for question in args.questions]
    for request in serve(model.to(args.device), prompts, args.new_tokens):
        print(f"> {args.questions[request.number]}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
