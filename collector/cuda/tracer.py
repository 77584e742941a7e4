"""Turns CUPTI on and off, and joins its device records to their launches."""

import ctypes
import threading
import time

import numpy as np

from collector import clock
from collector.cuda.cupti import Cupti, CuptiError
from collector.cuda.launches import PendingLaunches, joined
from collector.cuda.native import Bridge
from collector.cuda.output import Output
from collector.trace.table import Array

# A hung kernel must not hang us too.
_DRAIN_TIMEOUT_NS = 5_000_000_000
# A buffer that is out for this long has gone to another profiler.
_BUFFER_TIMEOUT_NS = 300_000_000_000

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
        self._launches = PendingLaunches()
        self._name_pointers: Array = np.zeros(1, np.uint64)  # Sorted.
        self._name_ids: Array = np.zeros(1, np.uint32)
        self._last_names = b"", self._name_ids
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
        ids = self._cupti.kernel_launch_ids
        return self._unreadable_until >= start or self._launches.any_unmatched(start, end, ids)

    def forget_launches(self, before: int) -> None:
        self._launches.forget(matched_before=self.delivered_until, unmatched_before=before)

    def close(self) -> None:
        try:
            self.stop()
            self._bridge.take_launches()
        finally:
            _one_tracer.release()

    def _decode(self, until: int) -> list[Array]:
        buffers = [self._bridge.walk(self._cupti.next_record, *buffer) for buffer in self._bridge.completed_buffers()]
        # Taken after the buffers, so that every record's launch is among them.
        launches = [self._bridge.take_launches(), *(buffer.launches for buffer in buffers)]
        if launches := [each for each in launches if len(each)]:
            self.launches_seen += sum(map(len, launches))
            self._launches.add(joined(launches))
        if any(buffer.status for buffer in buffers):
            self._unreadable_until = clock.now()
        self.delivered_until = until

        if not any(len(buffer.events) for buffer in buffers):
            return []
        events = joined([buffer.events for buffer in buffers])
        self._launches.link(events)
        pointers = joined([buffer.name_pointers for buffer in buffers])
        if (key := pointers.tobytes()) != self._last_names[0]:  # Steps repeat.
            self._last_names = key, self._resolve(pointers)
        events["name"] = self._last_names[1]
        return [events]

    def _resolve(self, pointers: Array) -> Array:
        """String ids. The names live in CUPTI's memory, and each is read once."""
        rows = self._name_pointers.searchsorted(pointers, "right") - 1
        is_new = self._name_pointers[rows] != pointers
        if not is_new.any():
            return self._name_ids[rows]
        new = np.unique(pointers[is_new])
        names = (ctypes.string_at(pointer).decode(errors="backslashreplace") for pointer in new.tolist())
        positions = np.searchsorted(self._name_pointers, new)
        self._name_ids = np.insert(self._name_ids, positions, [self._output.string_id(name) for name in names])
        self._name_pointers = np.insert(self._name_pointers, positions, new)
        return self._resolve(pointers)
