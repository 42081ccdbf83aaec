"""Context parallelism on `torch.distributed`: each rank holds a share of a sequence that outgrows one device."""

from attnsmith.distributed._ring import ring_attention
from attnsmith.distributed._split import causal_split, shard, unshard

__all__ = ["causal_split", "ring_attention", "shard", "unshard"]
