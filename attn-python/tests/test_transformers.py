"""Small random models on attnsmith against the same on eager attention."""

import models
import pytest
import torch
import transformers as tf
from models import DECODERS, assert_all_served, assert_close, assert_same_generation, assert_same_output, batch, pair

import attnsmith


@pytest.fixture(params=DECODERS)
def decoders(request, device):
    return pair(DECODERS[request.param](), device)


@pytest.mark.parametrize("side", ["left", "right", None])
def test_logits(decoders, device, side):
    inputs = batch(device, side)
    assert_same_output(*decoders, inputs if side else {"input_ids": inputs["input_ids"] + 1})


def test_bf16_logits(decoders, device):
    models.assert_within_rounding(*decoders, batch(device))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.parametrize("rows", [1, 3], ids=["unpadded", "padded"])
def test_generation(decoders, device, cache, chunk, rows):
    inputs = {name: value[:rows] for name, value in batch(device).items()}
    assert_same_generation(*decoders, inputs, tokens=4, cache_implementation=cache, prefill_chunk_size=chunk)


def test_packed_sequences(decoders, device):
    ids = torch.randint(2, 120, (2, 20), device=device)
    positions = torch.tensor([[*range(9), *range(1), *range(10)], [*range(3), *range(17)]], device=device)
    assert_same_output(*decoders, {"input_ids": ids, "position_ids": positions, "use_cache": False})


def test_output_attentions(decoders, device):
    models.assert_same_weights(*decoders, batch(device))


@torch.no_grad()
def test_a_4d_mask_of_the_callers(device):
    ours, eager = pair(DECODERS["qwen3"](), device)
    ids = batch(device)["input_ids"]
    visible = (torch.rand(3, 1, 19, 19) > 0.5).to(device) | torch.eye(19, dtype=torch.bool, device=device)
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    for mask in (visible, additive):
        assert_close(ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=additive).logits)
    assert_all_served()


def test_qwen3_vl_with_images(device):
    both = pair(models.qwen3_vl(), device, tf.AutoModelForImageTextToText)
    ids = torch.tensor([[5, 126, *[124] * 6, 127, 7, 8], [0, 0, 0, 126, *[124] * 4, 127, 9, 10]])
    inputs = {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "mm_token_type_ids": (ids == 124).int(),
        "pixel_values": torch.randn(40, 12),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 4, 4]]),
    }
    inputs = {name: value.to(device) for name, value in inputs.items()}
    assert_same_output(*both, inputs)
    models.assert_within_rounding(*both, inputs)
    assert_same_generation(*both, inputs)


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_encoders(device, name):
    sizes = {key: value for key, value in models.DECODER.items() if key not in ("num_key_value_heads", "head_dim")}
    extra = {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2} if name == "modernbert" else {}
    both = pair(tf.AutoConfig.for_model(name, **sizes, **extra), device, tf.AutoModel)
    assert_same_output(*both, batch(device, "right"))
    models.assert_same_weights(*both, batch(device, "right"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_an_encoder_decoder_with_position_bias(device, cache):
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    both = pair(tf.T5Config(**sizes, decoder_start_token_id=0), device, tf.AutoModelForSeq2SeqLM)
    inputs = batch(device, "right")
    assert_same_generation(*both, inputs, cache_implementation=cache)
    inputs |= {f"decoder_{name}": value for name, value in batch(device, "right", 12).items()}
    assert_same_output(*both, inputs)
    models.assert_same_weights(*both, inputs, "cross_attentions")


@torch.no_grad()
def test_autocast(device):
    ours, eager = pair(DECODERS["qwen3"](), device)
    ids = batch(device)["input_ids"]
    want = eager(ids).logits
    with torch.autocast(device.type, torch.bfloat16):
        assert (ours(ids).logits - want).abs().mean() <= 1.5 * (eager(ids).logits - want).abs().mean()
    assert_all_served()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_compiled_model_generates(device, cache):
    ours, eager = pair(DECODERS["gemma2"](), device)
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager" if cache == "dynamic" else "aot_eager")
    assert_same_generation(ours, eager, batch(device), tokens=2, cache_implementation=cache)


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "gpt-oss"])
def test_gradients(device, name):
    both, inputs = pair(DECODERS[name](), device), batch(device, "right")
    for model in both:
        model(**inputs).logits[models.real_tokens(inputs)].square().mean().backward()
    for got, want in zip(*(model.parameters() for model in both), strict=True):
        assert_close(got.grad, want.grad)
    # The models are in f32.
    counts = {"served": 0, "passed_on": {"gradients": 2}} if device.type == "cuda" else {"served": 2, "passed_on": {}}
    assert attnsmith.stats(reset=True) == counts
    assert attnsmith.stats() == {"served": 0, "passed_on": {}}


