"""Times the gpt/ workloads in meshgrad and in PyTorch by turns, and prints the ratios of the medians.

    compare_gpt.py PYTHON_WITH_TORCH ROUNDS gpt/SIZE/LAYOUT ...

Run it under `./run exec`. Each rank has one thread.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = {
    "tiny": "--layers=4 --heads=4 --width=64 --vocab=256 --batch=8 --context=32 --steps=11",
    "small": "--layers=4 --heads=4 --width=256 --vocab=256 --batch=8 --context=128 --steps=11",
    "124m": "--layers=12 --heads=12 --width=768 --vocab=50257 --batch=4 --context=64 --steps=5",
}
LAYOUTS = {
    "single": "--mesh=dp:1",
    "dp": "--mesh=dp:2",
    "fsdp": "--mesh=dp:2 --zero=3",
    "tp": "--mesh=tp:2",
    "pp": "--mesh=pp:2 --chunks=2 --microbatches=4",
}
WARM_UPS = 2


def output_of(command: list[str]) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def meshgrad_seconds(size: str, layout: str, ranks: int) -> float:
    flags = f"{SIZES[size]} {LAYOUTS[layout]} --device=cpu --clip=0 --val_fraction=0 --sample=0".split()
    with tempfile.NamedTemporaryFile("r") as metrics:
        output_of(["mpirun", "-np", str(ranks), "train_gpt", *flags, f"--metrics={metrics.name}"])
        return float(statistics.median([json.loads(line)["seconds"] for line in metrics][WARM_UPS:]))


def torch_seconds(python: str, name: str, ranks: int) -> float:
    launcher = [python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    peer = Path(__file__).with_name("torch_peer.py")
    return float(json.loads(output_of([*launcher, str(peer), name]).splitlines()[-1])["seconds"])


def main(python: str, rounds: int, names: list[str]) -> None:
    for name in names:
        _, size, layout = name.split("/")
        ranks = 1 if layout == "single" else 2
        pairs = [(meshgrad_seconds(size, layout, ranks), torch_seconds(python, name, ranks)) for _ in range(rounds)]
        ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
        print(f"{name}: meshgrad {ours * 1e3:.1f} ms, PyTorch {theirs * 1e3:.1f} ms, {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
