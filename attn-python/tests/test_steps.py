"""The steps around attention, and flash-attn's function that is made of them."""

import inspect
import math

import pytest
import torch
from plain import bnsd, check, paged, positions, rope_tables, rotated

import attnsmith
from attnsmith import attention, flash_attn_with_kvcache, steps
from attnsmith.steps import Destination, Rope

BF16 = torch.bfloat16


@pytest.fixture
def ints(device):
    return lambda *values: torch.tensor(values, device=device)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("kv_dtype", [BF16, torch.float8_e4m3fn])
def test_append_turns_scales_and_skips_padding(draw, device, ints, interleaved, kv_dtype):
    q, k, v = draw(3, 3, 2, 64, dtype=BF16)
    caches, slots = torch.zeros(2, 3, 4, 2, 64, device=device).to(kv_dtype), ints(9, -1, 2)
    rope = Rope(*rope_tables(16, device), ints(5, 0, 77), interleaved)
    scale = None if kv_dtype == BF16 else 0.5
    turned = steps.append(k, v, Destination(*caches, slots, scale, scale), rope, q)
    torch.testing.assert_close(turned[::2], rotated(q, *rope)[::2])
    torch.testing.assert_close(steps.rotate(q, rope), rotated(q, *rope))
    for cache, new in zip(caches, (rotated(k, *rope), v), strict=True):
        want = torch.zeros(12, 2, 64, dtype=BF16, device=device).index_copy(0, slots[::2], new[::2])
        torch.testing.assert_close(
            steps.restore(cache, BF16, scale=scale), want, atol=2e-3, rtol=torch.finfo(kv_dtype).eps
        )


def test_a_failed_append_changes_nothing(draw, device, ints):
    (k, v), caches = draw(2, 2, 2, 64), torch.zeros(2, 3, 4, 2, 64, device=device)
    to = Destination(*caches, ints(0, 12))
    with pytest.raises(ValueError, match=r"slots\[1\] is 12"):
        steps.append(k, v, to, check_indices=device.type != "cpu")
    with pytest.raises(NotImplementedError, match="no backward pass"):
        steps.append(k.clone().requires_grad_(), v, to)
    with pytest.raises(ValueError, match="negated view"):
        steps.append(k, v, Destination(*caches._neg_view(), ints(0, 1)))
    assert not caches.any()
    if device.type == "cuda":
        steps.append(k, v, to, status=(status := ints(0).int()))
        with pytest.raises(ValueError, match="a slot is not"):
            attnsmith.check_status(status)


def test_tables_and_slots(draw, ints):
    token_slots = torch.stack([ints(8, 9, 10, 11, 0, 1), ints(4, 5, 6, 7, 12, 13)])
    table = steps.page_table(token_slots, ints(1, 0), lens := ints(3, 6), page_size=4, max_pages=2)
    assert table.tolist() == [[1, -1], [2, 0]]
    slots, places = steps.locate(draw(4, 4, 1, 8), lens, 5, table, q_offsets=ints(0, 1, 4))
    assert (slots.tolist(), places.tolist()) == ([6, 11, 0, 1, -1], [2, 3, 4, 5, 0])


@pytest.mark.parametrize(("dtype", "block"), [("int4", 32), ("int4", 64), ("e5m2", None)])
def test_projection_and_its_fused_form(draw, device, ints, dtype, block):
    matrix, hidden, bias = draw(8 * 64, 128) / 8, draw(2, 128), draw(8 * 64)
    weights = steps.quantise_weights(matrix, dtype, block)._replace(bias=bias)
    codes, scales, _ = weights
    if block:
        rounded = (torch.stack([codes & 15, codes >> 4], -1).flatten(1) - 8.0) * scales.repeat_interleave(block, 1)
    else:
        rounded = codes.float() * scales[:, None]
    assert (rounded - matrix).norm() < 0.12 * matrix.norm()
    projected = steps.project(hidden, weights)
    torch.testing.assert_close(projected, hidden @ rounded.T + bias, atol=1e-2, rtol=1e-2)
    q, k, v = projected.view(2, 8, 64).split([4, 2, 2], 1)
    fused, apart = torch.zeros(2, 2, 3, 4, 2, 64, device=device)
    rope, slots = Rope(*rope_tables(32, device), ints(5, 9)), ints(7, 1)
    got = steps.project_append(hidden, weights, Destination(*fused, slots), rope)
    torch.testing.assert_close((got, fused), (steps.append(k, v, Destination(*apart, slots), rope, q), apart))


def test_merge_is_in_the_natural_base_and_takes_empty_parts(draw):
    q, v = draw(1, 1, 1, 8) * 0, draw(1, 1, 4, 8).fill_(1)
    v[:, :, 0] = 0
    one, three, none = (
        attention(q, v[:, :, keys], v[:, :, keys], return_lse=True) for keys in (slice(1), slice(1, 4), slice(0))
    )
    out, lse = attnsmith.merge(one, three)
    assert (out[0, 0, 0, 0].item(), lse.item()) == pytest.approx((0.75, math.log(4)))
    out, lse = attnsmith.merge(none, none)
    assert not out.any() and lse.item() == -math.inf


