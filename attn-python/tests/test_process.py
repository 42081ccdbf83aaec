"""Threads, forks, and compiling ahead of time."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plain import check

import attnsmith
from attnsmith import _host, attention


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


def test_a_slow_compile_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(_host, "notice_pending", True)
    _host.note_slow_compile("first", 1.5)
    _host.note_slow_compile("second", 2.5)
    (message,) = caplog.messages
    assert "1.5 s to compile first" in message and "attnsmith.warm()" in message
