"""CUDA events through CuPy: every step's GPU time, and the nodes' too where CUPTI cannot be had."""

import threading
from collections import deque
from typing import Any, NamedTuple

from stepstats import clock
from stepstats.cuda.driver import Driver
from stepstats.cuda.tasks import current_task
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.trace.model import DeviceKind

_MAX_PENDING_INTERVALS = 1 << 16
# Elapsed times are single-precision milliseconds, and the GPU's clock drifts from the host's.
_ANCHOR_LIFETIME_NS = 10_000_000_000


class Mark(NamedTuple):
    event: Any
    device: int
    stream: int  # The handle.
    recorded_at: int


class _Interval(NamedTuple):
    first: Mark
    last: Mark
    launch: int  # A time at which its node was the innermost one.
    thread: int
    task: int


class EventTimer:
    """Raises ImportError without CuPy. Call it with the capture mode relaxed."""

    def __init__(self, driver: Driver) -> None:
        import cupy

        self._cuda = cupy.cuda
        self._driver = driver
        self._open = threading.local()  # `start`: the (Mark, task) at this thread's last node boundary.
        self._intervals: deque[_Interval] = deque()
        self._anchors: dict[int, tuple[Mark, int]] = {}  # By device: a mark, and when the GPU reached it.
        self._stream_numbers = {0: 0}
        self.dropped = 0

    def mark(self) -> Mark | None:
        """Record an event on the current stream, unless that would create a context or join a captured graph."""
        if not self._driver.has_context():
            return None
        stream = self._cuda.get_current_stream()
        try:
            if stream.is_capturing():
                return None
        except self._cuda.runtime.CUDARuntimeError:  # The default stream, while another is being captured.
            return None
        event = self._cuda.Event()
        event.record(stream)
        return Mark(event, self._cuda.runtime.getDevice(), stream.ptr, clock.now())

    def elapsed_ns(self, first: Mark, last: Mark) -> int:
        """Both must be done, and on one device."""
        return round(float(self._cuda.get_elapsed_time(first.event, last.event)) * 1e6)

    def node_boundary(self, at: int, *, in_node_afterwards: bool) -> None:
        """Each stretch between two boundaries is one interval, so a node's time leaves out its children's."""
        start: tuple[Mark, int] | None = getattr(self._open, "start", None)
        mark = self.mark() if start or in_node_afterwards else None
        self._open.start = (mark, current_task()) if mark and in_node_afterwards else None
        if start and mark and (start[0].device, start[0].stream) == (mark.device, mark.stream):
            if len(self._intervals) < _MAX_PENDING_INTERVALS:
                self._intervals.append(_Interval(start[0], mark, at, threading.get_ident() & 0xFFFFFFFF, start[1]))
            else:
                self.dropped += 1

    def forget_open_intervals(self) -> None:
        self._open = threading.local()

    @property
    def delivered_until(self) -> int:
        """All intervals that ended on the host before this have been returned by collect()."""
        return self._intervals[0].last.recorded_at if self._intervals else clock.now()

    @property
    def has_work(self) -> bool:
        return bool(self._intervals)

    def collect(self) -> bytes:
        """DEVICE_EVENTS rows for the intervals that have ended. Never waits for the GPU."""
        rows = []
        while self._intervals and self._intervals[0].last.event.done:
            first, last, launch, thread, task = self._intervals.popleft()
            start = self._reached_at(first)
            end = start + self.elapsed_ns(first, last)
            self._anchors[last.device] = last, end
            stream = self._stream_numbers.setdefault(first.stream, len(self._stream_numbers))
            rows.append(
                PACKERS[Section.DEVICE_EVENTS](
                    *(start, end, launch, 0, 0, 0, stream, thread, task, 0),
                    *(0, 0, 0, 0, 0, 0, DeviceKind.INTERVAL, 0, first.device),
                )
            )
        return b"".join(rows)

    def _reached_at(self, mark: Mark) -> int:
        """Events only give differences. All we know besides is that the GPU reached none before we recorded it."""
        anchor, anchor_time = self._anchors.get(mark.device, (mark, 0))
        if mark.recorded_at - anchor_time > _ANCHOR_LIFETIME_NS:
            return mark.recorded_at
        return max(mark.recorded_at, anchor_time + self.elapsed_ns(anchor, mark))
