"""torch's `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor

from attnsmith._convert import require_tensors
from attnsmith._op import run_dense

is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, without float64.

    `is_causal` puts the first query at the first key.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        require_tensors(query=query, key=key, value=value)
    if is_any_autocast_enabled():
        query, key, value = autocast(query, key, value)
    align = "top_left"
    if attn_mask is not None:
        require_tensors(attn_mask=attn_mask)
        # By name, since importing the class takes seconds.
        if type(attn_mask).__name__ == "CausalBias":
            align = _alignment(attn_mask, query, key, is_causal)
            attn_mask, is_causal = None, True
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    is_direct = (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (q_shape[1] == k_shape[1] or k_shape[1] == 1 or (enable_gqa and q_shape[1] > k_shape[1]))
        and q_shape[1] > 0
        and v_shape[3] > 0
    )
    if not is_direct:
        return _broadcast(query, key, value, attn_mask, is_causal, align, scale, dropout_p, enable_gqa)
    if q_shape[2] > 1 and q_shape[1] > 1 and query.stride(1) < query.stride(2):
        # As in torch, the output's memory follows the query's, so that a model's transpose back copies nothing.
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return run_dense(q, k, v, attn_mask, "BSND", is_causal, align, scale, dropout_p).transpose(1, 2)
    return run_dense(query, key, value, attn_mask, "BNSD", is_causal, align, scale, dropout_p)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors as torch's attention would cast them under `torch.autocast`."""
    device = "cuda" if q.is_cuda else "xpu" if q.is_xpu else "cpu"
    if not torch.is_autocast_enabled(device):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    q, k, v = (t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in (q, k, v))
    return q, k, v


def _alignment(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> str:
    if is_causal:
        raise ValueError("`attn_mask` is a CausalBias, which says how to align; leave `is_causal` out")
    made_for, lengths = (bias.seq_len_q, bias.seq_len_kv), (query.size(-2), key.size(-2))
    if made_for != lengths:
        raise ValueError(f"`attn_mask` is a CausalBias for the lengths {made_for}, but they are {lengths}")
    return "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"


def _broadcast(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    align: str,
    scale: float | None,
    dropout: float,
    enable_gqa: bool,
) -> Tensor:
    """Serves any number of leading axes, which broadcast against each other. The last of them is the heads."""
    shapes = f"`query`, `key` and `value` have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise ValueError(f"{shapes}, but each needs at least 2 axes")
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (t[(None,) * (max(rank, 4) - t.dim())] for t in (query, key, value))
    head_counts = [t.size(-3) for t in (q, k, v)]
    heads = 0 if 0 in head_counts else max(head_counts)
    is_grouped = enable_gqa and all(count > 0 and q.size(-3) % count == 0 for count in head_counts)
    if not (is_grouped or all(count in (1, heads) for count in head_counts)):
        rule = "divide the query's" if enable_gqa else "equal the query's, or be 1; or pass enable_gqa=True"
        raise ValueError(f"{shapes}, but the other head counts must {rule}")
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except RuntimeError:
        raise ValueError(f"{shapes}, but their batch axes must be equal or 1") from None
    out_shape = (*batch, heads, q.size(-2), v.size(-1))[-rank:]
    if heads == 0 or v.size(-1) == 0:
        # Empty, but a part of the graph, so that `backward` gives zeros.
        return (q.sum() + k.sum() + v.sum()).expand(out_shape).contiguous()

    def flatten(tensor: Tensor, heads: int) -> Tensor:
        if tensor.size(-3) not in (1, heads):
            tensor = tensor.repeat_interleave(heads // tensor.size(-3), dim=-3)
        return tensor.expand(*batch, heads, -1, -1).flatten(0, -4)

    if mask is not None:
        if mask.dim() > rank:
            raise ValueError(f"{shapes}, but `attn_mask` has more axes, with shape {list(mask.shape)}")
        if mask.dim() > 3 and len(batch) > 1:
            mask = flatten(mask, mask.size(-3))
    kv_heads = k.size(-3) if k.size(-3) == v.size(-3) else heads
    q, k, v = flatten(q, heads), flatten(k, kv_heads), flatten(v, kv_heads)
    return run_dense(q, k, v, mask, "BNSD", causal, align, scale, dropout).view(out_shape)
