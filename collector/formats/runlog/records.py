"""The contents of frames, decoded but not yet linked to each other."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from collector.formats.runlog.frames import decode_payloads
from collector.formats.runlog.rows import DTYPES, MAX_NAMES, SAVED_HEADER, Section
from collector.trace.model import Names, NodeInfo, Note, Process, Saved, ThreadInfo
from collector.trace.table import Table

_Entry = TypeVar("_Entry")

_NAME_COLUMNS = {
    "strings": [
        (Section.STEPS, "error"),
        (Section.OUTPUTS, "allocator"),
        (Section.ALLOCATIONS, "allocator"),
        (Section.DEVICE_EVENTS, "name"),
    ],
    "nodes": [(Section.SPANS, "node")],
    "threads": [(Section.STEPS, "thread"), (Section.SPANS, "thread")],
}


@dataclass
class Records:
    tables: dict[Section, Table]
    saved: list[Saved]
    notes: list[Note]
    name_lines: bytes = b""

    @classmethod
    def decode(cls, payloads: Iterable[bytes]) -> "Records":
        contents = decode_payloads(payloads)
        tables = {
            section: Table.from_structured(np.frombuffer(contents[section], dtype)) for section, dtype in DTYPES.items()
        }
        notes = [Note(line["kind"], line["step"], line["body"]) for line in _lines(contents[Section.NOTES])]
        return cls(tables, list(_saved(contents[Section.SAVED])), notes, contents[Section.NAMES])

    def read_names(self) -> tuple[Process, Names]:
        """What a whole log defines. Names whose frames were damaged get a placeholder."""
        process = Process()
        strings, nodes, threads = {0: ""}, {0: NodeInfo("")}, {0: ThreadInfo("")}
        for line in _lines(self.name_lines):
            if "node" in line:
                nodes[line["node"]] = NodeInfo(line["name"], line["op"], tuple(line["inputs"]))
            elif "string" in line:
                strings[line["string"]] = line["text"]
            elif "thread" in line:
                threads[line["thread"]] = ThreadInfo(line["name"], line["native_id"], line["ident"])
            elif "pid" in line:
                process = Process(line["rank"], line["pid"], line["level"])
        return process, Names(
            self._filled("strings", strings, str),
            self._filled("nodes", nodes, NodeInfo),
            self._filled("threads", threads, ThreadInfo),
        )

    def _filled(self, kind: str, defined: dict[int, _Entry], lost: Callable[[str], _Entry]) -> list[_Entry]:
        used = (int(self.tables[section][column].max(initial=0)) for section, column in _NAME_COLUMNS[kind])
        highest = max(max(defined), *used)
        if highest >= MAX_NAMES:
            raise ValueError(f"it refers to more than {MAX_NAMES} {kind}")
        return [defined[i] if i in defined else lost(f"(lost name {i})") for i in range(highest + 1)]


def encode_line(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _lines(contents: bytes) -> list[Any]:
    lines: list[Any] = json.loads(b"[" + contents.rstrip(b"\n").replace(b"\n", b",") + b"]")
    return lines


def _saved(contents: bytes) -> Iterator[Saved]:
    position = 0
    while position < len(contents):
        step, length = SAVED_HEADER.unpack_from(contents, position)
        start = position + SAVED_HEADER.size
        position = start + length
        yield Saved(step, contents[start:position])
