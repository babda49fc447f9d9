"""The context/, experts/ and schedules/ workloads, each of which times train_gpt in two or more ways by turns."""

import json
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpt_sizes import MODELS
from jobs import PYTORCH_SETTINGS, WARM_UPS, output_of, pretty, step_seconds, times_from
from rows import Report

LONG_CONTEXT = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "max_position_embeddings": 8192,
}
# With these many key heads, two ranks choose that form of attention.
KEY_HEADS = {"all_to_all": 4, "ring": 1}
EXPERTS = {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 256,
    "max_position_embeddings": 128,
}
EXPERTS_BATCH = 8
SCHEDULES = {"interleaved": "--chunks=2", "zb_h1": "--pipeline=zb_h1", "zb_v": "--pipeline=zb_v"}

Config = dict[str, Any]


def steps_of(config: Config, batch: int, axis: str, ranks: int, steps: int, *more: str) -> list[dict[str, Any]]:
    """The metrics of that many steps after the warm-ups, for a fresh model on rows as long as its positions."""
    with tempfile.TemporaryDirectory() as folder:
        path, metrics = Path(folder, "config.json"), Path(folder, "metrics")
        path.write_text(json.dumps(config))
        flags = [f"--config={path}", f"--batch={batch}", f"--context={config['max_position_embeddings']}"]
        flags += [f"--mesh={axis}:{ranks}", f"--steps={WARM_UPS + steps}", f"--metrics={metrics}", *more]
        flags += ["--lr=1e-5", "--device=cpu", "--val_fraction=0", "--sample=0", "--clip=0"]
        output_of(["train_gpt", *flags] if "--dry_run" in more else ["mpirun", "-np", str(ranks), "train_gpt", *flags])
        return [json.loads(line) for line in metrics.read_text().splitlines()][WARM_UPS:]


def median_step(config: Config, batch: int, axis: str, ranks: int, steps: int) -> float:
    return float(statistics.median(step["seconds"] for step in steps_of(config, batch, axis, ranks, steps)))


def by_turns(rounds: int, *sides: Callable[[], float]) -> list[float]:
    turns = [[side() for side in sides] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def print_ratio(what: str, slow: float, fast: float, target: float) -> None:
    verdict = f"{target:g}×" + ("" if slow / fast >= target else ", short")
    print(f"{what}: {pretty(fast)} against {pretty(slow)}, {slow / fast:.2f}× (target {verdict})", flush=True)


def attention_ratio(config: Config) -> float:
    """The time that the second of two ranks spends in attention's kernels, over that of the first."""
    with tempfile.NamedTemporaryFile("r") as trace:
        steps_of(config, 1, "cp", 2, 2, f"--trace={trace.name}")
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    times: Counter[int] = Counter()
    for event in events:
        if event.get("name") in ("attention", "attention_backward") and event.get("cat") == "op":
            times[event["pid"]] += event["dur"]
    return times[1] / times[0]


def report_context(form: str, rounds: int) -> None:
    config = LONG_CONTEXT | {"num_key_value_heads": KEY_HEADS[form]}
    one, two = by_turns(rounds, lambda: median_step(config, 1, "cp", 1, 3), lambda: median_step(config, 1, "cp", 2, 3))
    print_ratio(f"context/{form}, cp:2 and one rank", one, two, 1.7)
    spread = abs(statistics.median(attention_ratio(config) for _ in range(rounds)) - 1)
    print(f"context/{form}: the ranks' attention times differ by {spread:.1%} (target 10%)")
    alone, quarter = (steps_of(config, 1, "cp", ranks, 1, "--dry_run")[0]["peak_bytes"] for ranks in (1, 4))
    print(f"context/{form}: cp:4 holds {quarter / alone:.2f} of one rank's memory (target 0.4)", flush=True)


def transformers_seconds() -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(EXPERTS))
        peer = [sys.executable, str(Path(__file__).with_name("experts_peer.py")), folder, str(EXPERTS_BATCH)]
        return min(times_from([*PYTORCH_SETTINGS, *peer]).values())


def report_experts(rounds: int) -> None:
    theirs, one, two = by_turns(
        rounds,
        transformers_seconds,
        lambda: median_step(EXPERTS, EXPERTS_BATCH, "ep", 1, 9),
        lambda: median_step(EXPERTS, EXPERTS_BATCH, "ep", 2, 9),
    )
    print_ratio("experts/step, one rank and transformers", theirs, one, 1.25)
    print_ratio("experts/step, ep:2 and one rank", one, two, 1.6)


def report_schedules(rounds: int) -> None:
    def timer(flag: str) -> Callable[[], float]:
        layout = f"--mesh=pp:2 --microbatches=4 {flag}"
        return lambda: step_seconds(["mpirun", "-np", "2", "train_gpt"], MODELS["small"], layout, 9)

    # The schedules differ by a few percent, so they take more and shorter turns.
    times = dict(zip(SCHEDULES, by_turns(3 * rounds, *map(timer, SCHEDULES.values())), strict=True))
    plain = times.pop("interleaved")
    for name, seconds in times.items():
        print(f"schedules/small, {name} and interleaved 1F1B: {pretty(seconds)} against {pretty(plain)}, ", end="")
        print(f"{plain / seconds:.2f}×", flush=True)


REPORTS = [
    Report("context/ring", lambda rounds: report_context("ring", rounds)),
    Report("context/all_to_all", lambda rounds: report_context("all_to_all", rounds)),
    Report("experts/step", report_experts),
    Report("schedules/small", report_schedules),
]
