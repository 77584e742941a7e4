"""A log that its process writes directly, as a daemon does. A job must not wait, and goes through a spool."""

import os
import time
from pathlib import Path

from stepstats.formats.runlog.board import try_lock
from stepstats.formats.runlog.frames import FILE_HEADER, SUFFIX, frame_header


def new_log_path(folder: Path, prefix: str, suffix: str = SUFFIX) -> Path:
    """Names sort by rank and start. Process ids repeat across containers, hence the random part."""
    started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    return folder.absolute() / f"{prefix}-{started}-{os.urandom(4).hex()}{suffix}"


class LogFile:
    """Raises OSError. Unbuffered, so a frame survives the process as soon as append() returns."""

    def __init__(self, folder: Path, prefix: str, suffix: str = SUFFIX) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = new_log_path(folder, prefix, suffix)
        self._file = open(self.path, "xb", buffering=0)  # noqa: SIM115
        self.size = 0
        try:
            # It tells watchers that we are alive. They leave an empty file alone, so no one else has it.
            try_lock(self._file.fileno())
            self._write(FILE_HEADER)
        except OSError:
            self._file.close()
            raise

    def append(self, payload: bytes) -> None:
        self._write(frame_header(payload), payload)

    def close(self) -> None:
        self._file.close()

    def _write(self, header: bytes, payload: bytes = b"") -> None:
        size = len(header) + len(payload)
        written = os.writev(self._file.fileno(), (header, payload))
        while written < size:
            written += self._file.write((header + payload)[written:])
        self.size += size
