"""The torch ops of the steps. Each writes into tensors that it is given, so a compiler needs no shapes from it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import increment_version

from attnsmith import _native
from attnsmith._route import DIRECT, is_recorded, require_one_device, route

ROPE = "Tensor? cos, Tensor? sin, Tensor? positions, bool interleaved"
DESTINATION = "Tensor! k_cache, Tensor!? v_cache, Tensor slots, Tensor? k_scale, Tensor? v_scale"
WEIGHTS = "Tensor codes, Tensor? scales, Tensor? bias"


def _define(name: str, schema: str) -> Callable[..., None]:
    """`!` marks a tensor that is written. The native module reads the arguments in this order."""
    arguments = f"{schema}, Tensor!? status, bool check_indices".split(", ")
    names = [argument.split()[1] for argument in arguments]
    written = [position for position, argument in enumerate(arguments) if "!" in argument]
    aliased = (argument.replace("!", f"(a{position}!)") for position, argument in enumerate(arguments))
    op = torch.library.custom_op(
        f"attnsmith::{name}",
        lambda *args: _native.step(name, names[0], args),
        mutates_args=[names[position] for position in written],
        schema=f"({', '.join(aliased)}) -> ()",
    )
    op.register_fake(lambda *args: require_one_device(names[0], args[0], args))
    overload = getattr(torch.ops.attnsmith, name).default

    def run(*args: Any) -> None:
        if route(args) == DIRECT:
            _native.step(name, names[0], args)
            increment_version([args[position] for position in written if args[position] is not None])
        elif is_recorded(*args):
            raise NotImplementedError(f"`{name}` has no backward pass; call it under torch.no_grad()")
        else:
            overload(*args)

    return run


rotate = _define("rotate", f"Tensor q, Tensor! out, {ROPE}")
append = _define("append", f"Tensor k, Tensor v, Tensor? q, Tensor!? q_out, {DESTINATION}, {ROPE}")
restore = _define("restore", "Tensor cache, Tensor! out, Tensor? slots, Tensor? scale")
locate = _define(
    "locate",
    "Tensor kv_lens, SymInt pages, SymInt page_size, Tensor! slots, Tensor! positions, Tensor? page_table, "
    "Tensor? q_offsets",
)
page_table = _define("page_table", "Tensor token_slots, Tensor requests, Tensor kv_lens, SymInt page_size, Tensor! out")
merge = _define(
    "merge",
    "Tensor part_out, Tensor part_lse, Tensor? first_out, Tensor? first_lse, Tensor! out, Tensor! lse, str layout",
)
select_keys = _define(
    "select_keys",
    "Tensor mass, Tensor? kv_lens, SymInt keep, SymInt recent, int pool, bool average, Tensor! kept, Tensor! kept_lens",
)
compact = _define("compact", "Tensor! k_cache, Tensor!? v_cache, Tensor kept, Tensor? page_table")
project = _define("project", f"Tensor hidden, {WEIGHTS}, Tensor! out")
project_append = _define("project_append", f"Tensor hidden, {WEIGHTS}, Tensor! q_out, {DESTINATION}, {ROPE}")
