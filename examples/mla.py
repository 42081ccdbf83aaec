#!/usr/bin/env python3
"""A small DeepSeek-V3 attention layer from transformers, in MLA's two forms over one paged latent cache.

The expanded form turns latents into each head's keys and values, which suits many queries. The absorbed form folds
those matrices into the queries and the output, so that all heads read the cache as it is, which suits decoding.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

import attnsmith
from attnsmith import steps
from attnsmith.cache import CacheShape, PagedCache

# DeepSeek-V3's own: the latent, a key's two parts, and a value.
LATENT, PLAIN, ROTARY, VALUE = 512, 128, 64, 128
HEADS, HIDDEN = 16, 256
# The new tokens of each step: two chunks of a prompt, a draft, and two of decoding.
STEPS = (70, 50, 4, 1, 1)


class Mla:
    """One sequence of one layer."""

    def __init__(self, layer: Any, cos: Tensor, sin: Tensor) -> None:
        self.layer, self.tables = layer, (cos, sin)
        shape = CacheShape(1, 1, LATENT + ROTARY, layer.o_proj.weight.dtype, v_dim=LATENT, latent=True)
        self.cache = PagedCache(shape, pages=4, page_size=64, device=cos.device)
        self.sequence = self.cache.create()
        # Each is [heads, dim, latent].
        self.to_keys, self.to_values = layer.kv_b_proj.weight.unflatten(0, (HEADS, -1)).split([PLAIN, VALUE], 1)

    def append(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Caches the new tokens' latents, and returns the two parts of their queries."""
        layer = self.layer
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden))).unflatten(1, (HEADS, -1))
        latent, k_rotary = layer.kv_a_proj_with_mqa(hidden)[:, None].split([LATENT, ROTARY], -1)
        self.cache.extend({self.sequence: len(hidden)})
        destination, positions = self.cache.destination(0, len(hidden))
        rope = steps.Rope(*self.tables, positions, interleaved=layer.config.rope_interleave)
        return q[..., :PLAIN], steps.append(k_rotary, layer.kv_a_layernorm(latent), destination, rope, q[..., PLAIN:])

    def absorbed(self, q_plain: Tensor, q_rotary: Tensor) -> Tensor:
        q = torch.cat([torch.einsum("thd,hdl->thl", q_plain, self.to_keys), q_rotary], -1)
        latents = self.cache.attention(0, q, causal=True, scale=self.layer.scaling)
        return self.layer.o_proj(torch.einsum("thl,hdl->thd", latents, self.to_values).flatten(1))

    def expanded(self, q_plain: Tensor, q_rotary: Tensor, chunk: int = 48) -> Tensor:
        """Expands the cache a chunk at a time, which bounds the memory, and merges the results by their LSEs."""
        q = torch.cat([q_plain, q_rotary], -1)[None]
        cached, _ = self.cache.restore(0, self.sequence, q.dtype)
        total = None
        for start in range(0, len(cached), chunk):
            latent, k_rotary = cached[start : start + chunk].split([LATENT, ROTARY], -1)
            k_plain, v = (torch.einsum("tl,hdl->thd", latent[:, 0], to) for to in (self.to_keys, self.to_values))
            k = torch.cat([k_plain, k_rotary.expand(-1, HEADS, -1)], -1)
            first = len(cached) - q.size(1) - start
            out, lse = attnsmith.attention(
                q, k[None], v[None], layout="BSND", causal=True, align=first, scale=self.layer.scaling, return_lse=True
            )
            total = (out.float(), lse) if total is None else attnsmith.merge(total, (out, lse), layout="BSND")
        assert total is not None
        return self.layer.o_proj(total[0][0].flatten(1).to(q.dtype))


@torch.no_grad()
def errors(device: torch.device | str, dtype: torch.dtype) -> dict[str, float]:
    """Each form's relative error against transformers' own eager layer in float32."""
    sizes: dict[str, Any] = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    config = DeepseekV3Config(**sizes, q_lora_rank=96)
    config._attn_implementation = "eager"
    layer, hidden = DeepseekV3Attention(config, layer_idx=0), torch.randn(sum(STEPS), HIDDEN)
    # Freshly drawn weights would attend almost evenly, which hides mistakes.
    layer.get_parameter("q_b_proj.weight").mul_(8)
    angles = DeepseekV3RotaryEmbedding(config)(hidden, torch.arange(len(hidden))[None])
    want = layer(hidden[None], angles, torch.full((len(hidden),) * 2, -torch.inf).triu(1))[0][0]

    mla = Mla(layer.to(device, dtype), *(table[0, :, : ROTARY // 2].to(device) for table in angles))
    outs: dict[str, list[Tensor]] = {"absorbed": [], "expanded": []}
    for new in hidden.to(device, dtype).split(list(STEPS)):
        q = mla.append(new)
        outs["absorbed"].append(mla.absorbed(*q))
        outs["expanded"].append(mla.expanded(*q))
    return {form: float((torch.cat(out).cpu() - want).norm() / want.norm()) for form, out in outs.items()}


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--device", default="cpu")
    cli.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    args = cli.parse_args()
    for form, error in errors(args.device, getattr(torch, args.dtype)).items():
        print(f"{form}: relative error {error:.1e} against transformers")
