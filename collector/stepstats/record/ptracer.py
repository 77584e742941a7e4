"""Lets our daemon, and no other process, read this one's stacks where Yama would forbid it.

At Yama's usual setting, only a process's ancestors may read its memory, and the one process that it names with
PR_SET_PTRACER, with that one's children. The right ends when the named process does. A forked
worker does not inherit it, so it names the daemon again.
"""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

from stepstats.formats.runlog import coordination

SWITCH_VARIABLE = "STEPSTATS_PTRACER"
DAEMON_VARIABLE = "STEPSTATS_DAEMON_PID"  # That of `stepstats run`, which starts before the job.

_PR_SET_PTRACER = 0x59616D61

_named: list[int] = []  # The latest daemon that this process named.


def allow_daemon_of_run() -> bool:
    """Early in each process of `stepstats run`, since a loader starts its workers before the first step."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        if coordination.yama_scope() == 1 and is_our_daemon(pid := int(os.environ[DAEMON_VARIABLE])):
            allow_started_daemon(pid)
            return True
    return False


def allow_lock_holder(pid: int) -> None:
    """For the process that holds the run's lock. Any program can take a lock, so we look at what it is."""
    with contextlib.suppress(OSError):
        if is_our_daemon(pid):
            allow_started_daemon(pid)


def allow_started_daemon(pid: int) -> None:
    """For a process that is known to be our daemon."""
    if coordination.yama_scope() == 1 and os.environ.get(SWITCH_VARIABLE) != "0":
        with contextlib.suppress(OSError):
            if not _is_readable_by_all():
                _set_ptracer(pid)
                if not _named:
                    os.register_at_fork(after_in_child=_allow_again)
                _named[:] = [pid]


def _allow_again() -> None:
    """The daemon may have ended since, and another process may have its id."""
    with contextlib.suppress(OSError):
        if is_our_daemon(_named[0]):
            _set_ptracer(_named[0])


def is_our_daemon(pid: int) -> bool:
    """Whether this user runs it, with this interpreter, as `stepstats daemon`. Raises OSError."""
    process = Path(f"/proc/{pid}")
    if process.stat().st_uid != os.geteuid() or os.readlink(process / "exe") != os.readlink("/proc/self/exe"):
        return False
    match os.fsdecode((process / "cmdline").read_bytes()).split("\0")[1:]:
        case ["-m", "stepstats", "daemon", *_] | ["-P", "-m", "stepstats", "daemon", *_]:
            return True
        case [script, "daemon", *_]:
            return os.path.basename(script) == "stepstats"
    return False


def _is_readable_by_all() -> bool:
    """MPI and UCX open the process to all of the user's, and their transfers fail if that is replaced.

    The kernel does not tell whom a process has named, so a child, which has no right of its own, tries to read us.
    """
    command = ["/bin/sh", "-c", f": </proc/{os.getpid()}/mem"]
    return not subprocess.run(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False).returncode


def _set_ptracer(pid: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))
