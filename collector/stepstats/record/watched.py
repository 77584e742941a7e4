"""The job's side of being watched. It never waits for a daemon, or depends on one."""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import signal

from stepstats.formats.runlog import board, spool
from stepstats.formats.runlog.journal import Journal
from stepstats.record.background import start_python
from stepstats.record.spooled_log import SpooledLog
from stepstats.trace.model import NO_STEP, Level

_dumping: "list[Watched]" = []  # Those that have a board. The last one gets the stacks.


class Watched:
    """Learns from the log writer whether there is a daemon, and what `stepstats trace` asks for."""

    def __init__(self, log: SpooledLog | None, journal: Journal) -> None:
        self.board: memoryview | None = None  # Once there is a daemon to read it.
        self.requested: list[Level | None] = []  # For the next steps, last first. None is the best that is cheap.
        self.named_until = 0  # The highest node id whose name is known to be in the log.
        self._log, self._journal = log, journal
        self._request_count, self._descriptor = 0, -1
        self._had_daemon = False

    def start_daemon(self) -> None:
        """It leaves by itself if this machine has one for the run, and when the run's jobs here have ended."""
        if self._log is None:
            return
        self._open_board()
        try:
            start_python("-m", "stepstats", "daemon", "--while-running", str(self._log.path.parent))
        except OSError as error:
            self._journal.report("daemon", f"could not start the daemon: {error}")

    def check(self) -> None:
        if self._log is None:
            return
        counters = self._log.counters
        if counters[spool.REQUEST_COUNT] != self._request_count:
            self._request_count = counters[spool.REQUEST_COUNT]
            self._take_request(counters[spool.REQUEST_STEPS], board.REQUEST_LEVELS[counters[spool.REQUEST_LEVEL]])
        has_daemon = bool(counters[spool.HAS_DAEMON])
        if has_daemon and self.board is None:
            self._open_board()
        elif self._had_daemon and not has_daemon:
            self._journal.report("daemon", "the daemon has stopped; recording goes on without its samples and alerts")
        self._had_daemon = has_daemon

    def close(self) -> None:
        if self in _dumping:
            _dumping.remove(self)
            _answer_signals()
            os.close(self._descriptor)
        self.board = self._log = None

    def _take_request(self, steps: int, level: str) -> None:
        if not steps:
            self._journal.report("request", f"could not read {board.TRACE_REQUEST} in the run folder")
            return
        first, later = (Level.OPS, None) if level == "auto" else (Level[level.upper()],) * 2
        self.requested = [*[later] * (steps - 1), first]

    def _open_board(self) -> None:
        try:
            self._descriptor = descriptor = _memory_file(board.BOARD_NAME)
        except (AttributeError, OSError) as error:  # AttributeError: a C library from before 2018.
            self._journal.report("board", f"a hang will be reported without its node and stacks: {error}")
            return
        os.write(descriptor, bytes(board.BOARD_BYTES))
        self.board = memoryview(mmap.mmap(descriptor, board.BOARD_BYTES)).cast("q")
        self.board[board.STEP] = NO_STEP
        _dumping.append(self)
        _answer_signals()
        self._journal.note("board", NO_STEP, descriptor)


def _memory_file(name: str) -> int:
    """os.memfd_create, which conda's builds of Python lack."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _answer_signals() -> None:
    """A signal handler in C can crash on frames that are changing. So the first signal is answered from Python, and
    the second is sent only if that never happens, which shows that the main thread is stuck in C."""
    faulthandler.unregister(board.MAIN_STACK_SIGNAL)
    with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
        if signal.getsignal(board.ALL_STACKS_SIGNAL) in (signal.SIG_DFL, signal.SIG_IGN, _write_stacks):
            signal.signal(board.MAIN_STACK_SIGNAL, signal.SIG_IGN)
            signal.signal(board.ALL_STACKS_SIGNAL, _write_stacks if _dumping else signal.SIG_IGN)
            if _dumping:
                faulthandler.register(board.MAIN_STACK_SIGNAL, _dumping[-1]._descriptor, all_threads=False)


def _write_stacks(*_: object) -> None:
    for watched in _dumping[-1:]:
        faulthandler.dump_traceback(watched._descriptor)
