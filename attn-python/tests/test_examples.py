"""The examples, and training through transformers."""

import copy

import continuous_batching
import mla
import models
import perplexity
import pytest
import torch
import transformers as tf
from paged_llama import SMOLLM2

import attnsmith


@pytest.fixture(scope="module")
def smollm2(device):
    return tf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32").to(device)


def assert_served_as_alone(model, prompts, tokens):
    requests = list(continuous_batching.serve(model, prompts, tokens))
    assert sorted(request.number for request in requests) == list(range(len(prompts)))
    for request in requests:
        prompt = torch.tensor([prompts[request.number]], device=model.device)
        alone = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False)
        assert request.answer == alone[0, prompt.size(1) :].tolist()


def test_continuous_batching_of_a_random_llama(device):
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**models.DECODER)).to(device).eval()
    assert_served_as_alone(model, [torch.randint(2, 120, (n,)).tolist() for n in (5, 70, 1, 33, 16)], 9)


@pytest.mark.weights
def test_continuous_batching_of_smollm2(smollm2):
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOLLM2)
    prompts = [continuous_batching.encode(tokenizer, question) for question in continuous_batching.QUESTIONS]
    assert_served_as_alone(smollm2, prompts, 8)


# torch's own products in bfloat16 take ten seconds on a CPU that has no instructions for them.
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 1e-5), pytest.param(torch.bfloat16, 2e-2, marks=pytest.mark.cuda_only)]
)
def test_both_forms_of_mla_agree_with_transformers(device, dtype, bound):
    assert max(mla.errors(device, dtype).values()) < bound


def loss_curve(model, implementation, batches, rate):
    """Twenty steps of AdamW on a copy. A GPU computes in bfloat16."""
    model = copy.deepcopy(model).train()
    model.set_attn_implementation(implementation)
    optimiser = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    losses = []
    for step in range(20):
        ids = batches[step % len(batches)]
        with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
            loss = model(ids, labels=ids, use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def assert_trains_as_with_sdpa(model, batches, rate, tolerance):
    ours, sdpa = (loss_curve(model, name, batches, rate) for name in ("attnsmith", "sdpa"))
    print(f"losses {sdpa[0]:.3f} to {sdpa[-1]:.3f}, largest difference {(ours - sdpa).abs().max():.1e}")
    assert sdpa[-2:].sum() < sdpa[:2].sum() / 2
    assert attnsmith.stats() == {"served": 20 * model.config.num_hidden_layers, "passed_on": {}}
    torch.testing.assert_close(ours, sdpa, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.weights
@pytest.mark.cpu_only
def test_fine_tuning_smollm2_gives_sdpas_losses(smollm2):
    ids = tf.AutoTokenizer.from_pretrained(SMOLLM2)(perplexity.default_text())["input_ids"]
    assert_trains_as_with_sdpa(smollm2, torch.tensor(ids[:96]).view(2, 1, 48), 1e-4, 1e-3)


def test_training_a_small_llama_gives_sdpas_losses(device):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**models.DECODER | sizes)).to(device)
    rows, length, tolerance = (4, 300, 1e-2) if device.type == "cuda" else (1, 70, 1e-4)
    assert_trains_as_with_sdpa(model, torch.randint(2, 120, (2, rows, length), device=device), 1e-3, tolerance)
