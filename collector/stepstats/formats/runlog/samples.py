"""A daemon's log: its samples of the machine, and its alerts. It has the framing of a job's log."""

import os
from pathlib import Path

from stepstats.formats.runlog.frames import FrameReader
from stepstats.formats.runlog.reader import refusing_malformed
from stepstats.formats.runlog.records import Records
from stepstats.formats.runlog.rows import Section
from stepstats.trace.model import Names, Process, Samples
from stepstats.trace.table import Table


class SamplesReader:
    """Each read() goes on where the last one stopped."""

    def __init__(self, path: Path) -> None:
        self._frames, self._process, self._names = FrameReader(path), Process(), Names()
        self._size, self._is_behind = 0, False

    @property
    def skipped_bytes(self) -> int:
        """Those that are damaged, or after the last frame that was read."""
        return self._frames.damaged_bytes + self._frames.tail_bytes

    def has_grown(self) -> bool:
        return self._is_behind or os.stat(self._frames.path).st_size != self._size

    def read(self, most_frames: int | None = None) -> Samples:
        self._size = os.stat(self._frames.path).st_size
        payloads = list(self._frames.payloads(most_frames))
        self._is_behind = len(payloads) == most_frames
        return self.decode(payloads)

    def decode(self, payloads: list[bytes]) -> Samples:
        with refusing_malformed(os.fspath(self._frames.path)):
            records = Records.decode(payloads)
            self._process = records.add_names(self._process, self._names)
        gpus, hosts = (
            Table.from_structured(records.rows[each]) for each in (Section.GPU_SAMPLES, Section.HOST_SAMPLES)
        )
        return Samples(self._process, self._names.strings, gpus, hosts, records.notes)
