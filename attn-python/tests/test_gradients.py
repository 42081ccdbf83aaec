"""Autograd and dropout."""

import pytest
import torch
from plain import assert_as_accurate, bnsd, plain, positions
from torch.utils.checkpoint import checkpoint

import attnsmith
from attnsmith import attention

BF16 = torch.bfloat16


@pytest.fixture
def dtype(device):
    """The type that the device's fast kernels take."""
    return torch.float32 if device.type == "cpu" else BF16


def gradients(function, tensors, grads):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    results = function(*leaves)
    results = [results] if torch.is_tensor(results) else results
    return torch.autograd.grad(
        results, leaves, [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
    )


def check_gradients(ours, written_out, tensors, *grads):
    """Twice the usual allowance, since a fused backward pass also works from the rounded output."""
    got, same_type = gradients(ours, tensors, grads), gradients(written_out, tensors, grads)
    want = gradients(written_out, [tensor.double() for tensor in tensors], grads)
    for found, rounded, exact in zip(got, same_type, want, strict=True):
        assert_as_accurate(found, rounded, exact, slack=2)


def causal(q, k, v, **options):
    i, j = positions(q, k)
    return plain(q, k, v, visible=j <= i, **options)


def varlen(q, k, v, **options):
    ends = torch.arange(3, device=q.device) * q.size(2)
    tokens = (tensor.flatten(0, 1) for tensor in bnsd(q, k, v))
    out = attnsmith.flash_attn_varlen_func(*tokens, ends, ends, 1, 1, causal=True, **options)
    return out.unflatten(0, (2, -1)).transpose(1, 2)


# Each is causal attention over [2, heads, len, dim] tensors.
ENTRY_POINTS = {
    "attention": lambda q, k, v, p=0.0: attention(q, k, v, causal=True, dropout=p),
    "sdpa": lambda q, k, v, p=0.0: attnsmith.scaled_dot_product_attention(q, k, v, None, p, True, enable_gqa=True),
    "flash": lambda q, k, v, p=0.0: attnsmith.flash_attn_func(*bnsd(q, k, v), p, causal=True).transpose(1, 2),
    "varlen": lambda q, k, v, p=0.0: varlen(q, k, v, dropout_p=p),
}
EACH_ENTRY_POINT = pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


@EACH_ENTRY_POINT
def test_every_entry_point(draw, dtype, call):
    (q, grad), (k, v) = draw(2, 2, 4, 70, 64, dtype=dtype), draw(2, 2, 2, 70, 64, dtype=dtype)
    check_gradients(call, lambda *qkv: causal(*qkv)[0], [q, k, v], grad)


def test_reading_a_cache(draw, dtype):
    def ours(*qkv):
        return attnsmith.flash_attn_with_kvcache(*bnsd(*qkv), cache_seqlens=50, causal=True).transpose(1, 2)

    (q, grad), (k, v) = draw(2, 2, 4, 20, 64, dtype=dtype), draw(2, 3, 2, 70, 64, dtype=dtype)
    check_gradients(ours, lambda q, k, v: causal(q, k[:2, :, :50], v[:2, :, :50])[0], [q, k, v], grad)


def test_odd_dims_and_a_broadcast_gradient(draw, dtype):
    qkv = [*draw(2, 1, 2, 33, 61, dtype=dtype), draw(1, 2, 33, 59, dtype=dtype)]
    grad = draw(1, 2, 33, 1, dtype=dtype).expand(1, 2, 33, 59)
    check_gradients(ENTRY_POINTS["attention"], lambda *qkv: causal(*qkv)[0], qkv, grad)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_sinks_and_the_lse(draw, dtype, compiled):
    def ours(q, k, v, mask, sinks):
        return attention(q, k, v, mask=mask, sinks=sinks, return_lse=True)

    def written_out(q, k, v, mask, sinks):
        return plain(q, k, v, score=lambda scores: scores + mask, sinks=sinks)[:2]

    grad, *qkv = draw(4, 2, 4, 40, 64, dtype=dtype)
    tensors = [*qkv, draw(4, 1, 40, dtype=dtype), draw(4, dtype=dtype)]
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    check_gradients(ours, written_out, tensors, grad, draw(2, 4, 40, dtype=dtype))


@pytest.mark.cpu_only
def test_a_mask_without_axes_raises_every_lse(draw):
    mask = torch.zeros((), requires_grad=True)
    attention(*draw(3, 1, 2, 9, 8), mask=mask, return_lse=True)[1].sum().backward()
    assert mask.grad.item() == pytest.approx(2 * 9)


@pytest.mark.cpu_only
def test_the_lse_alone_and_a_custom_score(draw):
    def ours(q, k):
        return attention(q, k, k, score="gain * score.tanh()", params={"gain": 3.0}, return_lse=True)[1]

    def written_out(q, k):
        return plain(q, k, k, score=lambda scores: 3 * scores.tanh())[1]

    check_gradients(ours, written_out, draw(2, 1, 2, 9, 8), draw(1, 2, 9))


@EACH_ENTRY_POINT
def test_dropout_has_the_gradients_of_the_mask_that_it_drew(draw, device, dtype, call):
    def seeded(*qkv):
        torch.manual_seed(7)
        return call(*qkv, 0.5)

    q, k, v, grad = draw(4, 2, 2, 64, 64, dtype=dtype)
    # With these values, the output is the weights.
    kept = seeded(q, k, torch.eye(64, dtype=dtype, device=device).expand_as(v)) != 0
    assert 0.45 < kept.sum() / (4 * 64 * 65 / 2) < 0.55
    check_gradients(seeded, lambda q, k, v: (2 * kept * causal(q, k, v)[2]) @ v, [q, k, v], grad)


def test_dropout_follows_the_seed_or_the_callers_state(draw, device, dtype):
    qkv, outs = draw(3, 1, 2, 64, 64, dtype=dtype), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append([attention(*qkv, causal=True, dropout=0.5) for _ in range(2)])
    assert torch.equal(outs[0][1], outs[1][1])
    assert not torch.equal(outs[0][0], outs[0][1]) and not torch.equal(outs[0][0], outs[2][0])
    rng = torch.tensor([5, 6], device=device)
    assert torch.equal(*(attention(*qkv, causal=True, dropout=0.5, rng=rng) for _ in range(2)))


@pytest.mark.parametrize("way", ["checkpoint", "reentrant checkpoint", "compiled"])
def test_recomputed_and_compiled_dropout_draws_the_same_mask(draw, dtype, way):
    def layer(x):
        return attention(x, x, x, causal=True, dropout=0.5, deterministic=True)

    def gradient(function):
        leaf = x.clone().requires_grad_()
        torch.manual_seed(3)
        function(leaf).square().sum().backward()
        return leaf.grad

    x = draw(1, 2, 64, 64, dtype=dtype)
    if way == "compiled":
        other = torch.compile(layer, fullgraph=True, backend="aot_eager")
    else:
        other = lambda x: checkpoint(layer, x, use_reentrant=way != "checkpoint")
    torch.testing.assert_close(gradient(other), gradient(layer), atol=0, rtol=0)


@pytest.mark.cuda_only
def test_a_replayed_training_step_draws_a_new_mask(draw, device):
    q, k = draw(2, 1, 2, 64, 64, dtype=BF16)
    eye = torch.eye(64, dtype=BF16, device=device).repeat(1, 2, 1, 1)

    def step():
        """The weights, and their transpose as V's gradient."""
        v = eye.clone().requires_grad_()
        out = attention(q, k, v, causal=True, dropout=0.5)
        return out.detach(), torch.autograd.grad(out, v, eye)[0]

    step()
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out, grad_v = step()
    for _ in range(2):
        graph.replay()
        masks.append(out != 0)
        assert torch.equal(grad_v.mT != 0, masks[-1])
    assert not torch.equal(*masks)


@pytest.mark.cuda_only
def test_torchs_deterministic_mode_gives_the_same_bits(draw):
    (q, grad), (k, v) = draw(2, 1, 16, 2048, 64, dtype=BF16), draw(2, 1, 2, 2048, 64, dtype=BF16)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [gradients(ENTRY_POINTS["sdpa"], [q, k, v], [grad]) for _ in range(200)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(*pair) for run in runs for pair in zip(run, runs[0], strict=True))


@pytest.mark.cuda_only
@pytest.mark.parametrize(("batch", "kv_heads", "length"), [(2, 8, 4096), (8, 32, 1024)])
def test_the_bits_repeat_when_the_sums_outgrow_the_cache(draw, batch, kv_heads, length):
    (q, grad), (k, v) = draw(2, batch, 32, length, 128, dtype=BF16), draw(2, batch, kv_heads, length, 128, dtype=BF16)
    out = attention(q.requires_grad_(), k, v, causal=True, deterministic=True)
    runs = (torch.autograd.grad(out, q, grad, retain_graph=True)[0] for _ in range(100))
    first = next(runs)
    assert all(torch.equal(run, first) for run in runs)


@pytest.mark.cpu_only
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, x: attention(q, q, q, alibi_slopes=x), "`alibi_slopes`"),
        (lambda q, x: attention(q, q, q, score="score + bias[head]", params={"bias": x}), "parameter `bias`"),
        (lambda q, x: attention(q * x[0], q, q, return_probs=True)[1], "the weights"),
        (lambda q, x: attention(q * x[0], q, q, qk_quant="per_warp"), "`backward` and `qk_quant`"),
        (lambda q, x: attention(q * x[0], q, v_dim=4), "`backward` and `latent`"),
        (lambda q, x: attnsmith.flash_attn_with_kvcache(q, q * 0, q * 0, q * x[0], q, cache_seqlens=0), "writes `k`"),
    ],
)
def test_the_forward_pass_works_where_gradients_are_refused(draw, call, message, compiled):
    q, x = draw(1, 2, 5, 8), draw(2)
    want = call(q, x)
    out = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(q, x.requires_grad_())
    assert torch.equal(out, want)
    with pytest.raises(NotImplementedError, match=message):
        out.sum().backward()


@pytest.mark.cpu_only
def test_gradients_of_gradients_are_refused(draw):
    q = draw(1, 2, 5, 8).requires_grad_()
    (grad,) = torch.autograd.grad(attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="gradients of gradients"):
        grad.sum().backward()
