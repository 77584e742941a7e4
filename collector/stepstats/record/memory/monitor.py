"""Keeps the gauges and the ledger up to date, and reports from them."""

import sys
from collections import Counter
from contextvars import ContextVar
from typing import TYPE_CHECKING

from stepstats import clock
from stepstats.cuda.pools import PoolWatch, device_pool_use, imported_cupy
from stepstats.formats.runlog.journal import Journal
from stepstats.record.frames import OUTSIDE_STEPS, Frame, StepState, lineage, open_frame
from stepstats.record.gpu import GpuConnection
from stepstats.record.memory.exhaustion import describe_exhaustion, out_of_memory_error
from stepstats.record.memory.gauges import OwnerEstimate, ResidentMemory, SamplingAllowance
from stepstats.record.memory.ledger import Ledger, Moment, Owner
from stepstats.trace.memory_report import AllocatorReport, MemoryReport
from stepstats.trace.model import NO_NODE, NO_STEP, UNKNOWN, Level

if TYPE_CHECKING:
    from stepstats.record.memory.host import HostTracker

RESIDENT = "host (resident)"

_MAX_OWNERS = 100
_FRESH_NS = 500_000  # Steps that are shorter than this share readings.


class MemoryMonitor:
    """Not thread-safe: the recorder's lock guards it."""

    def __init__(self, journal: Journal, current: ContextVar[Frame], gpu: GpuConnection, *, always_track: bool) -> None:
        self.is_sampling = self.is_tracking = False  # If either is true, call boundary() at every boundary.
        self._gpu = gpu
        self._can_read_pool = True
        self._journal, self._current, self._always_track = journal, current, always_track
        self._resident = ResidentMemory()
        self._high_water_mark, self._fresh_until, self._next_step = UNKNOWN, 0, 0
        self._allowance = SamplingAllowance()
        self._estimates: dict[str, OwnerEstimate] = {}
        self._final_report: MemoryReport | None = None
        self._noted_error = id(getattr(sys, "last_value", None))  # Holding the error would keep its tensors alive.

        self._ledger = Ledger(journal)
        self._host: HostTracker | None = None
        self._pools = PoolWatch()
        self._tracked_steps: set[StepState] = set()
        self._innermost: set[Frame] = set()  # One node for each thread or task that has any open.
        self._latest_step = OUTSIDE_STEPS

    def start(self) -> None:
        self.consider_sampling(clock.now())
        if self._always_track:
            self._start_tracking()

    def consider_sampling(self, now: int) -> None:
        was_sampling, self.is_sampling = self.is_sampling, self._allowance.can_start(now)
        if self.is_sampling and not was_sampling:
            self._sample(NO_NODE)

    def begin_step(self, step: StepState, parent: Frame, now: int) -> None:
        if self.is_tracking:
            self._end_stretch(parent, now)
            self._innermost.discard(parent)
        self._latest_step = step
        # After light steps, the mark stays as it was, so that a peak in one of them counts towards this step.
        if step.number == self._next_step and now > self._fresh_until:
            self._high_water_mark = self._resident.high_water_mark()
        self.consider_sampling(now)
        if step.level is Level.OPS:
            self._tracked_steps.add(step)
            if not self.is_tracking:
                self._start_tracking()
            self._pools.watch_this_thread(True)

    def end_step(self, step: StepState, frame: Frame, end: int, error: BaseException | None) -> None:
        self._next_step = step.number + 1
        try:
            if self.is_tracking:
                self._end_stretch(frame, end)
            if end > self._fresh_until or self.is_sampling:
                self._sample(NO_NODE, step)
                mark = self._high_water_mark
                self._high_water_mark, self._fresh_until = self._resident.high_water_mark(), end + _FRESH_NS
                # Samples can miss a peak, but not one that is the highest of the process so far.
                if self._high_water_mark > mark != UNKNOWN:
                    step.host_peak_bytes = max(step.host_peak_bytes, self._high_water_mark)
            else:
                step.host_peak_bytes = self._estimates[RESIDENT].level
            if error is not None:
                self._note_if_out_of_memory(error, step.number, step.failed_node, frame)
        finally:
            if step.level is Level.OPS:
                self._tracked_steps.discard(step)
                if not self._tracked_steps and not self._always_track:
                    self._stop_tracking()

    def _note_if_out_of_memory(self, error: BaseException | None, step: int, node: str | None, frame: Frame) -> None:
        if (cause := out_of_memory_error(error)) is not None:
            self._noted_error = id(error)
            self._journal.note("memory_report", step, MemoryReport(self.report(frame).allocators, node).to_json())
            self._journal.note("out_of_memory", step, describe_exhaustion(cause))

    def boundary(self, left: Frame, entered: Frame, now: int) -> None:
        """`entered` takes over from `left`: as its child if `left` is still open, and else as its parent."""
        if self.is_tracking:
            self._end_stretch(left, now)
            self._innermost.discard(left)
            if entered.is_node and (left._is_open or entered._is_open) and not entered._children_open:
                self._innermost.add(entered)
        # A thread that is not in a step may never come by again to take its hook off.
        is_back_at_root = not hasattr(entered, "_parent")
        self._pools.watch_this_thread(not is_back_at_root or self._always_track)
        if self.is_sampling:
            sampled_at = clock.now() if self.is_tracking else now
            self._sample(Owner.of(left).node, left._step)
            self.is_sampling = self._allowance.spend(sampled_at, clock.now())

    def _sample(self, node: int, step: StepState = OUTSIDE_STEPS) -> None:
        """Read the gauges. What they have moved by since the last reading is put down to `node`."""
        resident = self._resident.read()
        self._observe(RESIDENT, resident, node)
        if step.is_open and resident > step.host_peak_bytes:
            step.host_peak_bytes = resident
        if self._gpu.driver and (use := self._device_pool_use()):
            self._observe(*use, node)
            if step.is_open and use[1]:  # An empty pool means that the program's memory is elsewhere.
                step.device_peak_bytes = max(step.device_peak_bytes, use[1])

    def report(self, frame: Frame) -> MemoryReport:
        if self._final_report is not None:
            return self._final_report
        self._end_stretch(frame, clock.now())
        self._sample(Owner.of(frame).node if self.is_sampling else NO_NODE)
        allocators = {
            name: self._allocator_report(name, estimate.level, estimate.owners(), estimated=True)
            for name, estimate in self._estimates.items()
            if estimate.level > 0
        }
        for name, owners in self._ledger.owners().items():
            # The blocks of this one step say less about a whole pool than an estimate over the run does.
            if self._always_track or name not in allocators:
                allocators[name] = self._allocator_report(name, self._ledger.in_use[name], owners, estimated=False)
        return MemoryReport(list(allocators.values()))

    def close(self, frame: Frame) -> None:
        try:
            # Python sets this if nothing caught an exception. It may have come between steps, as in an evaluation.
            if id(fatal := getattr(sys, "last_value", None)) != self._noted_error:
                self._note_if_out_of_memory(fatal, self._next_step - 1, None, frame)
            self._final_report = self.report(frame)
        finally:
            self.release()

    def release(self) -> None:
        self._final_report = self._final_report or MemoryReport([])
        self._stop_tracking()
        self._resident.close()

    def unhook_this_thread(self) -> None:
        self._pools.watch_this_thread(False)

    def _observe(self, allocator: str, level: int, node: int) -> None:
        if estimate := self._estimates.get(allocator):
            estimate.observe(level, node)
        else:
            self._estimates[allocator] = OwnerEstimate(level)

    def _device_pool_use(self) -> tuple[str, int] | None:
        driver = self._gpu.driver
        if not (driver and self._can_read_pool and (cupy := imported_cupy()) and driver.has_context()):
            return None
        try:
            return device_pool_use(cupy)
        except RuntimeError:  # CuPy cannot use this GPU. The failure of its events reports that.
            self._can_read_pool = False
            return None

    def _allocator_report(self, name: str, in_use: int, owners: Counter[int], *, estimated: bool) -> AllocatorReport:
        by_name: Counter[str] = Counter()
        for node, size in owners.items():
            if node != NO_NODE:
                by_name[self._journal.names.nodes[node].name] += size
        return AllocatorReport(name, in_use, dict(by_name.most_common(_MAX_OWNERS)), estimated)

    # Tracking, in `ops` steps

    def _start_tracking(self) -> None:
        from stepstats.record.memory.host import HostTracker

        if use := self._device_pool_use():
            self._ledger.in_use[use[0]] = use[1]
        self._pools.start(self._on_pool_event)
        self._pools.watch_this_thread(True)
        self._host, self.is_tracking = HostTracker(self._ledger), True
        self._host.start()  # Only now, so that it is stopped even if this is interrupted.

    def _stop_tracking(self) -> None:
        if self._host:
            self._host.stop()
        self._host, self.is_tracking = None, False
        self._pools.stop()
        self._innermost.clear()
        self._ledger = Ledger(self._journal)  # Frees go unseen from here on, so its blocks would be stale.

    def _moment(self, frame: Frame, time: int) -> Moment:
        step = frame._step if frame._step.is_open else self._latest_step
        return Moment(time, step.number if step.is_open else NO_STEP)

    def _end_stretch(self, frame: Frame, now: int) -> None:
        if self._host:
            # tracemalloc does not say which thread or task allocated, so only a node around them all is certain.
            suspects = {node for node in self._innermost if node._is_open} | ({frame} if frame.is_node else set())
            shared = _common_ancestor(suspects)
            self._host.boundary(Owner.of(shared) if shared else Owner(), self._moment(frame, now))

    def _on_pool_event(self, allocator: str, address: int, size: int) -> None:
        frame = open_frame(self._current)
        moment = self._moment(frame, clock.now())
        if size < 0:
            self._ledger.free(allocator, address, -size, moment)
            return
        self._ledger.allocate(allocator, address, size, Owner.of(frame), moment)
        if (step := self._latest_step).is_open and allocator in self._estimates:
            step.device_peak_bytes = max(step.device_peak_bytes, self._ledger.in_use[allocator])


def _common_ancestor(nodes: set[Frame]) -> Frame | None:
    if len(nodes) <= 1:
        return next(iter(nodes), None)
    first, *others = (list(lineage(node)) for node in nodes)
    return next((frame for frame in first if all(frame in other for other in others)), None)
