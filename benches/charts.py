#!/usr/bin/env python3
"""Draw the manual's charts and rewrite its tables from benches/results, by the rule of peers/score.py.

A page marks each generated part with `<!-- charts.py: NAME -->` and `<!-- /charts.py -->`.
"""

import argparse
import io
import json
import re
import runpy
import statistics
import sys
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BENCHES = Path(__file__).resolve().parent
SCORE = runpy.run_path(str(BENCHES / "peers/score.py"))
OURS: str = SCORE["OURS"]
PAGES = ("README.md", "docs/performance.md")
MARKED = re.compile(r"(<!-- charts\.py: (\S+) -->\n).*?(<!-- /charts\.py -->)", re.DOTALL)

GROUPS = {
    "prefill": "Prefill, dense and causal, head dims 64 to 256",
    "varlen": "A ragged causal batch",
    "masked": "Padding, a bias tensor, a window",
    "wide": "Head dims 512 and 1024",
    "decode": "Decoding over a paged cache",
    "mla": "MLA decoding",
    "quantised": "8-bit prefill, with quantisation",
    "backward": "The backward pass",
}
# Each has a chart and a table: its groups, the field of a result that is its speed, and that field's unit.
SECTIONS = {
    "prefill": (("prefill", "varlen", "masked", "wide"), "tflops", "TFLOP/s"),
    "decode": (("decode", "mla"), "gbps", "GB/s"),
    "quantised": (("quantised",), "tflops", "TFLOP/s"),
    "backward": (("backward",), "tflops", "TFLOP/s"),
}
# Each peer's name and marker.
PEERS = {
    "fa3": ("FlashAttention-3", "D"),
    "cudnn": ("cuDNN", "s"),
    "flashinfer": ("FlashInfer", "^"),
    "fa2": ("FlashAttention-2", "x"),
    "flex": ("FlexAttention", "v"),
    "efficient": ("torch's memory-efficient", "+"),
    "sage1": ("SageAttention 1", "*"),
}

# Middle tones on no background, which a light page and a dark one both show.
INK, AHEAD, BEHIND = "#767d86", "#2f81f7", "#d9640f"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "attnsmith",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "ytick.left": False,
    "ytick.right": False,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    "grid.color": INK,
}


@dataclass(frozen=True)
class Case:
    name: str
    ratio: float  # 0 if the case is missing or wrong, or lacks the peer that is known to be the fastest
    runs: dict[str, dict[str, Any]]  # of those contenders that are scored
    refused_by: set[str]

    def fastest_peer(self) -> str | None:
        return min((name for name in self.runs if name != OURS), key=lambda name: self.runs[name]["us"], default=None)


Results = dict[str, list[Case]]


@dataclass(frozen=True)
class Chart:
    """Its SVG quotes `figures`, so a check needn't draw it, or have the same release of matplotlib."""

    figures: str
    draw: Callable[[], Figure]

    def svg(self) -> str:
        text = io.StringIO()
        with mpl.rc_context(STYLE):
            metadata = {"Description": self.figures, "Date": None, "Creator": "benches/charts.py"}
            self.draw().savefig(text, format="svg", transparent=True, metadata=metadata)
        return re.sub(r"(?m)^ +| +$", "", re.sub(r"(\d\.\d\d)\d+", r"\1", text.getvalue()))


def load(suite: Path, result: Path, baseline: Path) -> Results:
    """The groups that `result` has measured. `baseline` tells each case's fastest peer."""
    rows, known = json.loads(result.read_text()), json.loads(baseline.read_text())

    def case(group: str, name: str) -> Case:
        row = rows.get(key := f"{group}/{name}", {})
        peers = SCORE["peer_times"](row)
        runs = {who: run for who, run in row.items() if who in peers or (who == OURS and "us" in run)}
        refused_by = {who for who, run in row.items() if "refused" in run}
        return Case(name, SCORE["ratio"](group, row, known[key]) if peers else 0.0, runs, refused_by)

    groups = {group: [case(group, name) for name in names] for group, names in tomllib.loads(suite.read_text()).items()}
    if unknown := groups.keys() - GROUPS.keys():
        sys.exit(f"{suite} has the group {min(unknown)}; add it to GROUPS and SECTIONS in {__file__}")
    return {group: groups[group] for group in GROUPS if any(case.runs for case in groups.get(group, ()))}


