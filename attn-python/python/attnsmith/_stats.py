"""Counts of the calls that transformers has made."""

from collections import defaultdict
from typing import TypedDict

from attnsmith._host import logger


class Stats(TypedDict):
    """The calls that attnsmith's kernels served, and by reason those that went to torch."""

    served: int
    passed_on: dict[str, int]


# By reason for passing a call on, or None.
_counts: defaultdict[str | None, int] = defaultdict(int)
_reported: set[str] = set()


def stats(*, reset: bool = False) -> Stats:
    """The attention calls of models with `attn_implementation="attnsmith"`, since the start or the last reset.

    Under `torch.compile` a call counts when it is traced, and not each time that it runs.
    """
    counts = _counts.copy()
    if reset:
        _counts.clear()
    return {"served": counts[None], "passed_on": {reason: n for reason, n in counts.items() if reason is not None}}


def count(reason: str | None) -> None:
    _counts[reason] += 1
    if reason is not None and reason not in _reported:
        _reported.add(reason)
        hint = " It can't give attention weights while training." if reason in ("gradients", "dropout") else ""
        logger.warning("attnsmith passes calls on to torch because of: %s. See attnsmith.stats().%s", reason, hint)
