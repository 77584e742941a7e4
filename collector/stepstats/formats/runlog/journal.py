"""Rows that wait for the next frame, and the names that they refer to."""

import logging
import re
import threading
from typing import TypeVar

from stepstats import text
from stepstats.formats.runlog.frames import SECTION_COUNT, Bytes, section_parts
from stepstats.formats.runlog.records import encode_line
from stepstats.formats.runlog.rows import MAX_NAMES, Section
from stepstats.trace.model import NO_NODE, NO_STEP, Capture, CodeLine, KernelMap, Names, NodeInfo, Program, ThreadInfo

OVERFLOW_NAME = "(too many names)"

_DISTINCT_THREADS = 1024
_MAX_PATH_LENGTH = 4096

# The key that defines each type of sequence in the log. Names holds the sequences under that key's plural.
_SEQUENCE_KEYS: dict[type, str] = {KernelMap: "lesson", Capture: "capture", Program: "program"}

logger = logging.getLogger("stepstats")

_Entry = TypeVar("_Entry", str, NodeInfo, ThreadInfo)
_OVERFLOW_NODE = NodeInfo(OVERFLOW_NAME)

# How a node was asked for: by name alone, or with an op and inputs.
NodeKey = str | NodeInfo


class Scope:
    """A node's place in the tree. The tree lets the hot path find a node's id with one dictionary lookup."""

    __slots__ = ("children", "id", "path")

    def __init__(self, node_id: int, path: str) -> None:
        self.id, self.path = node_id, path
        self.children: dict[NodeKey, Scope] = {}


