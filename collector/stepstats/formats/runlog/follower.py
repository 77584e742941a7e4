"""Reads a job's log of any length, finished or still growing, as a series of Traces of whole steps."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from stepstats.formats.runlog.batches import Batches
from stepstats.formats.runlog.frames import FrameReader, decode_payloads, section_parts
from stepstats.formats.runlog.reader import note_damage, refusing_malformed
from stepstats.formats.runlog.records import Records
from stepstats.formats.runlog.rows import Section
from stepstats.trace.model import Names, Note, Process, Trace
from stepstats.trace.table import Table

BATCH_BYTES = 16 << 20

_LASTING_NOTES = "gpu", "gpu_name"


class LogFollower:
    """Each read() goes on where the last one stopped. All methods raise InputError and OSError.

    To read only the end of a long log, call start_at() or skip_to() first.
    """

    def __init__(self, path: Path, *, waits_for_turn_ends: bool = False) -> None:
        """With `waits_for_turn_ends`, a step is held until the next one is in, so that its `turn_end` is known."""
        self.path, self.frames = path, FrameReader(path)
        self.process, self.names = Process(), Names()
        self.latest_notes: dict[str, Note] = {}  # By kind.
        self.is_behind = False  # The last read() stopped at its limit, before the end of the log.
        self._batches = Batches(self.process, self.names, waits_for_turn_ends=waits_for_turn_ends)
        self._may_start_inside_a_step = False

    @property
    def offset(self) -> int:
        """Where the next frame starts."""
        return self.frames.position

    @property
    def is_closed(self) -> bool:
        """Whether the job has closed its log, and all of it has been read."""
        return "closed" in self.latest_notes and not self.is_behind

    @property
    def turn_starts(self) -> Table:
        """Of the steps that the last read() saw. They end the turns of the steps that earlier calls returned."""
        return self._batches.turn_starts

    def start_at(self, offset: int, process: Process, names: Names, notes: Iterable[Note] = ()) -> None:
        """Goes on at the first frame from `offset`, given what the log has defined before it. Reads nothing else."""
        self.process, self.names = process, names
        self.latest_notes = {note.kind: note for note in notes}
        self._batches = Batches(process, names, waits_for_turn_ends=self._batches.waits_for_turn_ends)
        self.frames.seek(offset)
        self._may_start_inside_a_step = True

    def skip_to(self, offset: int) -> None:
        """Like start_at(), but takes the names and notes from the frames on the way. Their rows are not decoded."""
        while self.offset < offset:
            with refusing_malformed(self.path):
                payloads = self.frames.payloads(most_bytes=min(offset - self.offset, BATCH_BYTES))
                self._take_definitions(_joined(payloads, (Section.NAMES, Section.NOTES)))
            self._may_start_inside_a_step = True
            if self.frames.is_at_end:
                return

    def read(self, *, most_frames: int | None = None, most_bytes: int | None = None, has_ended: bool = False) -> Trace:
        """The steps whose records are now all in, with the notes that are new. All Traces share their `names`.

        `has_ended` says that the log will not grow, so that nothing is held back once its end is reached.
        """
        with refusing_malformed(self.path):
            payload = _joined(self.frames.payloads(most_frames, most_bytes=most_bytes), Section)
            self.is_behind = not self.frames.is_at_end
            notes = self._take_definitions(payload)
            self._batches.add_all([payload])
            trace = self._batches.take(final=self.is_closed or (has_ended and not self.is_behind))
        trace.notes = notes  # Only these have been checked.
        if self._may_start_inside_a_step and len(trace.steps):
            self._may_start_inside_a_step = False
            trace.steps["incomplete"][0] = True
        return trace

    def _take_definitions(self, payload: bytes) -> list[Note]:
        records = Records.decode([payload])
        self.process = self._batches.process = records.add_names(self.process, self.names)
        self.latest_notes |= {note.kind: note for note in records.notes}
        return records.notes


def read_log_in_batches(path: Path, batch_bytes: int = BATCH_BYTES) -> Iterator[Trace]:
    """The log as it is now. The Traces share their `names`, so be done with each before asking for the next."""
    follower = LogFollower(path, waits_for_turn_ends=True)
    while True:
        lasting = [note for kind, note in follower.latest_notes.items() if kind in _LASTING_NOTES]
        trace = follower.read(most_bytes=batch_bytes, has_ended=True)
        trace.notes[:0] = lasting
        if not follower.is_behind:
            note_damage(trace, follower.frames, path)
            yield trace
            return
        yield trace


def _joined(payloads: Iterator[bytes], sections: Iterable[Section]) -> bytes:
    """One payload with one section of each kind, which costs next to nothing to decode again."""
    contents = decode_payloads(payloads)
    return b"".join(part for each in sections if contents[each] for part in section_parts(each, contents[each]))
