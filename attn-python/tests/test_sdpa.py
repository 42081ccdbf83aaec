"""`scaled_dot_product_attention` against torch's."""

import pytest
import torch
from plain import DTYPES, assert_as_accurate, check, positions
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from attnsmith import scaled_dot_product_attention as sdpa


def assert_like_torch(q, k, v, mask=None, **options):
    got, want = sdpa(q, k, v, mask, **options), torch_sdpa(q, k, v, mask, **options)
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 130), (70, 70), (33, 200), (140, 9)])
def test_is_causal_is_top_left(draw, dtype, q_len, kv_len):
    q, (k, v) = draw(2, 6, q_len, 64, dtype=dtype), draw(2, 2, 2, kv_len, 64, dtype=dtype)
    q_pos, kv_pos = positions(q, k, first=0)
    check(sdpa(q, k, v, is_causal=True, enable_gqa=True), q, k, v, visible=kv_pos <= q_pos)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((3,), (), ()),
        ((2, 3), (2, 1), (2, 1)),
        ((2, 1), (2, 3), (2, 3)),
        ((2, 3), (2, 3), (2, 1)),
        ((1, 3), (2, 3), (2, 3)),
        ((2, 3), (3,), (1, 3)),
        ((2, 4, 3), (2, 1, 3), (4, 3)),
        ((0, 3), (0, 3), (0, 3)),
        ((2, 0), (2, 0), (2, 0)),
    ],
)
def test_leading_axes_broadcast(draw, q, k, v):
    assert_like_torch(draw(*q, 5, 16), draw(*k, 7, 16), draw(*v, 7, 8), scale=0.3)


def test_keys_and_values_may_have_their_own_groups(draw):
    q, k, v = draw(2, 6, 5, 16), draw(2, 2, 7, 16), draw(2, 3, 7, 16)
    check(sdpa(q, k, v, enable_gqa=True), q, k, v)


@pytest.mark.parametrize("shape", [(5, 7), (1, 7), (3, 5, 7), (4, 1, 1, 7), (2, 1, 1, 5, 7), (2, 4, 3, 5, 7)])
@pytest.mark.parametrize("is_bool", [True, False])
def test_masks_broadcast(draw, shape, is_bool):
    mask = draw(*shape)
    mask[..., 0] = 1
    assert_like_torch(draw(2, 4, 3, 5, 16), *draw(2, 2, 4, 3, 7, 16), mask > 0 if is_bool else mask)


def test_causal_bias_objects(draw):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, (k, v) = draw(1, 2, 5, 16), draw(2, 1, 2, 9, 16)
    for bias, first in [(causal_lower_right(5, 9), 4), (causal_upper_left(5, 9), 0)]:
        q_pos, kv_pos = positions(q, k, first)
        check(sdpa(q, k, v, bias), q, k, v, visible=kv_pos <= q_pos)
    with pytest.raises(ValueError, match=r"lengths \(5, 8\)"):
        sdpa(q, k, v, causal_lower_right(5, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda t: t.mT.contiguous().mT,
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: torch.stack([t, t], -1)[..., 0],
        lambda t: torch.cat([t, t[..., :3]], -1)[..., :-3],
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
        lambda t: t[:, :1].expand_as(t),
        lambda t: torch._neg_view(t),
    ],
    ids=["columns", "bsnd", "gaps", "odd-row-stride", "off-by-one", "head-stride-0", "negated"],
)
def test_any_strides_give_the_result_of_contiguous_copies(draw, dtype, arrange):
    tensors = [arrange(t) for t in draw(3, 2, 3, 37, 64, dtype=dtype)]
    copies = [t.resolve_neg().clone(memory_format=torch.contiguous_format) for t in tensors]
    assert torch.equal(sdpa(*copies), sdpa(*tensors))
    assert all(map(torch.equal, tensors, copies))


def test_the_output_is_laid_out_as_the_query(draw):
    q = draw(2, 5, 3, 16).transpose(1, 2)
    assert sdpa(q, q, q).transpose(1, 2).is_contiguous()
    assert sdpa(q.contiguous(), q, q).is_contiguous()


@pytest.mark.parametrize(("qk_dim", "v_dim"), [(1, 1), (20, 20), (64, 61), (192, 128)])
def test_any_head_dims(draw, qk_dim, v_dim):
    (q, k), v = draw(2, 1, 2, 40, qk_dim, dtype=torch.bfloat16), draw(1, 2, 40, v_dim, dtype=torch.bfloat16)
    out = sdpa(q, k, v)
    check(out, q, k, v)
    assert out.is_contiguous()


def test_no_keys_and_no_queries(draw):
    assert torch.equal(sdpa(draw(1, 2, 3, 8), *draw(2, 1, 2, 0, 8)).cpu(), torch.zeros(1, 2, 3, 8))
    assert sdpa(draw(1, 2, 0, 8), *draw(2, 1, 2, 4, 8)).shape == (1, 2, 0, 8)


def test_autocast(draw, device):
    (q, k), v = draw(2, 1, 2, 9, 64), draw(1, 2, 9, 64, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        got, theirs = sdpa(q, k, v), torch_sdpa(q, k, v)
    assert_as_accurate(got, theirs, torch_sdpa(q.double(), k.double(), v.double()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: {"key": q[:, :2], "value": q[:, :2]}, ValueError, "enable_gqa=True"),
        (lambda q: {"key": q[:, :3], "value": q[:, :3], "enable_gqa": True}, ValueError, "multiple"),
        (lambda q: {"key": q[:2], "value": q[:2]}, ValueError, "batch axes"),
        (lambda q: {"key": q[..., :4]}, ValueError, "head dim 8 and `k` has 4"),
        (lambda q: {"key": q[0, 0, 0]}, ValueError, "at least 2 axes"),
        (lambda q: {"key": q.half()}, ValueError, "f32, f16 and f32"),
        (lambda q: {"key": q.double()}, TypeError, "float64"),
        (lambda q: {"key": [1.0]}, TypeError, "`key` must be a torch.Tensor, not list"),
        (lambda q: {"attn_mask": "q_pos > 0"}, TypeError, "`attn_mask` must be a torch.Tensor"),
        (lambda q: {"attn_mask": q.new_zeros(5, 4)}, ValueError, "`mask` has length 4"),
        (lambda q: {"dropout_p": -1}, ValueError, "0 to 1"),
        (lambda q: {"scale": float("nan")}, ValueError, "finite"),
    ],
)
def test_bad_input_is_named(draw, change, error, message):
    q = draw(3, 4, 5, 8)
    with pytest.raises(error, match=message):
        sdpa(**{"query": q, "key": q, "value": q} | change(q))
