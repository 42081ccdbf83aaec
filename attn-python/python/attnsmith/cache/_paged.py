"""A paged cache with its memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnsmith import steps
from attnsmith._convert import require_axes
from attnsmith._native import PageAllocator, SequenceId
from attnsmith.cache._layers import CacheShape, Layers, Scale, require_counts


class PagedCache:
    """A paged cache for all the layers of a model. Its tensors and tables never move, so a captured graph stays valid.

    A call that is refused changes nothing.

    Args:
        pages, page_size: It has room for their product of tokens in all.
        max_len: The most keys in a sequence, which sets the page table's width. The default is the whole cache.
        max_batch, max_tokens: The most sequences, and the most new tokens, in a step.
    """

    def __init__(
        self,
        shape: CacheShape,
        pages: int,
        page_size: int = 16,
        *,
        max_len: int | None = None,
        max_batch: int = 64,
        max_tokens: int = 8192,
        device: torch.device | str | None = None,
    ) -> None:
        require_counts(1, pages=pages, page_size=page_size, max_batch=max_batch, max_tokens=max_tokens)
        self._max_len = pages * page_size if max_len is None else min(max_len, pages * page_size)
        require_counts(1, max_len=self._max_len)
        self._pages, self._page_size = pages, page_size
        self._allocator = PageAllocator(pages, page_size)
        self._layers = Layers(shape, pages, page_size, device)
        # The slots, the positions, the queries' offsets and the lengths, in one tensor so that one copy sends them.
        self._sizes = [max_tokens, max_tokens, max_batch + 1, max_batch]
        self._lists = torch.zeros(sum(self._sizes), dtype=torch.int32, device=device)
        self._slots, self._positions, self._q_offsets, self._kv_lens = self._lists.split(self._sizes)
        self._table = self._lists.new_zeros(max_batch, -(-self._max_len // page_size))
        # What the lists describe. It ends when one of its sequences loses keys, and so perhaps pages.
        self._batch: dict[SequenceId, int] | None = None
        self._rows = self._tokens = 0

    def free_pages(self) -> int:
        """The pages that no sequence has."""
        return self._allocator.free_pages()

    def pages_needed(self, batch: Mapping[SequenceId, int]) -> int:
        """The free pages that `extend` would take, so that a scheduler can ask first."""
        return self._allocator.pages_needed(_entries(batch))

    def length(self, sequence: SequenceId) -> int:
        """A sequence's keys."""
        return self._allocator.len(sequence)

    def position(self, sequence: SequenceId) -> int:
        """The position of a sequence's next token: its length, and the keys that compression dropped."""
        return self._allocator.position(sequence)

    def set_scales(self, layer: int, k: Scale, v: Scale) -> None:
        """Sets a layer's FP8 scales, one or one for each head, before anything is stored. They start as 1."""
        self._layers.set_scales(layer, k, v, is_empty=self.free_pages() == self._pages)

    def create(self) -> SequenceId:
        """Starts an empty sequence."""
        return self._allocator.create()

    def fork(self, parent: SequenceId, length: int) -> SequenceId:
        """Starts a sequence that shares the first keys of another, which must have been appended in every layer."""
        require_counts(0, length=length)
        return self._allocator.fork(parent, length)

    def truncate(self, sequence: SequenceId, length: int) -> None:
        """Keeps a sequence's first keys, as after a rejected draft."""
        require_counts(0, length=length)
        self._allocator.truncate(sequence, length)
        self._end_batch_of(sequence)

    def free(self, sequence: SequenceId) -> None:
        """Ends a sequence."""
        self._allocator.free(sequence)
        self._end_batch_of(sequence)

    def extend(self, batch: Mapping[SequenceId, int], rows: int | None = None) -> None:
        """Starts a step: makes room for each sequence's number of new tokens, and sends the tables to the device.

        Empty sequences pad the batch to `rows`, so that one graph serves many batches.
        """
        entries, rows = _entries(batch), len(batch) if rows is None else rows
        self._require_room(entries, rows)
        copies, lists = self._allocator.extend(entries)
        self._batch, self._rows, self._tokens = None, rows, len(lists[0])
        self._layers.copy_pages(copies)
        host = torch.empty_like(self._lists, device="cpu")
        for part, values, padding in zip(host.split(self._sizes), lists, [-1, 0, self._tokens, 0], strict=True):
            part.fill_(padding)[: len(values)] = torch.tensor(values, dtype=torch.int32, device="cpu")
        self._lists.copy_(host)
        pages = [self._allocator.pages(sequence) for sequence in batch]
        if width := max(map(len, pages), default=0):
            self._table[: len(pages), :width] = self._layers.integers([its + [0] * (width - len(its)) for its in pages])
        self._batch = dict(batch)

    def destination(self, layer: int, tokens: int) -> tuple[steps.Destination, Tensor]:
        """Where a layer's new keys and values go, and their positions for RoPE. Tokens past the batch's are padding."""
        self._require_batch()
        if not self._tokens <= tokens <= len(self._slots):
            raise ValueError(f"`tokens` is {tokens}, but it must be {self._tokens} to {len(self._slots)}")
        return self._layers.destination(layer, self._slots[:tokens]), self._positions[:tokens]

    def attention(self, layer: int, q: Tensor, **options: Any) -> Any:
        """`attnsmith.attention` of the step's [tokens, q_heads, dim] queries over a layer."""
        self._require_batch()
        if require_axes("q", q, "tokens", "q_heads", "dim")[0] < self._tokens:
            raise ValueError(f"`q` has {len(q)} tokens, but the batch has {self._tokens}")
        rows = self._rows
        lists = {"q_offsets": self._q_offsets[: rows + 1], "kv_lens": self._kv_lens[:rows]}
        return self._layers.attention(layer, q, layout="TND", page_table=self._table[:rows], **lists, **options)

    def restore(self, layer: int, sequence: SequenceId, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A sequence's keys and values in a layer, as new tensors of [length, kv_heads, dim]."""
        firsts = self._layers.integers(self._allocator.pages(sequence))[:, None] * self._page_size
        slots = firsts + torch.arange(self._page_size, device=firsts.device)
        return self._layers.restore(layer, slots.flatten()[: self.length(sequence)], dtype)

    def compress(
        self,
        sequence: SequenceId,
        mass: Sequence[Tensor],
        keep: int,
        recent: int,
        *,
        pool: int = 7,
        average: bool = False,
    ) -> None:
        """Drops all but `keep` of a sequence's keys, as `steps.select_keys` chooses. Its positions go on as they were.

        `mass` has each layer's `key_mass` for this sequence: [1, kv_heads, keys].
        """
        length = self.length(sequence)
        kept = self._layers.select(mass, [length], keep, recent, pool=pool, average=average)
        if length > keep:
            self._layers.copy_pages(self._allocator.unshare(sequence, keep))
            self._end_batch_of(sequence)
            self._layers.compact(kept, self._layers.integers([self._allocator.pages(sequence)]))
            self._allocator.compressed(sequence, keep, recent)

    def _require_batch(self) -> None:
        if self._batch is None:
            raise ValueError(
                "the cache has no batch, or one of its sequences has been shortened or freed; call `extend`"
            )

    def _end_batch_of(self, sequence: SequenceId) -> None:
        if self._batch is not None and sequence in self._batch:
            self._batch = None

    def _require_room(self, batch: list[tuple[SequenceId, int]], rows: int) -> None:
        require_counts(len(batch), rows=rows)
        if rows > len(self._table):
            raise ValueError(f"the batch has {rows} sequences, but the cache's `max_batch` is {len(self._table)}")
        if (total := sum(tokens for _, tokens in batch)) > len(self._slots):
            raise ValueError(f"the batch has {total} new tokens, but the cache's `max_tokens` is {len(self._slots)}")
        for sequence, tokens in batch:
            if (length := self.length(sequence) + tokens) > self._max_len:
                raise ValueError(
                    f"the cache is full: {sequence} would have {length} keys, but the most is {self._max_len}"
                )


def _entries(batch: Mapping[SequenceId, int]) -> list[tuple[SequenceId, int]]:
    if not isinstance(batch, Mapping):
        raise TypeError(f"`batch` must be a dict from sequences to their new tokens, not {type(batch).__name__}")
    for tokens in batch.values():
        require_counts(0, tokens=tokens)
    return list(batch.items())
