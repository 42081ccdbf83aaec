"""What each rank runs under torchrun: ring attention against the same call in one process."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from plain import plain

from attnsmith import _op, attention
from attnsmith._schema import AT
from attnsmith.distributed import _pieces, ring_attention, shard, unshard


def draw(length, layout="BNSD", dtype=torch.float32):
    """Q, K, V and the output's gradient."""
    tensors = [torch.randn(2, heads, length, dim).to(dtype) for heads, dim in [(4, 16), (2, 16), (2, 8), (4, 8)]]
    return [t.transpose(1, 2) for t in tensors] if layout == "BSND" else tensors


def assert_close(got, want):
    tolerance = 2e-5 if want.dtype == torch.float32 else 4e-2
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)


def check_both_passes(length, layout="BNSD", dtype=torch.float32, group=None, **options):
    (*qkv, grad), grad_lse, dim = draw(length, layout, dtype), torch.randn(2, 4, length), layout.index("S")
    leaves = [tensor.requires_grad_() for tensor in [*qkv, torch.randn(4)]]
    options |= {"layout": layout, "sinks": leaves[3], "return_lse": True}
    want = attention(*qkv, **options)
    got = ring_attention(*(shard(tensor, dim, group) for tensor in qkv), group=group, **options)
    assert_close(unshard(got[0], dim, group), want[0])
    assert_close(unshard(got[1], 2, group), want[1])
    ours = torch.autograd.grad(got, leaves, (shard(grad, dim, group), shard(grad_lse, 2, group)))
    for found, whole in zip(ours, torch.autograd.grad(want, leaves, (grad, grad_lse)), strict=True):
        total = found.float().contiguous()
        dist.all_reduce(total, group=group)
        torch.testing.assert_close(
            total, whole.float(), **dict.fromkeys(["atol", "rtol"], 1e-4 if dtype == torch.float32 else 0.1)
        )


def check_sparse(length, heads, block, latent, **options):
    q, k, v, _ = draw(length)
    indices = torch.rand(2, length, *heads, -(-length // block)).topk(9).indices
    indices[..., 4] = -1
    options |= {"index_block": block} | ({"v_dim": 8} if latent else {"sinks": torch.randn(4)})
    kv = [k] if latent else [k, v]
    got = ring_attention(*(shard(t, 2) for t in (q, *kv)), indices=shard(indices, 1), length=length, **options)
    assert_close(unshard(got, 2), attention(q, *kv, indices=indices, **options))


def check_dropout(length=48):
    """With the identity for values, the output shows the mask."""
    (q, k), v, grad = torch.randn(2, 1, 1, length, 16), torch.eye(length)[None, None], torch.randn(1, 1, length, length)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    out = ring_attention(*(shard(tensor, 2) for tensor in leaves), dropout=0.5)
    kept = unshard(out, 2) != 0
    chunk = length // dist.get_world_size() // 2
    blocks = kept[0, 0].unfold(0, chunk, chunk).unfold(1, chunk, chunk).flatten(2).flatten(0, 1)
    assert 0.45 < kept.float().mean() < 0.55 and len(blocks.unique(dim=0)) == len(blocks)
    want = torch.autograd.grad((2 * kept * plain(q, k, v)[2]) @ v, leaves, grad)
    for found, whole in zip(torch.autograd.grad(out, leaves, shard(grad, 2)), want, strict=True):
        dist.all_reduce(found)
        assert_close(found, whole)


def pairs_in(args):
    """Of a query and a key, in one call."""
    if args[AT["indices"]] is not None:
        return int((args[AT["indices"]][0] >= 0).sum())
    pairs = torch.ones(args[AT["q"]].size(2), args[AT["k"]].size(2), dtype=torch.int64)
    return int((pairs.tril(args[AT["align_offset"]]) if args[AT["causal"]] else pairs).sum())


def check_balance(length, **options):
    """Returns the work of all ranks together."""
    with mock.patch.object(_op, "run", wraps=_op.run) as run:
        ring_attention(*(shard(tensor, 2) for tensor in draw(length)[:3]), causal=True, **options)
    work = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    work[dist.get_rank()] = sum(pairs_in(args) for (args,), _ in run.call_args_list)
    dist.all_reduce(work)
    assert work.max() < 1.05 * work.min()
    return work.sum()


def earlier_keys(length, top_k):
    """Lists as a causal indexer gives them."""
    scores, keys = torch.rand(length, length).add_(1).tril().topk(top_k)
    return keys.masked_fill(scores == 0, -1).expand(2, -1, -1)


def check_refusals():
    q, k, v, _ = (shard(tensor, 2) for tensor in draw(40))
    with pytest.raises(ValueError, match="the ranks hold"):
        ring_attention(q[:, :, : 3 * dist.get_rank()], k, v)
    with pytest.raises(ValueError, match="the share of rank"):
        ring_attention(q, k, v, length=80)
    with pytest.raises(ValueError, match="head dim"):
        ring_attention(q, v, v)
    with pytest.raises(ValueError, match=r"indices\[0, 0, 0\] is 40"):
        ring_attention(q, k, v, indices=torch.full((2, q.size(2), 1), 40))


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    # Every rank draws the same whole sequence.
    torch.manual_seed(0)
    check_refusals()
    for length in (64, 101, 3):
        check_both_passes(length, causal=True)
    check_both_passes(45, "BSND", scale=0.3, softcap=2.0, alibi_slopes=torch.rand(4))
    check_both_passes(77, causal=True, window_left=20)
    check_both_passes(77, window_left=3, window_right=15)
    check_both_passes(50, dtype=torch.bfloat16, causal=True)
    check_both_passes(31, group=dist.new_subgroups(dist.get_world_size() // 2)[0], causal=True)
    check_sparse(101, [], 1, latent=True, causal=True)
    with mock.patch.object(_pieces, "LEAST_BAND", 3):
        check_sparse(70, [2], 4, latent=False, window_left=30)
    check_dropout()
    assert check_balance(509) == 509 * 510 // 2
    assert check_balance(1021, indices=shard(earlier_keys(1021, 8), 1)) == 1021 * 8 - 8 * 7 // 2
    print(f"rank {dist.get_rank()} passed")
    dist.destroy_process_group()