class Journal:
    """Thread-safe, and adding a row takes no lock. Only one thread at a time may call take()."""

    def __init__(self) -> None:
        self.names = Names()
        self.root = Scope(NO_NODE, "")
        self.spans = bytearray()  # The SPANS rows: many and small, so they are joined as they come.
        self.pending: list[list[Bytes]] = [[] for _ in range(SECTION_COUNT)]  # The other rows.
        # So that NAMES defines whatever the rows taken before it refer to.
        self._names_last = list(enumerate(self.pending))[::-1]
        self.taken_bytes = [0] * SECTION_COUNT
        self._reported_topics: set[str] = set()
        self.lock = threading.RLock()  # For the names.
        self._string_ids = {"": 0}
        self._node_ids: dict[NodeInfo, int] = {}
        self._thread_ids: dict[ThreadInfo, int] = {}
        self._threads_added: list[threading.Thread] = []
        self._paths: set[str] = set()
        self._stack_ids: dict[tuple[CodeLine, ...], int] = {(): 0}
        self._other_definitions: list[bytes] = []

    def add(self, section: int, rows: bytes | memoryview) -> None:
        self.pending[section].append(rows)

    def take(self) -> bytes:
        """The payload of a frame with all that is pending. `taken_bytes` counts it by section."""
        parts: list[Bytes] = []
        if spans := self.spans[:]:  # Other threads go on appending.
            del self.spans[: len(spans)]
            self.taken_bytes[Section.SPANS] += len(spans)
            parts += section_parts(Section.SPANS, spans)
        for section, rows in self._names_last:
            if rows:
                taken = rows[:]
                del rows[: len(taken)]
                contents = taken[0] if len(taken) == 1 else b"".join(taken)
                self.taken_bytes[section] += len(contents)
                parts += section_parts(section, contents)
        return b"".join(parts)

    def note(self, kind: str, step: int, body: object) -> None:
        self.add(Section.NOTES, encode_line(kind=kind, step=step, body=body))

    def report(self, topic: str, message: str) -> None:
        """Tell the user, once for each topic. By logging: a warning can be turned into an exception."""
        if topic not in self._reported_topics:
            self._reported_topics.add(topic)
            self.note("message", NO_STEP, message)
            logger.warning("stepstats: %s", text.printable(message))

    def string_id(self, string: str) -> int:
        if (found := self._string_ids.get(string)) is not None:
            return found
        return self._intern("string", self._string_ids, self.names.strings, _valid(string), OVERFLOW_NAME)

    def thread_id(self, thread: threading.Thread) -> int:
        ident = (thread.ident or 0) & 0xFFFFFFFF
        is_helper = type(thread).__name__ == "_DummyThread"  # What Python makes up for a thread it did not start.
        info = ThreadInfo(_valid(thread.name), thread.native_id or 0, ident, is_helper)
        if len(self.names.threads) > _DISTINCT_THREADS and info not in self._thread_ids:
            # A program that starts threads in every step would grow the table for ever. Idents are reused.
            info = ThreadInfo(re.sub(r"\d+", "N", info.name), ident, ident, is_helper)
        return self.id_of_thread(info)

    def id_of_thread(self, info: ThreadInfo) -> int:
        return self._intern("thread", self._thread_ids, self.names.threads, info, ThreadInfo(OVERFLOW_NAME))

    def node_id(self, info: NodeInfo) -> int:
        if (found := self._node_ids.get(info)) is not None:
            return found
        if not (info.name + "".join(info.inputs)).isascii():
            info = info._replace(name=_valid(info.name), inputs=tuple(map(_valid, info.inputs)))
        return self._intern("node", self._node_ids, self.names.nodes, info, _OVERFLOW_NODE)

    def stack_id(self, lines: tuple[CodeLine, ...]) -> int:
        with self.lock:
            if lines not in self._stack_ids:
                self._stack_ids[lines] = number = len(self._stack_ids)
                self.names.stacks[number] = valid = tuple(line._replace(file=_valid(line.file)) for line in lines)
                self._define_other(stack=number, lines=valid)
            return self._stack_ids[lines]

    def add_sequence(self, sequence: KernelMap | Capture | Program) -> int:
        """Returns its id."""
        kind = _SEQUENCE_KEYS[type(sequence)]
        with self.lock:
            known = getattr(self.names, f"{kind}s")
            number = len(known) + 1
            self._define_other(**{kind: number}, **sequence._asdict())
            setattr(self.names, f"{kind}s", known | {number: sequence})  # Another thread may be going through it.
        return number

    def add_threads(self, threads: list[threading.Thread]) -> None:
        if threads != self._threads_added:
            self._threads_added = threads
            for thread in threads:
                self.thread_id(thread)

    def child_scope(self, parent: Scope, key: NodeKey) -> Scope:
        name, op, inputs, *_ = key if isinstance(key, NodeInfo) else NodeInfo(key)
        if not isinstance(name, str):
            raise TypeError(f"a node's name must be a string, not {type(name).__name__}")
        if not name:
            raise ValueError("a node's name must not be empty")
        path = _valid(f"{parent.path}/{name}" if parent.path else name)
        info = NodeInfo(path, _valid(op), tuple(self._resolve(_valid(each), parent.path) for each in inputs))
        if len(path) > _MAX_PATH_LENGTH or parent.path == OVERFLOW_NAME:
            self.report("node names", f"a node's path is too long, as when a generator yields inside it: {path[:80]}")
            info = NodeInfo(OVERFLOW_NAME)
        node_id = self.node_id(info)
        if self.names.nodes[node_id].name == OVERFLOW_NAME:
            return Scope(node_id, OVERFLOW_NAME)
        self._paths.add(path)
        return parent.children.setdefault(key, Scope(node_id, path))

    def repeat_names(self) -> None:
        names = self.names
        for kind, entries in (("string", names.strings), ("node", names.nodes), ("thread", names.threads)):
            for number in range(1, len(entries)):
                self._define(kind, number, entries[number])
        self.pending[Section.NAMES] += self._other_definitions

    def _define_other(self, **fields: object) -> None:
        self._other_definitions.append(line := encode_line(**fields))
        self.add(Section.NAMES, line)

    def _define(self, kind: str, number: int, entry: str | NodeInfo | ThreadInfo) -> None:
        fields = {"text": entry} if isinstance(entry, str) else entry._asdict()
        fields.pop("device", None)
        if isinstance(entry, NodeInfo) and not entry.is_op:
            fields = {key: fields[key] for key in ("name", "op", "inputs")}
        self.add(Section.NAMES, encode_line(**{kind: number}, **fields))

    def _resolve(self, reference: str, scope: str) -> str:
        """An input names the nearest node that has run, looking outwards from the consumer's scope."""
        control, name = ("^", reference[1:]) if reference.startswith("^") else ("", reference)
        while scope:
            path = f"{scope}/{name}"
            if path in self._paths or path.rpartition(":")[0] in self._paths:
                return control + path
            scope = scope.rpartition("/")[0]
        return reference

    def _intern(self, kind: str, ids: dict[_Entry, int], entries: list[_Entry], entry: _Entry, overflow: _Entry) -> int:
        with self.lock:
            if len(entries) >= MAX_NAMES - 1 and entry not in ids:
                self.report(f"{kind} names", f"over {MAX_NAMES - 2} {kind} names; the rest are {OVERFLOW_NAME}")
                entry = overflow
            if entry not in ids:
                self._define(kind, len(entries), entry)
                entries.append(entry)
                ids[entry] = len(entries) - 1
            return ids[entry]


def _valid(string: str) -> str:
    """Protobuf refuses lone surrogates, which is how Python holds bytes that are not UTF-8."""
    return string.encode(errors="backslashreplace").decode()
