"""A log that its process writes directly, as a daemon does. A job must not wait, and goes through a spool."""

import contextlib
import os
import time
from pathlib import Path

from stepstats.formats.runlog.coordination import try_lock
from stepstats.formats.runlog.frames import FILE_HEADER, SUFFIX, frame_header

_MAX_BACKLOG_BYTES = 16 << 20  # About an hour of samples of eight GPUs.


def new_log_path(folder: Path, prefix: str, suffix: str = SUFFIX) -> Path:
    """Names sort by rank and start. Process ids repeat across containers, hence the random part."""
    started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    return folder.absolute() / f"{prefix}-{started}-{os.urandom(4).hex()}{suffix}"


class LogFile:
    """A frame survives the process once it is saved. What the disk refuses waits in a bounded backlog."""

    def __init__(self, folder: Path, prefix: str, suffix: str = SUFFIX) -> None:
        self.path = new_log_path(folder, prefix, suffix)
        self.error: OSError | None = None  # Of the latest attempt to save.
        self._descriptor: int | None = None
        self._backlog = bytearray(FILE_HEADER)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        self.save()

    @property
    def is_removed(self) -> bool:
        try:
            os.lstat(self.path)
        except OSError as error:
            return self._descriptor is not None and isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    @property
    def is_full(self) -> bool:
        """The backlog is, so append nothing until save() has worked."""
        return len(self._backlog) >= _MAX_BACKLOG_BYTES

    def append(self, payload: bytes) -> None:
        self._backlog += frame_header(payload) + payload
        self.save()

    def save(self) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                try_lock(self._descriptor)  # It tells watchers that we are alive.
            while self._backlog:
                del self._backlog[: os.writev(self._descriptor, [self._backlog])]
            self.error = None
        except OSError as error:
            self.error = error.with_traceback(None)

    def close(self) -> None:
        self.save()
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