def mean(cases: list[Case]) -> float:
    return statistics.geometric_mean(case.ratio for case in cases) if worst(cases) else 0.0


def worst(cases: list[Case]) -> float:
    return min(case.ratio for case in cases)


def is_behind(ratio: float) -> bool:
    return round(ratio, 2) < 1


def cell(ratio: float) -> str:
    return f"**{ratio:.2f}**" if is_behind(ratio) else f"{ratio:.2f}"


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def headline_table(results: Results) -> str:
    def row(group: str, cases: list[Case]) -> list[str]:
        fastest = {case.fastest_peer() for case in cases}
        peers = ", ".join(title for name, (title, _) in PEERS.items() if name in fastest)
        return [GROUPS[group], peers, f"{mean(cases):.2f}", f"{worst(cases):.2f}"]

    header = ["On an H100", "Fastest other library", "Its time / ours", "Worst case"]
    return table(header, (row(*group) for group in results.items()))


def groups_table(results: Results) -> str:
    def row(group: str, cases: list[Case]) -> list[object]:
        behind = sum(is_behind(case.ratio) for case in cases)
        return [f"`{group}`", GROUPS[group], len(cases), behind, cell(mean(cases)), cell(worst(cases))]

    header = ["Group", "Is", "Cases", "Behind", "Geometric mean", "Worst"]
    return table(header, (row(*group) for group in results.items()))


def beside_table(results: Results, beside: Results) -> str:
    def row(group: str, cases: list[Case]) -> list[object]:
        suite = results.get(group, [])
        leaders = {case.fastest_peer() for case in suite}
        alike = [case for case in cases if not case.refused_by & leaders]

        def entry(case: Case) -> str:
            figure = cell(case.ratio) if case.fastest_peer() else "no peer"
            return f"`{case.name}` {figure}{'' if case in alike else ' †'}"

        change = f"{mean(alike) / mean(suite) - 1:+.1%}" if alike and suite and mean(suite) else ""
        return [f"`{group}`", cell(mean(alike)) if alike else "", change, ", ".join(map(entry, cases))]

    header = ["Group", "Geometric mean", "Against the suite's", "Cases"]
    text = table(header, (row(*group) for group in beside.items()))
    note = "† Left out of the mean: a peer that is the fastest in some of the suite's cases of this group refused it."
    return f"{text}\n{note}\n" if "†" in text else text


def cases_table(cases: list[Case], field: str, unit: str) -> str:
    def row(case: Case) -> list[str]:
        speeds, peer = {name: f"{run[field]:.0f}" for name, run in case.runs.items()}, case.fastest_peer()
        return [f"`{case.name}`", speeds.get(OURS, ""), f"{speeds[peer]} ({peer})" if peer else "", cell(case.ratio)]

    return table(["Case", unit, "Fastest peer", "Ratio"], map(row, cases))


def rows_figure(names: list[str], ratios: list[float], label: str, pitch: float) -> tuple[Figure, Axes]:
    """A row for each name, `pitch` inches apart, with its ratio on the right."""
    figure = Figure(figsize=(8, 1.1 + pitch * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel=label)
    axes.set_yticks(range(len(names)), names)
    axes.grid()
    for row, ratio in enumerate(ratios):
        place = axes.get_yaxis_transform()
        axes.text(1.02, row, f"{ratio:.2f}", transform=place, va="center", color=colour(ratio), weight="bold")
    return figure, axes


def colour(ratio: float) -> str:
    return BEHIND if is_behind(ratio) else AHEAD


def draw_groups(results: Results) -> Figure:
    means = [mean(cases) for cases in results.values()]
    figure, axes = rows_figure(list(results), means, "the fastest peer's time / attnsmith's, on a log scale", 0.3)
    axes.axvline(1, color=INK, linewidth=1)
    points = [(case.ratio, row) for row, cases in enumerate(results.values()) for case in cases if case.ratio]
    for label, ink in (("a case that is ahead or level", AHEAD), ("a case that is behind", BEHIND)):
        chosen = [point for point in points if colour(point[0]) == ink]
        axes.plot([x for x, _ in chosen], [y for _, y in chosen], "o", color=ink, alpha=0.7, ms=5, mew=0, label=label)
    axes.plot(means, range(len(means)), "|", color=INK, ms=16, mew=2, label="the geometric mean")
    ticks = [0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 4, 6]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(min(1, *(x for x, _ in points)) * 0.94, max(1, *(x for x, _ in points)) * 1.06)
    axes.minorticks_off()
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def draw_cases(cases: list[Case], field: str, unit: str) -> Figure:
    figure, axes = rows_figure([case.name for case in cases], [case.ratio for case in cases], unit, 0.22)

    def speeds(who: str) -> tuple[list[float], list[int]]:
        rows = [row for row, case in enumerate(cases) if who in case.runs]
        return [cases[row].runs[who][field] for row in rows], rows

    ours, rows = speeds(OURS)
    bars = axes.barh(rows, ours, 0.7, color=[colour(cases[row].ratio) for row in rows], alpha=0.45)
    legend: dict[str, Any] = {}
    for bar, row in zip(bars, rows, strict=True):
        legend.setdefault(f"{OURS}, behind" if is_behind(cases[row].ratio) else OURS, bar)
    legend = dict(sorted(legend.items()))
    for peer, (title, marker) in PEERS.items():
        if any(peer in case.runs for case in cases):
            (legend[title],) = axes.plot(*speeds(peer), marker, color=INK, ms=4.5)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=4)
    return figure


