"""`attention`: each keyword changes the result as documented, or is refused."""

import math

import pytest
import torch
from plain import check, exact, positions

import attnsmith
from attnsmith import attention

TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def variants(q, k):
    """Keywords of `attention`, and the same for `plain`."""
    i, j = positions(q, k)
    batch, heads, device = q.size(0), q.size(1), q.device
    keep = torch.rand(batch, k.size(2), device=device) > 0.3
    dense = torch.rand(heads, *(i + j).shape, device=device) > 0.5
    bias = torch.randn(batch, 1, *(i + j).shape, device=device).to(q.dtype)
    slopes, sinks = attnsmith.alibi_slopes(heads, device), torch.randn(heads, device=device)
    lens = torch.tensor([17, 0], device=device)
    return {
        "causal": ({"causal": True}, {"visible": j <= i}),
        "offset": ({"causal": True, "align": -3}, {"visible": j <= positions(q, k, -3)[0]}),
        "window": ({"window_left": 9, "window_right": 2}, {"visible": (j >= i - 9) & (j <= i + 2)}),
        "scale": ({"scale": -0.2}, {"scale": -0.2}),
        "softcap": ({"softcap": 1.5}, {"score": lambda s: 1.5 * (s / 1.5).tanh()}),
        "alibi": ({"alibi_slopes": slopes}, {"score": lambda s: s - slopes[:, None, None] * (i - j).abs()}),
        "sinks": ({"sinks": sinks.double()}, {"sinks": sinks}),
        "key_padding": ({"key_padding": keep}, {"visible": keep[:, None, None]}),
        "true_hides": ({"mask": dense, "true_hides": True}, {"visible": ~dense}),
        "additive": ({"mask": bias}, {"score": lambda s: s + bias}),
        "kv_lens": ({"kv_lens": lens}, {"visible": j < lens[:, None, None, None]}),
        "expressions": (
            {
                "score": "if flip { -score * gain } else { score } + slopes[head]",
                "mask": "kv_pos <= q_pos || kv_pos % step == 0",
                "params": {"gain": 0.5, "slopes": slopes, "step": 5, "flip": True},
            },
            {"score": lambda s: -0.5 * s + slopes[:, None, None], "visible": (j <= i) | (j % 5 == 0)},
        ),
    }


@TYPES
@pytest.mark.parametrize("name", list(variants(*torch.zeros(2, 2, 1, 1, 1))))
def test_variants(draw, dtype, name):
    q, (k, v) = draw(2, 6, 45, 64, dtype=dtype), draw(2, 2, 2, 150, 64, dtype=dtype)
    ours, theirs = variants(q, k)[name]
    out, lse = attention(q, k, v, return_lse=True, **ours)
    check(out, q, k, v, **theirs)
    torch.testing.assert_close(lse, exact(q, k, v, **theirs)[1].float(), atol=1e-3, rtol=1e-4)


@TYPES
def test_bsnd_with_weights(draw, dtype):
    q, (k, v) = draw(2, 4, 11, 64, dtype=dtype), draw(2, 2, 2, 20, 64, dtype=dtype)
    out, probs = attention(*(t.transpose(1, 2) for t in (q, k, v)), layout="bsnd", return_probs=True)
    check(out.transpose(1, 2), q, k, v)
    torch.testing.assert_close(probs, exact(q, k, v)[2].float(), atol=1e-4, rtol=1e-3)


def test_a_query_that_sees_nothing_gets_zeros(draw):
    out, lse, probs = attention(*draw(3, 1, 1, 4, 8), causal=True, align=-2, return_lse=True, return_probs=True)
    assert not out[0, 0, :2].any() and not probs[0, 0, :2].any() and out[0, 0, 2:].all()
    assert lse[0, 0, :2].tolist() == [-math.inf] * 2


