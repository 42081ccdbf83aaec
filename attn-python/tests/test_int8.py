"""`sageattn` and "attnsmith-int8": what gets 8 bits, and why the rest doesn't."""

import models
import pytest
import torch
import transformers as tf
from plain import bnsd

import attnsmith
from attnsmith import _int8, sageattn, scaled_dot_product_attention

BF16 = torch.bfloat16


@pytest.fixture
def _short_calls_pay(monkeypatch):
    for name in ("CPU", "AMPERE", "HOPPER"):
        monkeypatch.setattr(_int8, name, getattr(_int8, name)._replace(min_q_len=16, min_kv_len=16, min_head_dim=1))


def error(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())


@pytest.mark.usefixtures("_short_calls_pay")
def test_sageattn_is_close_and_leaves_k_alone(draw):
    q, (k, v) = draw(2, 4, 100, 64, dtype=BF16), draw(2, 2, 2, 150, 64, dtype=BF16)
    k += 4
    before = k.clone()
    want = attnsmith.attention(q, k, v, causal=True, align="top_left", scale=0.1, return_lse=True)
    out, lse = sageattn(*bnsd(q, k, v), "NHD", True, 0.1, True)
    assert 0 < error(out.transpose(1, 2), want[0]) < 0.06 and (lse - want[1]).abs().max() < 0.1
    assert torch.equal(k, before)
    assert attnsmith.stats(reset=True) == {"served": 0, "passed_on": {}, "int8": 1, "exact": {}}
    assert attnsmith.stats() == {"served": 0, "passed_on": {}}


@pytest.mark.cpu_only
@pytest.mark.usefixtures("_short_calls_pay")
@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"qk_quant_gran": "per_block"}, "int8_per_block"),
        ({"pv_dtype": torch.float8_e4m3fn}, "pv_e4m3"),
        ({"pv_accum_dtype": "fp32"}, "single"),
        ({"attn_mask": torch.ones(1, 1, 1, 40, dtype=torch.bool)}, "key_padding"),
    ],
)
def test_each_option_reaches_the_kernel(draw, options, word):
    sageattn(*draw(3, 1, 2, 40, 64), **options)
    assert word in attnsmith.explain()


@pytest.mark.cpu_only
@pytest.mark.usefixtures("_short_calls_pay")
def test_smoothing_helps_with_keys_that_share_an_offset(draw):
    q, k, v = draw(3, 1, 2, 40, 64)
    want = scaled_dot_product_attention(q, k, v)
    assert 3 * error(sageattn(q, k + 30, v), want) < error(sageattn(q, k + 30, v, smooth_k=False), want)


@pytest.mark.parametrize(
    ("reason", "q_len", "dim"), [("decode", 1, 64), ("short", 40, 128), ("head dim", 40, 512), ("training", 40, 64)]
)
def test_other_calls_are_exact_and_say_why(draw, reason, q_len, dim):
    q, (k, v) = draw(1, 2, q_len, dim, dtype=BF16), draw(2, 1, 2, 40, dim, dtype=BF16)
    out = sageattn(q.requires_grad_(reason == "training"), k, v)
    assert torch.equal(out, scaled_dot_product_attention(q, k, v)) and out.requires_grad == q.requires_grad
    assert attnsmith.stats() == {"served": 0, "passed_on": {}, "int8": 0, "exact": {reason: 1}}


def test_it_takes_the_keywords_of_sdpa(draw):
    qkv, outs = draw(3, 1, 2, 40, 64, dtype=BF16), []
    for call in (sageattn, scaled_dot_product_attention):
        torch.manual_seed(1)
        outs.append(call(*qkv, attn_mask=None, dropout_p=0.5, is_causal=True, scale=0.3))
    assert torch.equal(*outs) and attnsmith.stats()["exact"] == {"training": 1}
    with pytest.raises(ValueError, match="pass only one"):
        sageattn(*qkv, sm_scale=0.3, scale=0.3)


@pytest.mark.parametrize("name", ["tensor_layout", "qk_quant_gran", "pv_accum_dtype", "pv_dtype"])
def test_a_bad_option_is_refused_even_where_it_would_not_apply(draw, name):
    with pytest.raises(ValueError, match=f"`{name}` is 'fast'"):
        sageattn(*draw(3, 1, 2, 1, 8), **{name: "fast"})


@pytest.mark.usefixtures("_short_calls_pay")
def test_compiled(draw):
    qkv = draw(3, 1, 2, 100, 64, dtype=BF16)
    compiled = torch.compile(sageattn, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*qkv, is_causal=True), sageattn(*qkv, is_causal=True))


@pytest.mark.usefixtures("_short_calls_pay")
@pytest.mark.parametrize("pv_dtype", ["f16", "e4m3"])
@torch.no_grad()
def test_a_model_prefills_in_8_bits_and_decodes_exactly(device, monkeypatch, pv_dtype):
    for name in ("CPU", "HOPPER"):
        monkeypatch.setattr(_int8, name, getattr(_int8, name)._replace(pv_dtype=pv_dtype))
    config = tf.Qwen3Config(**models.DECODER | {"head_dim": 64})
    (ours, eager), inputs = models.pair(config, device), models.batch(device)
    ours.to(BF16).set_attn_implementation("attnsmith-int8")
    assert error(*(model(**inputs).logits[models.real_tokens(inputs)] for model in (ours, eager))) < 0.1
    ours.generate(**inputs, max_new_tokens=3, do_sample=False)
    assert attnsmith.stats() == {"served": 8, "passed_on": {}, "int8": 4, "exact": {"decode": 4}}
