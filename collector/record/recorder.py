"""Everything that happens at the boundaries of steps, and now and then at those of nodes."""

import contextvars
import os
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from collector import clock
from collector.cuda.driver import initialized_driver
from collector.cuda.tasks import current_task
from collector.formats.runlog.frames import encode_payload
from collector.formats.runlog.records import encode_line
from collector.formats.runlog.rows import AWAITS_GPU, DTYPES, INCOMPLETE, PACKERS, SAVED_HEADER, Section
from collector.record.frames import OUTSIDE_STEPS, Frame, StepState, open_frame, root_frame
from collector.record.journal import Journal, logger
from collector.record.memory.monitor import MemoryMonitor, is_out_of_memory
from collector.record.schedule import Schedule
from collector.record.store import Store
from collector.trace.model import UNKNOWN, GpuSource, Level, Process

if TYPE_CHECKING:
    from collector.cuda.monitor import GpuMonitor

# Node boundaries may sample memory this often on average, which costs about 0.2% of the time...
_ATTENTION_PERIOD_NS = 2_000_000
# ...and this many in a row, so that a step of a few dozen nodes has every boundary sampled.
_ATTENTION_BURST = 128

_SPILL_ROWS = 4096
_STEPLESS_COMMIT_NS = 500_000_000
_EAGER_DRIVER_PROBES = 16
_DRIVER_PROBE_PERIOD_NS = 1_000_000_000  # A failed probe searches the library path.
_MAX_STEPS = (1 << 31) - 1
_SPAN_BYTES = DTYPES[Section.SPANS].itemsize
_RAISED_SECTIONS = (Section.DEVICE_EVENTS, Section.ALLOCATIONS)

_pack_step = PACKERS[Section.STEPS]
_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


class _ThreadState(threading.local):
    def __init__(self, journal: Journal) -> None:
        self.thread = journal.thread_id(threading.current_thread())
        self.input_wait_ns = UNKNOWN  # For this thread's next step.


