"""Everything that happens at the boundaries of steps, and now and then at those of nodes."""

import contextvars
import functools
import os
import threading
import weakref
from collections import deque
from pathlib import Path
from time import thread_time_ns

from stepstats import clock
from stepstats.cuda.options import Options
from stepstats.cuda.tasks import current_task
from stepstats.formats.runlog import board
from stepstats.formats.runlog.journal import Journal, logger
from stepstats.formats.runlog.records import encode_line, encode_saved
from stepstats.formats.runlog.rows import (
    AWAITS_GPU,
    CAPTURED_GRAPH,
    DTYPES,
    INCOMPLETE,
    PACKERS,
    PREPARING,
    TRACING_AFTER_STEP,
    WITHDRAWN,
    Section,
)
from stepstats.frameworks.watchers import Watchers
from stepstats.record.frames import OUTSIDE_STEPS, Frame, StepState, open_frame, root_frame
from stepstats.record.framework_host import FrameworkHost
from stepstats.record.gc_pauses import GcPauses
from stepstats.record.gpu import GpuConnection
from stepstats.record.memory.monitor import MemoryMonitor
from stepstats.record.schedule import Schedule
from stepstats.record.settings import Settings, current_rank
from stepstats.record.store import Store
from stepstats.record.watched import Watched
from stepstats.trace.model import UNKNOWN, GpuSource, Level, Phase, Process, Saved

_HOUSEKEEPING_PERIOD_NS = 20_000_000
_GUARDS_PER_PERIOD = 32  # So every node that is long enough to be interrupted gets one.
_SPILL_ROWS = 4096
_STEPLESS_COMMIT_NS = 500_000_000
_LONG_PREPARATION_NS = 500_000  # A longer one is logged, so that it does not count towards the turn before it.
_LONGEST_TRACED_GAP_NS = 1_000_000_000  # A longer time between steps is an evaluation, which we must not slow down.
_CHECK_PERIOD_NS = 500_000_000
_MAX_STEPS = (1 << 31) - 1
_SPAN_BYTES = DTYPES[Section.SPANS].itemsize

_pack_step, _pack_phase = PACKERS[Section.STEPS], PACKERS[Section.PHASES]
_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


class _ThreadState(threading.local):
    def __init__(self, journal: Journal) -> None:
        self.thread = journal.thread_id(threading.current_thread())
        self.input_wait_ns = UNKNOWN  # For this thread's next step.
        self.is_in_iterate = False  # That times the whole wait, so a DataLoader inside it must not.


