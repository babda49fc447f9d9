"""The lm/ workloads: a step or a token of SmolLM2-135M, beside hf_peer.py's."""

import sys
from functools import cache
from pathlib import Path

from jobs import PYTORCH_SETTINGS, Seconds, output_of, times_from, training_seconds
from rows import Group, Row

BENCH = Path(__file__).resolve().parent
BATCH, CONTEXT = 2, 256
# The model's sizes, for the count of its arithmetic.
LAYERS, WIDTH, KEY_WIDTH, HIDDEN, VOCAB = 30, 576, 192, 1536, 49152
WEIGHTS = (LAYERS * (2 * WIDTH + 2 * KEY_WIDTH + 3 * HIDDEN) + VOCAB) * WIDTH
ATTENTION = LAYERS * CONTEXT * WIDTH
# A frozen weight has no gradient, which spares one of its three products.
OPERATIONS = {
    "full": BATCH * CONTEXT * (6 * WEIGHTS + 6 * ATTENTION),
    "lora": BATCH * CONTEXT * (4 * WEIGHTS + 6 * ATTENTION),
    "decode": 0,
}
TARGETS = {
    "full": {"float32": 1.2, "bfloat16": 1.3},
    "lora": {"float32": 1.25, "bfloat16": 1.4},
    "decode": {"float32": 2.3, "bfloat16": 4},
}


@cache
def folder() -> str:
    return output_of([sys.executable, str(BENCH.parent / "scripts" / "fetch.py"), "HuggingFaceTB/SmolLM2-135M"]).strip()


def time_meshgrad(names: list[str]) -> Seconds:
    [name] = names
    _, work, dtype = name.split("/")
    if work == "decode":
        return times_from(["bench_decode", folder(), name])
    flags = [f"--init={folder()}", f"--batch={BATCH}", f"--context={CONTEXT}", f"--dtype={dtype}", "--lr=1e-5"]
    if work == "lora":
        flags += ["--lora_rank=8", "--lora_targets=q_proj,v_proj"]
    return {name: training_seconds(["train_gpt", *flags], 3)}


def time_pytorch(names: list[str]) -> Seconds:
    return times_from([*PYTORCH_SETTINGS, sys.executable, str(BENCH / "hf_peer.py"), folder(), *names])


def row(work: str, dtype: str) -> Row:
    name = f"lm/{work}/{dtype}"
    if work != "decode":
        return Row(name, TARGETS[work][dtype], OPERATIONS[work], dtype)
    # Each token reads every weight once, so memory is the bound. In PyTorch too it needs no bfloat16 instructions.
    read = WEIGHTS * (4 if dtype == "float32" else 2)
    return Row(name, TARGETS[work][dtype], note=lambda ours: f"{read / ours[name] / 1e9:.0f} GB/s of weights")


GROUPS = [Group([row(work, dtype)], time_meshgrad, time_pytorch) for work in TARGETS for dtype in TARGETS[work]]
