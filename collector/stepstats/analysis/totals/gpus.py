"""What the daemon's samples say about a run's GPUs."""

from dataclasses import dataclass, field

import numpy as np

from stepstats.analysis.totals.sums import Additive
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
class GpuUse(Additive):
    """One process's use of one GPU, over the time from its first step to its last."""

    utilization_sum: int = 0
    utilization_samples: int = 0
    joules: float = 0
    metered_seconds: float = 0
    metered_steps: int = 0
    throttled_steps: list[int] = field(default_factory=list)
    throttled_ns: int = 0
    other_steps: int = 0
    other_ns: int = 0

    def summary(self, uuid: str, ranks: list[int]) -> GpuSummary:
        throttled, lost_ns = len(self.throttled_steps), None
        if throttled and self.other_steps:
            slowdown = max(self.throttled_ns / throttled - self.other_ns / self.other_steps, 0)
            lost_ns = round(slowdown * throttled / (throttled + self.other_steps))
        return GpuSummary(
            uuid,
            ranks,
            utilization=_ratio(self.utilization_sum, self.utilization_samples),
            watts=_ratio(self.joules, self.metered_seconds),
            joules_per_step=_ratio(self.joules, self.metered_steps),
            throttled_steps=self.throttled_steps,
            throttling_ns=lost_ns,
        )


def _ratio(total: float, count: float) -> float | None:
    return total / count if count else None


def gpu_uses(trace: Trace) -> dict[str, GpuUse]:
    """By UUID."""
    samples = gpu_samples(trace) if len(trace.steps) and trace.bodies("gpu") else {}
    return {uuid: _use(trace.steps, own) for uuid, own in samples.items()}


def _use(steps: Table, samples: Table) -> GpuUse:
    use, start, end = GpuUse(), int(steps["start"][0]), int(steps["end"].max())
    during = samples.take((samples["time"] >= start) & (samples["time"] <= end))
    busy, power = (during[column][during[column] != UNKNOWN] for column in ("utilization", "milliwatts"))
    use.utilization_sum, use.utilization_samples = int(busy.sum()), len(busy)

    # The energy counter is exact but slow to read, so the power stands in where there are too few readings.
    watts, counted = float(power.mean()) / 1e3 if len(power) else None, during.take(during["millijoules"] != UNKNOWN)
    if len(counted) and np.ptp(counted["time"]) and (np.diff(counted["millijoules"]) >= 0).all():
        watts = float(np.ptp(counted["millijoules"]) / np.ptp(counted["time"])) * 1e6
    if watts is not None:
        use.metered_seconds, use.metered_steps = (end - start) / 1e9, len(steps)
        use.joules = watts * use.metered_seconds

    times = during["time"][is_throttled(during)]
    rows = innermost(np.zeros(len(steps)), steps["start"], steps["end"], np.zeros(len(times)), times)
    is_slowed, durations = np.isin(np.arange(len(steps)), rows), steps["end"] - steps["start"]
    use.throttled_steps = steps["number"][is_slowed].tolist()
    use.throttled_ns, use.other_ns = int(durations[is_slowed].sum()), int(durations[~is_slowed].sum())
    use.other_steps = len(steps) - len(use.throttled_steps)
    return use
