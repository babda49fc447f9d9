"""The gpt/ workloads: an AdamW step of train_gpt, beside torch_peer.py's."""

import statistics
from functools import partial

from gpt_sizes import MODELS, timed_steps
from jobs import Seconds, mpirun, pretty, step_seconds, time_torch_peer
from rows import Group, Report, Row

# Each layout's ranks and flags.
LAYOUTS = {
    "single": (1, "--mesh=dp:1"),
    "bf16": (1, "--mesh=dp:1 --dtype=bfloat16"),
    "dp": (2, "--mesh=dp:2 --zero=1"),
    "fsdp": (2, "--mesh=dp:2 --zero=3"),
    "tp": (2, "--mesh=tp:2"),
    "pp": (2, "--mesh=pp:2 --chunks=2 --microbatches=4"),
}
TARGETS: dict[str, dict[str, float]] = {
    "tiny": {"single": 2, "dp": 4, "fsdp": 4, "tp": 4, "pp": 4},
    "small": {"single": 1.15, "bf16": 1.8, "dp": 1.5, "fsdp": 1.5, "tp": 1.5, "pp": 1.5},
    "124m": {"single": 1.1, "bf16": 1.3, "dp": 1.9, "fsdp": 2.8, "tp": 1.5, "pp": 1.5},
    "long": {"single": 1.45, "bf16": 1.4},
}


def operations(size: str) -> float:
    """Backward has twice forward's products. Causal attention multiplies half of all pairs of positions, twice."""
    layers, _, width, vocab, batch, length = MODELS[size]
    return 6 * batch * length * (layers * (12 * width + length) + vocab) * width


def seconds(size: str, layout: str, threads: int = 1) -> float:
    ranks, flags = LAYOUTS[layout]
    return step_seconds(mpirun(ranks, "train_gpt"), MODELS[size], flags, timed_steps(size), threads)


def time_meshgrad(names: list[str]) -> Seconds:
    return {name: seconds(name.split("/")[1], name.split("/")[2]) for name in names}


def time_autocast(names: list[str]) -> Seconds:
    """The faster of eager and torch.compile."""
    return {name: min(time_torch_peer(1, [f"{name}_eager", f"{name}_compiled"]).values()) for name in names}


def group(size: str, layout: str) -> Group:
    ranks, _ = LAYOUTS[layout]
    row = Row(f"gpt/{size}/{layout}", TARGETS[size][layout], operations(size))
    if layout == "bf16":
        return Group([row._replace(dtype="bfloat16")], time_meshgrad, time_autocast)
    return Group([row], time_meshgrad, partial(time_torch_peer, ranks), ranks)


def report_threads(rounds: int) -> None:
    pairs = [(seconds("small", "single", threads=2), seconds("small", "single")) for _ in range(rounds)]
    two, one = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"\ngpt/small/single takes {pretty(two)} on two threads and {pretty(one)} on one: ", end="")
    print(f"{one / two:.2f}×, with a target of 1.7×.")


GROUPS = [group(size, layout) for size, targets in TARGETS.items() for layout in targets]
REPORTS = [Report("gpt/small/threads", report_threads)]
