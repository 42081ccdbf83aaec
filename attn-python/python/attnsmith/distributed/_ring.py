"""Ring attention: keys and values go round the ranks, and each rank merges what its queries get from them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnsmith import _op
from attnsmith._autograd import run_backward
from attnsmith._convert import as_float32, require_axes
from attnsmith._merge import merge_into
from attnsmith._route import is_recorded
from attnsmith._schema import arguments
from attnsmith.distributed._pieces import Piece, Reach, SparseLists, Splits, dense_pieces
from attnsmith.distributed._split import Group, agree_on_split, every_split, token_count

AXES = {"BNSD": ("batch", "heads", "len", "dim"), "BSND": ("batch", "len", "heads", "dim")}
KEYS, GRADIENTS = 0, 2  # The first tags of the two transfers that can be under way at once.


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    group: Group = None,
    length: int | None = None,
    layout: str = "BNSD",
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    v_dim: int | None = None,
    indices: Tensor | None = None,
    index_block: int | None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Self-attention over a sequence that `shard` has dealt out. Every rank of the group calls it with its share.

    Args:
        length: The whole sequence's. Without it the ranks exchange their sizes first, which waits for the device.
        layout: "BNSD" or "BSND".
        indices: [batch, share, top_k], or with an axis of `kv_heads` before the last: positions in the whole sequence.

    The other keywords and the result are as in `attention`, for this rank's queries.
    """
    layout = layout.upper()
    if layout not in AXES:
        raise ValueError(f"`layout` is {layout}, but ring attention takes BNSD and BSND")
    dim, rank = AXES[layout].index("len"), dist.get_rank(group)
    given = {"q": q, "k": k} if v is None else {"q": q, "k": k, "v": v}
    held = [require_axes(name, tensor, *AXES[layout])[dim] for name, tensor in given.items()]
    splits = agree_on_split(q, dim, group) if length is None else every_split(length, group)
    share = token_count(splits[rank])
    if set(held) != {share}:
        raise ValueError(f"{', '.join(given)} have {held} tokens, but the share of rank {rank} is {share}; use `shard`")
    shared = {
        "layout": layout,
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": None if alibi_slopes is None else as_float32(alibi_slopes),
        "v_dim": v_dim,
        "dropout": dropout,
        "deterministic": deterministic,
        "return_lse": True,
    }
    ring = Ring(group, splits, dim, Reach(window_left, 0 if causal else window_right), shared)
    ring.rng = _op.draw_rng(q) if dropout else None
    sinks = None if sinks is None else as_float32(sinks)
    ring.check(q, k, v, sinks, window_left=window_left, window_right=window_right)
    if indices is not None or index_block is not None:
        ring.lists = _sparse_lists(ring, q.size(0), indices, 1 if index_block is None else index_block)
    if is_recorded(alibi_slopes):
        raise NotImplementedError("attnsmith has no backward pass for `alibi_slopes`; detach it")
    out, lse = _RingAttention.apply(ring, q, k, v, sinks)
    return (out, lse) if return_lse else out


def _sparse_lists(ring: "Ring", batch: int, indices: Tensor | None, block: int) -> SparseLists:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError("`indices` must be a tensor of int32 or int64")
    queries = [batch, token_count(ring.splits[ring.rank])]
    if list(indices.shape[:2]) != queries or indices.dim() not in (3, 4):
        raise ValueError(
            f"`indices` has shape {list(indices.shape)}; it must be {queries} and then [top_k] or [kv_heads, top_k]"
        )
    if block < 1:
        raise ValueError(f"`index_block` is {block}, but it must be at least 1")
    if ring.shared["alibi_slopes"] is not None:
        raise NotImplementedError("ring attention doesn't support `alibi_slopes` with `indices`; leave one out")
    return SparseLists(indices, block, ring.splits, ring.rank, ring.reach)