def test_a_repeated_shape_takes_new_values_of_everything(draw):
    q, k, v = draw(3, 1, 2, 9, 8)
    for gain in (1.0, 2.0):
        for scale in (0.1, 0.7):
            out = attention(q, k, v, scale=scale, score="score * gain", params={"gain": gain})
            check(out, q, k, v, scale=scale * gain)


def test_an_implementation_can_be_forced(draw):
    q = draw(1, 2, 40, 64, dtype=torch.bfloat16)
    kernels = set()
    for implementation in ("reference", "portable"):
        check(attention(q, q, q, implementation=implementation), q, q, q)
        kernels.add(attnsmith.explain())
    assert len(kernels) == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "BSDN"}, ValueError, "did you mean `BSND`"),
        ({"score": abs}, TypeError, "an expression is a str"),
        ({"layout": "TND"}, ValueError, "3 axes"),
        ({"layout": 3}, TypeError, "`layout` can't be 3"),
        ({"align": "left"}, ValueError, "top_left"),
        ({"align": None}, TypeError, "`align`"),
        ({"implementation": "fast"}, ValueError, "unknown implementation"),
        ({"window_left": -1}, ValueError, "use None for no limit"),
        ({"softcap": 0.0}, ValueError, "positive"),
        ({"scale": "1"}, TypeError, "`scale` can't be '1'"),
        ({"true_hides": True}, ValueError, "`true_hides`"),
        ({"key_padding": torch.ones(2, 5)}, TypeError, "`key_padding` is f32, but it must be bool"),
        ({"sinks": torch.ones(3)}, ValueError, r"`sinks` has shape \[3\]"),
        ({"kv_lens": [1, 2]}, TypeError, "`kv_lens` must be a torch.Tensor"),
        ({"q_offsets": torch.tensor([0, 5])}, ValueError, "go together"),
        ({"mask": torch.ones(1, 1, 1, 5, 5)}, ValueError, "5 axes"),
        ({"score": "score * gian", "params": {"gain": 1.0}}, ValueError, "column 9.*gain"),
        ({"mask": "q_pos +"}, ValueError, "`mask`, line 1"),
        ({"params": {"gain": 1.0}}, ValueError, "read by neither"),
        ({"mask": "kv_pos < n", "params": {"n": 2**40}}, ValueError, "beyond an i32"),
        ({"mask": "kv_pos < n", "params": {"n": "3"}}, TypeError, "parameter `n`"),
        ({"mask": "kv_pos < n[batch]", "params": {"n": torch.tensor([1, 2])}}, TypeError, "`n` is torch.int64"),
    ],
)
def test_bad_input_is_named(draw, device, options, error, message):
    def moved(values):
        return {name: value.to(device) if torch.is_tensor(value) else value for name, value in values.items()}

    with pytest.raises(error, match=message):
        attention(*draw(3, 2, 4, 5, 8), **moved(options) | {"params": moved(options.get("params", {}))})


@pytest.mark.cpu_only
def test_a_comment_that_looks_like_floor_division_is_warned_of(draw, recwarn):
    q, params = draw(1, 1, 5, 8), {"size": 2}
    for comment in ["// size of a block", "// 2 keys back", "// the last (or only) keys", "\n// size"]:
        attention(q, q, q, mask=f"kv_pos >= q_pos - size {comment}", params=params)
    assert not recwarn
    for divisor in ["2", "size", "size * size", "(size + 1)"]:
        with pytest.warns(SyntaxWarning, match="divide integers with `/`") as caught:
            attention(q, q, q, mask=f"kv_pos + size >= q_pos // {divisor}", params=params)
        assert caught[0].filename == __file__


@pytest.mark.cpu_only
@pytest.mark.parametrize("length", [6, -1, 2**32 + 1])
def test_a_length_out_of_range_is_refused(draw, length):
    with pytest.raises(ValueError, match=r"kv_lens\[0\]"):
        attention(*draw(3, 1, 1, 5, 8), kv_lens=torch.tensor([length]))
