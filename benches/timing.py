"""The method of peers/peers.py, for the benchmarks that compare attnsmith with itself or with one peer."""

import argparse
import json
import re
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], object]
Figures = dict[str, Any]

ROUNDS = 3


def draw(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def replay(call: Call) -> Call:
    """The call as a CUDA graph, so that a short kernel's time is not its Python wrapper's."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def microseconds(calls: Mapping[str, Call], *, as_graphs: bool = True) -> dict[str, float]:
    """Medians over rounds in rotating order, with the L2 cache cleared before each call."""
    from triton.testing import do_bench  # A CPU's torch comes without it.

    ready = {name: replay(call) if as_graphs else call for name, call in calls.items()}
    names, rounds = list(ready), []
    for turn in range(max(ROUNDS, len(names))):
        order = names[turn % len(names) :] + names[: turn % len(names)]
        rounds.append({name: do_bench(ready[name], warmup=5, rep=30, return_mode="median") for name in order})
    return {name: round(1e3 * statistics.median(times[name] for times in rounds), 2) for name in names}


def main(description: str | None, benchmarks: Mapping[str, Callable[[], Figures]]) -> int:
    """Runs the benchmarks that the command line selects, and prints a line of JSON for each."""
    cli = argparse.ArgumentParser(description=description)
    cli.add_argument("--only", default="", help=f"regular expression on {', '.join(benchmarks)}")
    cli.add_argument("--json", type=Path, help="also write all the figures to this file")
    args = cli.parse_args()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    results: Figures = {"gpu": gpu, "torch": torch.__version__}
    print(json.dumps(results))
    selected = [name for name in benchmarks if re.search(args.only, name)]
    if gpu is None and any(not name.startswith("cpu") for name in selected):
        cli.error("torch finds no GPU, and only a benchmark whose name starts with `cpu` runs without one")
    for name in selected:
        try:
            results[name] = benchmarks[name]()
        except (RuntimeError, ValueError) as refusal:
            results[name] = {"refused": str(refusal)[:300]}
        print(json.dumps({name: results[name]}), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(any("refused" in results[name] for name in selected))
