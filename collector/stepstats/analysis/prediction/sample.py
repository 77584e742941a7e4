"""Which steps of a process are replayed, and the step time that they stand for."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stepstats.analysis.prediction.build import build_graph, input_waits
from stepstats.analysis.prediction.calibration import Region, calibrate, region_times
from stepstats.analysis.prediction.replay import Replay
from stepstats.analysis.prediction.step_graph import Kind, StepGraph
from stepstats.analysis.steps.selection import measured_steps
from stepstats.trace.model import IMPORTED, NO_STEP, STEP, UNKNOWN, Level, Trace
from stepstats.trace.steps import step_periods, times_between_steps, waits_before_steps
from stepstats.trace.table import Array, Table, position_of

EXCERPT = "excerpt"  # The note on a trace that holds only some of its run's steps.
MAX_BEHIND = 8  # Steps that a GPU can still be busy with.

_MAX_REPLAYED, _MAX_PLAIN = 5, 40
_MAX_RECORDS = 200_000  # In all the steps that are replayed, unless one alone has more.


@dataclass
class Sample:
    graphs: list[StepGraph]
    plain_ns: float | None  # None if the replayed steps stand for themselves.
    is_inflated: bool


class Sampler:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace = trace if trace.bodies(EXCERPT) else with_step_times(_with_a_step(trace))
        self._measured = measured_steps(trace)
        self._work = trace.steps["work_ns"]

    def detailed_steps(self) -> Array:
        """The numbers of those that say the most."""
        measured = self._measured
        return next(each.numbers for each in (measured.timeline, measured.ops, measured.turns) if each.grade)

    def marked_steps(self) -> Array:
        """Without a GPU, those that time each module best, since their ops were not observed."""
        is_usable = self._measured.modules.grade and not self._measured.timeline.grade
        return self._measured.modules.numbers if is_usable else self.detailed_steps()

    def ops_steps(self) -> Array:
        return self._measured.ops.numbers if self._measured.ops.grade else self.plain_steps()

    def plain_steps(self) -> Array:
        return self._measured.turns.numbers

    def typical(self, numbers: Array, limit: int = _MAX_REPLAYED) -> Array:
        """From the middle half by time, so that neither a warm-up nor a checkpoint counts."""
        # What the GPU had left to do is known only with the step before.
        if len(numbers) > 2 and (follows := np.isin(numbers - 1, self.trace.steps["number"])).any():
            numbers = numbers[follows]
        ordered = numbers[np.argsort(self._work[self._rows(numbers)], kind="stable")]
        cut = (len(ordered) + 1) // 4
        middle = ordered[cut : len(ordered) - cut] if len(ordered) != 2 else ordered[:1]
        records = sum(
            int((table["step"] == middle[0]).sum())
            for table in (self.trace.spans, self.trace.marks, self.trace.device_events)
        )
        count = max(min(limit, len(middle), _MAX_RECORDS // (records + 1)), 1)
        return np.sort(middle[((np.arange(count) + 0.5) * len(middle) / count).astype(int)])

    def exactly(self, numbers: Array) -> Sample:
        is_ops = self.trace.of_steps("level", numbers, Level.STEPS) == Level.OPS
        return Sample(self._graphs(numbers), None, bool(is_ops.any()))

    def calibrated(self, numbers: Array, waits: Mapping[Region, float]) -> Sample:
        """Return these steps, with their host times and their total fitted to the run's plain steps."""
        sample, trace = self.exactly(numbers), self.trace
        if trace.process.level == IMPORTED:
            return sample
        of_whole_run = [body["input_ns"] for body in trace.bodies(EXCERPT)]
        input_ns = float(np.mean(of_whole_run or counted_inputs(trace, self.plain_steps())))
        for graph in sample.graphs:
            calibrate(graph, self.regions, waits, input_ns)
        rows = self._rows(self._typical_plain)
        on_host, timed = self._work[rows].mean() + input_ns, trace.steps["gpu_ns"][rows]
        on_gpu = np.median(timed[timed != UNKNOWN].tolist() or [_gpu_time(graph) for graph in sample.graphs])
        return Sample(sample.graphs, float(max(on_host, on_gpu)), bool((trace.steps["level"][rows] == Level.OPS).any()))

    @functools.cached_property
    def regions(self) -> dict[Region, float]:
        return {} if self.trace.process.level == IMPORTED else region_times(self._graphs(self._typical_plain))

    @functools.cached_property
    def _typical_plain(self) -> Array:
        return self.typical(self.plain_steps(), _MAX_PLAIN)

    def _graphs(self, numbers: Array) -> list[StepGraph]:
        nearby = self.trace.select_steps(np.concatenate(([NO_STEP], *(numbers - back for back in range(MAX_BEHIND)))))
        rows = self._rows(numbers)
        waits = (self.trace.steps[name][rows].tolist() for name in ("input_before_ns", "input_within_ns"))
        return list(map(functools.partial(build_graph, nearby), numbers.tolist(), *waits))

    def _rows(self, numbers: Array) -> Array:
        return position_of(numbers, self.trace.steps["number"])


def with_step_times(trace: Trace) -> Trace:
    """Add the columns of `steps` that cannot be computed once the neighbouring steps are gone."""
    steps, (before, within) = trace.steps, input_waits(trace)
    # The period without the wait for input, wherever that was.
    work = step_periods(trace) - waits_before_steps(trace) + before - np.maximum(steps["input_wait_ns"], 0)
    work = np.where(work < 0, steps["end"] - steps["start"], work)
    added = {"work_ns": work, "input_before_ns": before, "input_within_ns": within}
    added["between_steps_ns"] = times_between_steps(trace)
    return dataclasses.replace(trace, steps=Table(steps.columns | added))


def counted_inputs(trace: Trace, numbers: Array) -> Array:
    """The waits of these steps. The first is for a loader to start."""
    waits: Array = trace.of_steps("input_wait_ns", numbers[numbers > 0] if numbers.any() else numbers, 0).clip(0)
    return waits


def _gpu_time(graph: StepGraph) -> float:
    """The longest chain of its kernels. A host that runs ahead ends its steps sooner, but cannot keep that up."""
    edges = graph.edges
    is_work = np.isin(edges["kind"], (Kind.KERNEL, Kind.COPY))
    return Replay([graph]).period([np.where(is_work, edges["ns"], 0)])


def _with_a_step(trace: Trace) -> Trace:
    """Records that are in no step, with no step beside them, make up one."""
    if len(trace.steps):
        return trace
    timed = [table.take(table["end"] > 0) for table in (trace.spans, trace.device_events)]
    starts, ends = (np.concatenate([table[name] for table in timed]) for name in ("start", "end"))
    steps = Table.from_structured(np.zeros(1, STEP))
    steps["start"][:], steps["end"][:] = (starts.min(), ends.max()) if len(starts) else (0, 0)
    steps["gpu_ns"][:] = UNKNOWN
    tables = {name: getattr(trace, name) for name in ("spans", "device_events", "waits", "phases")}
    in_step = {
        name: Table(table.columns | {"step": np.where(table["step"] == NO_STEP, 0, NO_STEP)})
        for name, table in tables.items()
    }
    return dataclasses.replace(trace, steps=steps, **in_step)  # type: ignore[arg-type]
