#!/usr/bin/env python3
"""Checks that the `generate` example's greedy f32 tokens are those of transformers.

Usage: same_tokens.py COMMAND..., where the command runs the example.
"""

import subprocess
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 12
PROMPTS = [
    "The lighthouse keeper climbed the stairs every evening, and from the top he could see",
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n",
]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32", attn_implementation="eager")
for prompt in PROMPTS:
    inputs = tokenizer(prompt, return_tensors="pt")
    want = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs.input_ids.size(1) :].tolist()
    printed = subprocess.check_output([*sys.argv[1:], "--ids", f"--tokens={TOKENS}", prompt], text=True)
    got = [int(word) for word in printed.split()]
    if got != want:
        sys.exit(f"{prompt!r}\nattn-candle:  {got}\ntransformers: {want}")
    print(f"the same {len(got)} tokens: {tokenizer.decode(got)!r}")
