"""The calls by which a rank's queries attend to another rank's keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnsmith.distributed._split import token_count

Splits = list[tuple[range, range]]

# A sparse call's lists are padded to its longest, and the share of each rank's keys drifts along a chunk. So a chunk's
# queries go in several bands, each with enough rows to fill a GPU.
BANDS, LEAST_BAND = 8, 512


class Reach(NamedTuple):
    """The most keys before and after a query that it sees, where there is a limit."""

    left: int | None
    right: int | None


class Piece(NamedTuple):
    """One call."""

    # Rows of this rank's share, and of the other's.
    queries: range
    keys: range
    # Arguments of the op.
    options: dict[str, Any]


def dense_pieces(splits: Splits, rank: int, source: int, reach: Reach) -> Iterator[Piece]:
    """One for each pair of chunks with a visible key. It has only the masks that hide some of its keys."""
    for queries, q_chunk in _rows(splits[rank]):
        for keys, kv_chunk in _rows(splits[source]):
            behind, ahead = q_chunk[-1] - kv_chunk[0], kv_chunk[-1] - q_chunk[0]
            if (reach.left is not None and -ahead > reach.left) or (reach.right is not None and -behind > reach.right):
                continue
            options: dict[str, Any] = {"align_offset": q_chunk.start - kv_chunk.start}
            if reach.left is not None and behind > reach.left:
                options["window_left"] = reach.left
            if reach.right is not None and ahead > reach.right:
                options |= {"window_right": reach.right} if reach.right else {"causal": True}
            yield Piece(queries, keys, options)


class SparseLists:
    """A rank's lists of positions, sorted by the rank that holds each key, so that a call has only the keys at hand."""

    def __init__(self, indices: Tensor, block: int, splits: Splits, rank: int, reach: Reach) -> None:
        positions, ranks = _visible(indices, block, splits, rank, reach), len(splits)
        # The last entry, which -1 reads, is for no key.
        length = sum(map(token_count, splits))
        holder, row = (torch.full((length + 1,), ranks, dtype=torch.int32, device=indices.device) for _ in range(2))
        for source, chunks in enumerate(splits):
            for rows, chunk in _rows(chunks):
                holder[chunk.start : chunk.stop] = source
                row[chunk.start : chunk.stop] = torch.arange(rows.start, rows.stop, device=indices.device)
        holders, order = holder[positions].sort(stable=True)
        sources = torch.arange(ranks + 1, dtype=torch.int32, device=indices.device)
        self.rows = row[positions].gather(-1, order)
        self.starts = torch.searchsorted(holders, sources.expand(*holders.shape[:-1], -1).contiguous())
        self.splits, self.rank = splits, rank
        # For each band of queries, its longest list for each source. Reading them waits for the device.
        counts = self.starts.diff()
        self.widths = [
            (band, counts.narrow(1, band.start, len(band)).flatten(0, -2).amax(0).tolist())
            for rows, _ in _rows(splits[rank])
            for band in _bands(rows)
        ]

    def pieces(self, source: int) -> Iterator[Piece]:
        for queries, widths in self.widths:
            # The rank's own keys always get a call, since that one has the sinks.
            if widths[source] == 0 and source != self.rank:
                continue
            rows, starts = (tensor.narrow(1, queries.start, len(queries)) for tensor in (self.rows, self.starts))
            entries = starts[..., source, None] + torch.arange(widths[source], device=rows.device)
            listed = rows.gather(-1, entries.clamp(max=rows.size(-1) - 1))
            indices = listed.masked_fill(entries >= starts[..., source + 1, None], -1)
            yield Piece(queries, range(token_count(self.splits[source])), {"indices": indices})


def _bands(rows: range) -> list[range]:
    count = min(BANDS, max(1, len(rows) // LEAST_BAND))
    return [rows[len(rows) * band // count : len(rows) * (band + 1) // count] for band in range(count)]


def _visible(indices: Tensor, block: int, splits: Splits, rank: int, reach: Reach) -> Tensor:
    """Single positions, with -1 for those out of a query's reach."""
    length, device = sum(map(token_count, splits)), indices.device
    indices = indices.long()
    if (is_bad := (indices < -1) | (indices >= -(-length // block))).any():
        at = is_bad.nonzero()[0].tolist()
        raise ValueError(f"indices{at} is {int(indices[tuple(at)])}, but the sequence has {length} keys; -1 is none")
    keys = (indices[..., None] * block + torch.arange(block, device=device)).flatten(-2)
    queries = torch.cat([torch.arange(chunk.start, chunk.stop, device=device) for chunk in splits[rank]])
    ahead = keys - queries.view(-1, *[1] * (keys.dim() - 2))
    is_hidden = (keys < 0) | (keys >= length)
    if reach.left is not None:
        is_hidden |= -ahead > reach.left
    if reach.right is not None:
        is_hidden |= ahead > reach.right
    return keys.masked_fill(is_hidden, -1)


def _rows(chunks: tuple[range, range]) -> list[tuple[range, range]]:
    """For each chunk that has tokens, its rows in the share and its positions in the sequence."""
    early, late = chunks
    both = [(range(len(early)), early), (range(len(early), len(early) + len(late)), late)]
    return [(rows, chunk) for rows, chunk in both if chunk]
