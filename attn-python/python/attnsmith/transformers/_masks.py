"""The mask function: it recognises transformers' own patterns, and describes them without building them."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as masking
from transformers.utils.import_utils import is_tracing

from attnsmith.transformers._compact import CompactMask, Pattern

MaskFunction = Callable[..., Any]


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking.causal_mask_function,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    """Means what `sdpa_mask` does, or `eager_mask` for a model that may not understand that."""
    is_boolean = _takes_sdpa_masks(type(kwargs.get("config")).__module__)
    # One query's dense mask is no larger than its description.
    found = None if q_length == 1 or is_tracing(attention_mask) else _recognise(mask_function)
    if found is None or not _fits(*found, q_length, kv_length, q_offset, kv_offset):
        dense = masking.sdpa_mask if is_boolean else masking.eager_mask
        return dense(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,  # type: ignore[arg-type]
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            **kwargs,
        )

    pattern, documents = found
    padding = masking.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:batch_size, kv_offset : kv_offset + kv_length].bool()
        padding = None if padding.all() else padding.clone()
    if padding is None and documents is None:
        if pattern == Pattern() and kwargs.get("allow_is_bidirectional_skip", False):
            return None
        is_square = q_length == kv_length and isinstance(q_offset, int) and q_offset == kv_offset
        if pattern == Pattern(causal=True) and is_square and is_boolean and kwargs.get("allow_is_causal_skip", True):
            return None
    device = torch.device(kwargs.get("device", "cpu"))
    # A static cache's offset is a tensor that the first layer advances, so it is read now.
    in_use = q_offset - kv_offset + q_length if pattern.causal else kv_length
    return CompactMask(
        (batch_size, 1, q_length, kv_length),
        torch.bool if is_boolean else kwargs.get("dtype", torch.float32),
        device,
        pattern,
        padding=padding,
        kv_lens=(torch.zeros(batch_size, dtype=torch.int32, device=device) + in_use).int(),
        documents=None if documents is None else documents.int(),
    )


def _fits(
    pattern: Pattern, documents: Tensor | None, q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int
) -> bool:
    """Whether the last query is at the last key that the mask shows, where that matters."""
    if isinstance(q_offset, Tensor):
        # A static cache, which holds its queries' keys.
        return documents is None and q_offset.dim() == 0 and (pattern.causal or pattern == Pattern())
    if documents is not None:
        return q_offset == kv_offset == 0 and q_length == kv_length == documents.size(-1)
    in_use = q_offset - kv_offset + q_length
    return pattern == Pattern() or in_use == kv_length or (pattern.causal and 0 <= in_use < kv_length)


def _recognise(mask_function: MaskFunction) -> tuple[Pattern, Tensor | None] | None:
    """The pattern and the packed sequences' numbers, if the function is made of nothing else."""
    causal, is_renumbered, documents = False, False, None
    lefts, rights = [], []
    for maker, captured in _terms(mask_function):
        if maker == "causal_mask_function":
            causal = True
        elif maker == "sliding_window_overlay":
            lefts.append(captured["sliding_window"] - 1)
        elif maker == "sliding_window_bidirectional_overlay":
            lefts.append(captured["sliding_window"])
            rights.append(captured["sliding_window"])
        elif maker == "packed_sequence_mask_function" and documents is None:
            documents = captured["packed_sequence_mask"]
        elif maker == "remap_positions_for_packed_sequence":
            is_renumbered = True
        elif maker != "bidirectional_mask_function":
            return None
    # Renumbering keeps the distances within each packed sequence, but not those between them.
    if (is_renumbered and documents is None) or not all(type(keys) is int and keys >= 0 for keys in lefts):
        return None
    return Pattern(causal, min(lefts, default=None), min(rights, default=None)), documents


def _terms(function: MaskFunction) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """For each function of a conjunction, its maker in `masking_utils` if it has one, and what it captured."""
    if getattr(function, "__globals__", None) is not vars(masking):
        yield None, {}
        return
    maker = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells}
    if maker == "and_masks":
        for term in captured["mask_functions"]:
            yield from _terms(term)
        return
    yield maker, captured
    if maker == "remap_positions_for_packed_sequence":
        yield from _terms(captured["mask_function"])


_sdpa_models: dict[str, bool] = {}


@torch.compiler.assume_constant_result
def _takes_sdpa_masks(config_module: str) -> bool:
    """Whether a model takes a bool mask, and None for a causal one.

    transformers lets any model have any registered implementation. One with attention code of its own would add a
    bool mask to its scores, and would take None for no mask.
    """
    if config_module not in _sdpa_models:
        name = config_module.replace(".configuration_", ".modeling_")
        names = vars(sys.modules[name]) if name in sys.modules else {}
        classes = [value for value in names.values() if isinstance(value, type) and value.__module__ == name]
        supports = [value._supports_sdpa for value in classes if hasattr(value, "_supports_sdpa")]
        _sdpa_models[config_module] = "ALL_ATTENTION_FUNCTIONS" in names and bool(supports) and all(supports)
    return _sdpa_models[config_module]
