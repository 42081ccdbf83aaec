"""The attention function that models call."""

import math
import operator
import sys
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing

from attnsmith import _int8, _native, _stats
from attnsmith._attention import Options, attention
from attnsmith._convert import dtype_name
from attnsmith._route import is_recorded, is_transformed
from attnsmith._sdpa import autocast, is_any_autocast_enabled
from attnsmith.transformers._compact import CompactMask, additive

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SAME_DOCUMENT = "document[batch][q_idx] == document[batch][kv_pos]"

# Keywords that change the result, and that transformers' SDPA function ignores.
BEYOND_SDPA = ("softcap", "s_aux", "sinks")
# Models apply these themselves only when the implementation has a name that they know.
SPARSE = ("indices", "block_indices")


def attention_forward(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, len, dim] tensors. Returns [batch, len, heads, dim], and the weights if they are wanted."""
    return _forward(module, query, key, value, attention_mask, kwargs, may_round=False)


def int8_forward(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """As `attention_forward`, in 8 bits where those apply and pay."""
    return _forward(module, query, key, value, attention_mask, kwargs, may_round=True)


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    kwargs: dict[str, Any],
    may_round: bool,
) -> tuple[Tensor, Tensor | None]:
    for name in SPARSE:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} passes `{name}`, but attnsmith doesn\'t read a model\'s lists; use "sdpa" or "eager"'
            )
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask already holds the causality. Without one, the first query is at the first key, and a lone one sees all.
    causal = False
    if attention_mask is None and is_causal and query.size(-2) > 1:
        causal = True
    wants_weights = _wants_weights(kwargs)
    q, k, v = autocast(query, key, value) if is_any_autocast_enabled() else (query, key, value)
    reason = _obstacle(q, k, v, attention_mask, wants_weights, kwargs)
    _stats.count(reason)
    if reason is not None:
        return _pass_on(module, query, key, value, attention_mask, causal, wants_weights, kwargs)

    options = _mask_options(attention_mask, kwargs.get("position_bias"), causal, (q.size(0), 1, q.size(2), k.size(2)))
    options |= {"scale": kwargs.get("scaling"), "softcap": kwargs.get("softcap"), "sinks": kwargs.get("s_aux")}
    options["dropout"] = kwargs.get("dropout") or 0.0
    if may_round:
        options |= _int8.decide(q, k, v, options, wants_weights)
    # With one query the two layouts are the same memory, and transposing the output alone is quicker.
    is_single = q.size(2) == 1
    if not is_single:
        q, k, v, options["layout"] = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), "BSND"
    result = attention(q, k, v, return_probs=wants_weights, **options)
    out, weights = (result[0], result[1].to(q.dtype)) if wants_weights else (result, None)
    return out.transpose(1, 2) if is_single else out, weights


def _wants_weights(kwargs: dict[str, Any]) -> bool:
    # Some models, such as GPT-2, drop the keyword and leave it to the hooks that collect their layers' outputs.
    collected = output_capturing._active_collector.get() or ()
    return bool(kwargs.get("output_attentions")) or any(name.endswith("attentions") for name in collected)


_served_gpus: dict[int, bool] = {}


@torch.compiler.assume_constant_result
def _is_served(gpu: int) -> bool:
    """torch also calls AMD's GPUs "cuda"."""
    if gpu not in _served_gpus:
        _served_gpus[gpu] = torch.version.hip is None and torch.cuda.get_device_capability(gpu) >= (8, 0)
    return _served_gpus[gpu]


@torch.compiler.assume_constant_result
def _has_tiled_backward(dtype: torch.dtype, qk_dim: int, v_dim: int) -> bool:
    return dtype in FLOATS and _native.has_tiled_backward(dtype_name(dtype), qk_dim, v_dim)


def _trains_slowly(q: Tensor, v: Tensor) -> bool:
    """Whether an NVIDIA GPU's gradients would come from the simple kernel, which torch's own outrun."""
    # `index` makes a number of a size that the compiler holds as a symbol.
    return not _has_tiled_backward(q.dtype, operator.index(q.size(-1)), operator.index(v.size(-1)))