def test_the_math_back_end_gives_gradients_of_gradients(device):
    both, ids = pair(DECODERS["qwen3"](), device), batch(device)["input_ids"]
    for model in both:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = model(ids).logits.square().mean()
        (slope,) = torch.autograd.grad(loss, model.get_input_embeddings().weight, create_graph=True)
        slope.square().sum().backward()
    assert_close(*(model.model.layers[0].self_attn.q_proj.weight.grad for model in both))
    assert attnsmith.stats() == {"served": 0, "passed_on": {"gradients": 2}}


def test_gradients_through_torch_func_are_passed_on(device):
    ids = batch(device)["input_ids"]

    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (ids,)).logits.square().mean()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    got, want = map(gradients, pair(DECODERS["qwen3"](), device))
    for name in want:
        assert_close(got[name], want[name])
    assert attnsmith.stats() == {"served": 0, "passed_on": {"gradients": 2}}


@torch.no_grad()
def test_other_calls_are_passed_on_by_reason(device):
    ours, eager = pair(tf.Qwen3Config(**models.DECODER, attention_dropout=0.5), device)
    ids = batch(device)["input_ids"]
    for output_attentions in (False, True):
        dropped = ours.train()(ids, output_attentions=output_attentions).logits
        assert not torch.allclose(dropped, eager(ids).logits, atol=0.1)
    with torch.enable_grad():
        assert ours.eval()(ids, output_attentions=True).attentions[0].requires_grad
    assert_close(ours.eval().double()(ids).logits, eager.double()(ids).logits)
    served = 0 if device.type == "cuda" else 2
    assert attnsmith.stats() == {"served": served, "passed_on": {"dropout": 4 - served, "gradients": 2, "dtype": 2}}


@torch.no_grad()
def test_a_model_with_attention_code_of_its_own_keeps_its_masks(device):
    config = tf.BloomConfig(vocab_size=128, hidden_size=64, n_layer=2, n_head=4, initializer_range=0.2)
    ours, eager = pair(config, device)
    for inputs in (batch(device), {"input_ids": batch(device)["input_ids"]}):
        assert_close(*(model(**inputs).logits[models.real_tokens(inputs)] for model in (ours, eager)))
    assert attnsmith.stats()["served"] == 0


def test_sparse_attention_is_refused(draw):
    function = tf.AttentionInterface()["attnsmith"]
    with pytest.raises(NotImplementedError, match="`indices`"):
        function(torch.nn.Identity(), *draw(3, 1, 2, 4, 8), None, indices=torch.zeros(1, 4, 2))


@pytest.mark.cpu_only
def test_the_adapter_knows_which_gradients_an_nvidia_gpu_computes_slowly():
    from attnsmith.transformers._forward import _trains_slowly

    def scaled_by_speed(q):
        return q * (2 if _trains_slowly(q, q) else 1)

    compiled = torch.compile(scaled_by_speed, backend="eager", fullgraph=True, dynamic=True)
    cases = [(torch.bfloat16, 64, 1), (torch.bfloat16, 60, 2), (torch.bfloat16, 264, 2), (torch.float32, 64, 2)]
    for dtype, dim, factor in cases:
        q = torch.ones(dim, dtype=dtype)
        assert scaled_by_speed(q)[0] == compiled(q)[0] == factor