def generate(results: Results, beside: Results) -> tuple[dict[str, str], dict[str, Chart]]:
    """The pages' marked parts and the charts, by name."""
    every = [case for cases in results.values() for case in cases]
    charts = {"groups": Chart(", ".join(f"{c.name} {c.ratio:.2f}" for c in every), partial(draw_groups, results))}
    parts = {
        "headline": headline_table(results),
        "groups": f"![The ratio of each case, by group](charts/groups.svg)\n\n{groups_table(results)}",
        "beside": beside_table(results, beside) if beside else "Not measured on an H100.\n",
    }
    for name, (groups, field, unit) in SECTIONS.items():
        cases = [case for group in groups for case in results.get(group, ())]
        if not cases:
            parts[name] = "Not measured on an H100.\n"
            continue
        parts[name] = f"![Each contender's {unit}](charts/{name}.svg)\n\n{cases_table(cases, field, unit)}"
        speeds = (" ".join([c.name, *(f"{who} {run[field]:.0f}" for who, run in c.runs.items())]) for c in cases)
        charts[name] = Chart(f"{unit}: {', '.join(speeds)}", partial(draw_cases, cases, field, unit))
    return parts, charts


def fill(page: Path, parts: dict[str, str]) -> str:
    def replace(found: re.Match[str]) -> str:
        if found[2] not in parts:
            sys.exit(f"{page} asks for `{found[2]}`, but the parts are {', '.join(parts)}")
        return f"{found[1]}\n{parts[found[2]]}\n{found[3]}"

    text = page.read_text(encoding="utf-8")
    # A start without its end would take the prose after it.
    if not text.count("<!-- charts.py") == text.count("<!-- /charts.py") == len(MARKED.findall(text)) > 0:
        sys.exit(f"{page} must have pairs of `<!-- charts.py: NAME -->` and `<!-- /charts.py -->`")
    return MARKED.sub(replace, text)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--check", action="store_true", help="write nothing, and fail if anything is out of date")
    args = cli.parse_args()
    root, peers, others = BENCHES.parent, BENCHES / "peers", BENCHES / "results/h100-beside.json"
    results = load(peers / "suite.toml", BENCHES / "results/h100.json", peers / "h100.json")
    parts, charts = generate(results, load(peers / "beside.toml", others, others) if others.exists() else {})

    pages = {root / page: fill(root / page, parts) for page in PAGES}
    files = {root / f"docs/charts/{name}.svg": chart for name, chart in charts.items()}
    if args.check:
        stale = [page for page, text in pages.items() if page.read_text(encoding="utf-8") != text]
        stale += [f for f, chart in files.items() if not f.exists() or f">{chart.figures}<" not in f.read_text("utf-8")]
        if stale:
            sys.exit(f"out of date: {', '.join(str(path.relative_to(root)) for path in stale)}; run benches/charts.py")
        return
    (root / "docs/charts").mkdir(exist_ok=True)
    for path, text in (pages | {file: chart.svg() for file, chart in files.items()}).items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
