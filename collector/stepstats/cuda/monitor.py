"""Times steps on the GPU with the best means at hand, and writes each one's results once they are all in."""

import contextlib
import threading
import time
from collections import deque
from ctypes import c_size_t

import numpy as np

from stepstats import clock
from stepstats.cuda import checks, cupti, detaching, native
from stepstats.cuda.checks import Fault
from stepstats.cuda.driver import Driver
from stepstats.cuda.events import NodeTimer
from stepstats.cuda.learning import Learner
from stepstats.cuda.options import Options
from stepstats.cuda.other_profilers import TorchProfilerWatch
from stepstats.cuda.results import GpuStep, Results
from stepstats.cuda.step_times import StepTimes
from stepstats.cuda.tracer import CuptiTaken, Tracer
from stepstats.formats.runlog.journal import Journal
from stepstats.trace.kernel_maps import ObservedOps
from stepstats.trace.model import NO_STEP, GpuSource
from stepstats.trace.table import Table

_CLOSE_TIMEOUT_NS = 5_000_000_000
# The events of plain steps are read back this many at a time, or after this long.
_BATCH_STEPS, _BATCH_NS = 8, 100_000_000
_NONE = GpuSource.NONE


class GpuMonitor:
    """The recorder's DeviceMonitor for GPUs. It traces kernels with CUPTI, or else times nodes with CUDA events.

    It is not thread-safe: the caller holds `lock`, which we take ourselves when torch.profiler calls in.

    `driver` is None on a GPU that is not NVIDIA's, where there are only PyTorch's events.
    """

    def __init__(
        self, driver: Driver | None, journal: Journal, lock: threading.RLock, options: Options, learner: Learner
    ) -> None:
        self._driver, self._journal, self._lock, self._learner = driver, journal, lock, learner
        self._relaxed_capture = driver.relaxed_capture if driver else contextlib.nullcontext()
        self._always_trace, self._options = options.always_trace, options
        self._torch_profiler: TorchProfilerWatch | None = None
        self._tracer: Tracer | None = None
        self._cupti_is_unusable = False
        self._step_times = StepTimes(driver)
        self._node_timer: NodeTimer | None = None
        self._events_have_failed = False
        self.source = _NONE  # What is timing the nodes now.

        self._results = Results(journal, learner, expects_tracing=options.will_trace)
        self._outcomes = checks.Outcomes(journal)
        self.has_given_up = False  # We give up tracing when steps keep failing their checks.
        self._must_restart = False  # A restart takes CUPTI's buffers and clock back from another client.

        self._open: list[GpuStep] = []  # Only traced steps are listed here.
        self._awaiting_events: deque[GpuStep] = deque()
        self._awaiting_records: deque[GpuStep] = deque()
        self._capture: GpuStep | None = None
        self._poll_at = 0

    def start(self) -> None:
        """At a fixed level, what runs between steps is traced too."""
        if self._always_trace and not self._open:
            with self._lock, self._relaxed_capture:
                self._start_tracing()

    @property
    def launches_seen(self) -> int:
        return self._tracer.launches_seen if self._tracer else 0

    @property
    def is_tracing(self) -> bool:
        return self.source is GpuSource.CUPTI

    def launch_counter(self) -> c_size_t | None:
        return self._tracer.launch_counter if self._tracer else None

    def learn_names(self, step: int, observed_ops: ObservedOps) -> None:
        self._learner.expect(step, observed_ops)

    def begin_capture(self) -> bool:
        """Trace until end_capture(), as if for a step. A graph's launches leave no records, but are reported."""
        for step in self._open:
            step.captures = True
        if self.has_given_up:
            return False
        with self._relaxed_capture:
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
        with self._relaxed_capture:
            self._leave(capture)
        return launches

    def begin_step(self, number: int, *, traced: bool) -> GpuStep:
        if traced := traced and not self.has_given_up:
            with self._relaxed_capture:
                self._start_tracing()
        step = GpuStep(number, clock.now())
        if not self._events_have_failed:
            try:
                step.stopwatch = self._step_times.start(step.start)
            except RuntimeError as error:
                self._give_up_events(error)
        if traced:
            step.source, step.thread = self.source, threading.get_ident() & 0xFFFFFFFF
            timer, stopwatch = self._step_times.timer, step.stopwatch
            step.captures = bool(self._capture or (timer and not stopwatch and timer.is_capturing()))
            if stopwatch and self._tracer and self._driver and self.is_tracing:
                step.stream = self._tracer.stream_id(self._driver, stopwatch.device, stopwatch.handle)
            step.start = clock.now()  # This follows the first event, so that all launches lie between the two events.
            self._open.append(step)
        return step

    def end_step(self, step: GpuStep) -> None:
        step.end = now = clock.now()
        if step.stopwatch and not self._events_have_failed:
            try:
                step.stopwatch.stop()
            except RuntimeError as error:
                self._give_up_events(error)
        self._awaiting_events.append(step)
        if step in self._open:
            with self._relaxed_capture:
                self._leave(step)
                self._collect()
                step.dropped += self._take_dropped_count()
                self._settle()
        elif now >= self._poll_at or len(self._awaiting_events) % _BATCH_STEPS == 0 or self._awaiting_records:
            self._poll()

    def node_boundary(self, at: int, *, in_node_afterwards: bool) -> None:
        if self.source is GpuSource.CUDA_EVENTS and self._node_timer:
            try:
                with self._relaxed_capture:
                    self._node_timer.node_boundary(at, in_node_afterwards=in_node_afterwards)
            except RuntimeError as error:
                self._give_up_events(error)

    def poll(self) -> None:
        """Write all that the GPU has finished."""
        self._poll()
        self._results.write_held_steps()

    def close(self) -> None:
        """Wait for the GPU to finish what was recorded, but not for ever, and give CUPTI up."""
        try:
            self._always_trace = False
            with self._relaxed_capture:
                self._drain_tracer()
            deadline = clock.now() + _CLOSE_TIMEOUT_NS
            self._poll()
            while (self._awaiting_events or self._has_open_intervals) and clock.now() < deadline:
                time.sleep(0.0005)
                self._poll()
            for step in (*self._awaiting_records, *self._awaiting_events):
                step.incomplete |= step.source is GpuSource.CUDA_EVENTS
                self._finish(step)
            if dropped := self._take_dropped_count():
                self._results.write_step(GpuStep(NO_STEP, 0, dropped=dropped))
        finally:
            self.release()

    def release(self) -> None:
        """Give up CUPTI and our hooks without waiting for anything."""
        tracer, self._tracer, self.source = self._tracer, None, _NONE
        self._results.write_held_steps()
        self.unhook()
        if tracer:
            tracer.close()

    def unhook(self) -> None:
        """Stop watching PyTorch's calls. This alone is safe in a forked child."""
        self._step_times.close()
        if self._torch_profiler:
            self._torch_profiler.remove()
            self._torch_profiler = None

    # Choosing the source

    def _start_tracing(self) -> None:
        if self._open and self.source is not _NONE:
            return  # Steps that overlap share one source.
        if self._must_restart:
            self._must_restart = False
            self._stop_tracing()
        if self._start_cupti():
            if self._node_timer and self.source is GpuSource.CUDA_EVENTS:
                self._node_timer.forget_open_intervals()
            self.source = GpuSource.CUPTI
        else:
            self.source = GpuSource.CUDA_EVENTS if self._can_time_nodes() else _NONE

    def _leave(self, step: GpuStep) -> None:
        self._open.remove(step)
        if not self._open and not self._always_trace:
            self._stop_tracing()
        elif self.source is _NONE:
            self.start()

    def _stop_tracing(self) -> None:
        self.source = _NONE
        if self._tracer:
            self._tracer.stop()
        if self._node_timer:
            self._node_timer.forget_open_intervals()

    def _start_cupti(self) -> bool:
        if self._cupti_is_unusable or self._driver is None:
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
            if not self._can_time_nodes():
                instead = "without PyTorch's or CuPy's events, nodes have no GPU times"
            self._journal.report("cupti", f"{error}; {instead}")
            return False
        return True

    def _stand_aside(self) -> None:
        """torch.profiler is about to take CUPTI. Leave it nothing of ours, and touch nothing until it stops."""
        with self._lock, self._relaxed_capture:
            detaching.rule_out("torch.profiler has used it")
            if self.source is GpuSource.CUPTI:
                self.source = _NONE
                for step in self._open:
                    step.incomplete = True
            self._drain_tracer()
            if self._tracer:
                self._tracer.doubt_clock()
            self.start()

    # CUDA events

    def _can_time_nodes(self) -> bool:
        if self._events_have_failed:
            return False
        if not self._has_open_intervals:
            timer = self._step_times.timer_for_nodes()
            if self._node_timer is None or self._node_timer.timer is not timer:
                self._node_timer = NodeTimer(timer) if timer else None
        return self._node_timer is not None

    @property
    def _has_open_intervals(self) -> bool:
        return self._node_timer is not None and self._node_timer.has_work

    def _give_up_events(self, error: RuntimeError) -> None:
        """An error from CUDA ends the use of events, but CUPTI goes on."""
        self._node_timer, self._events_have_failed = None, True
        for step in (*self._open, *self._awaiting_events, *self._awaiting_records):
            step.incomplete |= step.source is GpuSource.CUDA_EVENTS
        self._journal.report("events", f"CUDA events failed, and are off from here on: {error}")

    def _read_events(self) -> None:
        waiting = self._awaiting_events
        while waiting:
            if (stopwatch := waiting[0].stopwatch) and not self._events_have_failed:
                if (gpu_ns := stopwatch.read()) is None:
                    break
                waiting[0].gpu_ns = gpu_ns
                self._step_times.give_back(stopwatch)
            step = waiting.popleft()
            step.stopwatch = None
            if step.source is _NONE:
                self._results.write_plain_step(step)
            else:
                self._awaiting_records.append(step)
        if self._node_timer and self._node_timer.has_work:
            self._results.add_events([np.frombuffer(self._node_timer.collect(), native.DEVICE_EVENT)])

    # Results

    def _poll(self) -> None:
        with self._relaxed_capture:
            self._collect()
            self._settle()

    def _collect(self) -> None:
        self._poll_at = clock.now() + _BATCH_NS
        # The events come first: once a step's last one is done, a flush brings all its records.
        try:
            self._read_events()
        except RuntimeError as error:
            self._give_up_events(error)
            self._read_events()
        if self._tracer and self._tracer.has_work:
            self._results.add_events(self._tracer.collect())

    def _settle(self) -> None:
        waiting, tracer = self._awaiting_records, self._tracer
        if self._results.has_unwritten_events:
            open_since = self._open[0].start if self._open else None
            self._results.write_events(open_since, are_awaited=bool(waiting or self._awaiting_events))
        while waiting and self._has_all_records(waiting[0]):
            self._finish(waiting.popleft())
        if tracer:
            unsettled = (steps[0].start for steps in (self._open, self._awaiting_events, waiting) if steps)
            tracer.forget_launches(min(tracer.delivered_until, *unsettled, clock.now()))
            if tracer.may_detach and not tracer.has_work and self._driver:
                tracer.detach(self._driver)

    def _drain_tracer(self) -> None:
        if self._tracer:
            self._results.add_events(self._tracer.drain())

    def _has_all_records(self, step: GpuStep) -> bool:
        # Some of an overlapping step's events may be its own, and are held back with them.
        if self._results.has_unwritten_events and self._open and self._open[0].start <= step.end:
            return False
        source = self._tracer if step.source is GpuSource.CUPTI else self._node_timer
        return source is None or not source.has_work or source.delivered_until > step.end

    def _take_dropped_count(self) -> int:
        dropped = 0
        if self._node_timer:
            dropped, self._node_timer.dropped = self._node_timer.dropped, 0
        if self._tracer:
            dropped += self._tracer.take_dropped_count()
        return dropped

    def _finish(self, step: GpuStep) -> None:
        if step.source is _NONE:
            return self._results.write_plain_step(step)
        events = self._results.take_events(step)
        if step.source is GpuSource.CUPTI and self._tracer:
            if fault := self._results.check(step, events, self._tracer):
                self._on_failed_step(step, fault, self._tracer)
            elif len(events) and not step.incomplete:
                self._outcomes.passed()
        self._results.write_traced_step(step, events)

    def _on_failed_step(self, step: GpuStep, fault: Fault, tracer: Tracer) -> None:
        self._outcomes.failed(step.number, fault)
        if self._outcomes.has_given_up:
            self.has_given_up, self._always_trace = True, False
            if not self._open:
                self._stop_tracing()
        elif self._outcomes.suspect_clock(fault, tracer.clock_registered_at):
            self._must_restart = True
            tracer.doubt_clock()
