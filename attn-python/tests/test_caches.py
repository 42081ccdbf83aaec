"""`attention` over paged, FP8, latent and sparse storage."""

import pytest
import torch
from plain import bnsd, check, exact, paged, positions

import attnsmith
from attnsmith import attention

BF16 = torch.bfloat16
LENS = [70, 0, 33]


def in_use(k, lens):
    return torch.arange(k.size(1), device=k.device) < lens[:, None, None, None]


@pytest.fixture
def lens(device):
    return torch.tensor(LENS, device=device)


@pytest.mark.parametrize("page_size", [1, 16])
def test_decode_over_pages(draw, lens, page_size):
    q, (k, v) = draw(3, 1, 8, 64, dtype=BF16), draw(2, 3, 80, 2, 64, dtype=BF16)
    table, *pages = paged(page_size, k, v)
    out = attention(q, *pages, layout="BSND", page_table=table, kv_lens=lens)
    check(*bnsd(out, q, k, v), visible=in_use(k, lens))


def test_a_mixed_batch(draw, device, lens):
    q, (k, v), ends = draw(41, 8, 64, dtype=BF16), draw(2, 3, 80, 2, 64, dtype=BF16), [0, 40, 40, 41]
    table, *pages = paged(16, k, v)
    offsets = torch.tensor(ends, device=device)
    out = attention(q, *pages, layout="TND", causal=True, q_offsets=offsets, page_table=table, kv_lens=lens)
    kv_ends = torch.tensor([0, 70, 70, 103], device=device)
    assert torch.equal(
        out, attnsmith.flash_attn_varlen_func(q, *pages, offsets, kv_ends, 40, 70, causal=True, block_table=table)
    )
    for row in (0, 2):
        rows, keys = slice(*ends[row : row + 2]), slice(LENS[row])
        got, *sequence = bnsd(out[None, rows], q[None, rows], k[None, row, keys], v[None, row, keys])
        i, j = positions(*sequence[:2])
        check(got, *sequence, visible=j <= i)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_with_scales(draw, device, lens, fp8):
    q, (k, v) = draw(3, 1, 8, 64, dtype=BF16), draw(2, 3, 80, 2, 64).to(fp8)
    table, *pages = paged(16, k, v)
    k_scale = torch.tensor([0.5, 2.0], device=device)
    out = attention(q, *pages, layout="BSND", page_table=table, kv_lens=lens, k_scale=k_scale, v_scale=0.25)
    k, v = (k.float() * k_scale[:, None]).to(BF16), v.to(BF16) * 0.25
    check(*bnsd(out, q, k, v), visible=in_use(k, lens))


def test_a_latent_cache_in_one_tensor_or_two(draw, lens):
    q, k = draw(3, 1, 16, 576, dtype=BF16), draw(3, 128, 1, 576, dtype=BF16)
    table, pages = paged(64, k)
    options = {"layout": "BSND", "page_table": table, "kv_lens": lens}
    latent, rotary = (part.contiguous() for part in pages.split([512, 64], -1))
    for out in (attention(q, pages, v_dim=512, **options), attention(q, latent, k_rotary=rotary, **options)):
        check(*bnsd(out, q, k, k[..., :512]), visible=in_use(k, lens))


@pytest.mark.cpu_only
def test_a_latent_caches_one_scale_is_that_of_the_values_too(draw):
    q, k = draw(1, 2, 3, 24), draw(1, 1, 9, 24).to(torch.float8_e4m3fn)
    check(attention(q, k, v_dim=16, k_scale=0.5), q, k.float() / 2, k.float()[..., :16] / 2)


