"""`attnsmith.cache`."""

import pytest
import torch
from plain import bnsd, check, positions

from attnsmith import steps
from attnsmith.cache import CacheShape, ContiguousCache, PagedCache

BF16 = torch.bfloat16
SHAPE = CacheShape(layers=2, kv_heads=2, qk_dim=64, dtype=BF16)


def check_causal(out, q, k, v):
    """For one sequence's [len, heads, dim] tensors."""
    got, *sequence = bnsd(out[None], q[None], k[None], v[None])
    i, j = positions(*sequence[:2])
    check(got, *sequence, visible=j <= i)


@pytest.fixture
def step(draw):
    """Runs layer 1 of a paged cache, checks it against `kept`, and returns the positions and the keys' mass."""

    def run(cache, kept, batch, key_mass=None):
        cache.extend(batch)
        tokens = sum(batch.values())
        q, kv = draw(tokens, 8, 64, dtype=BF16), draw(2, tokens, 2, 64, dtype=BF16)
        destination, places = cache.destination(1, tokens)
        steps.append(*kv, destination)
        result = cache.attention(1, q, causal=True, key_mass=key_mass)
        out, mass = result if key_mass else (result, None)
        counts = list(batch.values())
        for sequence, got, its_q, new in zip(
            batch, out.split(counts), q.split(counts), kv.split(counts, 1), strict=True
        ):
            kept[sequence] = torch.cat([kept.get(sequence, new[:, :0]), new], 1)
            check_causal(got, its_q, *kept[sequence])
        return places.tolist(), mass

    return run


def test_sequences_share_a_prefix_are_truncated_and_freed(device, step):
    cache, kept = PagedCache(SHAPE, pages=6, page_size=16, device=device), {}
    parent, idle = cache.create(), cache.create()
    step(cache, kept, {parent: 40, idle: 0})
    child = cache.fork(parent, 20)
    kept[child] = kept[parent][:, :20]
    assert (cache.free_pages(), cache.pages_needed({child: 1})) == (3, 1)
    assert step(cache, kept, {child: 2, parent: 1})[0] == [20, 21, 40]
    cache.truncate(parent, 30)
    kept[parent] = kept[parent][:, :30]
    with pytest.raises(ValueError, match="call `extend`"):
        cache.destination(0, 3)
    step(cache, kept, {parent: 1, child: 1, idle: 1})
    assert torch.equal(torch.stack(cache.restore(1, child, BF16)), kept[child])
    for sequence in (parent, child, idle):
        cache.free(sequence)
    assert cache.free_pages() == 6
    with pytest.raises(ValueError, match="it was freed"):
        cache.extend({parent: 1})


def test_a_full_cache_refuses_and_stays_as_it_was(device, step):
    cache, kept = PagedCache(SHAPE, pages=3, page_size=16, max_len=40, max_batch=2, max_tokens=32, device=device), {}
    one, other = cache.create(), cache.create()
    step(cache, kept, {one: 30})
    refused = [({one: 11}, "most is 40"), ({one: 3, other: 1}, "2 more pages"), ({other: 33}, "`max_tokens`")]
    for batch, message in [*refused, ({one: -1}, "at least 0"), ({one: 0, other: 0, cache.create(): 0}, "`max_batch`")]:
        with pytest.raises(ValueError, match=message):
            cache.extend(batch)
    assert (cache.length(one), cache.length(other), cache.free_pages()) == (30, 0, 1)
    step(cache, kept, {one: 10})


def test_a_compressed_sequence_keeps_its_heaviest_keys_and_its_positions(device, step):
    cache, kept = PagedCache(SHAPE, pages=6, page_size=16, device=device), {}
    parent = cache.create()
    _, mass = step(cache, kept, {parent: 60}, key_mass=4)
    child = cache.fork(parent, 60)
    cache.compress(child, [mass, mass], keep=12, recent=4, pool=1)
    chosen = mass[0, :, :60].index_fill(1, torch.arange(56, 60, device=device), 99).topk(12).indices.sort().values
    kept[child] = kept[parent].take_along_dim(chosen.T[None, :, :, None], 1)
    assert step(cache, kept, {child: 1, parent: 1})[0] == [60, 60]
    assert (cache.length(child), cache.position(child)) == (13, 61)


@pytest.mark.parametrize("latent", [False, True])
def test_fp8_is_restored_with_its_scales(draw, device, latent):
    shape = CacheShape(1, 2, 96 if latent else 32, torch.float8_e4m3fn, v_dim=64, latent=latent)
    cache, k, v = ContiguousCache(shape, batch=1, device=device), 500 * draw(5, 2, 32), 500 * draw(5, 2, 64)
    cache.set_scales(0, [8.0, 16.0], [8.0, 16.0] if latent else 32)
    cache.extend([5])
    steps.append(k, v, cache.destination(0)[0])
    want = torch.cat([v, k], -1) if latent else k, v
    torch.testing.assert_close(cache.restore(0, 0, torch.float32), want, atol=0.1, rtol=1 / 16)
    with pytest.raises(ValueError, match="would change the keys"):
        cache.set_scales(0, 1, 1)


def test_a_contiguous_cache_grows_in_blocks_and_shrinks_when_compressed(draw, device):
    cache, kept = ContiguousCache(SHAPE, batch=2, block=32, device=device), [draw(2, 0, 2, 64, dtype=BF16)] * 2
    addresses = []
    for counts in ([30, 20], [1, 1], [1, 1], [1, 1]):
        cache.extend(counts)
        q, kv = draw(2, max(counts), 8, 64, dtype=BF16), draw(2, 2, max(counts), 2, 64, dtype=BF16)
        destination, _ = cache.destination(1)
        addresses.append(destination.k_cache.data_ptr())
        steps.append(*kv.flatten(1, 2), destination)
        out, mass = cache.attention(1, q, causal=True, key_mass=1)
        for row, count in enumerate(counts):
            kept[row] = torch.cat([kept[row], kv[:, row, -count:]], 1)
            check_causal(out[row, -count:], q[row, -count:], *kept[row])
    assert cache.capacity() == 64 and len(set(addresses[:3])) == 1
    cache.compress([mass, mass], keep=25, recent=5)
    assert (cache.capacity(), cache.length(0), cache.length(1), cache.position(0)) == (32, 25, 23, 33)
    assert torch.equal(torch.stack(cache.restore(1, 0, BF16))[:, -5:], kept[0][:, -5:])
    assert torch.equal(torch.stack(cache.restore(1, 1, BF16)), kept[1])


@pytest.mark.cuda_only
def test_one_graph_serves_every_batch(draw, device, step):
    cache, kept = PagedCache(SHAPE, pages=300, max_len=4200, device=device), {}
    long, short = cache.create(), cache.create()
    step(cache, kept, {long: 4096, short: 16})
    q, kv = draw(4, 8, 64, dtype=BF16), draw(2, 4, 2, 64, dtype=BF16)
    cache.extend({}, rows=3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        steps.append(*kv, cache.destination(1, 4)[0])
        out = cache.attention(1, q, causal=True)
    for batch in ({long: 1, short: 1}, {short: 3}, {}, {short: 1, long: 3}):
        cache.extend(batch, rows=3)
        kv.normal_()
        graph.replay()
        start = 0
        for sequence, count in batch.items():
            rows, start = slice(start, start + count), start + count
            kept[sequence] = torch.cat([kept[sequence], kv[:, rows]], 1)
            check_causal(out[rows], q[rows], *kept[sequence])
        assert not out[start:].any()
