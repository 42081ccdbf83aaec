"""The examples, and training through transformers."""

import copy

import continuous_batching
import mla
import models
import pytest
import torch
import transformers as tf
from paged_llama import SMOLLM2

import attnsmith

TEXT = (
    "The lighthouse keeper climbed the stairs every evening, and from the top he could see the ferry turn for home. He "
    "wrote the wind and the tide in a green book, trimmed the lamp, and waited for the fog that came most nights in May."
)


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


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_both_forms_of_mla_agree_with_transformers(device, dtype, bound):
    assert max(mla.errors(device, dtype).values()) < bound


def loss_curve(model, implementation, batches, rate, autocast=False):
    """Twenty steps of AdamW on a copy, whose parameters that require gradients are trained."""
    model = copy.deepcopy(model).train()
    model.set_attn_implementation(implementation)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate, fused=True)
    losses = []
    for step in range(20):
        ids = batches[step % len(batches)]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.weights
@pytest.mark.cpu_only
def test_fine_tuning_smollm2_gives_sdpas_losses(smollm2):
    # Every gradient passes through attention, and leaving the other weights alone takes a third of the time.
    for name, parameter in smollm2.named_parameters():
        parameter.requires_grad_("self_attn" in name)
    batches = torch.tensor(tf.AutoTokenizer.from_pretrained(SMOLLM2)(TEXT)["input_ids"][:48]).view(2, 1, 24)
    ours, sdpa = (loss_curve(smollm2, name, batches, 5e-5) for name in ("attnsmith", "sdpa"))
    print(f"losses {sdpa[0]:.3f} to {sdpa[-1]:.3f}, largest difference {(ours - sdpa).abs().max():.1e}")
    assert sdpa[-2:].sum() < sdpa[:2].sum() / 2 and attnsmith.stats() == {"served": 600, "passed_on": {}}
    torch.testing.assert_close(ours, sdpa, atol=1e-3, rtol=0)


@pytest.mark.cuda_only
def test_training_a_small_llama_in_bf16_gives_sdpas_losses(device):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**models.DECODER | sizes)).to(device)
    batches = torch.randint(2, 120, (2, 4, 300), device=device)
    ours, sdpa = (loss_curve(model, name, batches, 1e-3, autocast=True) for name in ("attnsmith", "sdpa"))
    print(f"losses {sdpa[0]:.3f} to {sdpa[-1]:.3f}, largest difference {(ours - sdpa).abs().max():.1e}")
    assert sdpa[-2:].sum() < sdpa[:2].sum() / 2 and attnsmith.stats() == {"served": 40, "passed_on": {}}
    torch.testing.assert_close(ours, sdpa, atol=1e-2, rtol=0)
