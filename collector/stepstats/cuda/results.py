"""Checks the steps whose GPU work has finished, and writes their rows and device events."""

from dataclasses import dataclass

import numpy as np

from stepstats.cuda import checks, native
from stepstats.cuda.checks import Fault
from stepstats.cuda.launches import joined
from stepstats.cuda.learning import Learner
from stepstats.cuda.step_times import Stopwatch
from stepstats.cuda.tracer import Tracer
from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.rows import FAILED_CHECKS, INCOMPLETE, PACKERS, Section
from stepstats.trace.model import UNKNOWN, GpuSource
from stepstats.trace.table import Array

_MAX_HELD_EVENTS = 1 << 20
_MAX_HELD_STEPS = 32
_NO_EVENTS = np.empty(0, native.DEVICE_EVENT)

_pack_step = PACKERS[Section.GPU_STEPS]


@dataclass(eq=False, slots=True)
class GpuStep:
    number: int
    start: int
    source: GpuSource = GpuSource.NONE
    end: int = 0
    stopwatch: Stopwatch | None = None
    gpu_ns: int = UNKNOWN
    dropped: int = 0
    incomplete: bool = False
    has_failed_checks: bool = False  # If this is set, none of its records may be used.
    # The rest is only for the checks of a traced step.
    thread: int = 0
    stream: int | None = None  # CUPTI's number for the stream that the stopwatch is on.
    captures: bool = False  # The step captures a CUDA graph, so some of its launches run nothing.


class Results:
    def __init__(self, journal: Journal, learner: Learner, *, expects_tracing: bool) -> None:
        self._journal, self._learner = journal, learner
        self._unwritten: list[Array] = []  # Device events.
        self._unsettled: list[Array] = []  # Written events stay here until their steps are settled.
        # Only a traced step shows whether the events are on the stream that has the work. The first plain steps
        # wait for one, and the later ones go by the latest.
        self._do_events_cover_work = True
        self._held_steps: list[GpuStep] | None = [] if expects_tracing else None

    @property
    def has_unwritten_events(self) -> bool:
        return bool(self._unwritten)

    def add_events(self, batches: list[Array]) -> None:
        self._unwritten += batches

    def write_events(self, open_since: int | None, *, are_awaited: bool) -> None:
        """Readers rely on a step's row coming no later than its device events, so those of open steps stay."""
        batches, self._unwritten = self._unwritten, []
        if sum(map(len, batches)) > _MAX_HELD_EVENTS:
            open_since = None
        for events in batches:
            if open_since is not None and (is_in_open_step := events["launch"] >= open_since).any():
                self._unwritten.append(events[is_in_open_step])
                events = events[~is_in_open_step]
            self._journal.add(Section.DEVICE_EVENTS, events.view(np.uint8).data)
            if are_awaited and sum(map(len, self._unsettled)) < _MAX_HELD_EVENTS:
                self._unsettled.append(events)

    def take_events(self, step: GpuStep) -> Array:
        """Return the events that were launched during the step, and forget the earlier ones."""
        events, self._unsettled = joined(self._unsettled or [_NO_EVENTS]), []
        times = events["launch"].copy()
        if not len(times) or (step.start <= times.min() and times.max() <= step.end):
            return events
        if (is_later := times > step.end).any():
            self._unsettled.append(events.compress(is_later))
        return events.compress(~is_later & (times >= step.start))

    def check(self, step: GpuStep, events: Array, tracer: Tracer) -> Fault | None:
        """Marks a step whose records are not whole, and returns the fault if we know of no reason for that."""
        are_linked, fault = tracer.check_links(step.start, step.end, step.thread)
        if fault is Fault.NO_RECORD and step.captures:
            fault = None
        if len(events):
            fault = fault or checks.check_times(events)
            if fault is None and step.gpu_ns != UNKNOWN:
                is_covered, fault = checks.compare_with_events(events, step.gpu_ns, step.stream)
                if is_covered is not None:
                    self._do_events_cover_work = is_covered
                    self.write_held_steps()
                    self._held_steps = None
        is_explained = step.incomplete or step.dropped or tracer.has_dropped_since(step.start)
        step.incomplete |= not are_linked or fault is not None
        if fault is None or is_explained:
            return None
        step.has_failed_checks = fault.spoils_all_records
        return fault

    def write_traced_step(self, step: GpuStep, events: Array) -> None:
        self.write_step(step)
        if self._learner.is_interested:
            is_whole = step.source is GpuSource.CUPTI and not (step.incomplete or step.dropped)
            self._learner.step_settled(step.number, events if is_whole else None)

    def write_plain_step(self, step: GpuStep) -> None:
        if self._held_steps is None or step.gpu_ns == UNKNOWN:
            return self.write_step(step)
        self._held_steps.append(step)
        if len(self._held_steps) > _MAX_HELD_STEPS:
            self.write_held_steps()

    def write_held_steps(self) -> None:
        if self._held_steps:
            for step in self._held_steps:
                self.write_step(step)
            self._held_steps = None

    def write_step(self, step: GpuStep) -> None:
        gpu_ns = step.gpu_ns if self._do_events_cover_work else UNKNOWN
        flags = INCOMPLETE if step.incomplete or step.dropped else 0
        if step.has_failed_checks:
            flags |= FAILED_CHECKS
        row = _pack_step(gpu_ns, step.number, min(step.dropped, 0xFFFFFFFF), step.source, flags)
        self._journal.add(Section.GPU_STEPS, row)
