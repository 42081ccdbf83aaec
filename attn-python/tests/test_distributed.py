"""Context parallelism, with Gloo processes on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from attnsmith.distributed import causal_split

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(("length", "ranks"), [(0, 2), (3, 4), (64, 4), (101, 3)])
def test_the_split_deals_out_every_token_once(length, ranks):
    dealt = [token for rank in range(ranks) for chunk in causal_split(length, ranks, rank) for token in chunk]
    assert sorted(dealt) == list(range(length))


@pytest.mark.parametrize("ranks", [2, 4])
def test_ring_attention_under_torchrun(ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    script = Path(__file__).with_name("ring_checks.py")
    command = [*torchrun, *loopback, script]
    done = subprocess.run(command, check=False, env=environment, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout.count("passed")) == (0, ranks), done.stderr
