"""The arguments of the attention ops, in the order in which the native module reads them."""

from collections.abc import Sequence
from typing import Any

ARGUMENTS = """
    Tensor q, Tensor k, Tensor? v, Tensor? mask, Tensor? sinks, Tensor? k_rotary, Tensor? key_padding,
    Tensor? tree_mask, Tensor? q_offsets, Tensor? kv_offsets, Tensor? kv_lens, Tensor? page_table, Tensor? indices,
    Tensor? alibi_slopes, Tensor? k_scale, Tensor? v_scale, Tensor? rng, Tensor? status, Tensor[] param_tensors,
    str[] param_names, Scalar[] param_scalars, float? scale, str implementation, str layout, bool causal, str align,
    SymInt? align_offset, float? softcap, SymInt? window_left, SymInt? window_right, bool true_hides,
    str? score_expression, str? mask_expression, float dropout, bool deterministic, bool invariant, bool return_probs,
    SymInt? key_mass, str? qk_quant, str? pv_dtype, str? pv_accum, bool? smooth_k, SymInt? index_block, SymInt? v_dim,
    bool return_lse, bool check_indices
"""
# What the backward pass takes after those.
SAVED = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, bool mask_gradient"

NAMES = tuple(argument.split()[1] for argument in f"{ARGUMENTS}, {SAVED}".split(","))
AT = {name: position for position, name in enumerate(NAMES)}
# The tensors come first, and end with the list of them.
TENSORS = AT["param_tensors"] + 1


def replaced(args: Sequence[Any], **values: Any) -> tuple[Any, ...]:
    changed = list(args)
    for name, value in values.items():
        changed[AT[name]] = value
    return tuple(changed)


def arguments(**values: Any) -> tuple[Any, ...]:
    """The forward pass's arguments, from those that differ from the defaults."""
    switches = {name: False for kind, name in map(str.split, ARGUMENTS.split(",")) if kind == "bool"}
    lists: dict[str, Any] = {"param_tensors": [], "param_names": [], "param_scalars": []}
    others = {"implementation": "auto", "layout": "BNSD", "align": "bottom_right", "dropout": 0.0}
    return replaced([None] * AT["out"], **switches | lists | others | values)
