"""The spool: a file in this machine's shared memory that holds the end of a log until it is in the run folder.

The job copies its frames into the spool, which takes no system call and outlives `kill -9`. A process of its own,
the log writer, copies them on to the log. After a page of counters, the spool has each byte at the same offset as
the log, so a copy can be repeated without harm, and a reader can join the two.

The log writer starts quickly because this imports so little.
"""

import contextlib
import errno
import io
import mmap
import os
import stat
from collections.abc import Iterator

FOLDERS = "/dev/shm", "/tmp"  # Not TMPDIR, which clusters often point at a network file system.
PREFIX = "stepstats-spool-"
PAGE = mmap.ALLOCATIONGRANULARITY

# The first page starts with these 64-bit integers. The job sets the first three and the last five, and the log writer
# the others.
(
    WRITTEN,  # The length of the log so far.
    IS_CLOSING,
    NEEDS_ROOM,
    SAVED,  # How much of it is in the log's file. The spool has at least all the rest.
    RELEASED,  # The spool no longer has the bytes before this.
    STAGE,
    ERROR,  # The errno of the latest attempt to save, or 0.
    LOG_INODE,
    LOG_DESCRIPTOR,  # In the log writer.
    WRITER_PID,
    IS_MOVED,  # The log is no longer at its path.
    HAS_DAEMON,
    REQUEST_COUNT,  # How often `stepstats trace` has asked. The next two describe its latest request.
    REQUEST_STEPS,  # 0 if the request could not be read.
    REQUEST_LEVEL,  # An index into coordination.REQUEST_LEVELS.
    DAEMON_PID,  # Of the process that holds the daemon's lock. It is looked up only where Yama makes it matter.
    HAS_HEARTBEAT,  # The next three are the heartbeat, which the job keeps up to date once there is a daemon.
    STEP,
    NODE,
    TICKS,  # It moves with any node or call of the model, in a step or not.
    IS_BETWEEN_CELLS,  # The loop ended with a notebook's cell, and no step has begun since.
) = range(21)
STARTING, RUNNING, HAS_TRIED, FINISHED = range(4)  # The values of STAGE.
_PATH_OFFSET = 256  # The rest of the page is the log's path.


class Spool:
    """Takes over the descriptor. Raises OSError."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor
        try:
            self._page = mmap.mmap(descriptor, PAGE)
        except (OSError, ValueError) as error:  # ValueError: the file is shorter than that.
            os.close(descriptor)
            raise OSError(*error.args) from error
        self.counters = memoryview(self._page).cast("q")

    @classmethod
    def create(cls, log_path: str) -> "Spool":
        *preferred, last = _paths(log_path)
        for path in preferred:
            with contextlib.suppress(OSError):
                return cls._create_at(path, log_path)
        return cls._create_at(last, log_path)

    @classmethod
    def _create_at(cls, path: str, log_path: str) -> "Spool":
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, PAGE)  # Touching a page that a full tmpfs cannot supply is fatal.
            os.pwrite(descriptor, os.fsencode(log_path)[: PAGE - _PATH_OFFSET], _PATH_OFFSET)
        except OSError:
            os.close(descriptor)
            os.unlink(path)
            raise
        return cls(path, descriptor)

    @classmethod
    def open(cls, path: str, owner: int) -> "Spool | None":
        """Anyone can make a file in these folders, so only a regular file of the log's owner counts."""
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and status.st_uid == owner:
                return cls(path, descriptor)
            os.close(descriptor)
        return None

    @classmethod
    def of_log(cls, log_path: str | os.PathLike[str], status: os.stat_result) -> "Spool | None":
        """None once the log is complete, on another machine, and for a copy of the log."""
        for path in _paths(log_path):
            if spool := cls.open(path, status.st_uid):
                if spool.counters[LOG_INODE] == inode_of(status):
                    return spool
                spool.close()
        return None

    @property
    def log_path(self) -> str:
        return os.fsdecode(self._page[_PATH_OFFSET:].rstrip(b"\0"))

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self.descriptor, max(end - start, 0), PAGE + start)

    def unsaved(self) -> tuple[int, bytes]:
        """How many bytes the log's file has for certain, and those that follow them."""
        while True:
            saved = self.counters[SAVED]
            rest = self.read(saved, self.counters[WRITTEN])
            if self.counters[RELEASED] <= saved:  # Or else the log writer took some away while we read.
                return saved, rest

    def close(self) -> None:
        counters, self.counters = self.counters, memoryview(bytearray(self._page)).cast("q")  # Their last values.
        counters.release()
        self._page.close()
        os.close(self.descriptor)


def inode_of(status: os.stat_result) -> int:
    return status.st_ino & (1 << 63) - 1


def all_spools() -> Iterator[str]:
    for folder in FOLDERS:
        with contextlib.suppress(OSError):
            yield from [os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(PREFIX)]


def _paths(log_path: str | os.PathLike[str]) -> list[str]:
    return [os.path.join(folder, PREFIX + os.path.basename(log_path)) for folder in FOLDERS]


def open_regular(path: str | os.PathLike[str], flags: int) -> int:
    """os.open for a shared folder, where any name may be a FIFO or a device, and opening or reading those can wait."""
    if stat.S_ISREG(os.stat(path).st_mode):
        descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):  # It may have been replaced meanwhile.
            return descriptor
        os.close(descriptor)
    raise OSError(errno.EINVAL, "not a regular file", os.fspath(path))


def open_log(path: str | os.PathLike[str]) -> io.BufferedReader:
    """The log, with whatever end of it is still in its spool."""
    file = io.FileIO(path, opener=open_regular)
    if (spool := Spool.of_log(path, os.fstat(file.fileno()))) is None:
        return io.BufferedReader(file)
    with contextlib.closing(spool):
        return joined(file, *spool.unsaved())


def joined(file: io.RawIOBase | io.BufferedIOBase, length: int, rest: bytes) -> io.BufferedReader:
    """A file of the first `length` bytes of `file`, and then `rest`."""
    return io.BufferedReader(_Joined(file, length, rest), 1 << 16)


class _Joined(io.RawIOBase):
    def __init__(self, file: io.RawIOBase | io.BufferedIOBase, length: int, rest: bytes) -> None:
        self._file, self._length, self._rest, self._position = file, length, memoryview(rest), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length + len(self._rest))[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if (in_file := self._length - self._position) > 0:
            self._file.seek(self._position)
            count = self._file.readinto(buffer[:in_file]) or 0
            if not count:  # The file was cut short by someone else, which reads as damage.
                count = min(in_file, len(buffer))
                buffer[:count] = bytes(count)
        else:
            piece = self._rest[-in_file : len(buffer) - in_file]
            buffer[: (count := len(piece))] = piece
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
