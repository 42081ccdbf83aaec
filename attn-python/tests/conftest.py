"""Tests run on one device, `--device cpu` by default. `--device cuda` fails without a GPU."""

import sys

import pytest
import torch

import attnsmith


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")


def pytest_configure(config):
    if config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda was given, but torch finds no GPU")
    torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    other = {"cpu": "cuda_only", "cuda": "cpu_only"}[config.getoption("device")]
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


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