@dataclass
class Ring:
    """What both passes of one call share."""

    group: Group
    splits: Splits
    # The axis of the tokens.
    dim: int
    reach: Reach
    # Arguments of every piece's op.
    shared: dict[str, Any]
    rng: Tensor | None = None
    lists: SparseLists | None = None

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    def rows(self, tensor: Any, rows: range, dim: int | None = None) -> Any:
        return None if tensor is None else tensor.narrow(self.dim if dim is None else dim, rows.start, len(rows))

    @torch.no_grad()
    def check(self, q: Tensor, k: Tensor, v: Tensor | None, sinks: Tensor | None, **options: Any) -> None:
        """Refuses a bad call before any transfer starts, by making it without queries."""
        _op.run(arguments(q=self.rows(q, range(0)), k=k, v=v, sinks=sinks, rng=self.rng, **self.shared, **options))

    def calls(
        self, source: int, q: Tensor, kv: Sequence[Tensor], sinks: Tensor | None
    ) -> Iterator[tuple[Piece, tuple[Any, ...]]]:
        """The pieces over one rank's keys, with their op's arguments."""
        dense = dense_pieces(self.splits, self.rank, source, self.reach)
        for piece in dense if self.lists is None else self.lists.pieces(source):
            tensors = {name: self.rows(tensor, piece.keys) for name, tensor in zip("kv", kv, strict=False)}
            # Each query has one piece that holds its own key.
            if source == self.rank and piece.queries.start in piece.keys:
                tensors["sinks"] = sinks
            if self.rng is not None:
                # Ranks are usually seeded alike, and a piece counts its rows from 0.
                chunks = (2 * self.rank + bool(piece.queries.start), 2 * source + bool(piece.keys.start))
                tensors["rng"] = self.rng + (chunks[0] * 2 * len(self.splits) + chunks[1])
            yield piece, arguments(q=self.rows(q, piece.queries), **tensors, **self.shared, **piece.options)

    def visitors(self, kv: Sequence[Tensor]) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Each rank's keys and values, this one's first. The next are on their way while the caller works."""
        ranks = len(self.splits)
        for source in [(self.rank - step) % ranks for step in range(ranks)]:
            is_last = source == (self.rank + 1) % ranks
            arrive = None if is_last else self.pass_on(kv, source, KEYS)
            yield source, kv
            kv = [] if arrive is None else arrive()

    def pass_on(self, tensors: Sequence[Tensor], source: int, tag: int) -> Callable[[], list[Tensor]]:
        """Starts to send `source`'s tensors on. The result waits for those of the rank before `source`."""
        ranks, sent = len(self.splits), [tensor.contiguous() for tensor in tensors]
        if ranks == 1:
            return lambda: sent
        count = token_count(self.splits[(source - 1) % ranks])
        received = [t.new_empty((*t.shape[: self.dim], count, *t.shape[self.dim + 1 :])) for t in sent]
        ops = [
            dist.P2POp(op, tensor, group=self.group, tag=tag + which, group_peer=(self.rank + step) % ranks)
            for op, step, both in [(dist.isend, 1, sent), (dist.irecv, -1, received)]
            for which, tensor in enumerate(both)
            if tensor.numel()
        ]
        works = dist.batch_isend_irecv(ops) if ops else []

        def arrive() -> list[Tensor]:
            for work in works:
                work.wait()
            # What was sent has to live until now.
            ops.clear()
            return received

        return arrive


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor | None, sinks: Tensor | None) -> Any:
        v_dim = ring.shared["v_dim"] if v is None else v.size(-1)
        total = q.new_zeros((*q.shape[:-1], v_dim), dtype=torch.float32)
        lse = total.new_full((q.size(0), q.size(3 - ring.dim), q.size(ring.dim)), -math.inf)
        for source, kv in ring.visitors([k] if v is None else [k, v]):
            for piece, args in ring.calls(source, q, kv, sinks):
                part_out, part_lse = _op.run(args)
                so_far = ring.rows(total, piece.queries), ring.rows(lse, piece.queries, -1)
                merge_into(so_far, (part_out, part_lse), ring.shared["layout"])
        out = total.to(q.dtype)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        """With the whole output and LSE, each piece's backward pass gives its exact part of the gradients.

        The sums for a rank's keys follow them round the ring, one step behind, and end at home.
        """
        ring, (q, k, v, sinks, out, lse) = ctx.ring, ctx.saved_tensors
        if v is None or ring.lists is not None:
            raise NotImplementedError("attnsmith has no backward pass with `v_dim` or `indices`")
        grad_q = torch.zeros_like(q, dtype=torch.float32)
        grad_sinks = None if sinks is None else torch.zeros_like(sinks)
        # Nothing is on its way before the first step.
        arrive: Callable[[], list[Tensor]] = list
        for source, kv in ring.visitors([k, v]):
            sums = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in kv]
            for piece, args in ring.calls(source, q, kv, sinks):
                rows = partial(ring.rows, rows=piece.queries)
                saved = rows(out), rows(lse, dim=-1), rows(grad_out), rows(grad_lse, dim=-1)
                totals: list[Any] = [rows(grad_q), *(ring.rows(total, piece.keys) for total in sums), grad_sinks]
                for total, part in zip(totals, run_backward((*args, *saved, False)), strict=False):
                    total.add_(part)
            for total, earlier in zip(sums, arrive(), strict=False):
                total.add_(earlier)
            arrive = ring.pass_on(sums, source, GRADIENTS)
        grad_k, grad_v = arrive()
        return None, grad_q.to(q.dtype), grad_k.to(k.dtype), grad_v.to(v.dtype), grad_sinks
