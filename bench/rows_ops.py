"""Single ops, reshards and an optimizer, which bench_meshgrad.cc and torch_peer.py define under the same names."""

from functools import partial

from jobs import Seconds, mpirun, pretty, time_program, time_torch_peer, times_from
from rows import Group, Row

MOVES = ("s0_r", "s0_s1", "p_r", "p_s0")
RESHARD_TARGETS = {"1k": 100, "1m": 5, "16m": 3}


def bare(name: str) -> str:
    return name.replace("reshard/", "mpi/")


def time_reshards(names: list[str]) -> Seconds:
    return time_program("bench_meshgrad", 2, names) | times_from(mpirun(2, "bench_machine", *map(bare, names)))


def reshard_row(name: str, target: float) -> Row:
    return Row(name, target, note=lambda ours: f"MPI {pretty(ours[bare(name)])}")


GROUPS = [
    Group(
        [
            Row("op/chain", 50),
            Row("fused/embedding_eltwise_layernorm", 3),
            Row("fused/fc_elementwise_layernorm", 1.1, operations=2 * 4096 * 768 * 768),
            Row("fused/transpose_flatten_concat", 1.5),
            Row("optimizer/own_lion", 1),
        ],
        partial(time_program, "bench_meshgrad", 1),
        partial(time_torch_peer, 1),
    ),
    Group(
        [reshard_row(f"reshard/{move}/{size}", target) for move in MOVES for size, target in RESHARD_TARGETS.items()],
        time_reshards,
        partial(time_torch_peer, 2),
        ranks=2,
    ),
]
