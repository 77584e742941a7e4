"""Lets our daemon, and no other process, read this one's stacks where Yama would forbid it.

At Yama's usual setting, only a process's ancestors may read its memory, and the one process that it names with
PR_SET_PTRACER, with that one's children. The right ends when the named process does.
"""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

from stepstats.formats.runlog import board

SWITCH_VARIABLE = "STEPSTATS_PTRACER"

_PR_SET_PTRACER = 0x59616D61


def allow_lock_holder(pid: int) -> None:
    """For the process that holds the run's lock. Any program can take a lock, so we look at what it is."""
    with contextlib.suppress(OSError):
        if is_our_daemon(pid):
            allow_started_daemon(pid)


def allow_started_daemon(pid: int) -> None:
    """For a process that is known to be our daemon."""
    if board.yama_scope() == 1 and os.environ.get(SWITCH_VARIABLE) != "0":
        with contextlib.suppress(OSError):
            if not _is_readable_by_all():
                _set_ptracer(pid)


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
