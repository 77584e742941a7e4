"""This process's file in the run folder."""

import os
import time
from pathlib import Path

from stepstats.formats.runlog.board import try_lock
from stepstats.formats.runlog.frames import FILE_HEADER, SUFFIX, frame_header


class LogFile:
    """Raises OSError. Unbuffered, so a frame survives the process as soon as append() returns."""

    def __init__(self, folder: Path, prefix: str, suffix: str = SUFFIX) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # Names sort by rank and start. Process ids repeat across containers, hence the random part.
        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.path = folder.absolute() / f"{prefix}-{started}-{os.urandom(4).hex()}{suffix}"
        self._file = open(self.path, "xb", buffering=0)  # noqa: SIM115
        self.size = 0
        try:
            # It tells watchers that we are alive. They leave an empty file alone, so no one else has it.
            try_lock(self._file.fileno())
            self._write(FILE_HEADER)
        except OSError:
            self._file.close()
            raise

    @property
    def readable_path(self) -> Path:
        """While the file is open, this reaches it even if its folder has been moved or removed."""
        return self.path if self._file.closed or self.path.exists() else Path(f"/proc/self/fd/{self._file.fileno()}")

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
