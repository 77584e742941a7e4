"""What the daemon's samples say about a run's GPUs."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from stepstats.trace.intervals import innermost
from stepstats.trace.model import UNKNOWN, Trace
from stepstats.trace.samples import gpu_samples
from stepstats.trace.table import Array, Table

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
    throttling_ns: int | None  # What those add to a mean step.


def is_throttled(samples: Table) -> Array:
    result: Array = (samples["throttle"] != UNKNOWN) & (samples["throttle"] & _THROTTLED > 0)
    return result


@dataclass
class GpuUse:
    """One process's, over the time from its first step to its last."""

    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    throttled_steps: list[int] = field(default_factory=list)

    def merge(self, later: "GpuUse") -> None:
        for name, total in later.sums.items():
            self.sums[name] += total
        self.throttled_steps += later.throttled_steps

    def summary(self, uuid: str, ranks: list[int]) -> GpuSummary:
        def ratio(total: str, count: str) -> float | None:
            return self.sums[total] / self.sums[count] if self.sums[count] else None

        throttled, others = ratio("throttled ns", "throttled steps"), ratio("other ns", "other steps")
        share = self.sums["throttled steps"] / (self.sums["throttled steps"] + self.sums["other steps"])
        lost = None if throttled is None or others is None else round(max(throttled - others, 0) * share)
        figures = ratio("utilization", "samples"), ratio("joules", "seconds"), ratio("joules", "metered steps")
        return GpuSummary(uuid, ranks, *figures, self.throttled_steps, lost)


def gpu_uses(trace: Trace) -> dict[str, GpuUse]:
    """By UUID."""
    samples = gpu_samples(trace) if len(trace.steps) and trace.bodies("gpu") else {}
    return {uuid: _use(trace.steps, own) for uuid, own in samples.items()}


def _use(steps: Table, samples: Table) -> GpuUse:
    use, start, end = GpuUse(), int(steps["start"][0]), int(steps["end"].max())
    during = samples.take((samples["time"] >= start) & (samples["time"] <= end))
    busy, power = (during[column][during[column] != UNKNOWN] for column in ("utilization", "milliwatts"))
    use.sums.update(utilization=int(busy.sum()), samples=len(busy))

    # The energy counter is exact but slow to read, so the power stands in where there are too few readings.
    watts, counted = float(power.mean()) / 1e3 if len(power) else None, during.take(during["millijoules"] != UNKNOWN)
    if len(counted) and np.ptp(counted["time"]) and (np.diff(counted["millijoules"]) >= 0).all():
        watts = float(np.ptp(counted["millijoules"]) / np.ptp(counted["time"])) * 1e6
    if watts is not None:
        seconds = (end - start) / 1e9
        use.sums.update({"joules": watts * seconds, "seconds": seconds, "metered steps": len(steps)})

    times = during["time"][is_throttled(during)]
    rows = innermost(np.zeros(len(steps)), steps["start"], steps["end"], np.zeros(len(times)), times)
    is_slowed, durations = np.isin(np.arange(len(steps)), rows), steps["end"] - steps["start"]
    use.throttled_steps = steps["number"][is_slowed].tolist()
    for name, is_counted in (("throttled", is_slowed), ("other", ~is_slowed)):
        use.sums.update({f"{name} ns": int(durations[is_counted].sum()), f"{name} steps": int(is_counted.sum())})
    return use