@pytest.mark.cpu_only
@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
def test_merge_has_the_gradients_of_the_whole(draw, layout):
    def part(keys):
        kv = (tensor.narrow(layout.index("S"), keys.start, len(keys)) for tensor in (k, v))
        return attention(q, *kv, layout=layout, causal=True, align=-keys.start, return_lse=True)

    q, k, v = (tensor.requires_grad_() for tensor in draw(3, 1, 6, 6, 8))
    grads = draw(1, 6, 6, 8), draw(1, 6, 6)
    results = attnsmith.merge(part(range(4)), part(range(4, 6)), layout=layout), part(range(6))
    torch.testing.assert_close(*(torch.autograd.grad(result, (q, k, v), grads) for result in results))


def test_the_ops_pass_opcheck(draw, device, ints):
    (q, k, v, out), caches = draw(4, 2, 2, 64), draw(2, 3, 4, 2, 64)
    rope = (*rope_tables(16, device), ints(5, 0), False)
    args = (k.clone(), v.clone(), q.clone(), out.clone(), *map(torch.clone, caches), ints(3, 4), None, None, *rope)
    results = torch.library.opcheck(torch.ops.attnsmith.append.default, (*args, ints(0).int(), False))
    assert set(results.values()) == {"SUCCESS"}


def test_the_signature_of_flash_attn_with_kvcache():
    assert " ".join(inspect.signature(flash_attn_with_kvcache).parameters) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    )


@pytest.mark.parametrize("storage", ["contiguous", "rows", "paged", "compiled"])
@pytest.mark.parametrize(("new", "causal"), [(1, False), (3, True), (3, False)])
def test_flash_attn_with_kvcache(draw, device, ints, storage, new, causal):
    q, (k, v) = draw(2, new, 8, 64, dtype=BF16), draw(2, 2, new, 2, 64, dtype=BF16)
    before, tables, want = ints(20, 0).int(), rope_tables(16, device), draw(2, 2, 32, 2, 64, dtype=BF16)
    caches, where, call = want.clone(), {}, flash_attn_with_kvcache
    if storage == "rows":
        caches, where = want.flip(1), {"cache_batch_idx": ints(1, 0).int()}
    elif storage != "contiguous":
        where["block_table"], *caches = paged(16, *want)
    if storage == "compiled":
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    out = call(q, *caches, k, v, *tables, before, causal=causal, **where)

    for row, start in enumerate(before.tolist()):
        steps_on, end = torch.arange(new, device=device), start + new
        want[0, row, start:end], want[1, row, start:end] = rotated(k[row], *tables, start + steps_on, True), v[row]
        turned = rotated(q[row], *tables, start + steps_on * causal, True)
        got, *sequence = bnsd(out[None, row], turned[None], *want[:, None, row, :end])
        i, j = positions(*sequence[:2])
        check(got, *sequence, visible=j <= i if causal else None)
    if storage == "contiguous":
        torch.testing.assert_close(caches, want)


@pytest.mark.cpu_only
def test_flash_attn_with_kvcache_without_new_keys(draw, ints):
    q, (k, v), j = draw(2, 1, 4, 8), draw(2, 3, 32, 2, 8), torch.arange(32)
    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=20, cache_leftpad=ints(5, 20), return_softmax_lse=True)
    check(*bnsd(out, q, k[:2], v[:2]), visible=(j < 20) & (j >= ints(5, 20)[:, None, None, None]))
    assert lse[1].eq(math.inf).all()
    check(*bnsd(flash_attn_with_kvcache(q, k, v, num_splits=1), q, k[:2], v[:2]))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_seqlens": 8}, "room for 8"),
        ({"cache_seqlens": torch.tensor([0, 8])}, r"kv_lens\[1\] is 9"),
        ({"cache_seqlens": torch.tensor([0, -1])}, r"kv_lens\[1\] is -1"),
        ({"cache_seqlens": None}, "need `cache_seqlens`"),
        ({"v": None}, "go together"),
        ({"q": torch.ones(2, 1, 3, 8)}, "multiple of the cache's 2 heads"),
        ({"q": torch.ones(2, 1, 2, 8).half()}, "must be alike"),
        ({"cache_leftpad": torch.zeros(3).int()}, r"must be \[2\]"),
        ({"block_table": torch.zeros(2, 1).int(), "cache_batch_idx": torch.arange(2)}, "pass only one"),
    ],
)
def test_a_refused_flash_attn_with_kvcache_changes_nothing(draw, options, message):
    q, caches = draw(2, 1, 2, 8), torch.zeros(2, 2, 8, 2, 8)
    with pytest.raises(ValueError, match=message):
        arguments = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": q, "v": q, "cache_seqlens": 0}
        flash_attn_with_kvcache(**arguments | options)
    assert not caches.any()


@pytest.mark.slow
def test_inductor_writes_into_the_callers_cache(draw, ints):
    def decode(q, k_cache, v_cache):
        return flash_attn_with_kvcache(q, k_cache, v_cache, q[:, :, :2] * 2, q[:, :, 2:4], cache_seqlens=lens)

    q, caches, lens = draw(2, 1, 8, 64, dtype=BF16), draw(2, 2, 32, 2, 64, dtype=BF16), ints(20, 3).int()
    ours, eager = ([cache.clone() for cache in caches] for _ in range(2))
    out = torch.compile(decode, fullgraph=True)(q, *ours)
    torch.testing.assert_close((out, ours), (decode(q, *eager), eager), atol=0, rtol=0)
