"""What a job and its watchers share besides the log: a few files in the run folder, and the spool's counters."""

import contextlib
import errno
import functools
import os
import time
from pathlib import Path

from stepstats.formats.runlog.frames import SUFFIX
from stepstats.formats.runlog.spool import WRITTEN, Spool, open_regular

SAMPLES_SUFFIX = ".samples"
TRACE_REQUEST = ".trace-request"  # One line: the number of steps, and their level.
REQUEST_LEVELS = "auto", "kernels", "ops"
MAX_TRACED_STEPS = 1000

# A full disk or a network's fault can pass. These do not.
LASTING_ERRORS = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG

LOG_TOUCH_SECONDS = 2  # A log writer touches its log this often, for machines that cannot see its lock.

_NEW_LOG_SECONDS = 5


@functools.cache
def machine_id() -> str:
    """Processes that have the same one share their monotonic clock and their GPUs."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return "unknown"


def yama_scope() -> int:
    """Yama's limit on reading another process's memory. 0 is none."""
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    return 0


def daemon_file(folder: Path) -> Path:
    """This machine's daemon keeps it locked: see daemon_lock.py."""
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
    """Whether the process that made this file is alive. None if the file system has no locks, or has a fault."""
    try:
        descriptor = open_regular(path, os.O_RDONLY)
    except OSError as error:
        return False if error.errno in (*LASTING_ERRORS, errno.EINVAL, errno.ELOOP) else None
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
        with open(open_regular(path, os.O_RDONLY | os.O_NOFOLLOW)) as file:
            count, level = file.read(64).split()
        return max(min(int(count), MAX_TRACED_STEPS), 0), REQUEST_LEVELS.index(level)
    except (OSError, ValueError, TypeError):
        return 0, 0


def write_request(folder: Path, steps: int, level: str) -> None:
    """By way of a new file, so that nothing is written through a link, and no job reads half of it. Raises OSError."""
    draft = folder / f"{TRACE_REQUEST}.{os.urandom(8).hex()}"
    try:
        with open(draft, "x") as file:
            file.write(f"{steps} {level}\n")
        draft.replace(folder / TRACE_REQUEST)
    finally:
        draft.unlink(missing_ok=True)
