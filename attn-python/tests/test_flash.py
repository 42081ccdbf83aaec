"""flash-attn 2's functions."""

import inspect
import itertools
import math

import pytest
import torch
from plain import bnsd, check, exact, positions

from attnsmith import flash_attn_func, flash_attn_varlen_func

OPTIONS = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)


def test_signatures():
    def spell(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)

    assert spell(flash_attn_func) == f"q k v {OPTIONS}"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    assert spell(flash_attn_varlen_func) == f"q k v {lengths} {OPTIONS} block_table=None"


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({}, lambda i, j: j >= 0),
        ({"causal": True}, lambda i, j: j <= i),
        ({"window_size": (4, 0)}, lambda i, j: (j >= i - 4) & (j <= i)),
        ({"window_size": (0, 3)}, lambda i, j: (j >= i) & (j <= i + 3)),
        ({"window_size": (4, 3), "causal": True}, lambda i, j: (j >= i - 4) & (j <= i)),
    ],
)
def test_masks_are_bottom_right(draw, options, visible):
    q, (k, v) = draw(2, 21, 4, 64, dtype=torch.bfloat16), draw(2, 2, 50, 2, 64, dtype=torch.bfloat16)
    out, q, k, v = bnsd(flash_attn_func(q, k, v, softmax_scale=0.2, **options), q, k, v)
    check(out, q, k, v, scale=0.2, visible=visible(*positions(q, k)))


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_softcap_comes_before_alibi(draw, shape):
    q, (k, v), slopes = draw(2, 21, 4, 16), draw(2, 2, 50, 2, 16), draw(*shape).abs()
    out, q, k, v = bnsd(flash_attn_func(q, k, v, softcap=2.0, alibi_slopes=slopes), q, k, v)
    i, j = positions(q, k)
    check(out, q, k, v, score=lambda s: 2 * (s / 2).tanh() - slopes[..., None, None] * (i - j).abs())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_varlen(draw, device, dtype):
    q_ends, kv_ends = [0, 5, 5, 140, 143], [0, 9, 12, 147, 148]
    q, (k, v) = draw(143, 4, 64, dtype=dtype), draw(2, 148, 2, 64, dtype=dtype)
    offsets = [torch.tensor(ends, dtype=torch.int32, device=device) for ends in (q_ends, kv_ends)]
    out, lse, dropped = flash_attn_varlen_func(q, k, v, *offsets, 1, 1, causal=True, return_attn_probs=True)
    assert (lse.shape, dropped.numel()) == ((4, 143), 0)
    for rows, keys in zip(itertools.pairwise(q_ends), itertools.pairwise(kv_ends), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        got, *sequence = bnsd(out[None, rows], q[None, rows], k[None, keys], v[None, keys])
        i, j = positions(*sequence[:2])
        check(got, *sequence, visible=j <= i)
        want = exact(*sequence, visible=j <= i)[1][0].float().nan_to_num(neginf=math.inf)
        torch.testing.assert_close(lse[:, rows], want, atol=1e-3, rtol=1e-4)


def test_slopes_of_another_shape_are_refused(draw, device):
    q, offsets = draw(6, 2, 8), torch.tensor([0, 6], dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"must be \[1, 2\] or \[2\]"):
        flash_attn_varlen_func(q, q, q, offsets, offsets, 6, 6, alibi_slopes=draw(3, 2))
