"""Times steps on the GPU with the best means at hand, and writes each one's results once they are all in."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from ctypes import c_size_t
from dataclasses import dataclass

import numpy as np

from stepstats import clock
from stepstats.cuda import cupti, detaching, native
from stepstats.cuda.driver import Driver
from stepstats.cuda.events import EventTimer, Mark
from stepstats.cuda.launches import joined
from stepstats.cuda.learning import Learner
from stepstats.cuda.options import Options
from stepstats.cuda.rivals import TorchProfilerWatch
from stepstats.cuda.tracer import CuptiTaken, Tracer
from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.rows import INCOMPLETE, PACKERS, Section
from stepstats.trace.model import NO_STEP, UNKNOWN, GpuSource
from stepstats.trace.table import Array, Table

_CLOSE_TIMEOUT_NS = 5_000_000_000
_MAX_HELD_EVENTS = 1 << 20


@dataclass(eq=False, slots=True)
class GpuStep:
    number: int
    start: int
    source: GpuSource = GpuSource.NONE
    end: int = 0
    first: Mark | None = None
    last: Mark | None = None
    gpu_ns: int = UNKNOWN
    dropped: int = 0
    incomplete: bool = False


class GpuMonitor:
    """Not thread-safe: the caller holds `lock`, which we take ourselves when torch.profiler calls in."""

    def __init__(
        self, driver: Driver, journal: Journal, lock: threading.RLock, options: Options, learner: Learner
    ) -> None:
        self._driver, self._journal, self._lock, self.learner = driver, journal, lock, learner
        self._always_trace, self._options = options.always_trace, options
        self._torch_profiler: TorchProfilerWatch | None = None
        self._tracer: Tracer | None = None
        self._cupti_is_unusable = False
        self._timer: EventTimer | None = None
        self._timer_is_unusable = False
        self.source = GpuSource.NONE  # What is timing the nodes now.

        self._open: list[GpuStep] = []  # Only the traced ones.
        self._awaiting_events: deque[GpuStep] = deque()
        self._awaiting_records: deque[GpuStep] = deque()
        self._held: list[Array] = []  # Device events of steps that are still open.
        self._for_learner: list[Array] = []  # Those that have been written, until their steps are settled.
        self._capture: GpuStep | None = None

    def start(self) -> None:
        """At a fixed level, what runs between steps is traced too."""
        if self._always_trace and not self._open:
            with self._lock, self._driver.relaxed_capture:
                self._start_tracing()

    @property
    def launches_seen(self) -> int:
        return self._tracer.launches_seen if self._tracer else 0

    @property
    def is_tracing(self) -> bool:
        return self.source is GpuSource.CUPTI

    def launch_counter(self) -> c_size_t | None:
        return self._tracer.launch_counter if self._tracer else None

    def begin_capture(self) -> bool:
        """Trace until end_capture(), as if for a step. A graph's launches leave no records, but are reported."""
        with self._driver.relaxed_capture:
            self._start_tracing()
        self._capture = GpuStep(NO_STEP, clock.now(), self.source)
        self._open.append(self._capture)
        if self.launch_counter() is None:
            self.end_capture(0)
        return self._capture is not None

    def end_capture(self, since: int) -> Table | None:
        capture, self._capture = self._capture, None
        if capture is None:
            return None
        launches = self._tracer.launches_since(since) if self._tracer and not capture.incomplete else None
        with self._driver.relaxed_capture:
            self._leave(capture)
        return launches

    def begin_step(self, number: int, *, traced: bool) -> GpuStep:
        with self._driver.relaxed_capture:
            if traced:
                self._start_tracing()
            step = GpuStep(number, clock.now(), self.source if traced else GpuSource.NONE, first=self._mark())
        if traced:
            self._open.append(step)
        return step

    def end_step(self, step: GpuStep) -> None:
        with self._driver.relaxed_capture:
            step.last = self._mark() if step.first else None
            step.end = clock.now()
            if step in self._open:
                self._leave(step)
                step.dropped += self._take_dropped_count()
            self._awaiting_events.append(step)
            self._poll()

    def node_boundary(self, at: int, *, in_node_afterwards: bool) -> None:
        if self.source is GpuSource.CUDA_EVENTS:
            with self._driver.relaxed_capture, self._timer_failures():
                if timer := self._usable_timer():
                    timer.node_boundary(at, in_node_afterwards=in_node_afterwards)

    def poll(self) -> None:
        with self._driver.relaxed_capture:
            self._poll()

    def close(self) -> None:
        """Wait for the GPU to finish what was recorded, but not for ever, and give CUPTI up."""
        try:
            with self._driver.relaxed_capture:
                self._drain_tracer()
                deadline = clock.now() + _CLOSE_TIMEOUT_NS
                self._poll()
                while self._timer and (self._awaiting_events or self._timer.has_work) and clock.now() < deadline:
                    time.sleep(0.0005)
                    self._poll()
                for step in (*self._awaiting_records, *self._awaiting_events):
                    step.incomplete |= step.source is GpuSource.CUDA_EVENTS or self._lacks_records(step)
                    self._write(step)
                if dropped := self._take_dropped_count():
                    self._write(GpuStep(NO_STEP, 0, dropped=dropped))
        finally:
            self.release()

    def release(self) -> None:
        """Give up CUPTI and our hooks without waiting for anything."""
        tracer, self._tracer, self.source = self._tracer, None, GpuSource.NONE
        self.unwatch_torch_profiler()
        if tracer:
            tracer.close()

    def unwatch_torch_profiler(self) -> None:
        if self._torch_profiler:
            self._torch_profiler.remove()
            self._torch_profiler = None

    # Choosing the source

    def _start_tracing(self) -> None:
        if self._open and self.source is not GpuSource.NONE:
            return  # Steps that overlap share one source.
        if self._start_cupti():
            if self._timer and self.source is GpuSource.CUDA_EVENTS:
                self._timer.forget_open_intervals()
            self.source = GpuSource.CUPTI
        else:
            self.source = GpuSource.CUDA_EVENTS if self._usable_timer() else GpuSource.NONE

    def _leave(self, step: GpuStep) -> None:
        self._open.remove(step)
        if not self._open and not self._always_trace:
            self._stop_tracing()
        elif self.source is GpuSource.NONE:
            self.start()

    def _stop_tracing(self) -> None:
        self.source = GpuSource.NONE
        if self._tracer:
            self._tracer.stop()
        if self._timer:
            self._timer.forget_open_intervals()

    def _start_cupti(self) -> bool:
        if self._cupti_is_unusable:
            return False
        try:
            self._torch_profiler = watch = self._torch_profiler or TorchProfilerWatch(self._stand_aside, self.start)
            if watch.is_active():
                detaching.rule_out("torch.profiler has used it")
                raise CuptiTaken("torch.profiler has CUPTI")
            if self._tracer is None:
                if (bridge := native.load()) is None:
                    raise cupti.CuptiError("stepstats was installed without a C compiler")
                library = cupti.load(self._driver.major_version())
                self._tracer = Tracer(
                    library, bridge, self._journal, self._options.buffer_bytes, may_detach=self._options.may_detach
                )
            if not self._tracer.is_on:
                self._tracer.start(may_do_without_slot=watch.may_hold_slot_idly())
        except (cupti.CuptiError, AttributeError, OSError) as error:  # AttributeError: a function is missing.
            self._cupti_is_unusable = not isinstance(error, CuptiTaken)
            instead = "CUDA events time the nodes instead"
            if not self._usable_timer():
                instead = "without CuPy for CUDA events, nodes have no GPU times"
            self._journal.report("cupti", f"{error}; {instead}")
            return False
        return True

    def _stand_aside(self) -> None:
        """torch.profiler is about to take CUPTI. Leave it nothing of ours, and touch nothing until it stops."""
        with self._lock, self._driver.relaxed_capture:
            detaching.rule_out("torch.profiler has used it")
            if self.source is GpuSource.CUPTI:
                self.source = GpuSource.NONE
                for step in self._open:
                    step.incomplete = True
            self._drain_tracer()
            self.start()

    # CUDA events

    def _usable_timer(self) -> EventTimer | None:
        if self._timer is None and not self._timer_is_unusable:
            try:
                self._timer = EventTimer(self._driver)
            except Exception:  # A CuPy that does not suit the machine fails to import in other ways too.
                self._timer_is_unusable = True
        return self._timer

    @contextlib.contextmanager
    def _timer_failures(self) -> Iterator[None]:
        """An error from CUDA ends the use of events, but CUPTI goes on."""
        try:
            yield
        except RuntimeError as error:  # The base of CuPy's errors.
            self._timer, self._timer_is_unusable = None, True
            for step in (*self._open, *self._awaiting_events, *self._awaiting_records):
                step.incomplete |= step.source is GpuSource.CUDA_EVENTS
            self._journal.report("events", f"CUDA events failed, and are off from here on: {error}")

    def _mark(self) -> Mark | None:
        with self._timer_failures():
            return timer.mark() if (timer := self._usable_timer()) else None
        return None

    def _collect_events(self) -> None:
        with self._timer_failures():
            timer, waiting = self._timer, self._awaiting_events
            if timer and timer.has_work:
                self._held.append(np.frombuffer(timer.collect(), native.DEVICE_EVENT))
            while waiting:
                first, last = waiting[0].first, waiting[0].last
                if timer and first and last and (first.device, first.stream) == (last.device, last.stream):
                    if not last.event.done:
                        break
                    waiting[0].gpu_ns = timer.elapsed_ns(first, last)
                step = waiting.popleft()
                step.first = step.last = None
                if step.source is GpuSource.NONE:
                    self._write(step)
                else:
                    self._awaiting_records.append(step)

    # Results

    def _poll(self) -> None:
        tracer = self._tracer
        is_tracing = tracer is not None and tracer.has_work
        if tracer and is_tracing:
            self._held += tracer.collect()
        self._collect_events()
        if self._held:
            self._write_device_events()

        waiting = self._awaiting_records
        while waiting and self._has_all_records(waiting[0]):
            step = waiting.popleft()
            step.incomplete |= self._lacks_records(step)
            self._write(step)
        if tracer and is_tracing:
            unsettled = (steps[0].start for steps in (self._open, self._awaiting_events, waiting) if steps)
            tracer.forget_launches(min(tracer.delivered_until, *unsettled, clock.now()))
        if tracer and tracer.may_detach and not tracer.has_work:
            tracer.detach(self._driver)

    def _drain_tracer(self) -> None:
        if self._tracer:
            self._held += self._tracer.drain()

    def _has_all_records(self, step: GpuStep) -> bool:
        # Some of an overlapping step's events may be its own, and are held back with them.
        if self._held and self._open and self._open[0].start <= step.end:
            return False
        source = self._tracer if step.source is GpuSource.CUPTI else self._timer
        return source is None or not source.has_work or source.delivered_until > step.end

    def _lacks_records(self, step: GpuStep) -> bool:
        tracer = self._tracer
        return step.source is GpuSource.CUPTI and (tracer is None or tracer.lacks_records(step.start, step.end))

    def _take_dropped_count(self) -> int:
        dropped = 0
        if self._timer:
            dropped, self._timer.dropped = self._timer.dropped, 0
        if self._tracer:
            dropped += self._tracer.take_dropped_count()
        return dropped

    def _write_device_events(self) -> None:
        """Readers rely on a step's row coming no later than its device events."""
        batches, self._held = self._held, []
        can_hold = self._open and sum(map(len, batches)) <= _MAX_HELD_EVENTS
        for events in batches:
            if can_hold and (is_in_open_step := events["launch"] >= self._open[0].start).any():
                self._held.append(events[is_in_open_step])
                events = events[~is_in_open_step]
            self._journal.add(Section.DEVICE_EVENTS, events.view(np.uint8).data)
            if self.learner.is_interested and sum(map(len, self._for_learner)) < _MAX_HELD_EVENTS:
                self._for_learner.append(events)

    def _write(self, step: GpuStep) -> None:
        flags = INCOMPLETE if step.incomplete or step.dropped else 0
        row = step.gpu_ns, step.number, min(step.dropped, 0xFFFFFFFF), step.source, flags
        self._journal.add(Section.GPU_STEPS, PACKERS[Section.GPU_STEPS](*row))
        if step.source is not GpuSource.NONE and self.learner.is_interested:
            events = joined(self._for_learner or [np.empty(0, native.DEVICE_EVENT)])
            times = events["launch"].copy()
            is_later = times > step.end
            self._for_learner = [events.compress(is_later)] if is_later.any() else []
            is_own = ~is_later & (times >= step.start)
            is_whole = step.source is GpuSource.CUPTI and not flags
            self.learner.step_settled(
                step.number, (events if is_own.all() else events.compress(is_own)) if is_whole else None
            )
