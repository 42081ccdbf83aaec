"""Generated attention kernels for PyTorch, on CPUs and NVIDIA GPUs."""

from attnsmith import _native, cache, steps
from attnsmith._attention import alibi_slopes, attention, check_status, explain
from attnsmith._flash import flash_attn_func, flash_attn_varlen_func
from attnsmith._int8 import sageattn
from attnsmith._kvcache import flash_attn_with_kvcache
from attnsmith._merge import merge
from attnsmith._sdpa import scaled_dot_product_attention
from attnsmith._stats import stats
from attnsmith._warm import warm

__version__: str = _native.VERSION

__all__ = [
    "alibi_slopes",
    "attention",
    "cache",
    "check_status",
    "explain",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "merge",
    "sageattn",
    "scaled_dot_product_attention",
    "stats",
    "steps",
    "warm",
]
