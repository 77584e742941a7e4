"""Follows one job's log as it grows."""

import contextlib
import errno
import itertools
import os
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepstats.analysis.alerts import Alert
from stepstats.analysis.endings import Ending
from stepstats.analysis.kind_alerts import KindAlerts
from stepstats.analysis.steps.recent import KEPT_STEPS, RecentSteps
from stepstats.analysis.steps.records import StepRecord
from stepstats.errors import InputError
from stepstats.formats.runlog import coordination, spool
from stepstats.formats.runlog.follower import LogFollower
from stepstats.trace.model import NO_STEP, Level, Names, Process, Trace
from stepstats.trace.table import lookup, position_of

_KEPT_TRACES = 8
_SILENT_SECONDS = 5 * coordination.LOG_TOUCH_SECONDS


class Position(NamedTuple):
    step: int | None  # None between steps.
    node: str | None
    ticks: int  # It moves with any node or call of the model, in a step or not.
    log_size: int  # It moves with every step, also while steps are held back for their GPU records.


class Job:
    def __init__(self, path: Path, replayed_steps: int | None = None) -> None:
        """Of the steps that the log has already, only the last `replayed_steps` are read. The others are counted."""
        self.path = path
        self.process, self.names = Process(), Names()
        self.notes: dict[str, Any] = {}  # The latest body of each kind.
        self.steps: deque[StepRecord] = deque(maxlen=KEPT_STEPS)
        self.recent = RecentSteps()
        self.step_count = self.dropped_records = self.total_ns = 0
        self.longest_gap_ns = 0  # From the end of one step to the end of the next.
        self.is_running: bool | None = True  # None if the file system has no locks to tell by.
        self.is_behind = False  # There is more in the log than has been read.
        self.error: str | None = None
        self.ending = Ending()
        self.seen_before: set[tuple[str, str]] = (
            set()
        )  # The kinds and subjects of alerts that were left out as repeats.
        self._traces: deque[Trace] = deque(maxlen=_KEPT_TRACES)
        self._detailed: dict[int, Trace] = {}  # The latest that has a step of each level.
        self._log = LogFollower(path)
        self._alerts = KindAlerts()
        self._size = 0
        self._replayed_steps = replayed_steps  # None once the older ones have been passed over.

    @property
    def state(self) -> str:
        if self.error:
            return "unreadable"
        if self._log.is_closed:
            return "failed" if self.ending.failure else "finished"
        if self.is_running is not False or self.is_behind:
            return "running"
        return "dead" if self.process.machine else "finished"  # Release 0.1 did not note that it had closed.

    @property
    def skipped_since(self) -> int | None:
        """When its first step began, if that was passed over."""
        return self._log.skipped.first_start

    @property
    def is_local(self) -> bool:
        return self.process.machine == coordination.machine_id()

    def traces(self, count: int) -> list[Trace]:
        """About that many of the latest steps, and the latest of each detailed level however old."""
        self._read_skipped_traces()
        numbers = [step.number for step in itertools.islice(reversed(self.steps), count)]
        numbers += (
            int(trace.steps["number"][trace.steps["level"] == level][-1]) for level, trace in self._detailed.items()
        )
        kept = {id(trace): trace for trace in (*self._detailed.values(), *self._traces)}.values()
        traces = [selected for trace in kept if len((selected := trace.select_steps(np.array(numbers))).steps)]
        for trace in traces:  # The turn of a batch's last step ended in a later batch.
            rows = position_of(trace.steps["number"], self.recent.table["number"])
            ends = lookup(self.recent.table["turn_end"], rows, 0)
            trace.steps["turn_end"] = np.maximum(trace.steps["turn_end"], ends)
        return traces

    def forget_traces(self) -> None:
        self._traces.clear()
        self._detailed.clear()

    def poll(self, most_frames: int) -> tuple[list[StepRecord], list[Alert]]:
        if self.state != "running":
            return [], []
        try:
            if self._skip_old_steps():
                return [], []
            size = coordination.log_size(self.path)
            if size == self._size and not self.is_behind:
                self.is_running = self._is_alive()
                if self.is_running is not False:
                    return [], []
            self._size = size
            trace = self._read(most_frames)
        except OSError as error:
            self._size, self.is_behind, self.is_running = -1, False, None  # The next poll tries again.
            if error.errno in (*coordination.LASTING_ERRORS, errno.EINVAL, errno.ELOOP):
                self.error = f"{self.path}: {error.strerror}"
            return [], []
        except InputError as error:
            self.error = str(error)
            return [], []
        news = self.recent.add(trace, self._log.turn_starts, is_last=self.state != "running")
        self._keep(trace, news.finished)
        self.total_ns += sum(max(step.period_ns - step.time_ns, 0) for step in news.with_periods)
        return news.finished, list(self._alerts.add(news.with_periods, trace))

    def _skip_old_steps(self) -> bool:
        """Returns whether there are more to skip."""
        if self._replayed_steps is None:
            return False
        self.is_behind, skipped = self._log.skip_old_steps(self._replayed_steps), self._log.skipped
        self.step_count, self.total_ns = skipped.count, skipped.total_ns
        self.dropped_records, self.longest_gap_ns = skipped.dropped_records, skipped.longest_gap_ns
        self.process, self.notes = self._log.process, {kind: note.body for kind, note in self._log.latest_notes.items()}
        if not self.is_behind:
            self._replayed_steps = None
        return self.is_behind

    def _read_skipped_traces(self) -> None:
        """Few steps are detailed, so the latest may be among the old ones. Only one rank's are ever wanted."""
        while self._replayed_steps is None and self._log.skipped.detailed:
            level, (number, offset) = self._log.skipped.detailed.popitem()
            if level not in self._detailed:
                with contextlib.suppress(OSError, InputError):
                    if trace := self._log.read_old_step(number, offset):
                        self._detailed[level] = trace

    def _is_alive(self) -> bool | None:
        """Some network file systems keep locks to one machine, so a job elsewhere must also have fallen silent."""
        is_locked = coordination.is_locked(self.path)
        if is_locked is False and self.process.machine and not self.is_local:
            return abs(time.time() - os.stat(self.path).st_mtime) < _SILENT_SECONDS
        return is_locked

    def _read(self, most_frames: int) -> Trace:
        trace = self._log.read(most_frames=most_frames, has_ended=self.is_running is False)
        self.process, self.names, self.is_behind = self._log.process, self._log.names, self._log.is_behind
        self.notes |= {note.kind: note.body for note in trace.notes}
        self.ending.add(trace)
        return trace

    def _keep(self, trace: Trace, steps: list[StepRecord]) -> None:
        self.dropped_records += trace.dropped_records
        if not steps:
            return
        self._traces.append(trace)
        self._detailed |= {level: trace for level in set(trace.steps["level"].tolist()) if level != Level.STEPS}
        for step in steps:
            self.longest_gap_ns = max(self.longest_gap_ns, step.end - (self.steps[-1].end if self.steps else step.end))
            self.total_ns += step.time_ns
            self.steps.append(step)
        self.step_count += len(steps)

    def is_between_cells(self) -> bool:
        """Whether it is a notebook that waits for its user to run more steps."""
        return any(self._counters(spool.IS_BETWEEN_CELLS))

    def _counters(self, *indices: int) -> list[int]:
        """They are all 0 unless the job is on this machine."""
        try:
            source = spool.Spool.of_log(self.path, os.stat(self.path))
        except OSError:
            source = None
        if source is None:
            return [0] * len(indices)
        with contextlib.closing(source):
            return [source.counters[index] for index in indices]

    def position(self) -> Position | None:
        """None unless the job is on this machine, and has seen the daemon."""
        has_heartbeat, step, node, ticks, size = self._counters(
            spool.HAS_HEARTBEAT, spool.STEP, spool.NODE, spool.TICKS, spool.WRITTEN
        )
        if not has_heartbeat:
            return None
        name = self.names.nodes[node].name if 0 < node < len(self.names.nodes) else None
        return Position(None if step == NO_STEP else step, name, ticks, size)
