"""A cache in which each sequence's keys lie together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnsmith import steps
from attnsmith._convert import require_axes
from attnsmith._native import PageAllocator, SequenceId
from attnsmith.cache._layers import CacheShape, Layers, Scale, require_counts

MOST_SLOTS = 2**29


class ContiguousCache:
    """A cache for a fixed batch, which grows by `block` tokens at a time. A call that is refused changes nothing.

    Its tensors move when it grows, so a captured graph needs a block that no sequence outgrows.
    """

    def __init__(
        self, shape: CacheShape, batch: int, block: int = 256, *, device: torch.device | str | None = None
    ) -> None:
        require_counts(1, batch=batch, block=block)
        self._block = self._capacity = block
        self._layers = Layers(shape, batch, block, device)
        # It keeps the lengths and the positions. Each sequence is one page, which is as long as can be.
        self._allocator = PageAllocator(batch, MOST_SLOTS // batch)
        self._sequences = [self._allocator.create() for _ in range(batch)]
        self._kv_lens = self._layers.integers([0] * batch)
        # The slots and the positions, as [2, batch * q_len].
        self._lists = self._kv_lens.new_empty(2, 0)
        self._q_len: int | None = None

    def capacity(self) -> int:
        """The keys that each sequence has room for."""
        return self._capacity

    def length(self, sequence: int) -> int:
        """A sequence's keys."""
        return self._allocator.len(self._id(sequence))

    def position(self, sequence: int) -> int:
        """The position of a sequence's next token: its length, and the keys that compression dropped."""
        return self._allocator.position(self._id(sequence))

    def set_scales(self, layer: int, k: Scale, v: Scale) -> None:
        """Sets a layer's FP8 scales, one or one for each head, before anything is stored. They start as 1."""
        self._layers.set_scales(layer, k, v, is_empty=not any(self._lengths()))

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps a sequence's first keys, as after a rejected draft."""
        require_counts(0, length=length)
        self._allocator.truncate(self._id(sequence), length)
        self._q_len = None

    def extend(self, tokens: Sequence[int]) -> None:
        """Starts a step: makes room for each sequence's number of new tokens.

        The step's `q_len` is the largest of them. A sequence with fewer is padded on the left, and the output of
        padding means nothing.
        """
        if len(tokens) != len(self._sequences):
            raise ValueError(f"`tokens` has {len(tokens)} counts, but the cache has {len(self._sequences)} sequences")
        for count in tokens:
            require_counts(0, tokens=count)
        longest, q_len = max(map(sum, zip(self._lengths(), tokens, strict=True))), max(tokens)
        if longest > MOST_SLOTS // len(tokens):
            raise ValueError(f"a sequence would have {longest} keys, but the most is {MOST_SLOTS // len(tokens)}")
        self._resize(max(longest, self._capacity))
        _, (_, positions, offsets, lens) = self._allocator.extend(list(zip(self._sequences, tokens, strict=True)))
        lists: list[list[int]] = [[], []]
        for row, (count, length, offset) in enumerate(zip(tokens, lens, offsets, strict=False)):
            end = row * self._capacity + length
            lists[0] += [*[-1] * (q_len - count), *range(end - count, end)]
            lists[1] += [*[0] * (q_len - count), *positions[offset : offset + count]]
        if self._lists.size(1) != len(lists[0]):
            self._lists = self._lists.new_empty(2, len(lists[0]))
        self._lists.copy_(self._layers.integers(lists))
        self._kv_lens.copy_(self._layers.integers(lens))
        self._q_len = q_len

    def destination(self, layer: int) -> tuple[steps.Destination, Tensor]:
        """Where a layer's `batch * q_len` new keys and values go, and their positions for RoPE."""
        self._require_step()
        return self._layers.destination(layer, self._lists[0]), self._lists[1]

    def attention(self, layer: int, q: Tensor, **options: Any) -> Any:
        """`attnsmith.attention` of the step's [batch, q_len, q_heads, dim] queries over a layer."""
        self._require_step()
        if require_axes("q", q, "batch", "q_len", "q_heads", "dim")[1] != self._q_len:
            raise ValueError(f"`q` has {q.size(1)} queries a sequence, but the step has {self._q_len}")
        return self._layers.attention(layer, q, layout="BSND", kv_lens=self._kv_lens, **options)

    def restore(self, layer: int, sequence: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A sequence's keys and values in a layer, as new tensors of [length, kv_heads, dim]."""
        first = sequence * self._layers.pair(layer)[0].size(1)
        slots = torch.arange(self.length(sequence), device=self._layers.device) + first
        return self._layers.restore(layer, slots, dtype)

    def compress(self, mass: Sequence[Tensor], keep: int, recent: int, *, pool: int = 7, average: bool = False) -> None:
        """Drops all but `keep` of each sequence's keys, as `steps.select_keys` chooses, and gives their memory back.

        `mass` has each layer's `key_mass`. Positions go on as they were.
        """
        kept = self._layers.select(mass, self._lengths(), keep, recent, pool=pool, average=average)
        if max(self._lengths()) > keep:
            self._layers.compact(kept, None)
            for sequence in self._sequences:
                self._allocator.compressed(sequence, keep, recent)
            self._resize(keep)

    def _lengths(self) -> list[int]:
        return [self._allocator.len(sequence) for sequence in self._sequences]

    def _id(self, sequence: int) -> SequenceId:
        if not 0 <= sequence < len(self._sequences):
            raise ValueError(f"`sequence` is {sequence}, but the cache has {len(self._sequences)}, numbered from 0")
        return self._sequences[sequence]

    def _resize(self, keys: int) -> None:
        capacity = -(-keys // self._block) * self._block
        # If memory runs out midway, the layers differ until `extend` tries again, and no step is under way.
        self._q_len = None
        self._layers.resize_pages(capacity)
        self._capacity = capacity

    def _require_step(self) -> None:
        if self._q_len is None:
            raise ValueError("the cache has no step, or a sequence has been shortened since; call `extend`")
