"""Turns CUPTI on and off, and joins its device records to their launches."""

import ctypes
import threading
import time
from collections import deque

import numpy as np

from stepstats import clock
from stepstats.cuda import detaching
from stepstats.cuda.checks import Fault
from stepstats.cuda.cupti import Cupti, CuptiError
from stepstats.cuda.driver import Driver
from stepstats.cuda.launches import PendingLaunches, joined
from stepstats.cuda.native import MAX_LAUNCHES, Bridge
from stepstats.formats.runlog.journal import Journal
from stepstats.trace.table import Array, Table

# A hung kernel must not hang us too.
_DRAIN_TIMEOUT_NS = 5_000_000_000
# A buffer that flushes have not brought back for this long has gone to another profiler.
_BUFFER_TIMEOUT_NS = 300_000_000_000
_MAX_FAILED_DETACHES = 16
_MAX_REMEMBERED_LOST_LAUNCHES = 4096

_one_tracer = threading.Lock()


class CuptiTaken(CuptiError):
    """Another client has CUPTI, perhaps not for long."""


class Tracer:
    _last_names: tuple[bytes, Array]

    def __init__(self, cupti: Cupti, bridge: Bridge, journal: Journal, buffer_bytes: int, *, may_detach: bool) -> None:
        if not _one_tracer.acquire(blocking=False):
            raise CuptiTaken("another StepStatsCollector has CUPTI")
        self._cupti, self._bridge, self._journal = cupti, bridge, journal
        bridge.limit_memory(buffer_bytes)
        self.is_on = False
        # While this holds, we stay subscribed from attaching to detaching, so that no graph goes unseen.
        self.may_detach = may_detach
        self._failed_detaches = 0
        self.delivered_until = 0  # The records of all earlier launches have been returned by collect().
        self.launches_seen = 0
        self._stopped_at = self._moved_at = 0
        self._dropped = 0
        self._launches = PendingLaunches()
        self._forget_names()
        self._unreadable_until = 0
        self._dropped_until = 0  # Records of launches before this may be missing, for a reason that we know.
        self._discarded_total = bridge.discarded_total.value
        self._has_slot = True  # When tracing last began. So a slot that is taken at first counts as a change.
        self._unlinked: list[tuple[int, Array]] = []  # Events that wait for an API record, and since when.
        self._lost_launch_times: deque[int] = deque(maxlen=_MAX_REMEMBERED_LOST_LAUNCHES)

    @property
    def has_work(self) -> bool:
        return self.is_on or self.delivered_until < self._stopped_at

    @property
    def launch_counter(self) -> ctypes.c_size_t | None:
        return self._bridge.launch_total if self.is_on and self._cupti.is_subscribed else None

    def start(self, *, may_do_without_slot: bool) -> None:
        if not self.may_detach:
            detaching.rule_out("it was attached before, with no watch for CUDA graphs")
        try:
            has_slot = self._cupti.subscribe(self._bridge, watch_graphs=self.may_detach)
            if has_slot != self._has_slot:  # Another client has come or gone.
                self._has_slot = has_slot
                self._cupti.doubt_clock()
            if not has_slot:
                detaching.rule_out("another tool has used it")
                if not may_do_without_slot:
                    raise CuptiTaken("another tool has CUPTI")
            self._cupti.enable(self._bridge)
        except BaseException:
            detaching.rule_out("it failed to start")
            self._cupti.disable()
            self._cupti.unsubscribe()
            raise
        self.is_on = True
        self._launches.begin_session()

    def stream_id(self, driver: Driver, device: int, handle: int) -> int | None:
        context = driver.context_on(device)  # The default stream has the same handle on every device.
        return self._cupti.stream_id(context, handle) if context else None

    @property
    def clock_registered_at(self) -> int:
        return self._cupti.clock_registered_at

    def doubt_clock(self) -> None:
        self._cupti.doubt_clock()

    def stop(self) -> None:
        """Records of kernels that are still running arrive later all the same."""
        if self.is_on:
            self._cupti.disable()
            self.is_on, self._stopped_at = False, clock.now()
            self._count_dropped(self._cupti.take_dropped_count())
        if self.may_detach and (obstacle := detaching.obstacle()):
            self.may_detach = False
            self._journal.report("detach", f"CUPTI stays attached in spite of detach=True, because {obstacle}")
        if not self.may_detach:
            self._cupti.unsubscribe()

    def detach(self, driver: Driver) -> None:
        """Call it while stopped, with every record in. If it is not safe now, it does nothing."""
        if not (self.may_detach and self._cupti.is_subscribed):
            return
        self._take_launches([])
        self.stop()
        if not self.may_detach:
            return
        try:
            if self._cupti.finalize(self._bridge, driver.get_context):
                self._bridge.abandon_buffers(clock.now())
                self._decode(clock.now())  # Gives back the empty buffers.
                self._forget_names()
                self._launches.void_correlations()
                self._failed_detaches = 0
                return
            self._failed_detaches += 1
            if self._failed_detaches >= _MAX_FAILED_DETACHES:
                detaching.rule_out("no safe moment came")
        except CuptiError as error:
            detaching.rule_out(str(error))
        self.stop()

    def launches_since(self, time: int) -> Table | None:
        """The `time`, `thread` and `kind` of each, whether it ran or went into a graph."""
        if not self._cupti.is_subscribed:
            return None
        self._take_launches([])
        launches = Table.from_structured(self._launches.since(time))
        kinds = map(self._cupti.kind_launched, launches["callback_id"].tolist())
        launches["kind"] = np.array([-1 if kind is None else kind for kind in kinds], np.int64)
        return launches.take(launches["kind"] >= 0)

    def collect(self) -> list[Array]:
        """DEVICE_EVENTS rows for what has finished. Never waits for the GPU."""
        self._cupti.flush()
        flushed_at = clock.now()
        until = self._bridge.delivered_until()  # Read before the buffers: one may complete in between.
        if until != self.delivered_until:
            self._moved_at = clock.now()
        elif clock.now() - self._moved_at > _BUFFER_TIMEOUT_NS:
            self._bridge.abandon_buffers(self._moved_at)
        return self._decode(until, flushed_at)

    def drain(self) -> list[Array]:
        """Stop, and get back every buffer. This waits for running kernels, but not for ever."""
        self.stop()
        batches = []
        deadline = clock.now() + _DRAIN_TIMEOUT_NS
        while self.has_work and clock.now() < deadline:
            batches += self.collect()
            if self.has_work:
                time.sleep(0.0005)
        # An empty buffer counts too: the next client's records would go into it, and that client would discard it.
        if self._bridge.abandon_buffers(clock.now()) or self.has_work:
            self._cupti.flush(forced=True)
            if self.has_work:
                self._dropped_until = clock.now()
            batches += self._decode(clock.now())
        self._forget_names()  # The next client may unload CUPTI.
        return batches

    def take_dropped_count(self) -> int:
        # Reading CUPTI's count resets it, so it is not ours to read while another tool may be recording.
        if self.is_on:
            self._count_dropped(self._cupti.take_dropped_count())
        dropped, self._dropped = self._dropped, 0
        return dropped

    def has_dropped_since(self, time: int) -> bool:
        return self._dropped_until >= time

    def check_links(self, start: int, end: int, thread: int) -> tuple[bool, Fault | None]:
        """Whether the launches of this time and their records are all paired, and the fault, if they should be.

        `thread` is the one that ran the step. Ask as soon as `delivered_until` passes `end`.
        """
        if self._unreadable_until >= start:
            return False, Fault.UNREADABLE
        if self._lost_launch_times and any(start <= time <= end for time in self._lost_launch_times):
            return False, Fault.NO_LAUNCH
        if not len(unmatched := self._launches.unmatched(start, end)):
            return True, None
        threads = unmatched["thread"][np.isin(unmatched["callback_id"], self._cupti.kernel_launch_ids)]
        if not len(threads):
            return True, None
        if np.isin(unmatched["callback_id"], self._cupti.capture_call_ids).any():
            return False, None  # Launches that go into a graph run nothing.
        # Each other thread may have been in the middle of one launch when the step ended.
        is_excused = thread not in threads and len(np.unique(threads)) == len(threads)
        return False, None if is_excused else Fault.NO_RECORD

    def forget_launches(self, before: int) -> None:
        self._launches.forget(matched_before=self.delivered_until, unmatched_before=before)

    def close(self) -> None:
        try:
            self.stop()
            if self._cupti.is_subscribed:
                detaching.rule_out("it was left attached, with no watch for CUDA graphs")
                self._cupti.unsubscribe()
            self._bridge.take_launches()
        finally:
            _one_tracer.release()

    def _decode(self, until: int, flushed_at: int = 0) -> list[Array]:
        buffers = [self._bridge.walk(self._cupti.next_record, *buffer) for buffer in self._bridge.completed_buffers()]
        # Taken after the buffers, so that every record's launch is among them.
        self._take_launches([buffer.launches for buffer in buffers])
        if any(buffer.status for buffer in buffers):
            self._unreadable_until = clock.now()
        if discarded := self._bridge.discarded_total.value - self._discarded_total:
            self._discarded_total += discarded
            self._count_dropped(discarded)
        self.delivered_until = until

        waiting, self._unlinked = self._unlinked, []
        if any(len(buffer.events) for buffer in buffers):
            events = joined([buffer.events for buffer in buffers])
            pointers = joined([buffer.name_pointers for buffer in buffers])
            if (key := pointers.tobytes()) != self._last_names[0]:  # Steps repeat.
                self._last_names = key, self._resolve(pointers)
            events["name"] = self._last_names[1]
            waiting.append((flushed_at, events))
        return [self._link(*each) for each in waiting]

    def _link(self, received_at: int, events: Array) -> Array:
        """Returns the events whose launch is known, or never will be."""
        if self._launches.link(events):
            return events
        is_unlinked = events["launch"] == 0
        unlinked = events.compress(is_unlinked)
        # An API record is written when its call returns, so it can be in a later buffer than its kernels.
        if not self._has_slot and self.has_work and self.delivered_until < received_at:
            self._unlinked.append((received_at, unlinked))
            return events.compress(~is_unlinked)
        times = self._launches.times_of_lost_launches(unlinked, are_launches_late=not self._has_slot)
        self._lost_launch_times += np.unique(times).tolist()
        return events

    def _count_dropped(self, count: int) -> None:
        if count:
            self._dropped, self._dropped_until = self._dropped + count, clock.now()

    def _take_launches(self, from_records: list[Array]) -> None:
        if batches := [each for each in (self._bridge.take_launches(), *from_records) if len(each)]:
            self._launches.add(launches := joined(batches))
            if len(launches) >= MAX_LAUNCHES:
                self._dropped_until = clock.now()
            self.launches_seen += len(launches)
            if self.may_detach and np.isin(launches["callback_id"], self._cupti.graph_call_ids).any():
                detaching.saw_graph()

    def _forget_names(self) -> None:
        """Once CUPTI has been unloaded, their addresses can come back with other names."""
        self._name_pointers: Array = np.zeros(1, np.uint64)  # Sorted.
        self._name_ids: Array = np.zeros(1, np.uint32)
        self._last_names = b"", self._name_ids

    def _resolve(self, pointers: Array) -> Array:
        """String ids. The names live in CUPTI's memory, and each is read once."""
        rows = self._name_pointers.searchsorted(pointers, "right") - 1
        is_new = self._name_pointers[rows] != pointers
        if not is_new.any():
            return self._name_ids[rows]
        new = np.unique(pointers[is_new])
        names = (ctypes.string_at(pointer).decode(errors="backslashreplace") for pointer in new.tolist())
        positions = np.searchsorted(self._name_pointers, new)
        self._name_ids = np.insert(self._name_ids, positions, [self._journal.string_id(name) for name in names])
        self._name_pointers = np.insert(self._name_pointers, positions, new)
        return self._resolve(pointers)
