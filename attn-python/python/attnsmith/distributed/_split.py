"""Which tokens each rank holds."""

import torch
import torch.distributed as dist
from torch import Tensor

from attnsmith import _native

Group = dist.ProcessGroup | None


def causal_split(length: int, ranks: int, rank: int) -> tuple[range, range]:
    """The tokens that a rank takes: an early chunk and its mirror, so that all ranks have about the same causal work."""
    if min(length, ranks, rank) < 0:
        raise ValueError(f"`length`, `ranks` and `rank` are {length}, {ranks} and {rank}, but none can be negative")
    early, late = _native.causal_split(length, ranks, rank)
    return range(*early), range(*late)


def shard(tensor: Tensor, dim: int, group: Group = None) -> Tensor:
    """This rank's tokens of a whole sequence, which lies along `dim`. Its positions are `shard(arange(length), 0)`."""
    chunks = causal_split(tensor.size(dim), dist.get_world_size(group), dist.get_rank(group))
    return torch.cat([tensor.narrow(dim, chunk.start, len(chunk)) for chunk in chunks], dim)


@torch.no_grad()
def unshard(share: Tensor, dim: int, group: Group = None) -> Tensor:
    """The whole sequence, on every rank, from each one's share. It has no gradients."""
    splits = agree_on_split(share, dim, group)
    shape = list(share.shape)
    # The collective needs equal sizes.
    shape[dim] = max(map(token_count, splits))
    padded = share.new_zeros(shape)
    padded.narrow(dim, 0, share.size(dim)).copy_(share)
    shares = [torch.empty_like(padded) for _ in splits]
    dist.all_gather(shares, padded, group)
    earlies = [its.narrow(dim, 0, len(early)) for its, (early, _) in zip(shares, splits, strict=True)]
    lates = [its.narrow(dim, len(early), len(late)) for its, (early, late) in zip(shares, splits, strict=True)]
    return torch.cat(earlies + lates[::-1], dim)


def token_count(chunks: tuple[range, range]) -> int:
    return sum(map(len, chunks))


def every_split(length: int, group: Group) -> list[tuple[range, range]]:
    ranks = dist.get_world_size(group)
    return [causal_split(length, ranks, rank) for rank in range(ranks)]


def agree_on_split(share: Tensor, dim: int, group: Group) -> list[tuple[range, range]]:
    """Each rank's chunks, from the sizes of their shares. If those are wrong, every rank raises, and none hangs."""
    counts = share.new_zeros(dist.get_world_size(group), dtype=torch.int64)
    counts[dist.get_rank(group)] = share.size(dim)
    dist.all_reduce(counts, group=group)
    held = counts.tolist()
    splits = every_split(sum(held), group)
    if held != (needed := list(map(token_count, splits))):
        raise ValueError(f"the ranks hold {held} tokens, but the split of {sum(held)} is {needed}; use `shard`")
    return splits
