"""Published weights on attnsmith against the same on eager attention."""

import models
import pytest
import transformers as tf

pytestmark = pytest.mark.weights

TEXTS = ["The lighthouse keeper climbed the stairs every evening, and from the top he could see", "Paris is"]


def load(name, auto, device):
    both = (auto.from_pretrained(name, attn_implementation=kind, dtype="float32") for kind in ("attnsmith", "eager"))
    return [model.to(device) for model in both]


def encode(name, device, texts=TEXTS, side="right"):
    tokenizer = tf.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(texts, padding=True, return_tensors="pt").to(device))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_decoders(device, name):
    both, inputs = load(name, tf.AutoModelForCausalLM, device), encode(name, device, side="left")
    models.assert_same_output(*both, inputs)
    models.assert_same_weights(*both, inputs)
    models.assert_within_rounding(*both, inputs)
    for cache in ("dynamic", "static"):
        models.assert_same_generation(*both, inputs, tokens=16, cache_implementation=cache)


def test_bert(device):
    name = "google-bert/bert-base-uncased"
    both, inputs = load(name, tf.AutoModelForMaskedLM, device), encode(name, device)
    models.assert_same_output(*both, inputs)
    models.assert_same_weights(*both, inputs)
    models.assert_within_rounding(*both, inputs)


def test_t5(device):
    name = "google-t5/t5-small"
    both = load(name, tf.AutoModelForSeq2SeqLM, device)
    inputs = encode(name, device, [f"translate English to German: {text}" for text in TEXTS])
    models.assert_same_generation(*both, inputs, tokens=16)
    inputs |= {f"decoder_{key}": value for key, value in encode(name, device).items()}
    models.assert_same_output(*both, inputs)
    models.assert_within_rounding(*both, inputs)
