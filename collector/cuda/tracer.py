"""Turns CUPTI on and off, and joins its device records to their launches."""

import ctypes
import threading
import time

import numpy as np

from collector import clock
from collector.cuda.cupti import Cupti, CuptiError
from collector.cuda.native import LAUNCH, Bridge
from collector.cuda.output import Output
from collector.trace.table import Array, position_of

# A hung kernel must not hang us too.
_DRAIN_TIMEOUT_NS = 5_000_000_000
# A buffer that is out for this long has gone to another profiler.
_BUFFER_TIMEOUT_NS = 300_000_000_000
# Another thread can be between its launch callback and its record while we look.
_LAUNCH_GRACE_NS = 100_000_000

_one_tracer = threading.Lock()


class CuptiTaken(CuptiError):
    """Another client has CUPTI, perhaps not for long."""


class Tracer:
    def __init__(self, cupti: Cupti, bridge: Bridge, output: Output, buffer_bytes: int) -> None:
        if not _one_tracer.acquire(blocking=False):
            raise CuptiTaken("another StepStatsCollector has CUPTI")
        self._cupti, self._bridge, self._output = cupti, bridge, output
        bridge.limit_memory(buffer_bytes)
        self.is_on = False
        self.delivered_until = 0  # The records of all earlier launches have been returned by collect().
        self.launches_seen = 0
        self._stopped_at = 0
        self._dropped = 0
        self._launches: Array = np.empty(0, LAUNCH)
        self._is_matched: Array = np.empty(0, bool)
        self._name_pointers: Array = np.zeros(1, np.uint64)  # Sorted.
        self._name_ids: Array = np.zeros(1, np.uint32)
        self._unreadable_until = 0

    @property
    def has_work(self) -> bool:
        return self.is_on or self.delivered_until < self._stopped_at

    def start(self, *, may_do_without_slot: bool) -> None:
        try:
            if not self._cupti.subscribe(self._bridge) and not may_do_without_slot:
                raise CuptiTaken("another tool has CUPTI")
            self._cupti.enable(self._bridge)
        except BaseException:
            self._cupti.disable()
            raise
        self.is_on = True

    def stop(self) -> None:
        """Records of kernels that are still running arrive later all the same."""
        if self.is_on:
            self._cupti.disable()
            self.is_on, self._stopped_at = False, clock.now()
            self._dropped += self._cupti.take_dropped_count()

    def collect(self) -> list[Array]:
        """DEVICE_EVENTS rows for what has finished. Never waits for the GPU."""
        self._cupti.flush()
        until = self._bridge.delivered_until()  # Read before the buffers: one may complete in between.
        if until < (overdue := clock.now() - _BUFFER_TIMEOUT_NS):
            self._bridge.abandon_buffers(overdue)
        return self._decode(until)

    def drain(self) -> list[Array]:
        """Stop, and get back every buffer. This waits for running kernels, but not for ever."""
        self.stop()
        batches = []
        deadline = clock.now() + _DRAIN_TIMEOUT_NS
        while self.has_work and clock.now() < deadline:
            batches += self.collect()
            if self.has_work:
                time.sleep(0.0005)
        if self.has_work:
            self._cupti.flush(forced=True)
            self._bridge.abandon_buffers(clock.now())
            batches += self._decode(clock.now())
        return batches

    def take_dropped_count(self) -> int:
        dropped, self._dropped = self._dropped, 0
        # Reading CUPTI's count resets it, so it is not ours to read while another tool may be recording.
        return dropped + (self._cupti.take_dropped_count() if self.is_on else 0)

    def lacks_records(self, start: int, end: int) -> bool:
        """Whether a kernel launched in this time has no record. Ask as soon as `delivered_until` passes `end`."""
        if self._unreadable_until >= start:
            return True
        if self._is_matched.all():
            return False
        unmatched = self._launches[~self._is_matched]
        ids = unmatched["callback_id"][(unmatched["time"] >= start) & (unmatched["time"] <= end)]
        return bool(np.isin(ids, self._cupti.kernel_launch_ids).any())

    def forget_launches(self, before: int) -> None:
        times = self._launches["time"]
        kept = np.flatnonzero(
            np.where(self._is_matched, times >= self.delivered_until, times >= before - _LAUNCH_GRACE_NS)
        )
        self._launches, self._is_matched = self._launches.take(kept), self._is_matched[kept]

    def close(self) -> None:
        try:
            self.stop()
            self._bridge.take_launches()
        finally:
            _one_tracer.release()

    def _decode(self, until: int) -> list[Array]:
        buffers = [self._bridge.walk(self._cupti.next_record, *buffer) for buffer in self._bridge.completed_buffers()]
        # Taken after the buffers, so that every record's launch is among them.
        new = [self._bridge.take_launches(), *(buffer.launches for buffer in buffers)]
        count = sum(map(len, new))
        if count:
            self.launches_seen += count
            # Through bytes, which is several times faster than concatenating structured arrays.
            self._launches = np.frombuffer(b"".join(part.tobytes() for part in (self._launches, *new)), LAUNCH)
            self._is_matched = np.concatenate((self._is_matched, np.zeros(count, bool)))
        if any(buffer.status for buffer in buffers):
            self._unreadable_until = clock.now()
        self.delivered_until = until

        buffers = [buffer for buffer in buffers if len(buffer.events)]
        if buffers:
            correlations = np.concatenate([buffer.events["correlation"] for buffer in buffers])
            rows = position_of(correlations, self._launches["correlation"])
            for buffer in buffers:
                count = len(buffer.events)
                self._link(buffer.events, rows[:count])
                buffer.events["name"] = self._resolve(buffer.name_pointers)
                rows = rows[count:]
        return [buffer.events for buffer in buffers]

    def _link(self, events: Array, launch_rows: Array) -> None:
        found: slice | Array = slice(None)
        if launch_rows.min() < 0:
            found = np.flatnonzero(launch_rows >= 0)
            launch_rows = launch_rows[found]
        self._is_matched[launch_rows] = True
        launches = self._launches.take(launch_rows)
        for event_field, launch_field in (("launch", "time"), ("thread", "thread"), ("task", "task")):
            events[event_field][found] = launches[launch_field]

    def _resolve(self, pointers: Array) -> Array:
        """String ids. The names live in CUPTI's memory, and each is read once."""
        rows = np.searchsorted(self._name_pointers, pointers, "right") - 1
        is_new = self._name_pointers[rows] != pointers
        if not is_new.any():
            return self._name_ids[rows]
        new = np.unique(pointers[is_new])
        names = (ctypes.string_at(pointer).decode(errors="backslashreplace") for pointer in new.tolist())
        positions = np.searchsorted(self._name_pointers, new)
        self._name_ids = np.insert(self._name_ids, positions, [self._output.string_id(name) for name in names])
        self._name_pointers = np.insert(self._name_pointers, positions, new)
        return self._resolve(pointers)
