"""Tests run on one device, `--device cpu` by default. `--device cuda` fails without a GPU."""

import sys

import pytest
import torch

import attnsmith


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--slow", action="store_true", help="also compile with inductor, and fine-tune SmolLM2")


def pytest_configure(config):
    if config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda was given, but torch finds no GPU")
    torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    marks = ["cuda_only" if config.getoption("device") == "cpu" else "cpu_only"]
    marks += [] if config.getoption("slow") else ["slow"]
    left_out = [item for item in items if any(map(item.get_closest_marker, marks))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def device(pytestconfig):
    return torch.device(pytestconfig.getoption("device"))


@pytest.fixture
def draw(device):
    """Normal numbers on the device under test."""
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(device, dtype)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    attnsmith.stats(reset=True)
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
