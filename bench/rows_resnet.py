"""A ResNet-50 training step on one thread, in time and in memory, beside PyTorch at its best setting."""

import json
import statistics
import sys
from pathlib import Path

from jobs import PYTORCH_SETTINGS, output_of, pretty
from rows import Report

NAME = "resnet/50"
TARGET = 1.15


def report(rounds: int) -> None:
    peer = [*PYTORCH_SETTINGS, sys.executable, "-B", str(Path(__file__).with_name("torch_resnet.py"))]
    turns = [[json.loads(output_of(command)) for command in (["bench_resnet"], peer)] for _ in range(rounds)]
    ours, theirs = (
        {key: statistics.median(run[key] for run in side) for key in ("seconds", "bytes")}
        for side in zip(*turns, strict=True)
    )
    ratio = theirs["seconds"] / ours["seconds"]
    is_met = ratio >= TARGET and ours["bytes"] <= theirs["bytes"]
    print("\n| Workload | meshgrad | PyTorch | Ratio | Target | meshgrad's memory | PyTorch's |\n" + "|---" * 7 + "|")
    cells = [NAME, pretty(ours["seconds"]), pretty(theirs["seconds"]), f"{ratio:.2f}×"]
    cells.append(f"{TARGET:g}× in no more memory" + ("" if is_met else ", short"))
    cells += [f"{side['bytes'] / 1e6:.0f} MB" for side in (ours, theirs)]
    print(f"| {' | '.join(cells)} |", flush=True)


REPORTS = [Report(NAME, report)]
