"""Importing this makes `attn_implementation="attnsmith"` and `"attnsmith-int8"` available to transformers' models."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnsmith.transformers import _forward, _masks

__all__: list[str] = []

for _name, _function in [("attnsmith", _forward.attention_forward), ("attnsmith-int8", _forward.int8_forward)]:
    AttentionInterface.register(_name, _function)
    # Without a mask function of the same name, models would pass no mask, and padding would be lost.
    AttentionMaskInterface.register(_name, _masks.make_mask)
