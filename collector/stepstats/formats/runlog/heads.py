"""What the first and the last frames of a log say, which is enough to tell its launch."""

import calendar
import contextlib
import re
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepstats.errors import InputError
from stepstats.formats.runlog.coordination import log_size
from stepstats.formats.runlog.frames import FILE_HEADER, FrameReader, decode_payloads
from stepstats.formats.runlog.reader import process_named_by, refusing_malformed
from stepstats.formats.runlog.records import spelt_out
from stepstats.formats.runlog.rows import DTYPES, Section
from stepstats.trace.model import Process
from stepstats.trace.table import Array

_HEAD_FRAMES, _HEAD_BYTES = 16, 1 << 16
_TAIL_BYTES = 1 << 14, 1 << 18, 1 << 22
_TIME_IN_NAME = re.compile(r"-(\d{8}T\d{6})Z-")


class LogHead(NamedTuple):
    path: Path
    process: Process
    started: int  # 0 if nothing says when.
    is_blank: bool = False  # Neither its process nor a step could be read.

    def ended(self) -> int:
        """When its last step ended. The file's own time would not survive a copy."""
        with contextlib.suppress(OSError, InputError, ValueError), refusing_malformed(self.path):
            size = log_size(self.path)
            for length in _TAIL_BYTES:
                frames = FrameReader(self.path)
                frames.seek(max(size - length, len(FILE_HEADER)))
                if len(steps := _steps(decode_payloads(frames.payloads()))):
                    return int(steps["end"].max())
                if length >= size:
                    break
        return self.started


def read_head(path: Path) -> LogHead:
    """Raises InputError and OSError, and never waits for a pipe."""
    from stepstats.formats.runlog.checks import definition  # It loads msgspec.

    process, first_step = process_named_by(path), 0
    with refusing_malformed(path):
        for payload in FrameReader(path).payloads(_HEAD_FRAMES, most_bytes=_HEAD_BYTES):
            sections = decode_payloads([payload])
            # torch.distributed may give the process another rank before its first step.
            lines = spelt_out(sections[Section.NAMES]).splitlines()
            for key, _, entry in (definition(line) for line in lines if b'"pid"' in line):
                if key == "pid":
                    process = entry
            if len(steps := _steps(sections)):
                first_step = int(steps["start"].min())
                break
    started = process.started or first_step or _time_in_name(path)
    return LogHead(path, process, started, is_blank=not (process.level or first_step))


def _steps(sections: list[bytes]) -> Array:
    return np.frombuffer(sections[Section.STEPS], DTYPES[Section.STEPS])


def _time_in_name(path: Path) -> int:
    with contextlib.suppress(ValueError):
        if found := _TIME_IN_NAME.search(path.name):
            return calendar.timegm(time.strptime(found[1], "%Y%m%dT%H%M%S")) * 1_000_000_000
    return 0
