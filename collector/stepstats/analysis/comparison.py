"""What changed between two runs, beyond their noise. docs/analysis.md states the rules."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from stepstats import text
from stepstats.analysis.steps.parts import ACTIVITY_PARTS, PAUSES, Parts
from stepstats.analysis.steps.records import module_host_times
from stepstats.analysis.steps.selection import Chosen, measured_steps
from stepstats.analysis.totals.kinds import passes_by_kind
from stepstats.analysis.totals.modules import MODEL_ITSELF
from stepstats.analysis.totals.run import compiling_times
from stepstats.analysis.totals.split import gpu_step_times
from stepstats.analysis.totals.steps import Throughput
from stepstats.analysis.totals.sums import Additive, ByName, OverSteps
from stepstats.analysis.totals.wall import WallTotals, whole_run
from stepstats.displayed import Displayed
from stepstats.errors import InputError
from stepstats.formats.inputs import AnyPath
from stepstats.formats.reading import Progress, Reading
from stepstats.trace.activities import COMPILE
from stepstats.trace.labels import PHASE_LABELS, device_event_labels
from stepstats.trace.launches import Launch, LaunchChoice
from stepstats.trace.model import LINE_OP, NodeInfo, Phase, Process, Trace
from stepstats.trace.steps import is_inflated, step_periods, times_between_steps
from stepstats.trace.table import Array, Groups, Table, position_of

_STRETCHES = 8  # Neighbouring steps share their noise, so more of them would prove no more.
_LEAST_STRETCHES_OF_MEANS = 4
_STANDARD_ERRORS = 3
_SKEW_MARGIN = 1.5
_BEHIND = 1.25  # A GPU that takes more than this many periods over a step is falling behind the host.
_LEAST_SHARE_OF_STEP, _LEAST_SHARE = 0.005, 0.02
_LEAST_SHARE_WITHOUT_NOISE = 0.2
_LEAST_CHANGE_OF_SIZE = 0.02
_NOISE_OF_PAUSES = 0.25
_NAMED_PARTS = [part for part in ACTIVITY_PARTS if part != COMPILE]
_MARKED = 1 << 10  # Above the grade of any steps without marks.


@dataclass
class Change:
    name: str
    before_ns: int
    after_ns: int
    change_ns: int
    noise_ns: int | None  # A change up to this could be chance. None if either side has only one step.


@dataclass(repr=False)
class Comparison(Displayed):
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
    launches_before: list[Launch] = field(default_factory=list)
    launches_after: list[Launch] = field(default_factory=list)
    # If the batch size changed: "token" or "sample". The second run's times are then scaled to the first's batch.
    scaled_by: str | None = None
    step_kinds: list[Change] = field(default_factory=list)  # The median step of each kind of inference.
    wall: list[Change] = field(default_factory=list)  # In the whole run: its wall time, and then the parts of that.

    def is_slower_by(self, share: float) -> bool:
        return self.is_significant and self.change > share


def compare(
    before: AnyPath | Sequence[Trace],
    after: AnyPath | Sequence[Trace],
    *,
    launch: LaunchChoice | tuple[LaunchChoice, LaunchChoice] = None,
    progress: Progress | None = None,
) -> Comparison:
    """Find what changed between two runs by more than their noise, as `stepstats diff` does.

    Args:
        before: A run folder, a file, or a list of traces.
        after: The same for the other run.
        launch: The number of a launch or "all", or a pair of those for the two runs. By default it is the latest.
        progress: A function that is called with the share of the reading that is done, from 0 to 1.

    Returns:
        The change in step time, and the phases, modules and kernels that changed.

    Raises:
        InputError: A run cannot be read, or has no finished step.

    Example:
        from stepstats import compare

        if compare("runs/example", "runs/example").is_slower_by(0.05):
            raise SystemExit("the second run is over 5% slower")
    """
    first, second = launch if isinstance(launch, tuple) else (launch, launch)
    old, old_reading = _measure(before, "the first", first, progress and (lambda share: progress(share / 2)))
    new, new_reading = _measure(after, "the second", second, progress and (lambda share: progress((1 + share) / 2)))
    scaled_by, scaling = _scale_to_same_batch(old, new)
    step = _step_change(old.periods, new.periods)
    if step.noise_ns is not None:  # The stretches do not show how much one pause differs from another.
        step.noise_ns += round(_NOISE_OF_PAUSES * min(run.periods.mean().pause_ns for run in (old, new)))

    notes = scaling + [
        f"only one run has {what}, so they are not compared"
        for what, ours, theirs in (("ops", old.ops, new.ops), ("GPU records", old.gpu, new.gpu))
        if bool(ours.steps) != bool(theirs.steps)
    ]
    if bool(old.periods.inflated_steps) != bool(new.periods.inflated_steps):
        notes.append("one run recorded ops in every step, which makes its steps slower")
    if old.ops.steps and new.ops.steps:
        notes.append(f"modules' host times are from {old.ops.steps:,} and {text.counted(new.ops.steps, 'step')}")
    if step.noise_ns is None:
        notes.append("one run has a single step, so the noise is not known")
    notes += (f"before: {remark}" for remark in old_reading.remarks())
    notes += (f"after: {remark}" for remark in new_reading.remarks())
    return Comparison(
        step,
        step.change_ns / max(step.before_ns, 1),
        _is_significant(step),
        _changes(old.host, new.host, "phases", step),
        _changes(old.gpu, new.gpu, "phases", step),
        _largest_first(_changes(old.host, new.host, "modules", step) + _changes(old.ops, new.ops, "modules", step)),
        _changes(old.gpu, new.gpu, "modules", step),
        _changes(old.gpu, new.gpu, "kernels", step),
        notes,
        old_reading.launches,
        new_reading.launches,
        scaled_by,
        _kind_changes(old.passes, new.passes),
        _wall_changes(old.walls, new.walls),
    )


_Kind = Literal["phases", "modules", "kernels"]


@dataclass
class _Periods(OverSteps):
    """The median and the mean period of each stretch of a run, each with the number of its steps."""

    medians: list[tuple[float, int]] = field(default_factory=list)
    means: list[tuple[float, int]] = field(default_factory=list)
    inflated_steps: int = 0
    pause_ns: float = 0


@dataclass
class _Stretches(OverSteps):
    """For each name, the sum of its times, and the sum of the squares of its means in stretches of the run."""

    sums: dict[_Kind, ByName] = field(default_factory=lambda: defaultdict(ByName))
    squares: dict[_Kind, ByName] = field(default_factory=lambda: defaultdict(ByName))
    count: int = 0
    degrees_of_freedom: int = 0

    @classmethod
    def over(cls, chosen: Chosen) -> Self:
        return cls(chosen.grade, len(chosen.numbers), count=len(_stretches(chosen.numbers)))

    def add(self, kind: _Kind, names: Sequence[str], chosen: Chosen, steps: Array, ids: Array, times: Array) -> None:
        sizes = np.array(list(map(len, _stretches(chosen.numbers))), np.int64)
        rows = np.flatnonzero((places := position_of(steps, chosen.numbers)) >= 0)
        stretches = np.searchsorted(np.cumsum(sizes), places[rows], "right")
        groups = Groups(stretches, ids[rows])
        ids, totals = groups.first(ids[rows]), groups.sum(times[rows]).astype(float)
        self.sums[kind].merge(ByName.of(names, ids, totals))
        self.squares[kind].merge(ByName.of(names, ids, totals**2 / sizes[groups.first(stretches)]))

    def finish_process(self) -> None:
        """Takes the squares about the process's own means, since a steady difference between ranks is not noise."""
        self.degrees_of_freedom = max(self.count - 1, 0)
        for kind, sums in self.sums.items():
            self.squares[kind].merge({name: -total * total / self.steps for name, total in sums.items()})

    def mean_and_error(self, kind: _Kind, name: str) -> tuple[float, float]:
        variance = max(self.squares[kind][name] / self.steps, 0) * self.count / max(self.degrees_of_freedom, 1)
        return self.sums[kind][name] / self.steps, math.sqrt(variance / min(self.count, _STRETCHES))


