"""The nodes' GPU times from CUDA events, for where CUPTI cannot be had."""

import threading
from collections import deque
from typing import Any, NamedTuple

from stepstats import clock
from stepstats.cuda.tasks import current_task
from stepstats.cuda.timers import Timer, event_owners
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


class NodeTimer:
    """Call it with the capture mode relaxed."""

    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        # This has each thread's mark and task at its last node boundary. A threading.local would free them in a forked
        # child.
        self._open: dict[int, tuple[Mark, int]] = {}
        self._intervals: deque[_Interval] = deque()
        self._anchors: dict[int, tuple[Mark, int]] = {}  # Each device has a mark, and the time at which it reached it.
        self._stream_numbers = {0: 0}
        self.dropped = 0
        event_owners.add(self)

    def _mark(self) -> Mark | None:
        if (stream := self.timer.current_stream()) is None:
            return None
        event = self.timer.new_event()
        event.record(stream.native)
        return Mark(event, stream.device, stream.handle, clock.now())

    def _elapsed_ns(self, first: Mark, last: Mark) -> int:
        return self.timer.elapsed_ns(first.event, last.event)

    def node_boundary(self, at: int, *, in_node_afterwards: bool) -> None:
        """Each stretch between two boundaries is one interval, so a node's time leaves out its children's."""
        start = self._open.pop(thread := threading.get_ident(), None)
        mark = self._mark() if start or in_node_afterwards else None
        if mark and in_node_afterwards:
            self._open[thread] = mark, current_task()
        if start and mark and (start[0].device, start[0].stream) == (mark.device, mark.stream):
            if len(self._intervals) < _MAX_PENDING_INTERVALS:
                self._intervals.append(_Interval(start[0], mark, at, thread & 0xFFFFFFFF, start[1]))
            else:
                self.dropped += 1

    def forget_open_intervals(self) -> None:
        self._open.clear()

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
        while self._intervals and self.timer.is_done(self._intervals[0].last.event):
            first, last, launch, thread, task = self._intervals.popleft()
            start = self._reached_at(first)
            end = start + self._elapsed_ns(first, last)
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
        return max(mark.recorded_at, anchor_time + self._elapsed_ns(anchor, mark))
