"""Totals of the table of steps. They need no other record, so the live views keep them for every rank."""

from dataclasses import dataclass, field
from typing import Self

from stepstats.analysis.steps.selection import Chosen, MeasuredSteps
from stepstats.analysis.steps.table import HOST_PARTS
from stepstats.analysis.totals.spreads import Series, Spread
from stepstats.analysis.totals.sums import Additive, ByName, OverSteps
from stepstats.trace.model import UNKNOWN, GpuSource, Level
from stepstats.trace.steps import is_inflated
from stepstats.trace.table import Table

_GPU_BEHIND = 1.04

LEVEL_NAMES = [level.name.lower() for level in Level]
GPU_SOURCE_NAMES = [source.name.lower() for source in GpuSource]


@dataclass
class Turns(OverSteps):
    """Whole turns of the loop, as the host spent them."""

    period_ns: float = 0
    parts: ByName = field(default_factory=ByName)
    inflated_steps: float = 0
    untraced_steps: float = 0
    gpu_lag_ns: float = 0  # In the turns that have a GPU time: how much longer the GPU took than the host.

    @classmethod
    def of(cls, steps: Table, chosen: Chosen) -> Self:
        turns, is_counted = cls.over(chosen), chosen.includes(steps["number"])
        turns.period_ns = int(steps["period_ns"][is_counted].sum())
        for part, column in HOST_PARTS.items():
            turns.parts[part] = int(steps[column][is_counted & (steps[column] > 0)].sum())
        turns.inflated_steps = int((is_inflated(steps) & is_counted).sum())
        turns.untraced_steps = int(((steps["gpu_source"] == GpuSource.NONE) & is_counted).sum())
        is_timed = is_counted & (steps["gpu_ns"] != UNKNOWN)
        turns.gpu_lag_ns = int((steps["gpu_ns"] - steps["period_ns"])[is_timed].sum())
        return turns

    def split(self) -> dict[str, int]:
        """The parts of a mean period, which add up to it. Empty if there is no step."""
        if not self.steps:
            return {}
        mean = self.mean()
        parts = {part: round(time) for part, time in mean.parts.items()}
        return parts | {"other": max(round(mean.period_ns) - sum(parts.values()), 0)}


@dataclass
class Communication(OverSteps):
    """The time of collectives' kernels."""

    time_ns: float = 0

    @classmethod
    def of(cls, steps: Table, chosen: Chosen) -> Self:
        times = steps["gpu_collectives_ns"][chosen.includes(steps["number"])]
        return cls(chosen.grade, len(times), int(times[times > 0].sum()))


@dataclass
class Throughput(OverSteps):
    period_ns: int = 0
    samples: int = 0
    tokens: int = 0

    @classmethod
    def of(cls, steps: Table, chosen: Chosen) -> Self:
        is_counted = chosen.includes(steps["number"]) & ((steps["samples"] > 0) | (steps["tokens"] > 0))
        sums = (int(steps[column][is_counted].sum()) for column in ("period_ns", "samples", "tokens"))
        return cls(chosen.grade, int(is_counted.sum()), *sums)

    def rates(self, ranks: int) -> tuple[float | None, float | None]:
        """Samples and tokens a second, of that many ranks together."""
        scale = ranks * 1e9 / self.period_ns if self.period_ns > 0 else 0
        return self.samples * scale or None, self.tokens * scale or None


@dataclass
class StepTotals(Additive):
    turns: Turns = field(default_factory=Turns)
    period: Series = field(default_factory=Series)
    input_wait: Series = field(default_factory=Series)
    time: Series = field(default_factory=Series)
    longest_time: Series = field(default_factory=Series)
    gpu_time: Series = field(default_factory=Series)
    overhead: Series = field(default_factory=Series)
    throughput: Throughput = field(default_factory=Throughput)
    # The rest count every step.
    by_level: ByName = field(default_factory=ByName)
    by_gpu_source: ByName = field(default_factory=ByName)
    incomplete: int = 0
    outlasted_by_jax: int = 0

    def _is_paced_by_gpu(self) -> bool:
        """Whether the host ran ahead of the GPU, and did not wait for it until the last turn was over."""
        period, gpu = self.period.spread(), self.gpu_time.spread()
        if period is None or gpu is None or self.turns.gpu_lag_ns <= 0:
            return False
        return min(gpu.mean_ns, gpu.p50_ns) > period.mean_ns * _GPU_BEHIND

    def step_period(self) -> Spread | None:
        """The host's turns, unless they only show how quickly it queued the GPU's work."""
        return (self.gpu_time if self._is_paced_by_gpu() else self.period).spread()

    @classmethod
    def of(cls, steps: Table, measured: MeasuredSteps) -> Self:
        return cls(
            turns=Turns.of(steps, measured.turns),
            period=Series.of(steps, "period_ns", measured.turns),
            input_wait=Series.of(steps, "input_wait_ns", measured.turns),
            time=Series.of(steps, "time_ns", measured.finished),
            longest_time=Series.of(steps, "longest_time_ns", measured.finished),
            gpu_time=Series.of(steps, "gpu_ns", measured.host),
            overhead=Series.of(steps, "overhead_ns", measured.finished),
            throughput=Throughput.of(steps, measured.turns),
            # Only our own steps have an overhead. The level of an imported step is no more than a guess.
            by_level=ByName.of(LEVEL_NAMES, steps["level"][steps["overhead_ns"] != UNKNOWN]),
            by_gpu_source=ByName.of(GPU_SOURCE_NAMES, steps["gpu_source"]),
            incomplete=int(steps["incomplete"].sum()),
            outlasted_by_jax=int(steps["ended_behind"].sum()),
        )
