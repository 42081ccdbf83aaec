"""Threads, forks, and compiling ahead of time."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plain import check, paged

import attnsmith
from attnsmith import _host, _warm, attention


def test_threads_call_at_once(draw):
    inputs = [draw(3, 1, 4, 60 + 7 * index, 64, dtype=torch.bfloat16) for index in range(24)] * 4
    wanted = [attention(*tensors, causal=True) for tensors in inputs]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda tensors: attention(*tensors, causal=True), inputs))
    assert all(map(torch.equal, results, wanted))


@pytest.mark.cpu_only
def test_the_thread_count_can_change(draw):
    q, k, v = draw(3, 2, 4, 200, 64)
    before = torch.get_num_threads()
    try:
        for threads in (1, 3, 2):
            torch.set_num_threads(threads)
            check(attention(q, k, v), q, k, v)
    finally:
        torch.set_num_threads(before)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_computes(draw):
    q = draw(2, 4, 200, 64)
    want = attention(q, q, q).tolist()

    # Lists, because torch's own parallel ops hang in a forked child.
    def child():
        assert attention(q, q, q).tolist() == want

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_warm_chooses_the_kernels_of_real_calls(draw, device, capsys):
    padding = torch.ones(2, 300, dtype=torch.bool, device=device)
    variants = [{"causal": True}, {"key_padding": padding}]
    warmed = attnsmith.warm([64], [torch.bfloat16], variants, device=device)
    assert "2/2" in capsys.readouterr().err
    used = []
    for variant in variants:
        attention(*draw(3, 2, 4, 300, 64, dtype=torch.bfloat16), **variant)
        used.append(attnsmith.explain())
    assert warmed == used


@pytest.mark.parametrize("kind", ["paged", "fp8", "latent", "two tensors", "sparse", "tree"])
def test_warm_covers_decoding_and_prefill_over_caches(draw, device, monkeypatch, kind):
    warmed = set()
    monkeypatch.setattr(
        _warm, "attention", lambda *qkv, **options: (attention(*qkv, **options), warmed.add(attnsmith.explain()))[0]
    )
    kv_dtype = torch.float8_e4m3fn if kind == "fp8" else torch.bfloat16
    table, k, v = paged(16, *draw(2, 2, 128, 1, 128, dtype=kv_dtype))
    dims, kv = ((128, 64), [k]) if kind in ("latent", "two tensors") else (128, [k, v])
    if kind == "two tensors":
        kv = [k[..., :64]]
    for q_len in (3, 100):
        extra = {
            "latent": {"v_dim": 64},
            "two tensors": {"k_rotary": k[..., 64:]},
            "sparse": {"indices": torch.arange(5, device=device).expand(2, q_len, 5)},
            "tree": {"tree_mask": torch.ones(2, q_len, q_len, dtype=torch.bool, device=device)},
        }
        variant = {"layout": "BSND", "page_table": table, "kv_lens": table.new_full((2,), 128)} | extra.get(kind, {})
        if not warmed:
            attnsmith.warm([dims], variants=[variant], kv_dtype=kv_dtype, device=device, progress=False)
        attention(draw(2, q_len, 4, 128, dtype=torch.bfloat16), *kv, **variant)
        assert attnsmith.explain() in warmed


@pytest.mark.cpu_only
@torch.no_grad()
def test_warm_runs_the_backward_pass_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    variants = [{"layout": "TND", "dropout": 0.1}]
    (kernel,) = attnsmith.warm([64], variants=variants, backward=True, device="cpu", progress=False)
    assert "backward" in kernel and torch.equal(state, torch.get_rng_state())


def test_a_slow_compile_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(_host, "notice_pending", True)
    _host.note_slow_compile("first", 1.5)
    _host.note_slow_compile("second", 2.5)
    (message,) = caplog.messages
    assert "1.5 s to compile first" in message and "attnsmith.warm()" in message