@pytest.mark.parametrize("block", [None, 4])
def test_sparse_lists(draw, device, block):
    q, (k, v) = draw(2, 5, 8, 64, dtype=BF16), draw(2, 2, 80, 2, 64, dtype=BF16)
    indices = torch.rand(2, 5, 80 // (block or 1), device=device).topk(7).indices
    indices[:, :, 2] = -1
    out = attention(q, k, v, layout="BSND", indices=indices, index_block=block)
    visible = (indices[..., None] == torch.arange(80, device=device) // (block or 1)).any(2)
    check(*bnsd(out, q, k, v), visible=visible[:, None])


def test_a_tree_of_drafts(draw, device):
    q, (k, v) = draw(2, 8, 4, 64, dtype=BF16), draw(2, 2, 2, 50, 64, dtype=BF16)
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], device=device).bool()
    visible = torch.cat([tree.new_ones(4, 46), tree], 1)
    check(attention(q, k, v, tree_mask=tree.expand(2, 4, 4)), q, k, v, visible=visible)


def test_key_mass(draw):
    q, (k, v) = draw(2, 4, 30, 64, dtype=BF16), draw(2, 2, 2, 30, 64, dtype=BF16)
    _, mass = attention(q, k, v, causal=True, key_mass=5)
    i, j = positions(q, k)
    want = exact(q, k, v, visible=j <= i)[2][:, :, -5:].unflatten(1, (2, 2)).sum((2, 3))
    torch.testing.assert_close(mass, want.float(), atol=1e-3, rtol=1e-2)


def test_the_invariant_mode_gives_a_row_the_same_bits_in_any_batch(draw, device):
    q, (k, v) = draw(9, 1, 8, 64, dtype=BF16), draw(2, 9, 1024, 2, 64, dtype=BF16)
    (table, *pages), lens = paged(16, k, v), torch.arange(9, device=device) * -100 + 1000
    together, alone = (
        attention(q[:rows], *pages, layout="BSND", page_table=table[:rows], kv_lens=lens[:rows], invariant=True)
        for rows in (9, 1)
    )
    assert torch.equal(together[:1], alone)


def test_a_bad_page_is_named(draw, device, lens):
    q, (table, *pages) = draw(3, 1, 8, 64, dtype=BF16), paged(16, *draw(2, 3, 80, 2, 64, dtype=BF16))
    status = torch.zeros(1, dtype=torch.int32, device=device)
    options = {"layout": "BSND", "page_table": table, "kv_lens": lens, "status": status}
    attention(q, *pages, **options)
    attnsmith.check_status(status)
    table[2, 1] = 15
    with pytest.raises(ValueError, match=r"page_table\[2\]\[1\]|page_table\[2, 1\]"):
        attention(q, *pages, **options, check_indices=device.type != "cpu")
    if device.type == "cuda":
        for call in (attention, torch.compile(attention, fullgraph=True, backend="aot_eager")):
            status.zero_()
            call(q, *pages, **options)
            with pytest.raises(ValueError, match="a page in use"):
                attnsmith.check_status(status)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"v": None}, TypeError, "`v` must be a torch.Tensor, unless"),
        ({"v_dim": 4}, ValueError, "pass only one"),
        ({"v": None, "v_dim": -1}, ValueError, "`v_dim` is -1"),
        ({"k_scale": 2.0}, ValueError, "is for a cache in FP8"),
        ({"k_scale": 1e39}, ValueError, "but a scale must be finite"),
        ({"v_scale": float("nan")}, ValueError, "`v_scale` is nan"),
        ({"index_block": 4}, ValueError, "no `indices`"),
        ({"key_mass": 0}, ValueError, "`key_mass` is 0"),
        ({"qk_quant": "per_wrap"}, ValueError, "did you mean `per_warp`"),
        ({"pv_dtype": torch.float16}, ValueError, "set `qk_quant` too"),
        ({"dropout": 1.5}, ValueError, "0 to 1"),
        ({"status": 0}, TypeError, "`status` must be a torch.Tensor"),
    ],
)
def test_bad_input_is_named(draw, options, error, message):
    q = draw(2, 4, 5, 8)
    with pytest.raises(error, match=message):
        attention(**{"q": q, "k": q, "v": q} | options)
