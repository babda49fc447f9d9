"""The hosts/ workloads: a data-parallel step on test hosts with one rank each, beside the link's bound and PyTorch."""

import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from gpt_sizes import HOST_MODELS
from jobs import TUNABLES, pretty, step_seconds, times_from

TEST_HOSTS = str(Path(__file__).resolve().parent.parent / "scripts" / "test_hosts.sh")
STEPS = 5


class Workload(NamedTuple):
    model: str
    hosts: int
    megabits: int
    zero_levels: tuple[int, ...]
    target: str

    @property
    def name(self) -> str:
        return f"hosts/{self.model}/{self.hosts}"

    def launch(self, *command: str) -> list[str]:
        script = f'hosts limit {self.megabits}mbit && hosts mpirun 1 "$@"'
        return [TEST_HOSTS, str(self.hosts), "bash", "-c", script, "bash", *command]

    def bound(self, zero: int) -> float:
        """A host sends all shares but its own twice, or three times under ZeRO-3, which gathers again in backward."""
        layers, _, width, vocab, _, length = HOST_MODELS[self.model]
        parameters = (layers * (12 * width + 13) + vocab + length + 2) * width
        return (3 if zero == 3 else 2) * (self.hosts - 1) / self.hosts * parameters * 32 / (self.megabits * 1e6)

    def time_meshgrad(self, zero: int) -> float:
        return step_seconds(self.launch("train_gpt"), HOST_MODELS[self.model], f"--zero={zero}", STEPS)

    def time_pytorch(self) -> float:
        peer = str(Path(__file__).with_name("torch_ddp.py"))
        return min(
            times_from(self.launch("-x", f"GLIBC_TUNABLES={TUNABLES}", sys.executable, peer, self.model)).values()
        )


WORKLOADS = (
    Workload("13mb", 2, 200, (0, 1, 3), "Bound, at most 1.15×"),
    Workload("13mb", 4, 200, (0, 1, 3), "Bound, at most 1.15×"),
    Workload("57mb", 2, 500, (0, 1), "DDP, at least 1.2×"),
)


# A step's transfers take about half as long as its arithmetic, and half of them are in backward.
OVERLAP = Workload("wide", 2, 1000, (), "At least 1.1×")


def report_overlap(rounds: int) -> None:
    """A tensor-parallel step whose backward all-reduces run beside the weights' gradients, and one that waits."""
    if subprocess.run([TEST_HOSTS, "1", "true"], check=False).returncode != 0:
        return
    launches = [OVERLAP.launch("-x", f"MESHGRAD_NO_OVERLAP={waits}", "train_gpt") for waits in (0, 1)]
    model = HOST_MODELS[OVERLAP.model]
    turns = [[step_seconds(launch, model, "--mesh=tp:2", STEPS) for launch in launches] for _ in range(rounds)]
    overlapped, waiting = (statistics.median(times) for times in zip(*turns, strict=True))
    print("\n| Workload | With overlap | Without | Ratio | Target |\n" + "|---" * 5 + "|")
    cells = [OVERLAP.name, pretty(overlapped), pretty(waiting), f"{waiting / overlapped:.2f}×", OVERLAP.target]
    print(f"| {' | '.join(cells)} |", flush=True)


def report(workloads: list[Workload], rounds: int) -> None:
    if subprocess.run([TEST_HOSTS, "1", "true"], check=False).returncode != 0:
        return  # It has said why.
    print("\n| Workload | `--zero` | meshgrad | The link's bound | Over the bound | PyTorch DDP | Ratio | Target |")
    print("|---" * 8 + "|")
    for workload in workloads:
        turns = [[workload.time_pytorch(), *map(workload.time_meshgrad, workload.zero_levels)] for _ in range(rounds)]
        theirs, *ours = (statistics.median(times) for times in zip(*turns, strict=True))
        for zero, seconds in zip(workload.zero_levels, ours, strict=True):
            bound = workload.bound(zero)
            cells = [workload.name, str(zero), pretty(seconds), pretty(bound), f"{seconds / bound:.2f}×"]
            cells += [pretty(theirs), f"{theirs / seconds:.2f}×", workload.target]
            print(f"| {' | '.join(cells)} |", flush=True)
