"""The log writer: the process that does all of a job's work in the run folder, where any call can be slow or hang.

It lives until the job has closed its log or died, and everything is saved. Its arguments are the spool's path, and
the descriptors of the spool and of a socket to the job. A byte on that socket wakes the other side.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import select
import signal
import sys
import time
from pathlib import Path

from stepstats.formats.runlog import coordination, spool
from stepstats.formats.runlog.daemon_lock import lock_holders, running_daemon
from stepstats.formats.runlog.spool import PAGE, Spool

_SAVE_PERIOD_SECONDS = 0.1
_LOOK_PERIOD_SECONDS = 0.4
_RETRY_SECONDS = 3600  # After the job has ended. The spool then stays, for a later log writer to save.
_PIECE_BYTES = 1 << 20
_RELEASE_BYTES = 1 << 20
# After these, an open file can stay unusable although its file system is back, as when NFS or FUSE is mounted again.
_ERRORS_OF_DESCRIPTOR = errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ESHUTDOWN


class LogWriter:
    def __init__(self, source: Spool) -> None:
        self._spool, self._counters, self._path = source, source.counters, Path(source.log_path)
        self._log: int | None = None
        self._request_path = self._path.with_name(coordination.TRACE_REQUEST)
        self._request: tuple[int, int] | None = None
        self._has_looked = False
        self._touch_at = 0.0

    def save(self) -> bool:
        """Copies what is new to the log, and returns whether that worked. A failed copy is simply made again."""
        counters = self._counters
        try:
            log = self._open() if self._log is None else self._log
            self._show_life(log)
            end = counters[spool.WRITTEN]
            while (saved := counters[spool.SAVED]) < end:
                piece = self._spool.read(saved, min(end, saved + _PIECE_BYTES))
                os.lseek(log, saved, os.SEEK_SET)
                counters[spool.SAVED] = saved + os.writev(log, [piece])
                if counters[spool.SAVED] - counters[spool.RELEASED] >= _RELEASE_BYTES:
                    self._release(log)
            if counters[spool.NEEDS_ROOM] and counters[spool.SAVED] - counters[spool.RELEASED] >= PAGE:
                self._release(log)
        except OSError as error:
            counters[spool.ERROR] = error.errno or -1
            if error.errno in _ERRORS_OF_DESCRIPTOR:
                self._reopen()
            return False
        counters[spool.ERROR] = 0
        return True

    def finish(self) -> bool:
        """Once the job will write no more. Returns whether the log is complete."""
        if not self.save() or self._log is None:
            return False
        try:
            os.close(os.dup(self._log))  # A network file system reports a failed write only on closing or syncing.
        except OSError as error:
            self._counters[spool.SAVED], self._counters[spool.ERROR] = self._counters[spool.RELEASED], error.errno or -1
            return False
        # Not sooner: an unlocked log that lacks its end looks like that of a job which died.
        with contextlib.suppress(OSError):
            fcntl.flock(self._log, fcntl.LOCK_UN)
        self._counters[spool.IS_MOVED] = not os.path.exists(self._path)
        with contextlib.suppress(OSError):
            os.unlink(self._spool.path)
        self._counters[spool.STAGE] = spool.FINISHED
        return True

    def look_around(self) -> None:
        """Tells the job whether this machine has a daemon for the run, and what `stepstats trace` has asked for."""
        counters = self._counters
        self._look_for_daemon()
        try:
            status = os.lstat(self._request_path)
            request = status.st_ino, status.st_mtime_ns
        except OSError:
            request = None
        if self._has_looked and request not in (None, self._request):  # One from before the job is not for it.
            counters[spool.REQUEST_STEPS], counters[spool.REQUEST_LEVEL] = coordination.read_request(self._request_path)
            counters[spool.REQUEST_COUNT] += 1
        self._request, self._has_looked = request, True

    def close(self) -> None:
        if self._log is not None:
            os.close(self._log)
            self._log = None

    def _look_for_daemon(self) -> None:
        counters, daemon = self._counters, running_daemon(self._path.parent)
        counters[spool.HAS_DAEMON] = daemon is not None
        if daemon is None:
            counters[spool.DAEMON_PID] = 0
        elif coordination.yama_scope() == 1 and not os.path.exists(f"/proc/{counters[spool.DAEMON_PID]}"):
            holders = lock_holders(daemon[1])
            counters[spool.DAEMON_PID] = holders[0] if len(holders) == 1 else 0

    def _show_life(self, log: int) -> None:
        """For watchers on other machines. Both signs work on a full disk."""
        if time.monotonic() >= self._touch_at:
            self._touch_at = time.monotonic() + coordination.LOG_TOUCH_SECONDS
            coordination.try_lock(log)  # Each time, since a watcher may have been looking at the lock before.
            with contextlib.suppress(OSError):
                os.utime(log)

    def _open(self) -> int:
        counters, flags = self._counters, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        if counters[spool.LOG_INODE]:  # The log has been open before.
            log = os.open(self._path, flags)
            if spool.inode_of(os.fstat(log)) != counters[spool.LOG_INODE]:
                os.close(log)
                raise FileNotFoundError(2, "the log has been replaced")
        else:
            os.makedirs(self._path.parent, exist_ok=True)
            log = os.open(self._path, flags | os.O_CREAT | os.O_EXCL, 0o666)
            counters[spool.LOG_INODE] = spool.inode_of(os.fstat(log))
        self._log = counters[spool.LOG_DESCRIPTOR] = log
        return log

    def _reopen(self) -> None:
        """If the log cannot be opened now, the old descriptor stays, since it may work again."""
        if (old := self._log) is None:
            return
        with contextlib.suppress(OSError):
            self._open()
            # What was not synced may have gone with the old descriptor, and so does its lock.
            self._counters[spool.SAVED], self._touch_at = self._counters[spool.RELEASED], 0.0
            os.close(old)

    def _release(self, log: int) -> None:
        """Gives the saved part of the spool back to the system."""
        counters = self._counters
        start, end = counters[spool.RELEASED], counters[spool.SAVED] // PAGE * PAGE
        try:
            os.fdatasync(log)
        except OSError:
            counters[spool.SAVED] = start
            raise
        counters[spool.RELEASED] = end
        with contextlib.suppress(OSError), mmap.mmap(self._spool.descriptor, end - start, offset=PAGE + start) as part:
            part.madvise(mmap.MADV_REMOVE)


def _claim(source: Spool) -> bool:
    """Only one log writer may work on a spool. This kind of lock is apart from the job's flock."""
    try:
        fcntl.lockf(source.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _follow(source: Spool, writer: LogWriter, job: int) -> None:
    """Returns when the job has closed its log or died."""
    counters, look_at = source.counters, 0.0
    waiting = select.poll()
    waiting.register(job, select.POLLIN)
    is_awaited = True
    while not counters[spool.IS_CLOSING]:
        writer.save()
        if time.monotonic() >= look_at:
            look_at = time.monotonic() + _LOOK_PERIOD_SECONDS
            writer.look_around()
        counters[spool.STAGE] = spool.HAS_TRIED
        if is_awaited:
            _wake(job)
        is_awaited = bool(waiting.poll(_SAVE_PERIOD_SECONDS * 1000))
        if is_awaited and not _receive(job):
            return


def _wake(job: int) -> None:
    with contextlib.suppress(OSError):
        os.write(job, b".")


def _receive(job: int) -> bytes:
    try:
        return os.read(job, 4096)
    except OSError:
        return b""


def _save_abandoned_spools() -> None:
    """Of jobs that were killed together with their log writers."""
    for path in spool.all_spools():
        if (source := Spool.open(path, os.getuid())) is None:
            continue
        with contextlib.closing(source), contextlib.closing(LogWriter(source)) as writer:
            has_job = not source.counters[spool.WRITTEN] or not coordination.try_lock(source.descriptor, shared=True)
            if not has_job and _claim(source):
                source.counters[spool.IS_CLOSING] = True
                if not writer.finish() and _is_hopeless(source):
                    os.unlink(path)


def _is_hopeless(source: Spool) -> bool:
    return source.counters[spool.ERROR] in coordination.LASTING_ERRORS


def main(path: str, descriptor: int, job: int) -> None:
    # A scheduler sends these to every process of a job. We go when the job has.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    source = Spool(path, descriptor)
    if not _claim(source):
        return
    source.counters[spool.WRITER_PID], source.counters[spool.STAGE] = os.getpid(), spool.RUNNING
    _wake(job)
    writer = LogWriter(source)
    _follow(source, writer, job)
    source.counters[spool.IS_CLOSING] = True
    deadline = time.monotonic() + _RETRY_SECONDS
    while not writer.finish():
        _wake(job)
        if _is_hopeless(source):
            os.unlink(path)
        if _is_hopeless(source) or time.monotonic() > deadline:
            return
        time.sleep(_SAVE_PERIOD_SECONDS)
    _wake(job)
    while _receive(job):  # If the log was moved, the job still reads it through our descriptor.
        pass
    writer.close()
    _save_abandoned_spools()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