@dataclass
class _Run(Additive):
    periods: _Periods = field(default_factory=_Periods)
    host: _Stretches = field(default_factory=_Stretches)
    ops: _Stretches = field(default_factory=_Stretches)
    gpu: _Stretches = field(default_factory=_Stretches)
    throughput: Throughput = field(default_factory=Throughput)
    passes: dict[str, _Periods] = field(default_factory=dict)  # By kind.
    walls: list[tuple[Process, WallTotals]] = field(default_factory=list)  # One for each batch.

    @classmethod
    def of(cls, trace: Trace) -> Self:
        measured = measured_steps(trace)
        # Without marks, only `ops` steps time modules.
        in_modules = (
            measured.modules._replace(grade=_MARKED + measured.modules.grade) if len(trace.marks) else measured.ops
        )
        host, ops, gpu = map(_Stretches.over, (measured.turns, in_modules, measured.gpu))
        run = cls(_Periods.over(measured.turns), host, ops, gpu)
        steps, spans, phases, events = trace.steps, trace.spans, trace.phases, trace.device_events
        is_timed = measured.turns.includes(steps["number"])
        # A host that runs ahead of its GPU has short steps, and perhaps one long one in which it catches up.
        times = np.stack((step_periods(trace), gpu_step_times(trace)), axis=1)[is_timed]
        _estimate_gpu_times(times)
        parts = Parts(trace)
        in_turns = parts.within(parts.turn_starts, parts.turn_ends)
        activities = {
            part: np.where(steps["kind"] == 0, in_turns[part], 0) for part in _NAMED_PARTS if part in in_turns
        }
        is_paused = sum((activities[part] for part in PAUSES if part in activities), np.zeros(len(steps)))[is_timed] > 0
        times, run.periods.pause_ns = _with_pauses_shared(times, is_paused)
        run.throughput = Throughput.of(Table(steps.columns | {"period_ns": step_periods(trace)}), measured.turns)
        run.walls = [(trace.process, WallTotals.of(trace, parts))]
        for kind, rows in passes_by_kind(trace):
            medians = [
                (float(np.median(each)), len(each))
                for each in _stretches((rows["end"] - rows["start"]) / rows["passes"])
            ]
            run.passes[kind] = _Periods(1, len(rows), medians)
        run.periods.medians = [(float(np.median(each.max(axis=1))), len(each)) for each in _stretches(times)]
        run.periods.means = [(float(each.mean(axis=0).max()), len(each)) for each in _stretches(times, shortest=2)]
        run.periods.inflated_steps = int(is_inflated(steps)[is_timed].sum())

        compiling = np.array(list(compiling_times(trace).items()), np.int64).reshape(-1, 2).T
        for name, numbers, durations in (
            ("input", steps["number"], steps["input_wait_ns"].clip(0)),
            ("between steps", steps["number"], (times_between_steps(trace) - sum(activities.values())).clip(0)),
            *((part, steps["number"], time) for part, time in activities.items()),
            ("compiling", compiling[0], compiling[1]),
        ):
            run.host.add("phases", [name], measured.turns, numbers, np.zeros_like(numbers), durations)
        phases = phases.take((phases["phase"] != Phase.INPUT) & (phases["phase"] != Phase.CATCHING_UP))
        run.host.add("phases", PHASE_LABELS, measured.turns, phases["step"], phases["phase"], phases["own_ns"])
        owners, owner_of = np.unique(np.array(list(map(owner_of_node, trace.names.nodes)), object), return_inverse=True)
        own = spans.take(~trace.names.of_nodes("is_op")[spans["node"]])
        run.host.add("modules", owners.tolist(), measured.turns, own["step"], owner_of[own["node"]], own["self_ns"])

        for stretch in _stretches(in_modules.numbers):
            totals = sum((module_host_times(trace, number) for number in stretch.tolist()), Counter[str]())
            for module, time in totals.items():
                run.ops.sums["modules"][module or MODEL_ITSELF] += time
                run.ops.squares["modules"][module or MODEL_ITSELF] += time * time / len(stretch)

        durations, (kernels, kernel_of) = events["end"] - events["start"], device_event_labels(trace)
        run.gpu.add("phases", PHASE_LABELS, measured.gpu, events["step"], events["phase"], durations)
        run.gpu.add("modules", owners.tolist(), measured.gpu, events["step"], owner_of[events["node"]], durations)
        run.gpu.add("kernels", kernels, measured.gpu, events["step"], kernel_of, durations)
        return run


