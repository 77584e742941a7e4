"""The job's end of its log. Appending is a copy into shared memory: see formats/runlog/spool.py."""

import contextlib
import errno
import io
import mmap
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from stepstats import text
from stepstats.formats.runlog import coordination, spool
from stepstats.formats.runlog.frames import FILE_HEADER, frame_header
from stepstats.formats.runlog.log_file import new_log_path
from stepstats.formats.runlog.log_writer import LogWriter
from stepstats.formats.runlog.spool import PAGE, WRITTEN, Spool
from stepstats.record.background import start_python

_CHUNK_BYTES, _LARGE_FRAME_BYTES = 256 << 10, 8 << 10
_MAX_SPOOL_BYTES = 64 << 20
_SHARE_OF_SHARED_MEMORY = 8  # At most an eighth: a DataLoader's workers need it too, and containers have little.
_MAX_BACKLOG_BYTES = 64 << 20
_MAX_WRITER_STARTS = 4

_START_SECONDS = 3.0
_FOLDER_SECONDS = 0.25  # A healthy folder answers sooner, so the log exists, or its error is known, from the start.
_FLUSH_SECONDS = 1.0
_CLOSE_SECONDS = 5.0


class SpooledLog:
    """Not thread-safe. Only making, flushing and closing it ever wait, each for a bounded time.

    Frames that the spool has no room for wait in a backlog in this process. Beyond that, they are refused.
    """

    def __init__(self, folder: Path, prefix: str, report: Callable[[str, str], None]) -> None:
        """Raises OSError if the log can never be written. `report` takes a topic and a message."""
        self.path, self._report = new_log_path(folder, prefix), report
        self._spool = Spool.create(str(self.path))
        self.spool_path, self.counters = self._spool.path, self._spool.counters
        self.is_open = True
        coordination.try_lock(self._spool.descriptor)  # It tells this machine that the job is alive.
        shared_memory = os.fstatvfs(self._spool.descriptor)
        capacity = shared_memory.f_blocks * shared_memory.f_frsize // _SHARE_OF_SHARED_MEMORY
        self._spool_limit = min(capacity or _MAX_SPOOL_BYTES, _MAX_SPOOL_BYTES)

        self._chunk: mmap.mmap | bytearray = bytearray()  # The part of the spool that is being filled.
        self._chunk_start = self._position = self._room = 0  # `_room` is 0 while there is a backlog.
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._socket: socket.socket | None = None
        self._writer_starts = 0
        self._own_writer: LogWriter | None = None  # Only if no process can be started.
        try:
            self._append_slowly(FILE_HEADER)
            self._start_writer()
            self._wait(lambda: self.counters[spool.STAGE] >= spool.RUNNING, _START_SECONDS)
            self._wait(lambda: self.counters[spool.STAGE] >= spool.HAS_TRIED, _FOLDER_SECONDS)
            if (error := self.counters[spool.ERROR]) in coordination.LASTING_ERRORS:
                raise OSError(error, os.strerror(error))
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(self._spool.path)
            self.abandon()
            raise

    @property
    def size(self) -> int:
        return self._chunk_start + self._position + self._backlog_bytes

    @property
    def unsaved_bytes(self) -> int:
        return self.size - self.counters[spool.SAVED]

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def append(self, payload: bytes, *, is_last: bool = False) -> bool:
        """False if there is no room for it. There is always room for the last one."""
        frame = frame_header(payload) + payload
        end = self._position + len(frame)
        if end > self._room or len(frame) > _LARGE_FRAME_BYTES:
            return self._append_slowly(frame, is_last)
        self._chunk[self._position : end] = frame
        self._position, self.counters[WRITTEN] = end, self._chunk_start + end
        return True

    def check(self) -> None:
        """Call it now and then. It says what is wrong, replaces a log writer that died, and works off the backlog."""
        self._spool_backlog()
        self._listen(0)
        if error := self.counters[spool.ERROR]:
            message = f"cannot write to {self.path}: {os.strerror(error)}; the records wait in memory for another try"
            self._report("disk", message)

    def flush(self) -> None:
        """Waits briefly until the log's file is up to date."""
        if self.is_open:
            self._wait(lambda: not self.unsaved_bytes or self.counters[spool.ERROR], _FLUSH_SECONDS)

    def finish(self) -> None:
        """Waits for a bounded time until all is saved, and says what is not. Call `abandon()` afterwards."""
        counters = self.counters
        self._spool_backlog(ignore_limit=True)
        counters[spool.IS_CLOSING] = True
        self._wait(lambda: counters[spool.STAGE] == spool.FINISHED or self._is_hopeless(), _CLOSE_SECONDS)
        error = counters[spool.ERROR]
        if counters[spool.STAGE] == spool.FINISHED:
            error = self._save_backlog_directly()
        cause = os.strerror(error) if error else "its file system does not answer"
        if counters[spool.STAGE] != spool.FINISHED and not self._is_hopeless():
            waiting = text.size(self.unsaved_bytes - self._backlog_bytes)
            message = f"the last {waiting} of {self.path} are not saved yet: {cause}"
            message += f"; they wait in {self._spool.path}, and a background process goes on trying"
            if self._backlog:
                message += f"; another {text.size(self._backlog_bytes)} found no room there, and are lost"
            self._report("unsaved", message)
        elif error:
            self._report(
                "unsaved", f"cannot write to {self.path}: {cause}; its last {text.size(self.unsaved_bytes)} are lost"
            )

    def _save_backlog_directly(self) -> int:
        """Shared memory is full, but the folder has just been seen to answer. Returns an errno, or 0."""
        if not self._backlog:
            return 0
        try:
            with open(self.path, "r+b") as log:
                log.seek(self.counters[spool.SAVED])
                log.writelines(self._backlog)
        except OSError as error:
            return error.errno or errno.EIO
        self.counters[spool.SAVED] += self._backlog_bytes
        self._backlog.clear()
        return 0

    def abandon(self) -> None:
        """Lets go of everything without waiting, as a forked child must."""
        if self.is_open:
            self.is_open, self._room = False, 0
            for each in (self._socket, self._own_writer, self._spool):
                if each is not None:
                    each.close()
            self._chunk, self._socket, self.counters = bytearray(), None, self._spool.counters

    def snapshot(self) -> Callable[[], io.BufferedReader]:
        """A function that opens the log as it is now. That may wait for the folder, so call it with no lock held."""
        counters, backlog = self.counters, b"".join(self._backlog)
        if not self.is_open:
            if not backlog:
                return lambda: spool.open_log(self.path)
            return lambda: spool.joined(spool.open_log(self.path), counters[WRITTEN], backlog)
        saved, rest = self._spool.unsaved()
        held_by_writer = f"/proc/{counters[spool.WRITER_PID]}/fd/{counters[spool.LOG_DESCRIPTOR]}"

        def open_log() -> io.BufferedReader:
            file = io.FileIO(self.path if self.path.exists() else held_by_writer) if saved else io.BytesIO()
            return spool.joined(file, saved, rest + backlog)

        return open_log

    def _is_hopeless(self) -> bool:
        return self.counters[spool.ERROR] in coordination.LASTING_ERRORS

    # The spool

    def _append_slowly(self, frame: bytes, is_last: bool = False) -> bool:
        if self._backlog and self._backlog_bytes + len(frame) > _MAX_BACKLOG_BYTES and not is_last:
            return False
        self._room = 0
        self._backlog_bytes += len(frame)
        self._backlog.append(frame)
        if len(self._backlog) == 1:  # Otherwise check() will try again.
            self._spool_backlog()
        return True

    def _spool_backlog(self, *, ignore_limit: bool = False) -> None:
        while self._backlog:
            size = len(frame := self._backlog[0])
            if not ((ignore_limit or self._is_within_limit(size)) and self._put(frame)):
                self.counters[spool.NEEDS_ROOM] = True
                return
            self._position += size
            self.counters[WRITTEN] = self._chunk_start + self._position
            self._backlog_bytes -= size
            self._backlog.popleft()
        self._room, self.counters[spool.NEEDS_ROOM] = len(self._chunk), False

    def _is_within_limit(self, size: int) -> bool:
        unsaved = self._chunk_start + self._position - self.counters[spool.SAVED]
        return unsaved + size <= self._spool_limit or unsaved <= _CHUNK_BYTES

    def _put(self, frame: bytes) -> bool:
        """Copies it to the end of the spool. For a large one, a system call is cheaper than its page faults."""
        size = len(frame)
        if size > _LARGE_FRAME_BYTES:
            try:
                return os.pwrite(self._spool.descriptor, frame, PAGE + self._chunk_start + self._position) == size
            except OSError:
                return False
        if self._position + size > len(self._chunk) and not self._map_chunk(size):
            return False
        self._chunk[self._position : self._position + size] = frame
        return True

    def _map_chunk(self, needed: int) -> bool:
        written = self._chunk_start + self._position
        position = written % PAGE
        for spare in (_CHUNK_BYTES, 0):
            start, length = written - position, (position + needed + spare + PAGE - 1) // PAGE * PAGE
            with contextlib.suppress(OSError):
                os.posix_fallocate(self._spool.descriptor, PAGE + start, length)
                chunk = mmap.mmap(self._spool.descriptor, length, offset=PAGE + start)
                self._chunk, self._chunk_start, self._position = chunk, start, position
                return True
        return False

    # The log writer

    def _start_writer(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._writer_starts = None, self._writer_starts + 1
        try:
            if self._writer_starts > _MAX_WRITER_STARTS:
                raise OSError(errno.ESRCH, "it keeps stopping")
            self._socket, theirs = socket.socketpair()
            # Opened anew, since a copy of our descriptor would keep our lock alive after us.
            with theirs, open(f"/proc/self/fd/{self._spool.descriptor}", "r+b", buffering=0) as file:
                descriptors = file.fileno(), theirs.fileno()
                arguments = LogWriter.__module__, self._spool.path, *map(str, descriptors)
                start_python("-S", "-m", *arguments, descriptors=descriptors)
        except OSError as error:
            self._own_writer = LogWriter(self._spool)
            self._report("writer", f"cannot start the log writer ({error}), so the job saves its log itself")

    def _listen(self, seconds: float) -> None:
        """Returns after that time, or when the log writer has done something."""
        counters = self.counters
        if self._own_writer:
            if not (self._own_writer.finish() if counters[spool.IS_CLOSING] else self._own_writer.save()):
                time.sleep(seconds)
            self._own_writer.look_around()
            counters[spool.STAGE] = max(counters[spool.STAGE], spool.HAS_TRIED)
        elif self._socket:
            self._socket.settimeout(seconds)
            try:
                is_alive = bool(self._socket.recv(4096))
            except (TimeoutError, BlockingIOError):
                is_alive = True
            except OSError:
                is_alive = False
            if not is_alive and counters[spool.STAGE] != spool.FINISHED and not self._is_hopeless():
                self._start_writer()

    def _wait(self, is_done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            if not self.counters[spool.IS_CLOSING]:
                self._spool_backlog()
            if self._socket and not is_done():
                with contextlib.suppress(OSError):
                    self._socket.send(b".", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            if is_done() or (left := deadline - time.monotonic()) <= 0:
                return
            self._listen(min(left, 0.1))
