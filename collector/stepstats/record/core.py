"""A recorder's state, and what happens now and then at the boundaries of nodes. recorder.py adds the steps."""

import contextvars
import os
import threading
from collections.abc import Callable
from pathlib import Path

from stepstats import clock
from stepstats.cuda.options import Options
from stepstats.cuda.tasks import current_task
from stepstats.formats.runlog import coordination, spool
from stepstats.formats.runlog.journal import Journal, logger
from stepstats.formats.runlog.records import encode_line, encode_saved
from stepstats.formats.runlog.rows import DTYPES, Section
from stepstats.record.frames import OUTSIDE_STEPS, Frame, StepState, open_frame, root_frame
from stepstats.record.gc_pauses import GcPauses
from stepstats.record.gpu import GpuConnection
from stepstats.record.launch import with_launch
from stepstats.record.memory.monitor import MemoryMonitor
from stepstats.record.settings import Settings, current_rank
from stepstats.record.store import Store
from stepstats.record.watched import Watched
from stepstats.trace.model import UNKNOWN, GpuSource, Level, Process, Saved

GUARDS_PER_PERIOD = 32  # So every node that is long enough to be interrupted gets one.
SPAN_BYTES = DTYPES[Section.SPANS].itemsize

_HOUSEKEEPING_PERIOD_NS = 20_000_000
_CHECK_PERIOD_NS = 500_000_000
_SPILL_ROWS = 4096
_STEPLESS_COMMIT_NS = 500_000_000


class _ThreadState(threading.local):
    def __init__(self, journal: Journal) -> None:
        self.thread = journal.thread_id(threading.current_thread())
        self.input_wait_ns = UNKNOWN  # For this thread's next step.
        self.is_in_iterate = False  # That times the whole wait, so a DataLoader inside it must not.


class RecorderCore:
    """The methods that run during training catch every exception of their own."""

    def __init__(self, folder: Path | None, settings: Settings, on_novel_step: Callable[[int], object]) -> None:
        self.lock = threading.RLock()  # Reentrant, since a signal handler or a __del__ can call in.
        self.journal = Journal()
        self.local = _ThreadState(self.journal)
        self.root = root_frame(self.journal.root)
        self.current = contextvars.ContextVar("stepstats", default=self.root)
        self.spans = self.journal.spans
        self.latest_step = OUTSIDE_STEPS  # For nodes in threads that opened no step themselves.
        self._node_listener: Callable[[str], None] | None = None
        self.attention_at = 0  # A node boundary after this time calls attend(). It is the hot path's one check.
        self.guards = GUARDS_PER_PERIOD  # How many more nodes may be GuardedNodes.
        self.step_count = self.late_records = 0
        self.has_captured_graph = False  # Since the last step ended.
        self.is_closed = self._is_silent = False
        self._open_steps: list[StepState] = []
        self._committed_at, self._housekeeping_at, self._check_at = clock.now(), 0, 0
        self._needs_no_lock = self._needs_tasks = False

        level = settings.level
        self.may_trace = level is not Level.STEPS
        always_trace = level is not None and level >= Level.KERNELS
        options = Options(always_trace, settings.gpu_buffer_bytes, settings.detach and not always_trace, level is None)
        self.gpu = GpuConnection(self.journal, self.lock, options, on_novel_step)

        self._is_rank_given = settings.rank is not None
        rank = current_rank() if settings.rank is None else settings.rank
        process = Process(
            rank,
            os.getpid(),
            "auto" if level is None else level.name.lower(),
            coordination.machine_id(),
            clock.EPOCH_OFFSET_NS,
            clock.now(),
        )
        process = with_launch(process)
        self.journal.add(Section.NAMES, encode_line(**process._asdict()))
        self.store = Store(folder, process, self.journal, self.lock, settings.window)
        self.memory = MemoryMonitor(self.journal, self.current, self.gpu, always_track=level is Level.OPS)
        self.pauses = GcPauses()
        self.watched = Watched(self.store.log, self.journal)

    def _find_frameworks(self) -> None:
        """The program may have imported one since we last looked."""
        raise NotImplementedError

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

    def waited_for_input(self, nanoseconds: int) -> None:
        step = open_frame(self.current)._step
        holder = step if step.is_open else self.local
        holder.input_wait_ns = max(holder.input_wait_ns, 0) + nanoseconds

    def forget_input_wait(self) -> None:
        self.local.input_wait_ns = UNKNOWN

    # Nodes

    def follow_nodes(self, listener: Callable[[str], None] | None) -> None:
        self._node_listener = listener
        self._update_attention()

    def attend(self, left: Frame, entered: Frame, now: int) -> int:
        """The slow path of a node boundary, at which `entered` replaces `left`. Returns the time after it."""
        if listener := self._node_listener:
            listener(entered._scope.path)
        if shared := self.watched.heartbeat:
            shared[spool.NODE] = node = entered._scope.id
            shared[spool.TICKS] += 1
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
        self._check_surroundings(now)
        if not self._open_steps:
            self.guards = GUARDS_PER_PERIOD
            if now >= self.gpu.probe_at:
                self.gpu.find(now)
            self._find_frameworks()
        if not self._open_steps and now - self._committed_at > _STEPLESS_COMMIT_NS:
            self.memory.consider_sampling(now)
            self.flush()
        elif len(self.spans) // SPAN_BYTES + sum(map(len, self.journal.pending)) > _SPILL_ROWS:
            self._commit(now)

    def _check_surroundings(self, now: int) -> None:
        self.watched.check()
        if now >= self._check_at:
            self._check_at = now + _CHECK_PERIOD_NS
            self.store.check_log()
            self.gpu.note_device()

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
        monitor = self.gpu.monitor
        source = monitor.source if monitor else GpuSource.NONE
        needs_more = self.memory.is_sampling or self.memory.is_tracking or self.is_closed
        self._needs_tasks = monitor is not None and monitor.is_tracing
        self._needs_no_lock = not needs_more and source is not GpuSource.CUDA_EVENTS
        needs_each = source or needs_more or self.watched.heartbeat or self._node_listener
        self.attention_at = 0 if needs_each else self._housekeeping_at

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

    def commit_pending(self) -> None:
        """Unlike flush(), this makes no call to the GPU, so it is safe during the capture of a graph."""
        with self.lock:
            if not self.is_closed:
                self._commit(clock.now())

    def _commit(self, now: int, step_sections: bytes = b"") -> None:
        """Makes a frame of all that is pending, and of the rows of a step that has just ended."""
        self._committed_at = now
        try:
            if payload := self.journal.take() + step_sections:
                self.store.append(payload, bool(step_sections), now)
            if not step_sections:
                self.store.trim()
        except Exception as error:
            self.report_failure(error)
        except BaseException:  # An interrupt may cost this frame, but must not cost later ones their names.
            self.journal.repeat_names()
            raise

    def _discard_late_rows(self) -> None:
        before = self.journal.taken_bytes[Section.SPANS]
        self.journal.take()
        self._count_late((self.journal.taken_bytes[Section.SPANS] - before) // SPAN_BYTES)

    def _count_late(self, count: int) -> None:
        if count and not self._is_silent:
            self.late_records += count
            self.journal.report("late", "something was recorded after finalize(), and is only counted in late_records")

    def report_failure(self, error: Exception) -> None:
        logger.debug("internal error", exc_info=error)
        self.journal.report("internal", f"internal error, so some records are missing: {type(error).__name__}: {error}")
