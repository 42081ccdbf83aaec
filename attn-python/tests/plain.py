"""Attention written out in torch, and the rule for how close to it a kernel must be."""

import math

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def bnsd(*tensors):
    """From BSND, or to it."""
    return [t.transpose(1, 2) for t in tensors]


def paged(page_size, *tensors):
    """A page table, and BSND tensors as the shuffled pages that it lists."""
    batch, length = tensors[0].shape[:2]
    order = torch.randperm(batch * length // page_size, device=tensors[0].device)
    pages = (
        t.view(torch.uint8).reshape(len(order), page_size, t.size(2), -1)[order.argsort()].view(t.dtype)
        for t in tensors
    )
    return order.view(batch, -1).int(), *pages


def rope_tables(pairs, device):
    angles = torch.arange(100.0, device=device)[:, None] / 100 ** (torch.arange(pairs, device=device) / pairs)
    return angles.cos(), angles.sin()


def rotated(x, cos, sin, places, interleaved):
    """RoPE on a [tokens, heads, dim] tensor."""
    pairs, out = cos.size(1), x.float().clone()
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(out[..., first], out[..., second]) * torch.complex(cos, sin)[places, None]
    out[..., first], out[..., second] = turned.real, turned.imag
    return out.to(x.dtype)


def positions(q, k, first=None):
    """Of the queries, as a column, and of the keys."""
    q_len, kv_len = q.size(-2), k.size(-2)
    first = kv_len - q_len if first is None else first
    return torch.arange(q_len, device=q.device)[:, None] + first, torch.arange(kv_len, device=q.device)


def plain(q, k, v, *, scale=None, score=None, visible=None, sinks=None):
    """The output, the LSE and the weights for BNSD tensors, computed in their type."""
    k, v = (t.repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))
    scores = q @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    if score is not None:
        scores = score(scores).to(q.dtype)
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    logits = scores
    if sinks is not None:
        logits = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    probs = logits.softmax(-1).nan_to_num(0)[..., : k.size(-2)]
    return probs @ v, logits.logsumexp(-1), probs


def exact(q, k, v, **options):
    return plain(q.double(), k.double(), v.double(), **options)


def assert_as_accurate(got, same_type, want, slack=1):
    """At most twice the largest and 1.5 times the mean error of `same_type`, plus one rounding step; times `slack`."""
    assert (got.shape, got.dtype) == (want.shape, same_type.dtype)
    if want.numel():
        error, allowed = (got.double() - want).abs() / slack, (same_type.double() - want).abs()
        step = torch.finfo(got.dtype).eps
        assert error.max() <= 2 * allowed.max() + step * want.abs().max()
        assert error.mean() <= 1.5 * allowed.mean() + step * want.abs().mean()


def check(got, q, k, v, **options):
    assert_as_accurate(got, plain(q, k, v, **options)[0], exact(q, k, v, **options)[0])
