"""Steps that the native module calls back for."""

import contextlib
import ctypes
import importlib.util
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

logger = logging.getLogger("attnsmith")

# Whether the next slow compile is to be reported.
notice_pending = True


def note_slow_compile(kernel: str, seconds: float) -> None:
    """Explains a pause, the first time that there is one."""
    global notice_pending
    if notice_pending:
        notice_pending = False
        logger.warning(
            "attnsmith took %.1f s to compile %s. Kernels are compiled at first use and kept on disk; "
            "attnsmith.warm() compiles them ahead of time.",
            seconds,
            kernel,
        )


def warn_of_floor_division(expressions: list[str | None], params: list[str]) -> None:
    """What is left of `kv_pos >= q_pos // 2` without its comment is a valid mask, and not the one that was meant."""
    for text in filter(None, expressions):
        names = "|".join([*map(re.escape, params), *re.findall(r"\blet\s+(\w+)", text), "q_len", "kv_len"])
        # After an operand, a comment that is a divisor alone or goes on with an operator.
        divisor = rf"[\w)\]][ \t]*//[ \t]*(\(|([\d.]+|{names})[ \t]*($|[^\w\s,:]))"
        if found := re.search(divisor, text, re.MULTILINE):
            rest = text[found.start() :].splitlines()[0].partition("//")[2]
            message = f"`//{rest}` is a comment in an attnsmith expression; divide integers with `/`"
            warnings.warn(message, SyntaxWarning, stacklevel=4)


def pad_channels(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """The tensor with zeros added to its last axis, up to `dim`."""
    return torch.nn.functional.pad(tensor, (0, dim - tensor.size(-1)))


def crop_channels(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor[..., :dim].contiguous()


def openmp_address() -> int | None:
    """Where `GOMP_parallel` is, if torch's threads are OpenMP's."""
    with contextlib.suppress(OSError, AttributeError):
        if torch.backends.openmp.is_available():
            return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    return None


def prepare_cuda() -> tuple[Callable[[int], int], Callable[[int], int]]:
    """Loads NVRTC, and returns torch's functions that exchange the current device and give the current stream."""
    load_nvrtc()
    return torch._C._cuda_exchangeDevice, torch._C._cuda_getCurrentRawStream


def xpu_queue(index: int) -> int:
    """The address of the `sycl::queue` of torch's current stream on an Intel GPU."""
    return torch.xpu.current_stream(index).sycl_queue


def load_nvrtc() -> None:
    """Loads the NVRTC of torch's wheels, so that the library's search by name finds it.

    Without one, that search goes on to the system's, and says what to install if it needs one and finds none.
    """
    for path in nvrtc_libraries():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))


def nvrtc_libraries() -> list[Path]:
    """NVRTC's files for torch's CUDA version, in the order in which they must be loaded."""
    if torch.version.cuda is None:
        return []
    major = torch.version.cuda.split(".")[0]
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    folders = [Path(root, package, "lib") for root in roots for package in (f"cu{major}", "cuda_nvrtc")]
    patterns = [f"libnvrtc-builtins.so.{major}.*", f"libnvrtc.so.{major}"]
    return [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
