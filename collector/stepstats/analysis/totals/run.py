"""All that the summary needs of some records, in a size that does not grow with their steps."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from stepstats.analysis.steps.lateness import lateness_signs
from stepstats.analysis.steps.selection import is_inflated, measured_steps, whole_turns
from stepstats.analysis.totals.devices import DeviceSummary, activities_by_device, device_summary
from stepstats.analysis.totals.gpus import GpuUse, gpu_uses
from stepstats.analysis.totals.nodes import NodeTotals
from stepstats.analysis.totals.ops import add_ops, add_phases
from stepstats.analysis.totals.split import add_gpu_split, add_host_split
from stepstats.analysis.totals.spreads import Series
from stepstats.analysis.totals.sums import StepSums, Sums
from stepstats.trace.model import UNKNOWN, WARM_UP_STEPS, DeviceKind, GpuSource, Level, Note, Process, Trace
from stepstats.trace.steps import step_periods, step_times
from stepstats.trace.table import Array, Table

_KEPT_SIGNS = 256
_LATEST_NOTES = "model", "world_size", "gpu_name", "peaks", "collectives", "loader"
_COMPILING = re.compile(r"(compile_inner|entire_frame_compile)[^/]*$")  # Regions of PyTorch's traces.


@dataclass
class ProcessTotals:
    process: Process
    start: int
    steps: int
    numbers: range  # From its first step to its last.
    device_peak_bytes: int
    notes: dict[str, Note]  # The latest of each kind.
    devices: dict[str, DeviceSummary]
    gpus: dict[str, GpuUse]
    signs: Table  # Of lateness, in a sample of its steps.
    means: Sums  # The `time` of its plain steps.
    communication: Sums  # The `time` of collectives in its traced ones.

    def merge(self, later: "ProcessTotals") -> None:
        self.process, self.start, self.steps = later.process, self.start or later.start, self.steps + later.steps
        self.numbers = range((self.numbers or later.numbers).start, (later.numbers or self.numbers).stop)
        self.device_peak_bytes = max(self.device_peak_bytes, later.device_peak_bytes)
        self.notes |= later.notes
        for name, device in later.devices.items():
            self.devices[name] = self.devices[name].followed_by(device) if name in self.devices else device
        for uuid, use in later.gpus.items():
            self.gpus.setdefault(uuid, GpuUse()).merge(use)
        self.signs = _sampled(self.signs.followed_by(later.signs))
        self.means.merge(later.means)
        self.communication.merge(later.communication)

    def note(self, kind: str) -> Any:
        return self.notes[kind].body if kind in self.notes else None


class Totals:
    """Merging is associative, so batches of a log, and ranks, can be grouped in any way. It uses up its argument."""

    def __init__(self) -> None:
        self.processes: dict[Hashable, ProcessTotals] = {}
        self.sums = StepSums.over()
        self.nodes, self.outside = NodeTotals(), NodeTotals()
        self.whole_run = Sums()
        self.series: defaultdict[tuple[str, bool], Series] = defaultdict(Series)  # By figure, and whether at `ops`.
        self.turns = Sums()  # The host's split of whole turns of the loop.
        self.periods = 0, Series()  # Of those turns, with their grade.
        self.peaks = {"host_peak_bytes": UNKNOWN, "device_peak_bytes": UNKNOWN}
        self.parameters: dict[str, int] = {}
        self.messages: dict[str, None] = {}
        self.memory_reports: list[dict[str, Any]] = []
        self.alerts: dict[Process, list[dict[str, Any]]] = {}  # By daemon.

    @classmethod
    def of(cls, trace: Trace, source: Hashable) -> Self:
        """Batches of one process's records have the same `source`."""
        trace = _with_logged_flops(trace)
        totals, measured = cls(), measured_steps([trace])
        totals.sums = sums = StepSums.over(measured)
        totals.nodes, totals.outside = NodeTotals.in_steps(trace, measured), NodeTotals.outside_steps(trace)
        add_phases(sums, trace, measured)
        add_ops(sums, trace, measured)
        known, longest = step_times(trace)
        turns = whole_turns(trace, measured.host)
        totals.turns = Sums(turns)
        add_host_split(totals.turns, trace, turns.numbers[0])
        devices = dict(activities_by_device(trace))
        add_gpu_split(sums.timeline, trace, measured.timeline.numbers[0], list(devices.values()))
        totals._add_steps(trace, Table(trace.steps.columns | {"time": known, "longest_time": longest}))
        totals._add_kernels(trace)
        totals._add_notes(trace)

        means, communication = Sums(turns), Sums(measured.timeline)
        means["step"].update(totals.turns["step"])
        for events in devices.values():
            is_counted = events["is_collective"] & np.isin(events["step"], measured.timeline.numbers[0])
            communication["step"]["time"] += int((events["end"] - events["start"])[is_counted].sum())
        numbers, is_timed = trace.steps["number"], np.isin(trace.steps["number"], measured.host.numbers[0])
        totals.periods = turns.grade, Series(step_periods(trace)[np.isin(numbers, turns.numbers[0])])
        totals.processes[source] = ProcessTotals(
            trace.process,
            int(trace.steps["start"][:1].sum()),
            len(numbers),
            range(numbers[0], numbers[-1] + 1) if len(numbers) else range(0),
            totals.peaks["device_peak_bytes"],
            {note.kind: note for note in trace.notes if note.kind in _LATEST_NOTES},
            {name: device_summary(name, events) for name, events in devices.items()},
            gpu_uses(trace),
            _sampled(lateness_signs(trace).take(is_timed)),
            means,
            communication,
        )
        return totals

    def merge(self, later: Self) -> None:
        for source, process in later.processes.items():
            if self.processes.setdefault(source, process) is not process:
                self.processes[source].merge(process)
        self.sums.merge(later.sums)
        self.turns.merge(later.turns)
        self.nodes.merge(later.nodes)
        self.outside.merge(later.outside)
        self.whole_run.merge(later.whole_run)
        for key, series in later.series.items():
            self.series[key].merge(series)
        if later.periods[0] == self.periods[0]:
            self.periods[1].merge(later.periods[1])
        self.periods = max(self.periods, later.periods, key=lambda periods: periods[0])
        self.peaks = {name: max(peak, later.peaks[name]) for name, peak in self.peaks.items()}
        self.parameters |= later.parameters
        self.messages |= later.messages
        self.memory_reports += later.memory_reports
        self.alerts |= later.alerts

    def _add_steps(self, trace: Trace, steps: Table) -> None:
        sums, ones = self.whole_run, np.ones(len(steps))
        is_ours, has_failed = steps["overhead_ns"] != UNKNOWN, steps["error"] > 0
        sums.add_up("levels", [each.name.lower() for each in Level], steps["level"][is_ours], ones[is_ours])
        sums.add_up("sources", [each.name.lower() for each in GpuSource], steps["gpu_source"], ones)
        sums.add_up("errors", trace.names.strings, steps["error"][has_failed], ones[has_failed])
        sums["counts"].update(
            steps=len(steps),
            dropped_records=trace.dropped_records,
            damaged_bytes=trace.damaged_bytes,
            incomplete_steps=int(steps["incomplete"].sum()),
            steps_outlasted_by_jax=int(steps["ended_behind"].sum()),
        )
        self.peaks = {name: int(steps[name].max(initial=UNKNOWN)) for name in self.peaks}
        # A step that failed is cut short, and tracking slows an `ops` step down.
        for is_ops in (False, True):
            if (is_counted := ~has_failed & (is_inflated(steps) == is_ops)).any():
                for figure in ("time", "longest_time", "gpu_ns", "input_wait_ns", "overhead_ns"):
                    self.series[figure, is_ops] = Series(steps[figure][is_counted])

    def _add_kernels(self, trace: Trace) -> None:
        events = trace.device_events
        is_kernel = events["kind"] == DeviceKind.KERNEL
        names, durations = events["name"][is_kernel], (events["end"] - events["start"])[is_kernel]
        self.whole_run.add_up("kernel calls", trace.names.strings, names, np.ones(len(names)))
        self.whole_run.add_up("kernel times", trace.names.strings, names, durations)

    def _add_notes(self, trace: Trace) -> None:
        for kind, step, body in trace.notes:
            if kind == "message":
                self.messages[body] = None
            elif kind == "parameters":
                self.parameters = dict(body)
            elif kind == "memory_report":
                self.memory_reports.append({"rank": trace.process.rank, "step": step, **body})
        later = [time for step, time in compiling_times(trace).items() if step >= WARM_UP_STEPS]
        self.whole_run["recompiles"].update(steps=len(later), time=sum(later))
        for samples in trace.samples:
            self.alerts[samples.process] = [note.body for note in samples.notes if note.kind == "alert"]


