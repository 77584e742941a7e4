"""Reads a log of any length as a series of Traces of whole steps."""

from collections.abc import Iterator
from pathlib import Path

from stepstats.formats.runlog.batches import Batches
from stepstats.formats.runlog.frames import FrameReader, decode_payloads, section_parts
from stepstats.formats.runlog.reader import note_damage, refusing_malformed
from stepstats.formats.runlog.records import Records
from stepstats.trace.model import Names, Note, Process, Trace

BATCH_BYTES = 16 << 20

_LASTING_NOTES = "gpu", "gpu_name"


def read_log_in_batches(path: Path, batch_bytes: int = BATCH_BYTES) -> Iterator[Trace]:
    """The Traces share their `names`, so be done with each before asking for the next."""
    frames, names = FrameReader(path), Names()
    batches, payloads = Batches(Process(), names, waits_for_turn_ends=True), frames.payloads()
    lasting: dict[str, Note] = {}
    is_last = False
    while not is_last:
        with refusing_malformed(path):
            payload = _joined(_next_payloads(payloads, batch_bytes))
            is_last = frames.is_at_end
            records = Records.decode([payload])
            batches.process = records.add_names(batches.process, names)
            batches.add_all([payload])
            trace = batches.take(final=is_last)
        trace.notes = [*lasting.values(), *records.notes]  # Only these have been checked.
        lasting = {note.kind: note for note in trace.notes if note.kind in _LASTING_NOTES}
        if is_last:
            note_damage(trace, frames, path)
        yield trace


def _next_payloads(payloads: Iterator[bytes], size: int) -> Iterator[bytes]:
    for payload in payloads:
        yield payload
        if (size := size - len(payload)) <= 0:
            return


def _joined(payloads: Iterator[bytes]) -> bytes:
    """With one section of each kind, it costs next to nothing to decode again."""
    sections = enumerate(decode_payloads(payloads))
    return b"".join(part for section, contents in sections if contents for part in section_parts(section, contents))
