"""What a job and its watchers share besides the log: a few files in the run folder, and a page of the job's memory."""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from stepstats.formats.runlog.frames import SUFFIX
from stepstats.formats.runlog.spool import WRITTEN, Spool

# The board starts with these, as 64-bit integers. Python's stacks are written after them, on a signal.
STEP, NODE, TICKS = range(3)
BOARD_BYTES = 24
BOARD_NAME = "stepstats-board"
# Two real-time signals, which nothing else sends. The first is answered from Python, and the second from C.
ALL_STACKS_SIGNAL, MAIN_STACK_SIGNAL = 53, 54

SAMPLES_SUFFIX = ".samples"
TRACE_REQUEST = ".trace-request"  # One line: the number of steps, and their level.
REQUEST_LEVELS = "auto", "kernels", "ops"
MAX_TRACED_STEPS = 1000

# A full disk or a network's fault can pass. These do not.
LASTING_ERRORS = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG

_NEW_LOG_SECONDS = 5


@functools.cache
def machine_id() -> str:
    """Processes that have the same one share their monotonic clock and their GPUs."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return "unknown"


def daemon_file(folder: Path) -> Path:
    """This machine's daemon keeps it locked, and its address in it."""
    return folder / f".daemon-{machine_id()}"


def try_lock(descriptor: int, *, shared: bool = False) -> bool | None:
    """The lock lasts until the file is closed, however its process ends. None if the file system has no locks."""
    try:
        import fcntl

        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True


def is_locked(path: Path) -> bool | None:
    """Whether the process that made this file is alive. None if the file system has no locks to tell by."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a FIFO would wait.
    except OSError:
        return False
    try:
        status = os.fstat(descriptor)
        if path.suffix == SUFFIX and (spool := Spool.of_log(path, status)):
            with contextlib.closing(spool):  # The job itself locks this, whereas the log's lock is its writer's.
                return not try_lock(spool.descriptor, shared=True)
        is_new = not status.st_size and path.suffix == SUFFIX and time.time() - status.st_mtime < _NEW_LOG_SECONDS
        is_free = not is_new and try_lock(descriptor, shared=True)  # A new log has yet to be locked.
    finally:
        os.close(descriptor)
    return None if is_free is None else not is_free


def spool_counter(log: Path, index: int) -> int | None:
    """None unless the log's job is on this machine, and has yet to finish it. Raises OSError."""
    if (spool := Spool.of_log(log, os.stat(log))) is None:
        return None
    with contextlib.closing(spool):
        return spool.counters[index]


def log_size(log: Path) -> int:
    """With the part that is still in its spool. Raises OSError."""
    return spool_counter(log, WRITTEN) or os.stat(log).st_size


def read_request(path: Path) -> tuple[int, int]:
    """How many steps `stepstats trace` asks for, and an index into REQUEST_LEVELS. No steps if it cannot be read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
            count, level = file.read(64).split()
        return max(min(int(count), MAX_TRACED_STEPS), 0), REQUEST_LEVELS.index(level)
    except (OSError, ValueError, TypeError):
        return 0, 0


@contextlib.contextmanager
def daemon_lock(folder: Path, *, patience: float = 0.2) -> Iterator[TextIO | None]:
    """The daemon's file, or None if another has it. Those who only look at the lock hold it for a moment too."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = open(daemon_file(folder), "a")  # noqa: SIM115
    except OSError:  # A folder that is read-only can still be shown.
        file = open(os.devnull, "w")  # noqa: SIM115
        patience = -1
    with file:
        deadline = time.monotonic() + patience
        while patience >= 0 and try_lock(file.fileno()) is False:
            if time.monotonic() > deadline:
                yield None
                return
            time.sleep(0.02)
        yield file
