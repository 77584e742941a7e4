"""The file that a run's daemon on this machine keeps locked, with its address in it.

Others may be able to write to the run folder. So a file counts only if nobody but this user can have written it, and
any other is left as it is.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from stepstats.errors import InputError
from stepstats.formats.runlog.coordination import daemon_file, try_lock
from stepstats.formats.runlog.spool import open_regular

_CONTENTS = re.compile(rb"(http://[\w.:%\[\]-]+:\d+/)?")
_MAX_BYTES = 512


class DaemonLock:
    """It has no file if none can be made, as in a read-only folder. Such a run can still be shown."""

    def __init__(self, path: Path | None = None, descriptor: int = -1) -> None:
        self.path, self._descriptor = path, descriptor

    def publish(self, address: str) -> None:
        with contextlib.suppress(OSError):  # The disk may be full, and the daemon works without it.
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, address.encode(), 0)

    @property
    def is_removed(self) -> bool:
        try:
            return self.path is not None and not os.path.samestat(os.lstat(self.path), os.fstat(self._descriptor))
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)


@contextlib.contextmanager
def daemon_lock(folder: Path, *, patience: float = 0.2) -> Iterator[DaemonLock]:
    """Raises InputError if another daemon has it. Those who only look at the lock hold it for a moment too."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    for path in _paths(folder):
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        except OSError:
            if (existing := _open_if_ours(path, os.O_RDWR)) is None:
                continue
            descriptor = existing
        try:
            deadline = time.monotonic() + patience
            while try_lock(descriptor) is False:
                if time.monotonic() > deadline:
                    raise InputError(f"{folder}: this machine already has a daemon for it")
                time.sleep(0.02)
            lock = DaemonLock(path, descriptor)
            lock.publish("")  # An earlier daemon's port may be someone else's by now.
            yield lock
            return
        finally:
            os.close(descriptor)
    yield DaemonLock()


def running_daemon(folder: Path) -> tuple[str, int] | None:
    """The address of this user's daemon, which is empty if it serves nothing, and the inode of its file."""
    for path in _paths(folder):
        if (descriptor := _open_if_ours(path, os.O_RDONLY)) is not None:
            with contextlib.suppress(OSError), open(descriptor, "rb", buffering=0) as file:
                if try_lock(descriptor, shared=True) is False:
                    return file.read(_MAX_BYTES).decode(errors="replace"), os.fstat(descriptor).st_ino
    return None


def lock_holders(inode: int) -> list[int]:
    """The processes that have a file with this inode locked, as the kernel tells it."""
    try:
        locks = Path("/proc/locks").read_text()
    except OSError:
        return []
    return [int(pid) for pid in re.findall(rf"^\d+: \w+ +ADVISORY +WRITE +(\d+) \w+:\w+:{inode} ", locks, re.MULTILINE)]


def _paths(folder: Path) -> tuple[Path, Path]:
    """The second serves when something else has taken the first name, such as another user's daemon."""
    first = daemon_file(folder)
    return first, first.with_name(f"{first.name}-{os.geteuid()}")


def _open_if_ours(path: Path, flags: int) -> int | None:
    try:
        descriptor = open_regular(path, flags | os.O_NOFOLLOW)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        is_private = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        # Any file of this user's can be linked or renamed to this name, hence the other two checks.
        if is_private and status.st_nlink == 1 and _CONTENTS.fullmatch(os.pread(descriptor, _MAX_BYTES, 0)):
            return descriptor
    os.close(descriptor)
    return None
