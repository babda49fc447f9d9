"""Times each workload in meshgrad and in PyTorch by turns, and prints PyTorch's time over ours.

`./run bench` starts it with the toolchain on PATH, and under a Python that has PyTorch. rows.py says how to add
workloads.
"""

import argparse
import importlib
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import between_hosts
from chart import draw
from jobs import Seconds, pretty, times_from
from rows import Group, Row


class Core(NamedTuple):
    """One core's peak for each dtype, in operations a second."""

    peaks: dict[str, float]
    multiplies_bfloat16: bool

    def describe(self) -> str:
        text = f"One core's peak is {self.peaks['float32'] / 1e9:.0f} GFLOP/s in float32"
        if self.multiplies_bfloat16:
            return f"{text}, and {self.peaks['bfloat16'] / 1e9:.0f} in bfloat16 without AMX."
        return f"{text}. It has no bfloat16 instructions, so PyTorch's bfloat16 steps are not timed."


def measure_core() -> Core:
    peaks = {name.split("/")[1]: 1e9 / seconds for name, seconds in times_from(["bench_peak"]).items()}
    return Core(peaks | {"bfloat16": max(peaks.values())}, "bfloat16" in peaks)


def row_files() -> Iterator[ModuleType]:
    for path in sorted(Path(__file__).parent.glob("rows_*.py")):
        yield importlib.import_module(path.stem)


def medians(rounds: list[Seconds]) -> Seconds:
    samples = defaultdict(list)
    for times in rounds:
        for name, seconds in times.items():
            samples[name].append(seconds)
    return {name: statistics.median(values) for name, values in samples.items()}


def print_row(row: Row, ranks: int, core: Core, ours: Seconds, theirs: float | None) -> None:
    seconds = ours[row.name]
    cells = [row.name, pretty(seconds), "not timed", "", ""]
    if theirs is not None:
        verdict = (
            "" if row.target is None else f"{row.target:g}×" + ("" if theirs / seconds >= row.target else ", short")
        )
        cells[2:] = [pretty(theirs), f"{theirs / seconds:.2f}×", verdict]
    cells.append(f"{row.operations / seconds / ranks / core.peaks[row.dtype]:.0%}" if row.operations else "")
    cells.append(row.note(ours) if row.note else "")
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(groups: list[Group], rounds: int, chart: Path | None) -> None:
    core = measure_core()
    print(f"{core.describe()}\n")
    print("| Workload | meshgrad | PyTorch | Ratio | Target | Share of peak | Beside it |\n" + "|---" * 7 + "|")
    ratios: dict[str, float] = {}
    for group in groups:
        names = [row.name for row in group.rows]
        # Without the instructions, PyTorch takes many times as long in bfloat16, and the ratio would say nothing.
        shared = [row.name for row in group.rows if row.dtype != "bfloat16" or core.multiplies_bfloat16]
        turns = [(group.meshgrad(names), group.pytorch(shared) if shared else {}) for _ in range(rounds)]
        ours, theirs = medians([turn[0] for turn in turns]), medians([turn[1] for turn in turns])
        for row in group.rows:
            print_row(row, group.ranks, core, ours, theirs[row.name] if row.name in shared else None)
        ratios |= {name: theirs[name] / ours[name] for name in shared}
    if chart and ratios:
        chart.write_text(draw(ratios), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__.splitlines()[0])
    parser.add_argument("prefixes", nargs="*", metavar="NAME_PREFIX", help="such as op/, gpt/small, lm/ or hosts/")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="turns of each [3]")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios as SVG")
    parser.add_argument("--list", action="store_true", help="print the workloads' names, and time nothing")
    options = parser.parse_args()
    prefixes = tuple(options.prefixes) or ""
    groups = [
        group._replace(rows=rows)
        for file in row_files()
        for group in getattr(file, "GROUPS", [])
        if (rows := [row for row in group.rows if row.name.startswith(prefixes)])
    ]
    reports = [each for file in row_files() for each in getattr(file, "REPORTS", []) if each.name.startswith(prefixes)]
    networks = [workload for workload in between_hosts.WORKLOADS if workload.name.startswith(prefixes)]
    overlap = [workload for workload in [between_hosts.OVERLAP] if workload.name.startswith(prefixes)]
    names = [row.name for group in groups for row in group.rows] + [report.name for report in reports]
    names += [workload.name for workload in networks + overlap]
    for prefix in options.prefixes:
        if not any(name.startswith(prefix) for name in names):
            parser.error(f"no workload starts with {prefix}; --list names them")
    if options.list:
        print("\n".join(names))
        return

    if groups:
        compare(groups, options.rounds, options.chart)
    for report in reports:
        report.run(options.rounds)
    if networks:
        between_hosts.report(networks, options.rounds)
    if overlap:
        between_hosts.report_overlap(options.rounds)


if __name__ == "__main__":
    main()
