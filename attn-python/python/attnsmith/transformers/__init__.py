"""Importing this makes `attn_implementation="attnsmith"` available to transformers' models."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnsmith.transformers._forward import attention_forward as _attention_forward
from attnsmith.transformers._masks import make_mask as _make_mask

__all__: list[str] = []

AttentionInterface.register("attnsmith", _attention_forward)
# Without a mask function of the same name, models would pass no mask, and padding would be lost.
AttentionMaskInterface.register("attnsmith", _make_mask)