def _is_math_only() -> bool:
    """`sdpa_kernel(SDPBackend.MATH)` is how a program asks for gradients of gradients."""
    backends = torch.backends.cuda
    return not (backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled() or backends.cudnn_sdp_enabled())


def _obstacle(q: Tensor, k: Tensor, v: Tensor, mask: Any, wants_weights: bool, kwargs: dict[str, Any]) -> str | None:
    """Why attnsmith can't serve a call, if it can't."""
    bias, sinks = kwargs.get("position_bias"), kwargs.get("s_aux")
    # The weights have no dropout and no gradients, and nor have the SYCL kernels.
    dropout = kwargs.get("dropout")
    trains = dropout or is_recorded(q, k, v, mask, bias, sinks)
    if trains and (
        wants_weights or q.is_xpu or (q.is_cuda and _trains_slowly(q, v)) or is_transformed() or _is_math_only()
    ):
        return "dropout" if dropout else "gradients"
    if mask is not None and not (isinstance(mask, Tensor) and (mask.dtype in FLOATS or mask.dtype == torch.bool)):
        return "mask type"
    if not (q.is_cpu or (q.is_cuda and _is_served(q.get_device())) or (q.is_xpu and _native.HAS_SYCL)):
        return "device"
    if not (q.dtype in FLOATS and q.dtype == k.dtype == v.dtype and (bias is None or bias.dtype in FLOATS)):
        return "dtype"
    if not (q.dim() == k.dim() == v.dim() == 4 and q.size(0) == k.size(0) and k.shape[:3] == v.shape[:3]):
        return "shape"
    if q.size(1) % k.size(1) or max(q.size(3), v.size(3)) > _native.MAX_HEAD_DIM:
        return "shape"
    if kwargs.get("sinks") is not None or (sinks is not None and sinks.shape != (q.size(1),)):
        return "sinks"
    return None


def _mask_options(mask: Tensor | None, bias: Tensor | None, causal: bool, shape: tuple[int, ...]) -> Options:
    if mask is None:
        return {"causal": causal, "align": "top_left", "mask": bias}
    if isinstance(mask, CompactMask):
        if mask.built is None and mask.shape == shape and (mask.documents is None or bias is None):
            options: Options = {
                "causal": mask.pattern.causal,
                "window_left": mask.pattern.window_left,
                "window_right": mask.pattern.window_right,
                "key_padding": mask.padding,
                "kv_lens": mask.kv_lens,
                "mask": bias,
            }
            if mask.documents is not None:
                options |= {"mask": SAME_DOCUMENT, "params": {"document": mask.documents}}
            return options
        mask = mask.dense()
    if _int8.is_key_padding(mask, shape[0], shape[3]):
        return {"key_padding": mask[:, 0, 0], "mask": bias}
    if bias is None:
        return {"mask": mask}
    return {"mask": torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask}


def _pass_on(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    causal: bool,
    wants_weights: bool,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Calls SDPA, or the model's own eager function where SDPA would leave something out."""
    if isinstance(mask, CompactMask):
        mask = mask.dense()
    beyond = [name for name in BEYOND_SDPA if kwargs.get(name) is not None]
    eager = _eager_function(module) if beyond or wants_weights else None
    if eager is None:
        if beyond:
            raise NotImplementedError(f'neither attnsmith nor SDPA can serve this call with `{beyond[0]}`; use "eager"')
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if causal:
        mask = torch.ones(1, 1, query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = additive(mask, query.dtype)
    return eager(module, query, key, value, mask, **kwargs)


def _eager_function(module: torch.nn.Module) -> Any:
    """The one beside the module's class, or beside a class that it extends."""
    found = (getattr(sys.modules[cls.__module__], "eager_attention_forward", None) for cls in type(module).__mro__)
    return next((function for function in found if function is not None), None)
