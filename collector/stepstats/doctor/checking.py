"""What a check is written with. A check prints what it measured, and raises unless all is well."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import stepstats
from stepstats.trace.table import Table

MS = 1_000_000
RUN_FOLDER = "run"


class Failed(Exception):
    """The answer differs from the known one."""


class Skipped(Exception):
    """This machine lacks something that the check needs."""


def expect(condition: object, otherwise: str) -> None:
    """Unlike `assert`, this also works under PYTHONOPTIMIZE."""
    if not condition:
        raise Failed(otherwise)


def expect_length(measured_ns: float, true_ns: int, what: str) -> None:
    print(f"{what}: {measured_ns / 1000:,.2f} us for {true_ns // 1000:,} us")
    expect(abs(measured_ns - true_ns) <= max(2000, true_ns / 100), f"{what} is off by more than 2 us and 1%")


@contextmanager
def recording(folder: Path, **options: Any) -> Iterator["stepstats.StepStatsCollector"]:
    """A collector whose log goes where --save finds it."""
    with stepstats.StepStatsCollector(folder / RUN_FOLDER, **options) as stats:
        yield stats


def events_of(trace: "stepstats.Trace", node_name: str) -> Table:
    ids = [number for number, node in enumerate(trace.names.nodes) if node.name == node_name]
    return trace.device_events.take(np.isin(trace.device_events["node"], ids))


def lengths_of(events: Table) -> list[int]:
    lengths: list[int] = (events["end"] - events["start"]).tolist()
    return lengths
