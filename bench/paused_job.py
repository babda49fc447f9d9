"""A train_gpt job that runs only when asked, so that many can take short turns and pay only once for starting."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from jobs import SECONDS_FOR_A_RUN


def ranks_below(launcher: int) -> list[int]:
    """The train_gpt processes that descend from it."""
    processes: dict[int, tuple[str, int]] = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has ended
            head, _, tail = path.read_text(errors="replace").rpartition(")")
            processes[int(path.parent.name)] = head.partition("(")[2], int(tail.split()[1])
    family = [launcher]
    for member in family:
        family.extend(pid for pid, (_, parent) in processes.items() if parent == member)
    return [pid for pid in family[1:] if processes[pid][0] == "train_gpt"]


class PausedJob:
    def __init__(self, command: list[str], cleanup: contextlib.ExitStack) -> None:
        """Returns after the first step. `cleanup` ends the job."""
        self.command = [*command, "--steps=1000000", "--metrics=/dev/stdout"]
        self.errors = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.launcher = subprocess.Popen(
            self.command,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )
        cleanup.enter_context(self.launcher)
        cleanup.callback(self.kill)
        with self.deadline():
            self.next_step()
        self.ranks = ranks_below(self.launcher.pid)
        self.send(signal.SIGSTOP)

    def take_turn(self, seconds: float) -> list[float]:
        """The times of steps that together take at least that long. The step that had the pause in it is left out."""
        times: list[float] = []
        with self.deadline():
            self.send(signal.SIGCONT)
            self.next_step()
            while sum(times) < seconds:
                times.append(self.next_step())
            self.send(signal.SIGSTOP)
        return times

    def kill(self) -> None:
        """The launcher then tidies up and ends."""
        if self.launcher.poll() is None:
            self.ranks = ranks_below(self.launcher.pid)
            self.send(signal.SIGKILL)
            if not self.ranks:
                self.launcher.terminate()

    def send(self, number: signal.Signals) -> None:
        for rank in self.ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank, number)

    @contextlib.contextmanager
    def deadline(self) -> Iterator[None]:
        timer = threading.Timer(SECONDS_FOR_A_RUN, self.kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def next_step(self) -> float:
        for line in self.launcher.stdout or ():
            if line.startswith("{"):
                return float(json.loads(line)["seconds"])
        self.errors.seek(0)
        sys.exit(f"{' '.join(self.command)} ended early:\n{self.errors.read()}")