def compiling_times(trace: Trace) -> Counter[int]:
    """By step."""
    times: Counter[int] = Counter()
    for kind, step, body in trace.notes:
        if kind == "compiling":
            times[step] += body
    if not trace.process.pid or not trace.process.machine:
        regions = [id_ for id_, node in enumerate(trace.names.nodes) if _COMPILING.search(node.name)]
        for step, start, end in trace.spans.take(np.isin(trace.spans["node"], regions)).rows("step", "start", "end"):
            times[step] += end - start
    return times


def _with_logged_flops(trace: Trace) -> Trace:
    if not trace.op_log:
        return trace
    from stepstats.protos import OpLogProto  # Loads protobuf, so only when needed.

    logged = {
        entry.name: entry.float_ops for entry in OpLogProto.FromString(trace.op_log).log_entries if entry.float_ops
    }
    flops = np.array([logged.get(node.name, 0) for node in trace.names.nodes], np.int64)[trace.spans["node"]]
    return replace(
        trace, spans=Table(trace.spans.columns | {"flops": np.where(flops > 0, flops, trace.spans["flops"])})
    )


def _sampled(signs: Table) -> Table:
    """By a hash of the step's number, so that the sample is the same for all ranks, however the steps were grouped."""
    hashes: Array = signs["number"] * 2654435761 % (1 << 32)
    return signs.take(np.argsort(hashes, kind="stable")[:_KEPT_SIGNS])
