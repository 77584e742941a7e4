"""Where frames go: the log if there is one, a window of recent steps, and running totals for the rest."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from stepstats.analysis.costs.totals import CostTotals
from stepstats.errors import InputError
from stepstats.formats.runlog.batches import Batches
from stepstats.formats.runlog.frames import FrameReader
from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.log_file import LogFile
from stepstats.formats.runlog.reader import build_trace
from stepstats.formats.runlog.records import Records
from stepstats.formats.runlog.rows import Section
from stepstats.trace.model import Names, Process, Trace

_WINDOW_BYTES = 48 << 20
_WINDOW_BYTES_BESIDE_LOG = 4 << 20  # There it only spares recent steps a read of the whole log.
_FRAME_OVERHEAD_BYTES = 150


class _Fold:
    """Adds a stream of frames to running totals."""

    def __init__(self, process: Process, names: Names) -> None:
        self.frames = 0
        self._totals = CostTotals()
        self.batches = Batches(process, names)

    def add(self, payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            self.frames += 1
            if self.batches.add(payload):
                self._totals.add(self.batches.take())

    def copy(self) -> "_Fold":
        duplicate = object.__new__(_Fold)
        duplicate.frames, duplicate._totals, duplicate.batches = (self.frames, CostTotals(), self.batches.copy())
        duplicate._totals.merge(self._totals)
        duplicate.batches.may_align = True
        return duplicate

    def finish(self) -> CostTotals:
        self._totals.add(self.batches.take(final=True))
        return self._totals


class Store:
    """append() and close() need the caller to hold `lock`. The readers take it, but only briefly."""

    def __init__(
        self, folder: Path | None, process: Process, journal: Journal, lock: threading.RLock, window_steps: int
    ) -> None:
        self.process, self._journal, self._lock, self._window_steps = process, journal, lock, window_steps
        self._window: deque[tuple[bytes, bool, int]] = deque()  # Payload, whether it ends a step, time.
        self._steps_in_window = self._bytes_in_window = 0
        self.frames = 0
        self.evicted_frames = 0
        self._evicted_until = 0

        # The log holds the first `_logged_frames`. Evicted frames that it lacks go to `_unlogged` at once;
        # the others are only read back, into `_logged`, when someone asks.
        self._logged_frames = 0
        self._logged, self._unlogged = _Fold(process, journal.names), _Fold(process, journal.names)
        self._unlogged.batches.may_align = False  # It works between the program's steps.
        self._reading = threading.RLock()
        self.log: LogFile | None = None
        self._is_logging = False
        if folder is not None:
            try:
                self.log = LogFile(folder, f"rank{process.rank}")
                self._reader = FrameReader(self.log.path)
                self._is_logging = True
            except OSError as error:
                self._report_disk(folder, error)

    @property
    def has_everything(self) -> bool:
        return self.evicted_frames <= self._logged_frames

    def set_process(self, process: Process) -> None:
        self.process = self._logged.batches.process = self._unlogged.batches.process = process

    def append(self, payload: bytes, ends_step: bool, time: int) -> None:
        if self._is_logging and self.log:
            try:
                self.log.append(payload)
                self._logged_frames += 1
            except OSError as error:
                self._report_disk(self.log.path, error)
                self.close()

        window = self._window
        window.append((payload, ends_step, time))
        self.frames += 1
        self._steps_in_window += ends_step
        self._bytes_in_window += len(payload) + _FRAME_OVERHEAD_BYTES
        limit = _WINDOW_BYTES_BESIDE_LOG if self._is_logging else _WINDOW_BYTES
        while self._steps_in_window > self._window_steps or (self._bytes_in_window > limit and len(window) > 1):
            payload, ends_step, self._evicted_until = window.popleft()
            self._steps_in_window -= ends_step
            self._bytes_in_window -= len(payload) + _FRAME_OVERHEAD_BYTES
            self.evicted_frames += 1
            if self.evicted_frames > self._logged_frames:
                self._unlogged.add((payload,))

    def abandon(self) -> None:
        """In a forked child, which has no business with the log."""
        self._is_logging = False
        if self.log:
            self.log.close()

    def close(self) -> None:
        if self._is_logging and self.log:
            self._is_logging = False
            # If it has been moved or removed, this is the last chance to read it.
            if not os.path.exists(self.log.path) and self._reading.acquire(blocking=False):
                try:
                    self._read_back(self.evicted_frames)
                finally:
                    self._reading.release()
            try:
                self.log.close()
            except OSError as error:  # A network file system can report a failed write this late.
                self._report_disk(self.log.path, error)

    def recent(self) -> Trace:
        """The window. A step that has lost its first records to eviction is marked incomplete."""
        with self._lock:
            payloads, evicted_until = [frame[0] for frame in self._window], self._evicted_until
        records = Records.decode(payloads)
        if not evicted_until:
            return build_trace(records, self.process, self._journal.names)
        steps, events = records.rows[Section.STEPS], records.rows[Section.DEVICE_EVENTS]
        # Device events arrive late, so the window starts with some whose steps have left it.
        cutoff = int(steps["start"].min(initial=evicted_until))
        records.remove(Section.DEVICE_EVENTS, (events["launch"] < cutoff) & (events["launch"] > 0))
        trace = build_trace(records, self.process, self._journal.names)
        trace.steps["incomplete"] |= trace.steps["start"] < evicted_until
        return trace

    def since(self, time: int) -> Trace:
        """At least the steps that began after this."""
        with self._lock:
            frames = list(itertools.takewhile(lambda frame: frame[2] >= time, reversed(self._window)))
            is_in_window = self._evicted_until < time
        if not is_in_window:
            return self.whole()
        return build_trace(Records.decode(frame[0] for frame in reversed(frames)), self.process, self._journal.names)

    def whole(self) -> Trace:
        """Every step if the log has all that left the window, and else the window."""
        with self._lock:
            payloads, evicted = [frame[0] for frame in self._window], self.evicted_frames
        if not 0 < evicted <= self._logged_frames or self.log is None:
            return self.recent()
        try:
            earlier = itertools.islice(FrameReader(self.log.readable_path).payloads(), evicted)
            records = Records.decode(itertools.chain(earlier, payloads))
        except (OSError, InputError):
            self._report_lost_log()
            return self.recent()
        return build_trace(records, self.process, self._journal.names)

    def totals(self) -> CostTotals:
        """Over the whole run so far."""
        with self._reading:
            with self._lock:
                payloads, unlogged = [frame[0] for frame in self._window], self._unlogged.copy()
                evicted = self.evicted_frames
            self._read_back(evicted)
            logged = self._logged.copy()
        (unlogged if unlogged.frames else logged).add(payloads)
        totals = logged.finish()
        if unlogged.frames:
            totals.merge(unlogged.finish())
        return totals

    def _read_back(self, evicted: int) -> None:
        unread = min(evicted, self._logged_frames) - self._logged.frames
        if unread > 0 and self.log:
            self._reader.path = self.log.readable_path
            try:
                self._logged.add(itertools.islice(self._reader.payloads(), unread))
            except (OSError, InputError):
                self._report_lost_log()

    def _report_lost_log(self) -> None:
        self._journal.report("lost log", "the log has been moved or removed, so some results cover recent steps only")

    def _report_disk(self, path: Path, error: OSError) -> None:
        message = f"cannot write to {path}: {error.strerror}; from here on, records are kept in memory only"
        self._journal.report("disk", message)