def _with_pauses_shared(times: Array, is_paused: Array) -> tuple[Array, float]:
    """Checkpoints and evaluations that recur are a cost of every step, however rare. Also returns their total."""
    if is_paused.sum() < 2 or is_paused.all():
        return times, 0
    excess = np.where(is_paused, (times[:, 0] - np.median(times[~is_paused, 0])).clip(0), 0)
    without = np.where(is_paused[:, None], np.minimum(times, (times[:, 0] - excess)[:, None]), times)
    return without + excess.mean(), float(excess.sum())


def _scale_to_same_batch(old: _Run, new: _Run) -> tuple[str | None, list[str]]:
    """Scales the new run's times if its steps have another size. Returns the unit of that size, and a note."""
    before, after = old.throughput.mean(), new.throughput.mean()
    sizes = ("token", before.tokens, after.tokens), ("sample", before.samples, after.samples)
    unit, old_size, new_size = next((each for each in sizes if each[1] and each[2]), ("", 1, 1))
    if abs((factor := old_size / new_size) - 1) < _LEAST_CHANGE_OF_SIZE:
        return None, []
    periods = new.periods
    periods.medians, periods.means = (
        [(time * factor, count) for time, count in each] for each in (periods.medians, periods.means)
    )
    periods.pause_ns *= factor
    for stretches in (new.host, new.ops, new.gpu):
        for totals, scale in ((stretches.sums, factor), (stretches.squares, factor**2)):
            for kind, by_name in totals.items():
                totals[kind] = ByName({name: total * scale for name, total in by_name.items()})
    sizes_said = f"a step has {old_size:,.0f} {unit}s before and {new_size:,.0f} after"
    return unit, [f"compared by {unit}: {sizes_said}, so all times are for {old_size:,.0f}"]


