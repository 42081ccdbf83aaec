"""The custom op under torch's tracers, compilers and autograd."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import attnsmith
from attnsmith import attention


def calls(device):
    """Each entry point, as a function of one [2, 4, len, 64] tensor."""
    slopes = attnsmith.alibi_slopes(4, device)

    def varlen(x):
        tokens, ends = x.transpose(1, 2).flatten(0, 1), torch.arange(3, device=device).int() * x.size(2)
        return attnsmith.flash_attn_varlen_func(tokens, tokens, tokens, ends, ends, 1, 1, return_attn_probs=True)[:2]

    def expressions(x):
        params = {"slopes": slopes, "gain": 0.5, "reach": x.size(2) // 2, "all": False}
        score, mask = "score * gain + slopes[head]", "all || kv_pos < reach"
        return attention(x, x, x, score=score, mask=mask, params=params, return_lse=True, return_probs=True)

    def latent_pages(x):
        table, lens = torch.arange(2, device=device)[:, None], torch.full((2,), 3, device=device)
        status = torch.zeros(1, dtype=torch.int32, device=device)
        return attention(x, x[:, :, :1], v_dim=32, page_table=table, kv_lens=lens, key_mass=2, status=status)

    return {
        "latent-pages": latent_pages,
        "sdpa": lambda x: attnsmith.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], None, 0, True, enable_gqa=True),
        "sdpa-mask": lambda x: attnsmith.scaled_dot_product_attention(x[0], x[1], x[1], x[0, 0, :, 0] > 0),
        "flash": lambda x: attnsmith.flash_attn_func(*[x.transpose(1, 2)] * 3, window_size=(x.size(2) - 3, 0)),
        "varlen": varlen,
        "expressions": expressions,
    }


EACH_CALL = pytest.mark.parametrize("name", list(calls("cpu")))


class Recorder(TorchDispatchMode):
    args = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.attnsmith.attention.default:
            self.args = args
        return func(*args, **(kwargs or {}))


@EACH_CALL
def test_opcheck(draw, device, name):
    call, x = calls(device)[name], draw(2, 4, 9, 64, dtype=torch.bfloat16)
    with Recorder() as recorder:
        through_op = call(x)
    torch.testing.assert_close(through_op, call(x), atol=0, rtol=0)
    assert set(torch.library.opcheck(torch.ops.attnsmith.attention.default, recorder.args).values()) == {"SUCCESS"}


@pytest.mark.cpu_only
def test_opcheck_with_gradients(draw):
    q, k, v, mask, sinks = (t.requires_grad_() for t in (*draw(3, 1, 2, 9, 8), draw(9, 9), draw(2)))
    with Recorder() as recorder:
        attention(q, k, v, mask=mask, sinks=sinks, dropout=0.25)
    assert set(torch.library.opcheck(torch.ops.attnsmith.attention.default, recorder.args).values()) == {"SUCCESS"}


@EACH_CALL
def test_one_whole_graph_serves_every_length(draw, device, name):
    call = calls(device)[name]
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in [(9, "default"), (30, "fail_on_recompile")]:
        x = draw(2, 4, length, 64, dtype=torch.bfloat16)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), call(x), atol=0, rtol=0)


@pytest.mark.slow
def test_inductor(draw, device):
    functions, x = list(calls(device).values()), draw(2, 4, 9, 64, dtype=torch.bfloat16)

    def model(x):
        return [function(x * 2) for function in functions]

    torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x), atol=0, rtol=0)


def test_export_records_the_op(draw):
    class Model(torch.nn.Module):
        def forward(self, x):
            return attention(x, x, x, causal=True)

    x, y = draw(2, 1, 2, 5, 8)
    assert torch.equal(torch.export.export(Model(), (x,)).module()(y), Model()(y))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_jit_trace_is_refused(draw):
    with pytest.raises(NotImplementedError, match=r"use torch\.compile"):
        torch.jit.trace(lambda x: attention(x, x, x), (draw(1, 2, 5, 8),))


def test_meta_tensors_give_shapes():
    q, v = torch.empty(2, 5, 4, 8, device="meta"), torch.empty(2, 5, 4, 3, device="meta")
    out, lse = attention(q, q, v, layout="BSND", return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == ((2, 5, 4, 3), (2, 4, 5), "meta")


def test_a_meta_tensor_among_real_ones_is_refused(draw):
    q, meta = draw(1, 2, 5, 8), torch.empty(2, device="meta")
    for options in ({"sinks": meta}, {"score": "score + bias[head]", "params": {"bias": meta}}):
        with pytest.raises(ValueError, match="a tensor is on meta"):
            attention(q, q, q, **options)


def test_forward_mode_gradients_are_refused(draw):
    q = draw(1, 2, 5, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="can't give gradients"):
        attention(forward_ad.make_dual(q, q), q, q)
    with pytest.raises(NotImplementedError, match="can't give gradients"):
        torch.func.jvp(lambda x: attention(x, q, q), (q,), (q,))
