"""What a file of workloads tells compare.py.

Each bench/rows_*.py may define GROUPS, a list of Group, for rows of the table beside PyTorch, and REPORTS, a list of
Report, for tables of its own.
"""

from collections.abc import Callable
from typing import NamedTuple

from jobs import Seconds

# Times the workloads of these names once.
Timer = Callable[[list[str]], Seconds]


class Row(NamedTuple):
    name: str
    target: float | None = None  # the least ratio that the project aims at
    operations: float = 0  # the multiplications and additions of its products, on all ranks together
    dtype: str = "float32"  # that they are done in
    note: Callable[[Seconds], str] | None = None  # for the last column, given meshgrad's times


class Group(NamedTuple):
    """Rows that one job of each engine times together."""

    rows: list[Row]
    meshgrad: Timer
    pytorch: Timer
    ranks: int = 1


class Report(NamedTuple):
    name: str  # chosen by a prefix, like a row's
    run: Callable[[int], None]  # takes the count of rounds, and prints
