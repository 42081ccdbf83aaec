"""Counts of the calls that transformers has made, and of the decisions about 8 bits."""

from collections import defaultdict

from typing_extensions import NotRequired, TypedDict

from attnsmith._host import logger
from attnsmith._route import constant_result


class Stats(TypedDict):
    """See `stats`."""

    served: int
    passed_on: dict[str, int]
    int8: NotRequired[int]
    exact: NotRequired[dict[str, int]]


# By reason for passing a call on, or None.
_counts: defaultdict[str | None, int] = defaultdict(int)
# By reason for the exact kernel, or None.
_int8_counts: defaultdict[str | None, int] = defaultdict(int)
_reported: set[str] = set()


def stats(*, reset: bool = False) -> Stats:
    """Counts since the start or the last reset.

    `served` and `passed_on` count the attention calls of transformers' models that attnsmith's kernels ran, and by
    reason those that went to torch. Once `sageattn` or "attnsmith-int8" has been used, `int8` counts the calls in 8 bits,
    and `exact` the others by reason. Under `torch.compile` a call counts when it is traced, and not each time that it runs.
    """
    found: Stats = {"served": _counts.get(None, 0), "passed_on": _by_reason(_counts)}
    if _int8_counts:
        found |= {"int8": _int8_counts.get(None, 0), "exact": _by_reason(_int8_counts)}
    if reset:
        _counts.clear()
        _int8_counts.clear()
    return found


def _by_reason(counts: dict[str | None, int]) -> dict[str, int]:
    return {reason: n for reason, n in counts.copy().items() if reason is not None}


# Compiled code that read the counts would be compiled again whenever they changed.
@constant_result
def count(reason: str | None) -> None:
    _counts[reason] += 1
    if reason is not None and reason not in _reported:
        _reported.add(reason)
        hint = " For inference, use torch.no_grad() and model.eval()." if reason in ("gradients", "dropout") else ""
        logger.warning("attnsmith passes calls on to torch because of: %s. See attnsmith.stats().%s", reason, hint)


@constant_result
def count_int8(reason: str | None) -> None:
    _int8_counts[reason] += 1
