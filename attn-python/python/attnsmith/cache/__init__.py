"""Ready-made KV caches, for programs that don't keep their own.

For each step of a model, `extend` makes room for the new tokens. Each layer then runs `steps.append` to its
`destination`, and the cache's `attention`.
"""

from attnsmith._native import SequenceId
from attnsmith.cache._contiguous import ContiguousCache
from attnsmith.cache._layers import CacheShape
from attnsmith.cache._paged import PagedCache

__all__ = ["CacheShape", "ContiguousCache", "PagedCache", "SequenceId"]
