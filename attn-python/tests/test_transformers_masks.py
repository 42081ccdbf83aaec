"""The compact mask against the dense one that transformers builds."""

import models
import pytest
import torch
import transformers as tf
from transformers import masking_utils as masking

from attnsmith.transformers._compact import CompactMask

FUNCTIONS = {
    "causal": masking.causal_mask_function,
    "bidirectional": masking.bidirectional_mask_function,
    "window": masking.sliding_window_causal_mask_function(4),
    "two-sided": masking.sliding_window_bidirectional_mask_function(2),
    "chunked": masking.chunked_causal_mask_function(4, torch.zeros(2, dtype=torch.long)),
    "foreign": masking.and_masks(masking.causal_mask_function, lambda batch, head, q, kv: kv != 1),
}


def both_masks(function, q_length, kv_length, q_offset=0, kv_offset=0):
    padding = torch.rand(2, kv_offset + kv_length) > 0.3
    arguments = (2, q_length, kv_length, q_offset, kv_offset, function, padding)
    options = {"allow_is_causal_skip": False, "config": tf.Qwen3Model.config_class()}
    return tf.AttentionMaskInterface()["attnsmith"](*arguments, **options), masking.sdpa_mask(*arguments, **options)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "sizes", [(9, 9), (3, 9, 6), (3, 9, 2), (3, 9, torch.tensor(2)), (3, 6, 10, 7), (9, 4), (3, 9, 20), (1, 9, 4)]
)
def test_it_means_what_the_dense_mask_does(name, sizes):
    ours, dense = both_masks(FUNCTIONS[name], *sizes)
    assert torch.equal(ours, dense)


@pytest.mark.parametrize("name", models.DECODERS)
@pytest.mark.parametrize("kind", ["padded", "static", "packed"])
@torch.inference_mode()
def test_models_never_build_it(device, monkeypatch, name, kind):
    model, _ = models.pair(models.DECODERS[name](), device)
    for owner, builder in [(CompactMask, "dense"), (masking, "sdpa_mask")]:
        monkeypatch.setattr(owner, builder, lambda *args, **kwargs: pytest.fail("a dense mask was built"))
    inputs = models.batch(device)
    if kind == "packed":
        model(inputs["input_ids"], position_ids=torch.arange(19, device=device)[None] % 7, use_cache=False)
    else:
        model.generate(**inputs, max_new_tokens=1, cache_implementation="static" if kind == "static" else None)
    models.assert_all_served()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_of_it_is_honoured(mode):
    with mode():
        ours, dense = both_masks(FUNCTIONS["causal"], 9, 9)
        assert isinstance(ours, CompactMask)
        ours[:, :, :, :3] = True
        dense[:, :, :, :3] = True
        call, tensors = tf.AttentionInterface()["attnsmith"], torch.randn(3, 2, 2, 9, 8)
        assert torch.equal(*(call(torch.nn.Identity(), *tensors, mask)[0] for mask in (ours, dense)))
