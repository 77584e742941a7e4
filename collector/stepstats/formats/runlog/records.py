"""The contents of frames, decoded but not yet linked to each other."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from stepstats.formats.runlog.frames import decode_payloads
from stepstats.formats.runlog.rows import DTYPES, MAX_NAMES, SAVED_HEADER, Section
from stepstats.trace.model import Capture, KernelMap, Names, NodeInfo, Note, Process, Program, Saved, ThreadInfo
from stepstats.trace.table import Array, Table

_Entry = TypeVar("_Entry")

_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))")
_NAME_COLUMNS = {
    "strings": [
        (Section.STEPS, "error"),
        (Section.OUTPUTS, "allocator"),
        (Section.ALLOCATIONS, "allocator"),
        (Section.DEVICE_EVENTS, "name"),
        (Section.GPU_SAMPLES, "gpu"),
        (Section.ACTIVITIES, "name"),
        (Section.ACTIVITIES, "model"),
    ],
    "nodes": [(Section.SPANS, "node"), (Section.MARKS, "node")],
    "threads": [(Section.STEPS, "thread"), (Section.SPANS, "thread")],
}


@dataclass
class Records:
    rows: dict[Section, Array]  # Structured, as in the file.
    saved: list[Saved]
    notes: list[Note]
    name_lines: bytes = b""

    @classmethod
    def decode(cls, payloads: Iterable[bytes]) -> "Records":
        return cls.of(decode_payloads(payloads))

    @classmethod
    def of(cls, contents: list[bytes]) -> "Records":
        """From the contents of each section."""
        rows = {section: np.frombuffer(contents[section], dtype) for section, dtype in DTYPES.items()}
        notes = [Note(line["kind"], line["step"], line["body"]) for line in _lines(contents[Section.NOTES])]
        return cls(rows, list(_saved(contents[Section.SAVED])), notes, contents[Section.NAMES])

    def table(self, section: Section) -> Table:
        return Table.view_of(self.rows[section])

    def remove(self, section: Section, mask: Array) -> Array:
        """Returns the removed rows."""
        rows = self.rows[section]
        count = len(rows) - int(np.count_nonzero(mask))
        if not mask[:count].any():  # They are the last ones, as they usually are, so nothing need be copied.
            self.rows[section] = rows[:count]
            return rows[count:]
        self.rows[section] = rows.compress(~mask)
        return rows.compress(mask)

    def read_names(self) -> tuple[Process, Names]:
        """What a whole log defines."""
        names = Names()
        return self.add_names(Process(), names), names

    def add_names(self, process: Process, names: Names) -> Process:
        """Add what these frames define. Names whose frames were damaged get a placeholder.

        Whoever reads a file must call this before using the rows or the notes, since it also checks them.
        """
        from stepstats.formats.runlog import checks  # It loads msgspec, which the training process does not need.

        checks.check_rows(self.rows)
        self.notes = list(map(checks.sound_note, self.notes))

        strings: dict[int, str] = {}
        nodes: dict[int, NodeInfo] = {}
        threads: dict[int, ThreadInfo] = {}
        defined: dict[str, dict[int, Any]] = {"string": strings, "node": nodes, "thread": threads}
        defined |= {key: getattr(names, f"{key}s") for key in ("stack", "lesson", "capture", "program")}
        for key, number, entry in map(checks.definition, spelt_out(self.name_lines).splitlines()):
            if key == "pid":
                process = entry
            elif key:
                defined[key][number] = entry
        sequences: list[KernelMap | Capture | Program] = [
            *names.lessons.values(),
            *names.captures.values(),
            *names.programs.values(),
        ]
        last_owner = max((max(each.nodes, default=0) for each in sequences), default=0)
        last_owner = max([last_owner, *(max(each.marks, default=0) for each in names.lessons.values())])
        self._fill("strings", names.strings, strings, str)
        self._fill("nodes", names.nodes, nodes, NodeInfo, last_owner)
        self._fill("threads", names.threads, threads, ThreadInfo)
        return process

    def _fill(
        self,
        kind: str,
        entries: list[_Entry],
        defined: dict[int, _Entry],
        lost: Callable[[str], _Entry],
        also_used: int = 0,
    ) -> None:
        used = (int(self.rows[section][column].max(initial=0)) for section, column in _NAME_COLUMNS[kind])
        highest = max(max(defined, default=0), also_used, *used)
        if highest >= MAX_NAMES or min(defined, default=1) < 1:
            raise ValueError(f"it refers to {kind} outside the {MAX_NAMES} that there can be")
        entries += (defined.get(number) or lost(f"(lost name {number})") for number in range(len(entries), highest + 1))
        for number, entry in defined.items():
            entries[number] = entry


_encode_json = json.JSONEncoder(separators=(",", ":")).encode  # With options, json.dumps() makes one for each call.


def encode_line(**fields: object) -> bytes:
    return _encode_json(fields).encode() + b"\n"


def encode_saved(saved: Saved) -> bytes:
    return SAVED_HEADER.pack(saved.step, len(saved.step_stats)) + saved.step_stats


def _lines(contents: bytes) -> list[Any]:
    lines: list[Any] = json.loads("[" + spelt_out(contents).rstrip(b"\n").replace(b"\n", b",").decode() + "]")
    return lines


def spelt_out(lines: bytes) -> bytes:
    """Half a surrogate pair, which no output format takes, becomes the text of its escape."""
    return _ESCAPE.sub(lambda found: b"\\" + found[0] if found[1] else found[0], lines) if b"\\ud" in lines else lines


def _saved(contents: bytes) -> Iterator[Saved]:
    position = 0
    while position < len(contents):
        step, length = SAVED_HEADER.unpack_from(contents, position)
        start = position + SAVED_HEADER.size
        position = start + length
        yield Saved(step, contents[start:position])
