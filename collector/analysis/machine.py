"""What the daemon's samples say about a run's GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collector.trace.intervals import innermost
from collector.trace.model import UNKNOWN, Trace
from collector.trace.table import Array, Table

# NVML's reasons for a lower clock that mean trouble. Its power cap is left out: a busy GPU is meant to reach it.
THROTTLE_REASONS = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_THROTTLED = sum(THROTTLE_REASONS)


@dataclass
class GpuSummary:
    uuid: str
    ranks: list[int]
    utilization: float | None
    watts: float | None
    joules_per_step: float | None
    throttled_steps: list[int]


def is_throttled(samples: Table) -> Array:
    result: Array = (samples["throttle"] != UNKNOWN) & (samples["throttle"] & _THROTTLED > 0)
    return result


def summarize_gpus(traces: Sequence[Trace]) -> list[GpuSummary]:
    """For each GPU that a process used, over the time from that process's first step to its last."""
    gpus: dict[str, GpuSummary] = {}
    for trace in traces:
        for uuid in trace.bodies("gpu") if len(trace.steps) else ():
            if uuid in gpus:
                gpus[uuid].ranks.append(trace.process.rank)
            elif (samples := _samples_of(trace, uuid)) is not None:
                gpus[uuid] = _summary(trace, uuid, samples)
    return list(gpus.values())


def _samples_of(trace: Trace, uuid: str) -> Table | None:
    """On the clock of the trace's steps."""
    joined = None
    for samples in trace.samples:
        if uuid in samples.strings and samples.process.machine == trace.process.machine:
            own = samples.gpus.take(samples.gpus["gpu"] == samples.strings.index(uuid))
            own["time"] = own["time"] + (trace.process.clock_offset - samples.process.clock_offset)
            joined = own if joined is None else joined.followed_by(own)
    return None if joined is None else joined.take(np.argsort(joined["time"]))


def _summary(trace: Trace, uuid: str, samples: Table) -> GpuSummary:
    steps = trace.steps
    during = samples.take((samples["time"] >= steps["start"][0]) & (samples["time"] <= steps["end"].max()))

    def mean(column: str, scale: float = 1) -> float | None:
        known = during[column][during[column] != UNKNOWN]
        return float(known.mean()) * scale if len(known) else None

    # The energy counter is exact but slow to read, so the power stands in where there are too few readings.
    watts, counted = mean("milliwatts", 1e-3), during.take(during["millijoules"] != UNKNOWN)
    if len(counted) > 1 and (np.diff(counted["millijoules"]) >= 0).all():
        watts = float(np.ptp(counted["millijoules"]) / np.ptp(counted["time"])) * 1e6
    seconds_per_step = int(steps["end"].max() - steps["start"][0]) / len(steps) / 1e9
    times = during["time"][is_throttled(during)]
    rows = innermost(np.zeros(len(steps)), steps["start"], steps["end"], np.zeros(len(times)), times)
    throttled = steps["number"][np.unique(rows[rows >= 0])].tolist()
    joules = None if watts is None else watts * seconds_per_step
    return GpuSummary(uuid, [trace.process.rank], mean("utilization"), watts, joules, throttled)
