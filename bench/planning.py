"""Compares predicted and measured steps on 2 ranks, and the choice of --mesh=auto with the fastest plan measured.

    ./run exec python bench/planning.py --chart=docs/planning.svg

A virtual machine's speed jumps with its neighbours' load. So the plans' jobs take short turns with each other and with
bench_machine, and both sides take their fastest: a plan its fastest step, and a link the description with the fastest
kernels. The medians of both are compared too.
"""

import argparse
import contextlib
import json
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from between_hosts import TEST_HOSTS
from chart import draw_predictions
from jobs import output_of, pretty
from paused_job import PausedJob

LINKS = ("one host", "500 Mbit/s")
SECONDS_FOR_A_TURN = 0.04
LONG_STEP = 0.13  # most of a longer one is the link's time, which varies little, so it takes only every fourth turn
MODELS_AT_ONCE = 4  # their jobs take about 5 GB
STARTS_AT_ONCE = 4  # a job's start is mostly waiting
COMMON = ["--device=cpu", "--val_fraction=0", "--sample=0", "--lr=1e-5"]


class Model(NamedTuple):
    batch: int
    context: int
    config: dict[str, Any]

    @property
    def layers(self) -> int:
        return int(self.config.get("n_layer") or self.config["num_hidden_layers"])

    def plans(self) -> list[str]:
        """What a person might try."""
        plans = ["--mesh=tp:2", "--mesh=cp:2"]
        if self.batch == 1:
            return [*plans, "--mesh=tp:2 --sequence_parallel", "--mesh=pp:2"]
        plans += ["--mesh=dp:2", "--mesh=dp:2 --zero=1", "--mesh=dp:2 --zero=3 --recompute"]
        plans += ["--mesh=pp:2 --microbatches=4", "--mesh=pp:2 --microbatches=4 --pipeline=zb_h1"]
        if self.layers >= 4:
            plans.append("--mesh=pp:2 --microbatches=4 --pipeline=zb_v")
        return plans + (["--mesh=ep:2"] if "num_local_experts" in self.config else [])