class Recorder:
    """The methods that run during training catch every exception of their own."""

    def __init__(
        self, folder: Path | None, *, level: Level | None, budget: float, rank: int, window: int, gpu_buffer_bytes: int
    ) -> None:
        self.lock = threading.RLock()  # Reentrant, since a signal handler or a __del__ can call in.
        self.journal = Journal()
        self.local = _ThreadState(self.journal)
        self.current = contextvars.ContextVar("stepstats", default=root_frame(self.journal.root))  # noqa: B039
        self.add_span = self.journal.pending[Section.SPANS].append
        self.latest_step = OUTSIDE_STEPS  # For nodes in threads that opened no step themselves.
        self.attention_at = 0  # A node boundary after this time calls attend(). It is the hot path's one check.
        self.step_count = 0
        self.late_records = 0
        self.is_closed = False
        self._is_silent = False

        self._level, self._gpu_buffer_bytes = level, gpu_buffer_bytes
        self._open_steps: list[StepState] = []
        self._committed_at, self._sample_at = clock.now(), 0
        self._schedule = Schedule(budget, self._committed_at) if level is None else None
        self._nodes_since_step = self._launches_at_step = self._commit_ns = 0
        self._gpu: GpuMonitor | None = None
        self._driver_probes = self._probe_driver_at = 0
        self._gpu_has_failed = False

        process = Process(rank, os.getpid(), "auto" if level is None else level.name.lower())
        self.journal.add(Section.NAMES, encode_line(**process._asdict()))
        self.store = Store(folder, process, self.journal, self.lock, window)
        self.memory = MemoryMonitor(self.journal, self.current, always_track=level is Level.OPS)
        _recorders.add(self)
        with self.lock:
            self._find_gpu(self._committed_at)
            try:
                self.memory.start()
            except Exception as error:
                self._report_failure(error)
            self._commit(self._committed_at)

    # Steps

    def begin_step(self, parent: Frame, level: Level | None) -> StepState:
        called_at = clock.now()
        with self.lock:
            if self.step_count == _MAX_STEPS:
                self.close()
            if self.is_closed:
                self._count_late(1)
                return OUTSIDE_STEPS
            step = StepState(self.step_count, is_open=True, start=called_at, thread=self.local.thread)
            self.step_count += 1
            self._open_steps.append(step)
            self.latest_step = step
            step.input_wait_ns, self.local.input_wait_ns = self.local.input_wait_ns, UNKNOWN
            try:
                self._begin_measuring(step, parent, level, called_at)
            except Exception as error:
                self._report_failure(error)
            step.start = clock.now()
            step.overhead_ns = step.start - called_at
        return step

    def _begin_measuring(self, step: StepState, parent: Frame, level: Level | None, now: int) -> None:
        self._find_gpu(now)
        if level is None and self._schedule:
            level = self._schedule.level_of(step.number, has_gpu=self._gpu is not None)
        step.level = max(level or Level.STEPS, self._level or Level.STEPS)
        self.memory.begin_step(step, parent, now)
        if self._gpu:
            try:
                step.gpu = self._gpu.begin_step(step.number, traced=step.level >= Level.KERNELS)
            except Exception as error:
                self._give_up_gpu(error)
            if step.level >= Level.KERNELS:
                step.task = current_task()
                # Attribution tells Python's threads, which work for themselves, from a framework's helpers.
                for thread in threading.enumerate():
                    if type(thread).__name__ != "_DummyThread":
                        self.journal.thread_id(thread)
        self._update_attention()

    def end_step(self, frame: Frame, end: int, error: BaseException | None) -> None:
        with self.lock:
            if frame._step.is_open:
                try:
                    self._end_step(frame._step, frame, end, error)
                except Exception as failure:
                    self._report_failure(failure)

    def _end_step(self, step: StepState, frame: Frame, end: int, error: BaseException | None, flags: int = 0) -> None:
        self._open_steps.remove(step)
        self.latest_step = self._open_steps[-1] if self._open_steps else OUTSIDE_STEPS
        if step.gpu:
            flags |= AWAITS_GPU
            try:
                if self._gpu:
                    self._gpu.end_step(step.gpu)
            except Exception as failure:
                self._give_up_gpu(failure)
        try:
            self.memory.end_step(step, frame, end, is_out_of_memory=error is not None and is_out_of_memory(error))
        except Exception as failure:
            self._report_failure(failure)
        step.is_open = False
        self._update_attention()

        # The cost of a commit is known only after it, so it counts towards the next step.
        committing_at = clock.now()
        overhead = step.overhead_ns + committing_at - end + self._commit_ns
        failed = error is not None and not isinstance(error, GeneratorExit)
        row = _pack_step(
            *(step.start, end, step.input_wait_ns, step.host_peak_bytes, step.device_peak_bytes, step.number),
            *(min(overhead, 0xFFFFFFFF), step.thread, step.task),
            # The type alone: a message can hold anything, a token included.
            *(self.journal.string_id(type(error).__name__) if failed else 0, step.level, flags),
        )
        self.journal.add(Section.STEPS, row)
        self._commit(end, ends_step=True)
        if self._schedule:
            launches = self._gpu.launches_seen if self._gpu else 0
            self._schedule.step_ended(
                step.level,
                duration=end - step.start,
                overhead=overhead,
                nodes=self._nodes_since_step,
                launches=launches - self._launches_at_step,
                now=end,
            )
            self._nodes_since_step, self._launches_at_step = 0, launches
        self._commit_ns = clock.now() - committing_at

    def waited_for_input(self, nanoseconds: int) -> None:
        step = open_frame(self.current)._step
        holder = step if step.is_open else self.local
        holder.input_wait_ns = max(holder.input_wait_ns, 0) + nanoseconds

    # Nodes

    def attend(self, left: Frame, entered: Frame, now: int) -> int:
        """The slow path of a node boundary, at which `entered` replaces `left`. Returns the time after it."""
        with self.lock:
            try:
                if self.is_closed:
                    self.memory.unhook_this_thread()
                    self._discard_late_rows()
                else:
                    self._attend(left, entered, now)
            except Exception as error:
                self._report_failure(error)
        return clock.now()

    def _attend(self, left: Frame, entered: Frame, now: int) -> None:
        self.memory.boundary(left, entered, now)
        if self._gpu and self._gpu.source is not GpuSource.NONE:
            if left._is_open:
                entered._task = current_task()
            try:
                self._gpu.node_boundary(now, in_node_afterwards=entered.is_node)
            except Exception as error:
                self._give_up_gpu(error)
        if now <= self._sample_at:
            return

        self._sample_at = max(self._sample_at, now - _ATTENTION_BURST * _ATTENTION_PERIOD_NS) + _ATTENTION_PERIOD_NS
        self.memory.sample(left, self._open_steps)
        if not self._open_steps and now - self._committed_at > _STEPLESS_COMMIT_NS:
            self._poll_gpu(now)
            self._commit(now)
        elif len(self.journal.pending[Section.SPANS]) > _SPILL_ROWS:
            self._commit(now)
        self._update_attention()

    def save(self, step_stats: bytes) -> None:
        with self.lock:
            if self.is_closed:
                self._count_late(1)
                return
            step = open_frame(self.current)._step
            number = step.number if step.is_open else self.latest_step.number
            self.journal.add(Section.SAVED, SAVED_HEADER.pack(number, len(step_stats)) + step_stats)
            now = clock.now()
            is_due = not self._open_steps and now - self._committed_at > _STEPLESS_COMMIT_NS
            if is_due or len(self.journal.pending[Section.SAVED]) > _SPILL_ROWS:
                self._commit(now)

    def _update_attention(self) -> None:
        is_watching = self.memory.is_tracking or (self._gpu and self._gpu.source is not GpuSource.NONE)
        self.attention_at = 0 if is_watching or self.is_closed else self._sample_at

    # The GPU

    def _find_gpu(self, now: int) -> None:
        if (
            self._gpu
            or self._gpu_has_failed
            or (self._driver_probes > _EAGER_DRIVER_PROBES and now < self._probe_driver_at)
        ):
            return
        self._driver_probes += 1
        self._probe_driver_at = now + _DRIVER_PROBE_PERIOD_NS
        try:
            if driver := initialized_driver():
                from collector.cuda.monitor import GpuMonitor

                self.memory.driver = driver
                always_trace = self._level is not None and self._level >= Level.KERNELS
                self._gpu = GpuMonitor(
                    driver, self.journal, self.lock, always_trace=always_trace, buffer_bytes=self._gpu_buffer_bytes
                )
                self._gpu.start()
        except Exception as error:
            self._give_up_gpu(error)

    def _poll_gpu(self, now: int) -> None:
        self._find_gpu(now)
        try:
            if self._gpu:
                self._gpu.poll()
        except Exception as error:
            self._give_up_gpu(error)

    def _give_up_gpu(self, error: Exception) -> None:
        gpu, self._gpu, self._gpu_has_failed = self._gpu, None, True
        self.journal.report("gpu", f"GPU timing failed, and is off from here on: {type(error).__name__}: {error}")
        try:
            if gpu:
                gpu.release()
        except Exception:
            logger.debug("could not release the GPU", exc_info=True)

    # Frames

    def flush(self) -> None:
        """Put all that has been recorded, and whatever the GPU has finished, in the store."""
        with self.lock:
            if not self.is_closed:
                self._poll_gpu(clock.now())
                self._commit(clock.now())

    def _commit(self, now: int, *, ends_step: bool = False) -> None:
        if not (sections := self.journal.take()):
            return
        payload = encode_payload(sections)
        try:
            self.store.append(payload, ends_step=ends_step, time=clock.now())
        except Exception as error:
            self._report_failure(error)
        if self._schedule:
            raised_bytes = 0
            for section, contents in sections:
                if section == Section.SPANS:
                    self._nodes_since_step += len(contents) // _SPAN_BYTES
                elif section in _RAISED_SECTIONS:
                    raised_bytes += len(contents)
            elapsed = max(now - self._committed_at, 0)
            self._schedule.logged(elapsed=elapsed, plain_bytes=len(payload) - raised_bytes, raised_bytes=raised_bytes)
        self._committed_at = now

    # The end

    def close(self) -> None:
        with self.lock:
            if self.is_closed:
                return
            self.is_closed, self.attention_at = True, 0
            try:
                while self._open_steps:
                    self._end_step(self._open_steps[-1], open_frame(self.current), clock.now(), None, INCOMPLETE)
                self.memory.close(open_frame(self.current))
            except Exception as error:
                self._report_failure(error)
            try:
                if self._gpu:
                    self._gpu.close()
            except Exception as error:
                self._give_up_gpu(error)
            finally:  # Also if the user interrupts the wait for the GPU.
                self._gpu = None
                self._commit(clock.now())
                self.store.close()

    def silence(self) -> None:
        """For a copy in another process, which must record nothing and leave the parent's files and GPU alone."""
        self.is_closed = self._is_silent = True
        self.attention_at, self.latest_step = 0, OUTSIDE_STEPS
        for step in self._open_steps:
            step.is_open = False
        if self._gpu:
            self._gpu.unwatch_torch_profiler()
        self.memory.release()
        self.store.close()

    def _discard_late_rows(self) -> None:
        self._count_late(
            sum(len(rows) // _SPAN_BYTES for section, rows in self.journal.take() if section == Section.SPANS)
        )

    def _count_late(self, count: int) -> None:
        if count and not self._is_silent:
            self.late_records += count
            self.journal.report("late", "something was recorded after finalize(), and is only counted in late_records")

    def _report_failure(self, error: Exception) -> None:
        logger.debug("internal error", exc_info=error)
        self.journal.report("internal", f"internal error, so some records are missing: {type(error).__name__}: {error}")


def _silence_all() -> None:
    for recorder in list(_recorders):
        for lock in (recorder.lock, recorder.journal.lock):  # A thread that held one does not exist here.
            lock._at_fork_reinit()  # type: ignore[attr-defined]
        recorder.silence()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_silence_all)
