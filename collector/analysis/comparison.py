"""What changed between two runs, beyond their noise. docs/analysis.md states the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from collector.analysis.measured_steps import is_inflated, measured_steps
from collector.analysis.scan import Progress, scan
from collector.analysis.step_records import module_host_times
from collector.analysis.sums import StepSums, Sums
from collector.errors import InputError
from collector.formats.inputs import AnyPath
from collector.trace.labels import PHASE_LABELS, device_event_labels
from collector.trace.model import LINE_OP, NodeInfo, Phase, Trace
from collector.trace.steps import step_periods
from collector.trace.table import Array, Groups

_STRETCHES = 8
_MOST_INDEPENDENT_STEPS = 16  # Neighbouring steps share their noise, so more of them prove no more.
_STANDARD_ERRORS = 3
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

    step: Change  # Of the median.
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
    least = _LEAST_SHARE_OF_STEP * step.before_ns

    def changes(side: str, table: str) -> list[Change]:
        return _changes(getattr(old.sums, side), getattr(new.sums, side), table, least)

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
        abs(step.change_ns) > (step.noise_ns or 0),
        changes("host", "phases"),
        changes("gpu", "phases"),
        _largest_first(changes("host", "modules") + changes("ops", "modules")),
        changes("gpu", "modules"),
        changes("gpu", "kernels"),
        notes,
    )


class _Moments:
    """For each name, the sum over steps of its time in a step, and of the square of that."""

    def __init__(self, trace: Trace, _source: object = None) -> None:
        measured = measured_steps([trace])
        self.sums = StepSums.over(measured)
        host, ops, gpu, _ = (chosen.numbers[0] for chosen in measured)
        steps, spans, phases, events = trace.steps, trace.spans, trace.phases, trace.device_events
        is_timed = np.isin(steps["number"], host)
        periods = step_periods(trace)[is_timed]
        stretches = np.array_split(periods, min(_STRETCHES, len(periods))) if len(periods) else []
        self.medians = [(float(np.median(each)), len(each)) for each in stretches]
        self.sums.host["step"]["inflated"] = int(is_inflated(steps)[is_timed].sum())

        waits = steps["input_wait_ns"].clip(0)
        _add(self.sums.host, "phases", ["input"], host, steps["number"], np.zeros(len(steps), int), waits)
        phases = phases.take((phases["phase"] != Phase.INPUT) & (phases["phase"] != Phase.CATCHING_UP))
        _add(self.sums.host, "phases", PHASE_LABELS, host, phases["step"], phases["phase"], phases["own_ns"])
        owners, owner_of = np.unique(np.array(list(map(_owner, trace.names.nodes)), object), return_inverse=True)
        own = spans.take(~trace.names.of_nodes("is_op")[spans["node"]])
        _add(self.sums.host, "modules", owners.tolist(), host, own["step"], owner_of[own["node"]], own["self_ns"])
        for number in ops.tolist():
            for module, time in module_host_times(trace, number).items():
                self.sums.ops["modules"][module or _MODEL] += time
                self.sums.ops["modules squared"][module or _MODEL] += time * time

        durations = events["end"] - events["start"]
        for table, names, ids in (
            ("phases", PHASE_LABELS, events["phase"]),
            ("modules", owners.tolist(), owner_of[events["node"]]),
            ("kernels", *device_event_labels(trace)),
        ):
            _add(self.sums.gpu, table, names, gpu, events["step"], ids, durations)

    def merge(self, later: Self) -> None:
        ours, theirs = self.sums.host.grade, later.sums.host.grade
        self.medians = self.medians * (ours >= theirs) + later.medians * (theirs >= ours)
        self.sums.merge(later.sums)

    def step_time(self) -> tuple[float, float | None]:
        """The median over stretches of the run, and its standard error."""
        medians, sizes = np.array(sorted(self.medians)).T
        # Weighted, since a log's last batch can be short.
        middle = float(np.interp(sizes.sum() / 2, np.cumsum(sizes) - sizes / 2, medians))
        if len(medians) < 2:
            return middle, None
        deviation = 1.4826 * float(np.median(np.abs(medians - middle)))  # As for a normal distribution.
        return middle, deviation / math.sqrt(min(len(medians), _STRETCHES))


def _owner(node: NodeInfo) -> str:
    """An op's time is its module's."""
    if not node.is_op or node.op == LINE_OP:
        return node.name
    return (node.modules[0] or _MODEL) if node.modules else node.name.rpartition("/")[0] or node.op


def _add(sums: Sums, table: str, names: Sequence[str], chosen: Array, steps: Array, ids: Array, times: Array) -> None:
    rows = np.flatnonzero(np.isin(steps, chosen))
    groups = Groups(steps[rows], ids[rows])
    ids, totals = groups.first(ids[rows]), groups.sum(times[rows]).astype(float)
    sums.add_up(table, names, ids, totals)
    sums.add_up(f"{table} squared", names, ids, totals**2)


def _measure(side: AnyPath | Sequence[Trace], which: str, progress: Progress | None) -> _Moments:
    if isinstance(side, Sequence) and not isinstance(side, str):
        moments = _Moments(Trace())
        for trace in side:
            moments.merge(_Moments(trace))
    else:
        moments, which = scan(_Moments, [side], progress=progress), str(side)
    if not moments.medians:
        raise InputError(f"{which}: has no finished step to compare")
    return moments


def _step_change(old: _Moments, new: _Moments) -> Change:
    (before, old_error), (after, new_error) = old.step_time(), new.step_time()
    return _change("step", before, after, old_error, new_error)


def _change(name: str, before: float, after: float, old_error: float | None, new_error: float | None) -> Change:
    noise = (
        None if old_error is None or new_error is None else round(_STANDARD_ERRORS * math.hypot(old_error, new_error))
    )
    return Change(name, round(before), round(after), round(after) - round(before), noise)


def _changes(old: Sums, new: Sums, table: str, least_ns: float) -> list[Change]:
    def figures(sums: Sums, name: str) -> tuple[float, float | None]:
        mean, square = (sums[each].get(name, 0) / sums.steps for each in (table, f"{table} squared"))
        if sums.steps < 2:
            return mean, None
        variance = max(square - mean**2, 0) * sums.steps / (sums.steps - 1)
        return mean, math.sqrt(variance / min(sums.steps, _MOST_INDEPENDENT_STEPS))

    found = []
    for name in filter(None, old[table] | new[table]) if old.steps and new.steps else ():
        (before, old_error), (after, new_error) = figures(old, name), figures(new, name)
        change = _change(name, before, after, old_error, new_error)
        share = _LEAST_SHARE_WITHOUT_NOISE if change.noise_ns is None else _LEAST_SHARE
        if abs(change.change_ns) > max(change.noise_ns or 0, least_ns, share * before):
            found.append(change)
    return _largest_first(found)


def _largest_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -abs(change.change_ns))
