"""Every step of a run in outline, for the report's charts, in a size that does not grow with the run."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstats.trace.model import UNKNOWN, Trace
from stepstats.trace.steps import is_inflated, step_periods
from stepstats.trace.table import Array, Groups, Table, stacked

MAX_POINTS = 600

_MAX_BINS = 8 * MAX_POINTS
_PLAIN, _UNFINISHED_TURN, _INFLATED, _FAILED = range(4)  # The best sort that a run has is its line in the chart.
_MEANS = "time", "input_wait_ns", "gpu_ns"
_MAXIMA = "most", "minus least", "device_peak_bytes", "host_peak_bytes"
_NEVER = 1 << 62


@dataclass
class _Launch:
    """The first process of each rank, or the second, and so on. A row is for one `sort` of step in one `bin`."""

    start: int
    bins: Table
    width: int = 1  # Of a bin, in steps.

    def widen(self, width: int) -> None:
        self.bins["bin"] = self.bins["bin"] // (width // self.width)
        self.bins, self.width = _grouped(self.bins), width


class StepSeries:
    """Each point stands for the same steps of every rank, and keeps their extremes, so no spike is thinned away."""

    def __init__(self) -> None:
        self._launches: dict[int, _Launch] = {}
        self._launch_of: dict[int, int] = {}  # By process.
        self._processes: Counter[int] = Counter()  # By rank.

    def add(self, process: int, trace: Trace) -> None:
        if not len(steps := Table(trace.steps.columns)):
            return
        if process not in self._launch_of:
            self._launch_of[process] = self._processes[trace.process.rank]
            self._processes[trace.process.rank] += 1
        steps["time"] = steps["most"] = step_periods(trace)
        steps["minus least"] = -steps["time"]
        rows = Table({name: steps[name] for name in _MAXIMA})
        rows["sort"] = np.select(
            [steps["error"] > 0, is_inflated(steps), steps["turn_end"] == 0],
            [_FAILED, _INFLATED, _UNFINISHED_TURN],
            _PLAIN,
        )
        for name in _MEANS:
            rows.columns |= {name: steps[name].clip(0), f"{name} count": steps[name] != UNKNOWN}
        rows["bin"] = steps["number"]

        first = _Launch(int(steps["start"][0]), rows.take(np.empty(0, int)))
        launch = self._launches.setdefault(self._launch_of[process], first)
        rows["bin"] = rows["bin"] // launch.width
        launch.bins = _grouped(launch.bins.followed_by(rows))
        while len(launch.bins) > _MAX_BINS:
            launch.widen(2 * launch.width)

    def points(self) -> dict[str, Any]:
        if not self._launches:
            return {}
        parts, following, bin_width = [], 0, max(launch.width for launch in self._launches.values())
        for launch in sorted(self._launches.values(), key=lambda launch: launch.start):
            launch.widen(bin_width)
            bins = launch.bins["bin"] + max(following - int(launch.bins["bin"][0]), 0)  # A restart counts from 0 again.
            parts.append(Table(launch.bins.columns | {"bin": bins}))
            following = int(bins[-1]) + 1
        rows = stacked(parts)
        places, index = np.unique(rows["bin"], return_inverse=True)
        width = -(-len(places) // MAX_POINTS)
        point, count = index // width, -(-len(places) // width)
        is_timed = rows["sort"] == min(rows["sort"].min(), _INFLATED)

        def mean(name: str) -> list[int | None]:
            sums, counts = (np.bincount(point, rows[each] * is_timed, count) for each in (name, f"{name} count"))
            return [round(total / each) if each else None for total, each in zip(sums, counts, strict=True)]

        def most(name: str, is_counted: Array, nothing: int = UNKNOWN) -> list[int | None]:
            figures = np.full(count, nothing)
            np.maximum.at(figures, point[is_counted], rows[name][is_counted])
            return [None if figure == nothing else abs(figure) for figure in figures.tolist()]

        every = np.ones(len(rows), bool)
        return {
            "first": (places[::width] * bin_width).tolist(),
            "width": width * bin_width,
            "ranks": len(self._processes),
            "mean": mean("time"),
            "least": most("minus least", is_timed, -_NEVER),
            "most": most("most", is_timed),
            "apart": most("most", ~is_timed),
            "input": mean("input_wait_ns"),
            "gpu": mean("gpu_ns"),
            "device_peak": most("device_peak_bytes", every),
            "host_peak": most("host_peak_bytes", every),
        }


def _grouped(rows: Table) -> Table:
    groups = Groups(rows["bin"], rows["sort"])
    reducers = {"bin": groups.first, "sort": groups.first} | dict.fromkeys(_MAXIMA, groups.max)
    return Table({name: reducers.get(name, groups.sum)(column) for name, column in rows.columns.items()})
