"""Small models with random weights, and ways to compare a model on attnsmith with the same on eager attention."""

import copy

import torch
import transformers as tf

import attnsmith
import attnsmith.transformers

WINDOW = 6
DECODER = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    # Large enough that attention is far from uniform, and a wrong mask or a missing soft cap shows.
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}

DECODERS = {
    "qwen2": lambda: tf.Qwen2Config(**DECODER, **SLIDING, use_sliding_window=True),
    "qwen3": lambda: tf.Qwen3Config(**DECODER),
    "mistral": lambda: tf.MistralConfig(**DECODER, sliding_window=WINDOW),
    "gemma2": lambda: tf.Gemma2Config(**DECODER, **SLIDING, attn_logit_softcapping=2.0, query_pre_attn_scalar=8),
    "gpt-oss": lambda: tf.GptOssConfig(**DECODER, **SLIDING, num_local_experts=2, num_experts_per_tok=2),
}


def qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    patches = {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
    return tf.Qwen3VLConfig(
        text_config=DECODER | {"rope_parameters": rope},
        vision_config=sizes | patches | {"deepstack_visual_indexes": [0], "initializer_range": 0.2},
        image_token_id=124,
        video_token_id=125,
        vision_start_token_id=126,
        vision_end_token_id=127,
    )


def pair(config, device, auto=tf.AutoModelForCausalLM):
    """One set of random weights, on attnsmith and on eager attention."""
    ours, eager = (auto.from_config(copy.deepcopy(config), attn_implementation=name) for name in ("attnsmith", "eager"))
    ours.load_state_dict(eager.state_dict())
    return ours.to(device).eval(), eager.to(device).eval()


def batch(device, side="left", length=19):
    """Three sequences of different lengths."""
    mask = torch.arange(length) < torch.tensor([length, length - 8, 3])[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(2, 120, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def assert_all_served():
    stats = attnsmith.stats()
    assert stats["served"] > 0 and stats["passed_on"] == {}


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=5e-5 * want.abs().max().item())


def real_tokens(inputs):
    """Which outputs to compare. Those at padding mean nothing, and differ between all implementations."""
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return ... if mask is None else mask.bool()


@torch.no_grad()
def assert_same_output(ours, eager, inputs):
    assert_close(ours(**inputs)[0][real_tokens(inputs)], eager(**inputs)[0][real_tokens(inputs)])
    assert_all_served()


@torch.no_grad()
def assert_within_rounding(ours, eager, inputs, dtype=torch.bfloat16):
    """In a 16-bit type, the output is about as far from eager's in f32 as eager's own is."""
    want = eager(**inputs)[0][real_tokens(inputs)]
    error, allowed = (
        (copy.deepcopy(model).to(dtype)(**inputs)[0][real_tokens(inputs)] - want).abs().mean()
        for model in (ours, eager)
    )
    assert error <= 1.5 * allowed
    assert_all_served()


def assert_same_generation(ours, eager, inputs, tokens=10, **options):
    options |= {"max_new_tokens": tokens, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (model.generate(**inputs, disable_compile=True, **options) for model in (ours, eager))
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_close(torch.stack(got.logits), torch.stack(want.logits))
    assert_all_served()


@torch.no_grad()
def assert_same_weights(ours, eager, inputs, field="attentions"):
    got, want = (model(**inputs, output_attentions=True)[field] for model in (ours, eager))
    assert len(got) == len(want) > 0
    for got_layer, want_layer in zip(got, want, strict=True):
        assert_close(*(layer.transpose(1, 2)[real_tokens(inputs)] for layer in (got_layer, want_layer)))
    assert_all_served()