class Recorder:
    """The methods that run during training catch every exception of their own."""

    def __init__(self, folder: Path | None, settings: Settings, model: object = None) -> None:
        self.lock = threading.RLock()  # Reentrant, since a signal handler or a __del__ can call in.
        self.journal = Journal()
        self.local = _ThreadState(self.journal)
        self.root = root_frame(self.journal.root)
        self.current = contextvars.ContextVar("stepstats", default=self.root)
        self.spans = self.journal.spans
        self.latest_step = OUTSIDE_STEPS  # For nodes in threads that opened no step themselves.
        self.attention_at = 0  # A node boundary after this time calls attend(). It is the hot path's one check.
        self.guards = _GUARDS_PER_PERIOD  # How many more nodes may be GuardedNodes.
        self.step_count = 0
        self.raised_steps: deque[tuple[int, int]] = deque(maxlen=4)  # The numbers and starts of the latest.
        self.late_records = 0
        self.follows_turns = False  # The caller will say, with end_turn(), when the loop goes on to the next step.
        self.has_captured_graph = False  # Since the last step ended.
        self._unfinished_turn: tuple[StepState, int] | None = None  # A step, and its end.
        self.is_closed = False
        self._is_silent = False

        level = settings.level
        self._least_level = level or Level.STEPS
        self.may_trace = level is not Level.STEPS
        self._open_steps: list[StepState] = []
        self._committed_at, self._housekeeping_at, self._commit_ns = clock.now(), 0, 0
        self._needs_no_lock = self._needs_tasks = False
        is_scheduled = level is None or (level is Level.KERNELS and settings.frameworks)
        self._schedule = Schedule(settings.budget, self._committed_at, self._least_level) if is_scheduled else None
        always_trace = self._least_level >= Level.KERNELS
        options = Options(always_trace, settings.gpu_buffer_bytes, settings.detach and not always_trace, level is None)
        self.gpu = GpuConnection(self.journal, self.lock, options, self._schedule.relearn if self._schedule else int)

        self._is_rank_given = settings.rank is not None
        rank = current_rank() if settings.rank is None else settings.rank
        process = Process(
            rank,
            os.getpid(),
            "auto" if level is None else level.name.lower(),
            board.machine_id(),
            clock.EPOCH_OFFSET_NS,
        )
        self.journal.add(Section.NAMES, encode_line(**process._asdict()))
        self.store = Store(folder, process, self.journal, self.lock, settings.window)
        self.memory = MemoryMonitor(self.journal, self.current, self.gpu, always_track=level is Level.OPS)
        self.pauses = GcPauses()
        self.watched = Watched(self.store.log, self.journal)
        self._check_at = 0
        self._watchers = Watchers(FrameworkHost(self), model, is_on=settings.frameworks)
        _recorders.add(self)
        with self.lock:
            self.gpu.find(self._committed_at)
            self._watchers.find()
            try:
                self.memory.start()
            except Exception as error:
                self.report_failure(error)
            if settings.daemon:
                self.watched.start_daemon()
            self._commit(self._committed_at)

    def set_rank(self, rank: int) -> None:
        if not self._is_rank_given and rank != self.store.process.rank:
            self.store.set_process(process := self.store.process._replace(rank=rank))
            self.journal.add(Section.NAMES, encode_line(**process._asdict()))

    def leave_context(self, token: contextvars.Token[Frame]) -> None:
        try:  # noqa: SIM105 - suppress() costs as much as half a node.
            self.current.reset(token)
        except ValueError:  # A generator that is closed from another context.
            pass

    def take_guard(self) -> bool:
        if self.guards <= 0:
            return False
        self.guards -= 1
        return True

    # Steps

    def begin_step(self, frame: Frame, level: Level | None) -> None:
        called_at, cpu_at = clock.now(), thread_time_ns()
        with self.lock:
            if self.step_count == _MAX_STEPS:
                self.close()
            if self.is_closed:
                self._count_late(1)
                return
            frame._step = step = StepState(self.step_count, self._least_level, True, called_at, self.local.thread)
            self.step_count += 1
            self._open_steps.append(step)
            self.latest_step, self.guards = step, 0
            step.input_wait_ns, self.local.input_wait_ns = self.local.input_wait_ns, UNKNOWN
            try:
                self.end_turn()
                self._begin_measuring(step, frame._parent, level, called_at)
            except Exception as error:
                self.report_failure(error)
            step.start = clock.now()
            # Time in which the system ran another process is the job's own loss, and no cost of ours.
            step.overhead_ns = min(step.start - called_at, thread_time_ns() - cpu_at)
            if step.start - called_at > _LONG_PREPARATION_NS:
                row = _pack_phase(called_at, step.start, step.start - called_at, step.number, PREPARING)
                self.journal.add(Section.PHASES, row)

    def _begin_measuring(self, step: StepState, parent: Frame, level: Level | None, now: int) -> None:
        gpu = self.gpu
        if now >= gpu.probe_at:
            gpu.find(now)
        self._watchers.find()
        watched = self.watched
        watched.check()
        if now >= self._check_at:
            self._check_at = now + _CHECK_PERIOD_NS
            self.store.check_log()
            gpu.note_device()
        if watched.requested and level is None:
            level = watched.requested.pop() or (Level.KERNELS if gpu.monitor else Level.OPS)
        if watched.board:
            watched.board[board.STEP] = step.number
        if has_given_up := gpu.monitor and gpu.monitor.has_given_up:
            self._schedule = None
        if level is None and self._schedule:
            level = self._schedule.level_of(step.number, gpu.monitor is not None, self._watchers.can_name_ops)
        if level and level > step.level:
            step.level = level
        if step.level is Level.KERNELS and has_given_up:
            step.level = Level.STEPS
        if step.level:
            self.raised_steps.append((step.number, now))
        self.memory.begin_step(step, parent, now)
        if gpu.monitor:
            step.gpu = gpu.guarded(gpu.monitor.begin_step, step.number, traced=step.level >= Level.KERNELS)
            if step.level >= Level.KERNELS:
                step.task = current_task()
                # Attribution tells Python's threads, which work for themselves, from a framework's helpers.
                self.journal.add_threads(threading.enumerate())
        self._update_attention()
        self._watchers.begin_step(step)

    def end_step(self, frame: Frame, end: int, error: BaseException | None) -> None:
        with self.lock:
            if frame._step.is_open:
                try:
                    self._end_step(frame._step, frame, end, error)
                except Exception as failure:
                    self.report_failure(failure)

    def _end_step(self, step: StepState, frame: Frame, end: int, error: BaseException | None, flags: int = 0) -> None:
        cpu_at = thread_time_ns()
        if step in self._open_steps:  # Unless this is a second try, after an interrupt.
            self._open_steps.remove(step)
        if self._open_steps:
            self.latest_step = self._open_steps[-1]
        else:
            self.latest_step, self.guards = OUTSIDE_STEPS, _GUARDS_PER_PERIOD
        gpu = self.gpu
        if self.pauses.stamps and (pauses := self.pauses.take(step.start)):
            self.journal.add(Section.PHASES, _pack_phase(*pauses, step.number, Phase.GARBAGE_COLLECTION))
        self._watchers.end_step(step, end, has_failed=error is not None)
        flags |= step.flags
        if self.has_captured_graph:
            flags, self.has_captured_graph = flags | CAPTURED_GRAPH, False
            if self._schedule:
                self._schedule.graph_captured(step.number)
        if step.gpu:
            flags |= AWAITS_GPU
            if self.follows_turns and not flags & (WITHDRAWN | INCOMPLETE) and error is None:
                self._unfinished_turn = step, end
            elif gpu.monitor:
                gpu.guarded(gpu.monitor.end_step, step.gpu)
        try:
            self.memory.end_step(step, frame, end, error)
        except Exception as failure:
            self.report_failure(failure)
        step.is_open = False
        if shared := self.watched.board:
            shared[board.STEP] = self.latest_step.number
        self._update_attention()

        # The cost of a commit is known only after it, so it counts towards the next step.
        committing_at = clock.now()
        committing_cpu_at = thread_time_ns()
        overhead = step.overhead_ns + min(committing_at - end, committing_cpu_at - cpu_at) + self._commit_ns
        # The error's type alone: a message can hold anything, a token included.
        has_failed = error is not None and not isinstance(error, GeneratorExit)
        failure_id = self.journal.string_id(type(error).__name__) if has_failed else 0
        row = _pack_step(
            step.start, end, step.input_wait_ns, step.host_peak_bytes, step.device_peak_bytes, step.number,
            min(overhead, 0xFFFFFFFF), step.thread, step.task, failure_id, step.level, flags,
        )  # fmt: skip
        self.journal.add(Section.STEPS, row)
        self._commit(committing_at, True)
        if self._schedule:
            sizes = self.journal.taken_bytes
            launches = gpu.monitor.launches_seen if gpu.monitor else 0
            usage = sizes[Section.SPANS] // _SPAN_BYTES, launches, sum(sizes), sizes[Section.DEVICE_EVENTS]
            self._schedule.step_ended(step.level, end - step.start, overhead, usage, end)
        self._commit_ns = min(clock.now() - committing_at, thread_time_ns() - committing_cpu_at)

    def end_turn(self, *, only_if_overdue: bool = False) -> None:
        """With `follows_turns`, the GPU's work counts towards a step until this is called."""
        if self._unfinished_turn is None:
            return
        with self.lock:
            if self._unfinished_turn is None:
                return
            (step, end), now = self._unfinished_turn, clock.now()
            if only_if_overdue and now - end < max(_LONGEST_TRACED_GAP_NS, end - step.start):
                return
            self._unfinished_turn = None
            if step.level:
                self.journal.add(Section.PHASES, _pack_phase(end, now, now - end, step.number, TRACING_AFTER_STEP))
            if self.gpu.monitor and step.gpu:
                self.gpu.guarded(self.gpu.monitor.end_step, step.gpu)
            self._update_attention()

    def waited_for_input(self, nanoseconds: int) -> None:
        step = open_frame(self.current)._step
        holder = step if step.is_open else self.local
        holder.input_wait_ns = max(holder.input_wait_ns, 0) + nanoseconds

    def forget_input_wait(self) -> None:
        self.local.input_wait_ns = UNKNOWN

    # Nodes

    def attend(self, left: Frame, entered: Frame, now: int) -> int:
        """The slow path of a node boundary, at which `entered` replaces `left`. Returns the time after it."""
        if shared := self.watched.board:
            shared[board.NODE] = node = entered._scope.id
            shared[board.TICKS] += 1
            if node > self.watched.named_until:  # If it hangs, the daemon needs its name.
                self.watched.named_until = node
                self.flush()
                now = clock.now()
        if self._needs_no_lock and now < self._housekeeping_at:
            if self._needs_tasks and left._is_open:
                entered._task = current_task()
            return now
        with self.lock:
            try:
                if self.is_closed:
                    self.memory.unhook_this_thread()
                    self._discard_late_rows()
                else:
                    self._attend(left, entered, now)
            except Exception as error:
                self.report_failure(error)
        return clock.now()

    def _attend(self, left: Frame, entered: Frame, now: int) -> None:
        self.memory.boundary(left, entered, now)
        if (monitor := self.gpu.monitor) and monitor.source is not GpuSource.NONE:
            if left._is_open:
                entered._task = current_task()
            self.gpu.guarded(monitor.node_boundary, now, in_node_afterwards=entered.is_node)
        if now >= self._housekeeping_at:
            self._keep_house(now)
        self._update_attention()

    def _keep_house(self, now: int) -> None:
        """What the end of a step does, for programs whose steps are very long or absent."""
        self._housekeeping_at = now + _HOUSEKEEPING_PERIOD_NS
        if not self._open_steps:
            self.guards = _GUARDS_PER_PERIOD
            if now >= self.gpu.probe_at:
                self.gpu.find(now)
            self._watchers.find()
        if not self._open_steps and now - self._committed_at > _STEPLESS_COMMIT_NS:
            self.memory.consider_sampling(now)
            self.flush()
        elif len(self.spans) // _SPAN_BYTES + sum(map(len, self.journal.pending)) > _SPILL_ROWS:
            self._commit(now)

    def save(self, step_stats: bytes) -> None:
        with self.lock:
            if self.is_closed:
                self._count_late(1)
                return
            step = open_frame(self.current)._step
            number = step.number if step.is_open else self.latest_step.number
            self.journal.add(Section.SAVED, encode_saved(Saved(number, step_stats)))
            if (now := clock.now()) >= self._housekeeping_at:
                self._keep_house(now)

    def _update_attention(self) -> None:
        source = self.gpu.monitor.source if self.gpu.monitor else GpuSource.NONE
        needs_more = self.memory.is_sampling or self.memory.is_tracking or self.is_closed
        self._needs_tasks = source is GpuSource.CUPTI
        self._needs_no_lock = not needs_more and source is not GpuSource.CUDA_EVENTS
        self.attention_at = 0 if source or needs_more or self.watched.board else self._housekeeping_at

    # Frames

    def flush(self) -> None:
        """Put all that has been recorded, and whatever the GPU has finished, in the store."""
        with self.lock:
            if self.is_closed:
                return
            if self.gpu.monitor:
                self.gpu.guarded(self.gpu.monitor.poll)
            self._commit(clock.now())
            self._update_attention()

    def _commit(self, now: int, ends_step: bool = False) -> None:
        self._committed_at = now
        try:
            if payload := self.journal.take():
                self.store.append(payload, ends_step, now)
            self.store.trim()
        except Exception as error:
            self.report_failure(error)
        except BaseException:  # An interrupt may cost this frame, but must not cost later ones their names.
            self.journal.repeat_names()
            raise

    # The end

    def close(self) -> None:
        with self.lock:
            if self.is_closed:
                return
            self.is_closed = True
            self._update_attention()
            try:
                self.end_turn()
                while self._open_steps:
                    self._end_step(self._open_steps[-1], open_frame(self.current), clock.now(), None, INCOMPLETE)
                self.memory.close(open_frame(self.current))
            except Exception as error:
                self.report_failure(error)
            try:
                self.pauses.close()
                self._watchers.close()
                self.gpu.close()
            finally:  # Also if the user interrupts the wait for the GPU.
                self.watched.close()
                try:
                    self.store.close()
                except Exception as error:
                    self.report_failure(error)

    def silence(self) -> None:
        """For a copy in another process, which must record nothing and leave the parent's files and GPU alone."""
        self.is_closed = self._is_silent = True
        self.latest_step, self._unfinished_turn = OUTSIDE_STEPS, None
        self._update_attention()
        for step in self._open_steps:
            step.is_open = False
        if self.gpu.monitor:
            self.gpu.monitor.unhook()
        self.pauses.close()
        self._watchers.close(may_wait=False)
        self.watched.close()
        self.memory.release()
        self.store.abandon()

    def _discard_late_rows(self) -> None:
        before = self.journal.taken_bytes[Section.SPANS]
        self.journal.take()
        self._count_late((self.journal.taken_bytes[Section.SPANS] - before) // _SPAN_BYTES)

    def _count_late(self, count: int) -> None:
        if count and not self._is_silent:
            self.late_records += count
            self.journal.report("late", "something was recorded after finalize(), and is only counted in late_records")

    def report_failure(self, error: Exception) -> None:
        logger.debug("internal error", exc_info=error)
        self.journal.report("internal", f"internal error, so some records are missing: {type(error).__name__}: {error}")


def count_open_recorders() -> int:
    return sum(not recorder.is_closed for recorder in list(_recorders))


@functools.cache
def silent_recorder() -> Recorder:
    recorder = Recorder(None, Settings())
    recorder.silence()
    return recorder


def _silence_all() -> None:
    for recorder in list(_recorders):
        for lock in (recorder.lock, recorder.journal.lock):  # A thread that held one does not exist here.
            lock._at_fork_reinit()  # type: ignore[attr-defined]
        recorder.silence()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_silence_all)
