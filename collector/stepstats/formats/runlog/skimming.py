"""Counts the steps in a stretch of a log without decoding it, many times faster than reading it frame by frame."""

import zlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from stepstats.formats.runlog.frames import FRAME_HEADER_BYTES, MARKER, section_parts
from stepstats.formats.runlog.records import Records
from stepstats.formats.runlog.rows import BEGAN_BEHIND, DTYPES, ENDED_BEHIND, WITHDRAWN, Section
from stepstats.formats.runlog.turns import turn_ends, turn_starts
from stepstats.trace.model import NO_STEP, Level, Trace
from stepstats.trace.steps import step_periods
from stepstats.trace.table import Array, Table

_MOST_SECTIONS = 64  # In one frame. A job writes at most two of each kind.
_MAX_WASTE_RATIO = 4  # Frames inside frames would take the square of their size to check.
_COUNTED = Section.STEPS, Section.PHASES, Section.GPU_STEPS
_NO_RECORDS = Trace()


@dataclass
class SkippedSteps:
    """What is known of the steps that were passed over."""

    count: int = 0
    first_start: int | None = None
    total_ns: int = 0  # Of their periods.
    longest_gap_ns: int = 0  # From the end of one step to the end of the next.
    dropped_records: int = 0
    highest_number: int = NO_STEP
    # For each detailed level, the number of its latest step, and the offset from which that step can be read.
    detailed: dict[int, tuple[int, int]] = field(default_factory=dict)


class _Sections(NamedTuple):
    kind: Array
    start: Array
    length: Array
    frame_end: Array


class Stretch:
    """Bytes of a log that begin at a frame. Damaged frames are left out. Raises ValueError for malformed ones."""

    def __init__(self, contents: bytes, offset: int) -> None:
        self._contents, self._offset = contents, offset
        self._bytes = np.frombuffer(contents, np.uint8)
        # The 32-bit integer at each byte.
        self._words: Array = np.ndarray((max(len(contents) - 3, 0),), "<u4", contents, strides=(1,))
        self._sections = self._find_sections(*self._find_payloads())
        self._rows = {section: self._rows_of(section) for section in _COUNTED}
        self.step_ends = self._rows[Section.STEPS][1]  # For each step's row, where its frame ends.

    def definitions(self, end: int) -> bytes:
        """A payload with the names and the notes of the frames up to `end`."""
        kind, start, length, frame_end = self._sections
        found = np.flatnonzero((kind <= Section.NOTES) & (frame_end <= end))
        pieces = zip(kind[found].tolist(), start[found].tolist(), length[found].tolist(), strict=True)
        return b"".join(
            part for section, at, size in pieces for part in section_parts(section, self._contents[at : at + size])
        )

    def count_steps(self, end: int, skipped: SkippedSteps) -> None:
        """Adds those in the frames up to `end`. The step after them tells where the last one's turn ended."""
        (rows, frame_ends), (gpu_rows, gpu_frame_ends) = self._rows[Section.STEPS], self._rows[Section.GPU_STEPS]
        records = Records({section: own for section, (own, _) in self._rows.items()}, [], [])
        starts = turn_starts(records)
        steps = Table({name: rows[name] for name in ("number", "start", "end", "input_wait_ns", "level", "flags")})
        steps["is_skipped"], steps["begins_at"] = frame_ends <= end, np.append(0, frame_ends[:-1])
        kept = np.flatnonzero(rows["flags"] & WITHDRAWN == 0)
        steps = steps.take(kept[np.unique(rows["number"][kept], return_index=True)[1]])
        steps["began_behind"], steps["ended_behind"] = (
            steps["flags"] & bit > 0 for bit in (BEGAN_BEHIND, ENDED_BEHIND)
        )
        steps["turn_end"] = turn_ends(steps, starts)
        periods = step_periods(replace(_NO_RECORDS, steps=steps, phases=records.table(Section.PHASES)))

        is_skipped = steps["is_skipped"]
        if skipped.first_start is None:
            skipped.first_start = int(rows["start"][0])
        skipped.count += int(is_skipped.sum())
        skipped.total_ns += int(periods[is_skipped].sum())
        skipped.longest_gap_ns = int(np.diff(steps["end"]).max(initial=skipped.longest_gap_ns))
        skipped.dropped_records += int(gpu_rows["dropped"][gpu_frame_ends <= end].sum())
        skipped.highest_number = int(rows["number"][frame_ends <= end].max(initial=skipped.highest_number))
        for level in (Level.KERNELS, Level.OPS):
            for row in np.flatnonzero(is_skipped & (steps["level"] == level))[-1:]:
                skipped.detailed[level] = int(steps["number"][row]), self._offset + int(steps["begins_at"][row])

    def _find_payloads(self) -> tuple[Array, Array]:
        """Where the payload of each intact frame starts and ends."""
        size, words = len(self._contents), self._words
        frames = np.flatnonzero(self._bytes[: max(size - FRAME_HEADER_BYTES + 1, 0)] == MARKER[0])
        frames = frames[words[frames] == int.from_bytes(MARKER, "little")]
        frames = frames[frames + FRAME_HEADER_BYTES + words[frames + 4] <= size]
        starts = frames + FRAME_HEADER_BYTES
        ends = starts + words[frames + 4]
        if (ends - starts).sum() > _MAX_WASTE_RATIO * size:
            return starts[:0], ends[:0]
        contents, crc32 = self._contents, zlib.crc32
        checksums = [crc32(contents[start:end]) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        is_intact = np.array(checksums, np.uint32) == words[frames + 8]
        starts, ends = starts[is_intact], ends[is_intact]
        is_outermost = starts > np.maximum.accumulate(np.append(0, ends))[:-1]  # What is saved can hold any bytes.
        return starts[is_outermost], ends[is_outermost]

    def _find_sections(self, positions: Array, ends: Array) -> _Sections:
        """Each round takes one more section from every frame."""
        rounds = [(positions[:0],) * 3]
        while (has_more := positions < ends).any():
            positions, ends = positions[has_more], ends[has_more]
            headers = self._words[positions].astype(np.int64)
            rounds.append((headers, positions + 4, ends))
            positions = positions + 4 + (headers >> 4)
            if (positions > ends).any() or len(rounds) > _MOST_SECTIONS:
                raise ValueError("the sections of a frame do not fit it")
        headers, starts, frame_ends = map(np.concatenate, zip(*rounds, strict=True))
        order = starts.argsort(kind="stable")
        return _Sections(headers[order] & 15, starts[order], headers[order] >> 4, frame_ends[order])

    def _rows_of(self, section: Section) -> tuple[Array, Array]:
        """Its rows, and where the frame of each one ends."""
        kind, start, length, frame_end = self._sections
        dtype, found = DTYPES[section], np.flatnonzero(kind == section)
        if not len(found):
            return np.empty(0, dtype), found
        counts, size = length[found] // dtype.itemsize, dtype.itemsize
        offsets = np.repeat(start[found] - (counts.cumsum() - counts) * size, counts) + np.arange(counts.sum()) * size
        at_each_byte: Array = np.ndarray((len(self._contents) - size + 1,), f"V{size}", self._contents, strides=(1,))
        return at_each_byte[offsets].view(dtype), np.repeat(frame_end[found], counts)
