"""A Llama model from transformers, run over attnsmith's paged cache. The serving examples share it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnsmith import steps
from attnsmith.cache import CacheShape, PagedCache, SequenceId

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class PagedLlama:
    """`dtype` is that of attention, and `kv_dtype` that of the cache. Other keywords are `PagedCache`'s."""

    def __init__(
        self, model: Any, dtype: torch.dtype | None = None, kv_dtype: torch.dtype | None = None, **capacity: Any
    ) -> None:
        config, self.model, self.dtype = model.config, model, dtype or model.dtype
        self.head_dim = config.head_dim
        shape = CacheShape(config.num_hidden_layers, config.num_key_value_heads, self.head_dim, kv_dtype or self.dtype)
        self.cache = PagedCache(shape, device=model.device, **capacity)
        positions = torch.arange(config.max_position_embeddings, device=model.device)
        # transformers lists each angle twice.
        tables = model.model.rotary_emb(positions.float(), positions[None])
        self.cos, self.sin = (table[0, :, : self.head_dim // 2].contiguous() for table in tables)
        self.mass: list[Tensor] = []

    @torch.no_grad()
    def step(self, batch: Mapping[SequenceId, Sequence[int]], key_mass: int | None = None) -> list[Tensor]:
        """Adds each sequence's tokens, all in one pass, and returns their last hidden states.

        With `key_mass`, it leaves each layer's in `mass`.
        """
        counts = {sequence: len(tokens) for sequence, tokens in batch.items()}
        self.cache.extend(counts)
        ids = torch.tensor([token for tokens in batch.values() for token in tokens], device=self.model.device)
        hidden, self.mass = self.model.model.embed_tokens(ids), []
        for index, layer in enumerate(self.model.model.layers):
            hidden = hidden + self.attend(index, layer.self_attn, layer.input_layernorm(hidden), key_mass)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.model.model.norm(hidden).split(list(counts.values()))

    def attend(self, index: int, module: Any, hidden: Tensor, key_mass: int | None) -> Tensor:
        projections = (module.q_proj, module.k_proj, module.v_proj)
        q, k, v = (project(hidden).unflatten(1, (-1, self.head_dim)).to(self.dtype) for project in projections)
        destination, positions = self.cache.destination(index, len(hidden))
        q = steps.append(k, v, destination, steps.Rope(self.cos, self.sin, positions), q)
        out = self.cache.attention(index, q, causal=True, key_mass=key_mass)
        if key_mass is not None:
            out, mass = out
            self.mass.append(mass)
        return module.o_proj(out.flatten(1).to(hidden.dtype))

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head(hidden)
