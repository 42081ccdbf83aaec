"""Streams, graphs and devices."""

import pytest
import torch
import torch.distributed as dist
from plain import check, paged

import attnsmith
from attnsmith import attention
from attnsmith.distributed import ring_attention

pytestmark = pytest.mark.cuda_only


def test_work_goes_on_the_current_stream(draw):
    q, k, v = draw(3, 1, 2, 64, 64, dtype=torch.bfloat16)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel's first launch and a stream's first allocation may wait for the GPU, so they come first.
        torch.cuda._sleep(1)
        attention(q, k, v.fill_(1))
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        v.fill_(2)
        out = attention(q, k, v)
        assert not torch.cuda.current_stream().query(), "the call waited for the GPU"
    torch.cuda.synchronize()
    torch.testing.assert_close(out, torch.full_like(out, 2))


@pytest.mark.parametrize(("dim", "is_warm"), [(64, True), (40, False)])
def test_a_graph_replays_with_new_values_and_lengths(draw, device, dim, is_warm):
    q, (k, v) = draw(2, 4, 3, dim, dtype=torch.bfloat16), draw(2, 2, 2, 600, dim, dtype=torch.bfloat16)
    lens = torch.tensor([600, 600], dtype=torch.int32, device=device)
    keep = torch.ones(2, 600, dtype=torch.bool, device=device)
    if is_warm:
        attention(q, k, v, kv_lens=lens, key_padding=keep)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, k, v, kv_lens=lens, key_padding=keep)
    for length, first in [(17, 3), (0, 0), (600, 300), (600, 0)]:
        v.normal_()
        lens.fill_(length)
        keep[:] = torch.arange(600, device=device) >= first
        graph.replay()
        check(out, q, k, v, visible=(keep & (torch.arange(600, device=device) < length))[:, None, None])


@pytest.mark.slow
def test_compiled_code_with_cuda_graphs(draw):
    compiled = torch.compile(lambda x: attention(x, x, x, causal=True), fullgraph=True, mode="reduce-overhead")
    for x in draw(4, 1, 2, 70, 64, dtype=torch.bfloat16):
        assert torch.equal(compiled(x), attention(x, x, x, causal=True))


def test_every_gpu_is_served_and_the_current_one_stays(draw):
    for index in range(torch.cuda.device_count()):
        q, k, v = draw(3, 1, 2, 70, 64, dtype=torch.bfloat16).to(index)
        out = attention(q, k, v)
        assert (out.device.index, torch.cuda.current_device()) == (index, 0)
        check(out, q, k, v)


def test_tensors_on_two_devices_are_refused(draw):
    q = draw(1, 2, 5, 8)
    with pytest.raises(ValueError, match="`k` is on cpu and `q` is on cuda:0"):
        attention(q, q.cpu(), q)


@pytest.mark.parametrize(("dim", "offset"), [(61, 0), (64, 1)])
def test_odd_dims_and_addresses_still_get_a_tiled_kernel(draw, dim, offset):
    q = draw(2 * 70 * dim + offset, dtype=torch.bfloat16)[offset:].view(1, 2, 70, dim)
    check(attention(q, q, q), q, q, q)
    assert "slower" not in attnsmith.explain()


def test_a_graph_of_several_draft_steps_follows_the_lengths(draw, device):
    def draft(caches, lens):
        return [
            attnsmith.flash_attn_with_kvcache(q[step], *caches, *kv[step], cache_seqlens=lens + step, block_table=table)
            for step in range(3)
        ]

    q, kv = draw(3, 2, 1, 8, 64, dtype=torch.bfloat16), draw(3, 2, 2, 1, 2, 64, dtype=torch.bfloat16)
    table, *caches = paged(16, *draw(2, 2, 4096, 2, 64, dtype=torch.bfloat16))
    lens = torch.full((2,), 4093, dtype=torch.int32, device=device)
    draft(caches, lens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = draft(caches, lens)
    for length in (17, 0, 4093):
        lens.fill_(length)
        copies = [cache.clone() for cache in caches]
        graph.replay()
        torch.testing.assert_close((outs, caches), (draft(copies, lens), copies), atol=0, rtol=0)


def test_ring_attention_on_one_gpu(draw):
    leaves = [tensor.requires_grad_() for tensor in draw(3, 1, 2, 301, 64, dtype=torch.bfloat16)]
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        outs = ring_attention(*leaves, causal=True, length=301), attention(*leaves, causal=True)
        grads = [torch.autograd.grad(out, leaves, leaves[0]) for out in outs]
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close((outs[0], grads[0]), (outs[1], grads[1]), atol=4e-2, rtol=4e-2)
