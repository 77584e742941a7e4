"""What changed between two runs, beyond their noise. docs/analysis.md states the rules."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from stepstats.analysis.reading import Progress, Reading
from stepstats.analysis.steps.records import module_host_times
from stepstats.analysis.steps.selection import is_inflated, measured_steps, whole_turns
from stepstats.analysis.totals.run import compiling_times
from stepstats.analysis.totals.split import gpu_step_times
from stepstats.analysis.totals.sums import StepSums, Sums
from stepstats.errors import InputError
from stepstats.formats.inputs import AnyPath
from stepstats.trace.labels import PHASE_LABELS, device_event_labels
from stepstats.trace.model import LINE_OP, NodeInfo, Phase, Trace
from stepstats.trace.steps import step_periods, times_between_steps
from stepstats.trace.table import Array, Groups, position_of

_STRETCHES = 8  # Neighbouring steps share their noise, so more of them would prove no more.
_LEAST_STRETCHES_OF_MEANS = 4
_STANDARD_ERRORS = 3
_SKEW_MARGIN = 1.5
_LEAST_SHARE_OF_STEP, _LEAST_SHARE = 0.005, 0.02
_LEAST_SHARE_WITHOUT_NOISE = 0.2
_MODEL = "(the model itself)"


@dataclass
class Change:
    name: str
    before_ns: int
    after_ns: int
    change_ns: int
    noise_ns: int | None  # A change up to this could be chance. None if either side has only one step.


@dataclass
class Comparison:
    """Each list has what changed by more than its noise, in a mean step, largest first."""

    step: Change  # Named "median step" or "typical mean step".
    change: float  # As a share of the step before.
    is_significant: bool
    host_phases: list[Change]
    gpu_phases: list[Change]
    host_modules: list[Change]
    gpu_modules: list[Change]
    kernels: list[Change]
    notes: list[str]

    def is_slower_by(self, share: float) -> bool:
        return self.is_significant and self.change > share


def compare(
    before: AnyPath | Sequence[Trace], after: AnyPath | Sequence[Trace], *, progress: Progress | None = None
) -> Comparison:
    """Each side is an input, or the Traces of one."""
    old = _measure(before, "the first", progress and (lambda share: progress(share / 2)))
    new = _measure(after, "the second", progress and (lambda share: progress((1 + share) / 2)))
    step = _step_change(old, new)

    def changes(side: str, table: str) -> list[Change]:
        return _changes(getattr(old.sums, side), getattr(new.sums, side), table, step)

    notes = [
        f"only one side has {what}, so they are not compared"
        for what, side in (("ops", "ops"), ("GPU records", "gpu"))
        if bool(getattr(old.sums, side).steps) != bool(getattr(new.sums, side).steps)
    ]
    if bool(old.sums.host["step"]["inflated"]) != bool(new.sums.host["step"]["inflated"]):
        notes.append("one side has only steps at level ops, which inflates their times")
    if step.noise_ns is None:
        notes.append("one side has a single step, so the noise is not known")
    return Comparison(
        step,
        step.change_ns / max(step.before_ns, 1),
        _is_significant(step),
        changes("host", "phases"),
        changes("gpu", "phases"),
        _largest_first(changes("host", "modules") + changes("ops", "modules")),
        changes("gpu", "modules"),
        changes("gpu", "kernels"),
        notes,
    )


class _Moments:
    """For each name, the sum of its times, and that of the squares of its means in stretches of the run."""

    def __init__(self, trace: Trace) -> None:
        measured = measured_steps([trace])
        self.sums = StepSums.over(measured)
        host, ops, gpu, _ = (chosen.numbers[0] for chosen in measured)
        for sums, chosen in zip(self.sums, (host, ops, gpu), strict=False):
            sums["step"]["stretches"] = len(_stretches(chosen))
        steps, spans, phases, events = trace.steps, trace.spans, trace.phases, trace.device_events
        turns = whole_turns(trace, measured.host)
        self._grade, is_timed = turns.grade, np.isin(steps["number"], turns.numbers[0])
        # A host that runs ahead of its GPU has short steps, and perhaps one long one in which it catches up.
        times = np.stack((step_periods(trace), gpu_step_times(trace)), axis=1)[is_timed]
        self.medians = [(float(np.median(each.max(axis=1))), len(each)) for each in _stretches(times)]
        self.means = [(float(each.mean(axis=0).max()), len(each)) for each in _stretches(times, shortest=2)]
        self.sums.host["step"]["inflated"] = int(is_inflated(steps)[is_timed].sum())

        waits = steps["input_wait_ns"].clip(0)
        _add(self.sums.host, "phases", ["input"], host, steps["number"], np.zeros(len(steps), int), waits)
        gaps = times_between_steps(trace)
        _add(self.sums.host, "phases", ["between steps"], host, steps["number"], np.zeros(len(steps), int), gaps)
        phases = phases.take((phases["phase"] != Phase.INPUT) & (phases["phase"] != Phase.CATCHING_UP))
        _add(self.sums.host, "phases", PHASE_LABELS, host, phases["step"], phases["phase"], phases["own_ns"])
        owners, owner_of = np.unique(np.array(list(map(_owner, trace.names.nodes)), object), return_inverse=True)
        own = spans.take(~trace.names.of_nodes("is_op")[spans["node"]])
        _add(self.sums.host, "modules", owners.tolist(), host, own["step"], owner_of[own["node"]], own["self_ns"])
        compiling = np.array(list(compiling_times(trace).items()), np.int64).reshape(-1, 2).T
        _add(self.sums.host, "phases", ["compiling"], host, compiling[0], np.zeros_like(compiling[0]), compiling[1])
        for stretch in _stretches(ops):
            totals = sum((module_host_times(trace, number) for number in stretch.tolist()), Counter[str]())
            for module, time in totals.items():
                self.sums.ops["modules"][module or _MODEL] += time
                self.sums.ops["modules squared"][module or _MODEL] += time * time / len(stretch)

        durations = events["end"] - events["start"]
        for table, names, ids in (
            ("phases", PHASE_LABELS, events["phase"]),
            ("modules", owners.tolist(), owner_of[events["node"]]),
            ("kernels", *device_event_labels(trace)),
        ):
            _add(self.sums.gpu, table, names, gpu, events["step"], ids, durations)

    def merge(self, later: Self) -> None:
        ours, theirs = self._grade, later._grade
        self._grade = max(ours, theirs)
        self.medians = self.medians * (ours >= theirs) + later.medians * (theirs >= ours)
        self.means = self.means * (ours >= theirs) + later.means * (theirs >= ours)
        self.sums.merge(later.sums)

    def finish_process(self) -> None:
        """Takes the squares about its own means, since a steady difference between ranks is no noise."""
        for sums in self.sums:
            sums["step"]["freedom"] = max(sums["step"]["stretches"] - 1, 0)
            for table in ("phases", "modules", "kernels"):
                for name, total in sums[table].items() if sums.steps else ():
                    sums[f"{table} squared"][name] -= total * total / sums.steps


def _stretches(steps: Array, shortest: int = 1) -> list[Array]:
    """What recurs every few steps, such as a stall or the end of an accumulation, is in each, and so is no noise."""
    count = min(_STRETCHES, len(steps) // shortest)
    return np.array_split(steps, count) if count else []


def _owner(node: NodeInfo) -> str:
    """An op's time is its module's."""
    if not node.is_op or node.op == LINE_OP:
        return node.name
    return (node.modules[0] or _MODEL) if node.modules else node.name.rpartition("/")[0] or node.op


def _add(sums: Sums, table: str, names: Sequence[str], chosen: Array, steps: Array, ids: Array, times: Array) -> None:
    sizes = np.array(list(map(len, _stretches(chosen))), np.int64)
    rows = np.flatnonzero((places := position_of(steps, chosen)) >= 0)
    stretches = np.searchsorted(np.cumsum(sizes), places[rows], "right")
    groups = Groups(stretches, ids[rows])
    ids, totals = groups.first(ids[rows]), groups.sum(times[rows]).astype(float)
    sums.add_up(table, names, ids, totals)
    sums.add_up(f"{table} squared", names, ids, totals**2 / sizes[groups.first(stretches)])


def _measure(side: AnyPath | Sequence[Trace], which: str, progress: Progress | None) -> _Moments:
    is_path = isinstance(side, str | os.PathLike)
    reading, moments = Reading([side] if is_path else side, progress=progress), _Moments(Trace())  # type: ignore[list-item,arg-type]
    for process in reading.processes():
        own = _Moments(Trace())
        for batch in reading.batches(process):
            own.merge(_Moments(batch))
        own.finish_process()
        moments.merge(own)
    if not moments.medians:
        raise InputError(f"{reading.name if is_path else which}: has no finished step to compare")
    return moments


def _step_change(old: _Moments, new: _Moments) -> Change:
    """The mean is what a job pays, but the median shows a small change sooner."""
    if min(len(old.means), len(new.means)) >= _LEAST_STRETCHES_OF_MEANS:
        mean = _change_of_stretches("typical mean step", old.means, new.means, is_skewed=True)
        if _is_significant(mean):
            return mean
    return _change_of_stretches("median step", old.medians, new.medians, is_skewed=False)


def _change_of_stretches(
    name: str, old: list[tuple[float, int]], new: list[tuple[float, int]], *, is_skewed: bool
) -> Change:
    """In logarithms, so that the noise of a very slow run does not hide that it is slow."""

    def middle_and_error(stretches: list[tuple[float, int]]) -> tuple[float, float]:
        times, sizes = np.array(sorted(stretches)).T
        # Weighted, since a log's last batch can be short.
        middle = max(float(np.interp(sizes.sum() / 2, np.cumsum(sizes) - sizes / 2, times)), 1)
        distances = np.sort(np.abs(np.log(times.clip(1) / middle)))
        deviation = 1.4826 * float(np.median(distances))  # As for a normal distribution.
        if is_skewed:  # Chance pauses scatter means by more than that. Only the farthest is taken for an accident.
            deviation = _SKEW_MARGIN * max(deviation, float(np.sqrt(np.mean(distances[:-1] ** 2))))
        return middle, deviation / math.sqrt(min(len(times), _STRETCHES))

    (before, old_error), (after, new_error) = map(middle_and_error, (old, new))
    reach = math.copysign(_STANDARD_ERRORS * math.hypot(old_error, new_error), after - before)
    return _change(name, before, after, abs(math.expm1(reach)) * before if min(len(old), len(new)) > 1 else None)


def _change(name: str, before: float, after: float, noise: float | None) -> Change:
    return Change(
        name, round(before), round(after), round(after) - round(before), None if noise is None else round(noise)
    )


def _changes(old: Sums, new: Sums, table: str, step: Change) -> list[Change]:
    def mean_and_error(sums: Sums, name: str) -> tuple[float, float]:
        mean, square = (sums[each].get(name, 0) / sums.steps for each in (table, f"{table} squared"))
        stretches = sums["step"]["stretches"]
        variance = max(square, 0) * stretches / max(sums["step"]["freedom"], 1)
        return mean, math.sqrt(variance / min(stretches, _STRETCHES))

    freedom, found = min(old["step"]["freedom"], new["step"]["freedom"]), []
    for name in filter(None, old[table] | new[table]) if old.steps and new.steps else ():
        (before, old_error), (after, new_error) = mean_and_error(old, name), mean_and_error(new, name)
        # An error that is estimated from few stretches is itself unsure, much as Student's t says.
        noise = (_STANDARD_ERRORS + 4 / freedom) * math.hypot(old_error, new_error) if freedom else None
        share = _LEAST_SHARE_WITHOUT_NOISE if noise is None else _LEAST_SHARE
        is_clear = abs(after - before) > max(noise or 0, _LEAST_SHARE_OF_STEP * step.before_ns, share * before)
        explains_step = _is_significant(step) and (after - before) / step.change_ns >= 1 / 2
        if is_clear or explains_step:
            found.append(_change(name, before, after, noise))
    return _largest_first(found)


def _is_significant(change: Change) -> bool:
    return abs(change.change_ns) > (change.noise_ns or 0)


def _largest_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -abs(change.change_ns))