def gpt2(layers: int, heads: int, width: int, vocab: int = 256) -> dict[str, Any]:
    sizes = {"n_layer": layers, "n_head": heads, "n_embd": width, "vocab_size": vocab, "n_positions": 64}
    return sizes | {"model_type": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def decoder(layers: int, heads: int, width: int, hidden: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 2, "hidden_size": width}
    rest = {"model_type": "llama", "intermediate_size": hidden, "vocab_size": 256, "max_position_embeddings": 2048}
    return sizes | rest | more


MODELS = {
    "default": Model(24, 64, gpt2(4, 4, 128)),
    "deep": Model(16, 64, gpt2(12, 4, 96)),
    "wide": Model(4, 64, gpt2(2, 6, 384)),
    "vocabulary": Model(12, 64, gpt2(2, 4, 128, vocab=8192)),
    "many_rows": Model(256, 32, gpt2(2, 2, 64)),
    "llama": Model(6, 128, decoder(4, 6, 192, 512)),
    "long_context": Model(1, 2048, decoder(2, 4, 128, 352)),
    "experts": Model(
        12, 128, decoder(2, 4, 128, 256, model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    ),
}


def on_link(link: str, *command: str) -> list[str]:
    if link == "one host":
        return ["mpirun", "-np", "2", *command]
    return [TEST_HOSTS, "2", "bash", "-c", 'hosts limit 500mbit && hosts mpirun 1 "$@"', "bash", *command]


def spelt_out(plan: str) -> str:
    """With every flag, as --mesh=auto prints a plan."""
    flags = {"--mesh": "", "--zero": "0", "--microbatches": "1", "--pipeline": "1f1b", "--chunks": "1"}
    flags |= {"--chunks": "2"} if "zb_v" in plan else {}
    flags |= dict(flag.split("=") for flag in plan.split() if "=" in flag)
    return " ".join([f"{name}={value}" for name, value in flags.items()] + [f for f in plan.split() if "=" not in f])


class Pair(NamedTuple):
    model: str
    plan: str
    measured: float
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


class Study:
    """One link's timings. They are kept in a folder, so that they can be added to, or predicted again."""

    def __init__(self, folder: Path, link: str) -> None:
        self.link = link
        self.folder = folder / f"link{LINKS.index(link)}"
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, model in MODELS.items():
            (self.folder / f"{name}.json").write_text(json.dumps(model.config))
        self.record = self.folder / "record.json"
        kept = json.loads(self.record.read_text()) if self.record.exists() else {}
        self.machines: dict[str, float] = kept.get("machines", {})  # files, with their step for one rank alone
        self.choices: dict[str, str] = kept.get("choices", {})
        self.steps: dict[str, dict[str, list[float]]] = kept.get("steps", {})  # by model and plan

    def flags(self, name: str, plan: str) -> list[str]:
        model, path = MODELS[name], self.folder / f"{name}.json"
        return [f"--config={path}", f"--batch={model.batch}", f"--context={model.context}", *COMMON, *plan.split()]

    def dry_run(self, machine: str, name: str, plan: str) -> list[str]:
        return ["train_gpt", "--dry_run", "--steps=1", f"--machine={self.folder / machine}", *self.flags(name, plan)]

    def predict(self, machine: str, name: str, plan: str) -> float:
        with tempfile.NamedTemporaryFile("r") as metrics:
            output_of([*self.dry_run(machine, name, plan), f"--metrics={metrics.name}"])
            return float(json.load(metrics)["predicted_seconds"])

    def machine(self, pick: Callable[[Iterable[float]], float]) -> str:
        picked = pick(self.machines.values())
        return next(file for file, seconds in self.machines.items() if seconds == picked)

    def measure_machine(self) -> None:
        file = f"machine{len(self.machines)}.json"
        output_of(on_link(self.link, "bench_machine", f"--out={self.folder / file}", "--device=cpu", "--dtypes="))
        self.machines[file] = self.predict(file, "default", "--mesh=dp:1")

    def choose(self, name: str) -> str:
        return output_of(self.dry_run(self.machine(min), name, "--mesh=auto --ranks=2")).splitlines()[-1]

    def measure(self, names: list[str], rounds: int) -> None:
        """--mesh=auto chooses before any of these models is timed."""
        self.measure_machine()
        with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(STARTS_AT_ONCE) as pool:
            self.choices |= dict(zip(names, pool.map(self.choose, names), strict=True))
            plans = {name: dict.fromkeys([*map(spelt_out, MODELS[name].plans()), self.choices[name]]) for name in names}
            cases = [(name, plan) for name in names for plan in plans[name]]
            commands = [on_link(self.link, "train_gpt", *self.flags(*case)) for case in cases]
            jobs = list(pool.map(lambda command: PausedJob(command, cleanup), commands))
            for number in range(rounds):
                for (name, plan), job in zip(cases, jobs, strict=True):
                    steps = self.steps.setdefault(name, {}).setdefault(plan, [])
                    if number % 4 == 0 or min(steps) < LONG_STEP:
                        steps.extend(job.take_turn(SECONDS_FOR_A_TURN))
                if number % 2 == 1:
                    self.measure_machine()
            list(pool.map(PausedJob.kill, jobs))
        self.record.write_text(json.dumps({"machines": self.machines, "choices": self.choices, "steps": self.steps}))

    def pairs(self, pick: Callable[[Iterable[float]], float]) -> list[Pair]:
        """`pick` takes one of each plan's steps, and one of the descriptions."""
        cases = [(name, plan) for name, plans in self.steps.items() for plan in plans]
        with ThreadPoolExecutor(STARTS_AT_ONCE) as pool:
            predicted = pool.map(lambda case: self.predict(self.machine(pick), *case), cases)
            return [
                Pair(name, plan, pick(self.steps[name][plan]), seconds)
                for (name, plan), seconds in zip(cases, predicted, strict=True)
            ]

    def losses(self, pairs: list[Pair]) -> dict[str, float]:
        """How much slower than the fastest plan each model's choice is."""
        times = {name: {pair.plan: pair.measured for pair in pairs if pair.model == name} for name in self.steps}
        return {name: plans[self.choices[name]] / min(plans.values()) - 1 for name, plans in times.items()}

    def print_plans(self, pairs: list[Pair]) -> None:
        for name, loss in self.losses(pairs).items():
            print(f"\n{self.link}, {name}: the choice is {loss:.1%} slower than the fastest")
            for pair in sorted((pair for pair in pairs if pair.model == name), key=lambda pair: pair.measured):
                mark = " (chosen)" if pair.plan == self.choices[name] else ""
                print(f"  {pretty(pair.measured):>8}, predicted {pair.error:+4.0%}: {pair.plan}{mark}")

    def row(self, times: str, pairs: list[Pair]) -> str:
        errors = [abs(pair.error) for pair in pairs]
        shares = [statistics.median(errors), max(errors), max(self.losses(pairs).values())]
        cells = [self.link.capitalize() if self.link == "one host" else f"Two test hosts at {self.link}", times]
        return f"| {' | '.join([*cells, str(len(self.steps)), str(len(pairs)), *(f'{s:.0%}' for s in shares)])} |"


def report(studies: list[Study], chart: Path | None) -> None:
    """Ends with what docs/planning.md quotes."""
    fastest = {study: study.pairs(min) for study in studies}
    for study, pairs in fastest.items():
        study.print_plans(pairs)
    print(
        "\n| Link | Times | Models | Plans | Median error | Worst error | The choice over the fastest plan, at worst |"
    )
    print("|---" * 7 + "|")
    for study, pairs in fastest.items():
        print(study.row("Fastest", pairs))
        print(study.row("Median", study.pairs(statistics.median_low)))
    if len(studies) == len(LINKS):
        near, far = (study.choices for study in studies)
        changed = [near[name] != far[name] for name in near if name in far]
        print(f"\nThe choice changes with the link for {sum(changed)} of the {len(changed)} models.")
    if chart:
        dots = {study.link: [(pair.measured, pair.predicted) for pair in pairs] for study, pairs in fastest.items()}
        chart.write_text(draw_predictions(dots), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--rounds", type=int, default=24, help="of turns to add; 0 only predicts what --keep has [24]")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the timings here, and add to those that it has")
    parser.add_argument("--no_report", action="store_true", help="only add timings to --keep")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the fastest times as SVG")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that no paused job is left behind
    links = [link for link in LINKS if link in options.links]
    links = [link for link in links if subprocess.run(on_link(link, "true"), check=False).returncode == 0]
    with tempfile.TemporaryDirectory() as scratch:
        studies = [Study((options.keep or Path(scratch)).resolve(), link) for link in links]
        for study in studies if options.rounds > 0 else ():
            for first in range(0, len(options.models), MODELS_AT_ONCE):
                study.measure(options.models[first : first + MODELS_AT_ONCE], options.rounds)
        if not all(study.steps for study in studies):
            sys.exit("There are no timings to report: give some --rounds.")
        if not options.no_report:
            report(studies, options.chart)


if __name__ == "__main__":
    main()