def _kind_changes(old: dict[str, _Periods], new: dict[str, _Periods]) -> list[Change]:
    both = (kind for kind in old if kind in new)
    changes = (_change_of_stretches(kind, old[kind].medians, new[kind].medians, is_skewed=False) for kind in both)
    return _largest_first(list(filter(_is_significant, changes)))


def _wall_changes(old: list[tuple[Process, WallTotals]], new: list[tuple[Process, WallTotals]]) -> list[Change]:
    """Each run gives one figure, so the noise is not known. Only parts that both runs know are compared."""
    before, after = whole_run(old), whole_run(new)
    if before is None or after is None or None in (before.useful_share, after.useful_share):
        return []
    pairs = ((part, time, after.parts[part]) for part, time in before.parts.items())
    changes = [
        _change(part, time, later, None) for part, time, later in pairs if time is not None and later is not None
    ]
    large = [each for each in changes if abs(each.change_ns) >= _LEAST_SHARE * before.total_ns]
    return [_change("wall time", before.total_ns, after.total_ns, None), *_largest_first(large)]


def _stretches(steps: Array, shortest: int = 1) -> list[Array]:
    """What recurs every few steps, such as a stall or the end of an accumulation, is in each, and so is no noise."""
    count = min(_STRETCHES, len(steps) // shortest)
    return np.array_split(steps, count) if count else []


def _estimate_gpu_times(times: Array) -> None:
    """Each row is a step's period and its GPU time. Light steps have none, and get that of the timed steps near them.

    Only a GPU that fell behind the host counts. Otherwise its time just repeats the period of one step, noise and all.
    """
    if not len(everywhere := times[times[:, 1] > 0]):
        return
    for stretch in _stretches(times):  # These are views.
        is_timed = stretch[:, 1] > 0
        periods, gpu_times = (stretch[is_timed] if is_timed.any() else everywhere).T
        stretch[~is_timed, 1] = np.median(np.where(gpu_times > periods * _BEHIND, gpu_times, 0))


def owner_of_node(node: NodeInfo) -> str:
    """An op's time is its module's."""
    if not node.is_op or node.op == LINE_OP:
        return node.name
    return (node.modules[0] or MODEL_ITSELF) if node.modules else node.name.rpartition("/")[0] or node.op


def _measure(
    side: AnyPath | Sequence[Trace], which: str, launch: LaunchChoice, progress: Progress | None
) -> tuple[_Run, Reading]:
    is_path = isinstance(side, str | os.PathLike)
    reading, run = Reading([side] if is_path else side, launch=launch, progress=progress), _Run()  # type: ignore[list-item,arg-type]
    for process in reading.processes():
        own = _Run()
        for batch in reading.batches(process):
            own.merge(_Run.of(batch))
        for stretches in (own.host, own.ops, own.gpu):
            stretches.finish_process()
        run.merge(own)
    if not run.periods.medians:
        raise InputError(f"{reading.name if is_path else which}: has no finished step to compare")
    reading.forget()
    return run, reading


def _step_change(old: _Periods, new: _Periods) -> Change:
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


def _changes(old: _Stretches, new: _Stretches, kind: _Kind, step: Change) -> list[Change]:
    if not (old.steps and new.steps):
        return []
    freedom, found = min(old.degrees_of_freedom, new.degrees_of_freedom), []
    for name in filter(None, old.sums[kind] | new.sums[kind]):
        (before, old_error), (after, new_error) = old.mean_and_error(kind, name), new.mean_and_error(kind, name)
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
