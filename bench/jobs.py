"""Runs the benchmarks' jobs and reads their times."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WARM_UPS = 2
SECONDS_FOR_A_RUN = 600  # torch.compile takes minutes
# With these glibc keeps its pages, which is PyTorch's best setting.
TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=20000000000"
PYTORCH_SETTINGS = ["env", f"GLIBC_TUNABLES={TUNABLES}"]

Seconds = dict[str, float]


def output_of(command: list[str], threads: int = 1) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    # Unlike subprocess's own limit, this one lets the launcher end its ranks.
    limited = ["timeout", "--kill-after=40", str(SECONDS_FOR_A_RUN), *command]
    for _ in range(2):
        done = subprocess.run(limited, env=environment, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return done.stdout
        print(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stderr}", file=sys.stderr)
    sys.exit("It failed twice, so the benchmark stops.")


def times_from(command: list[str]) -> Seconds:
    lines = [json.loads(line) for line in output_of(command).splitlines() if line.startswith("{")]
    return {line["name"]: line["seconds"] for line in lines}


def mpirun(ranks: int, *command: str) -> list[str]:
    return ["mpirun", "-np", str(ranks), *command]


def time_program(program: str, ranks: int, names: list[str]) -> Seconds:
    """For a program written on timing.h."""
    return times_from(mpirun(ranks, program, *names))


def time_torch_peer(ranks: int, names: list[str], script: str = "torch_peer.py") -> Seconds:
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    launcher = [*PYTORCH_SETTINGS, sys.executable, *(torchrun if ranks > 1 else [])]
    return times_from([*launcher, str(Path(__file__).with_name(script)), *names])


def training_seconds(train_gpt: list[str], steps: int, threads: int = 1) -> float:
    """The median of that many steps after the warm-ups. `train_gpt` is the command that starts it."""
    flags = [f"--steps={WARM_UPS + steps}", "--device=cpu", "--val_fraction=0", "--sample=0", "--clip=0"]
    with tempfile.NamedTemporaryFile("r") as metrics:
        output_of([*train_gpt, *flags, f"--metrics={metrics.name}"], threads)
        return float(statistics.median([json.loads(line)["seconds"] for line in metrics][WARM_UPS:]))


def step_seconds(train_gpt: list[str], model: tuple[int, ...], layout: str, steps: int, threads: int = 1) -> float:
    """The same for a fresh model of gpt_sizes.py, with the flags in `layout`."""
    sizes = zip(("layers", "heads", "width", "vocab", "batch", "context"), model, strict=True)
    flags = [f"--{flag}={value}" for flag, value in sizes] + layout.split()
    return training_seconds([*train_gpt, *flags], steps, threads)


def pretty(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"
