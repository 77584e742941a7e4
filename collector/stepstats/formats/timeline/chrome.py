"""Chrome's JSON trace format."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from stepstats.formats.timeline.model import Slices, Timeline
from stepstats.trace.model import UNKNOWN
from stepstats.trace.table import Array

_CHUNK_ROWS = 1 << 15


class _Slice(msgspec.Struct, tag_field="ph", tag="X", gc=False):
    cat: str
    name: str
    pid: int
    tid: int
    ts: float
    dur: float
    args: Any


class _Flow(msgspec.Struct, gc=False):
    ph: str
    id: int
    pid: int
    tid: int
    ts: float
    cat: str = "launch"
    name: str = "launch"
    bp: str = "e"  # It belongs to the slice that is open, not to the next one.


def to_chrome(timeline: Timeline) -> Iterator[bytes]:
    """The file, in pieces. Microseconds since 1970 would lose their fractions, so times count from the first."""
    times = [each.start for each in timeline.slices] + [counter.time for counter in timeline.counters]
    origin = min((int(column.min()) for column in times), default=0)
    yield b'{"displayTimeUnit":"ns","baseTimeNanoseconds":%d,"traceEvents":[\n' % origin
    for index, events in enumerate(filter(None, _events(timeline, origin))):
        yield (b",\n" if index else b"") + msgspec.json.encode(events)[1:-1]
    yield b"\n]}\n"


def _events(timeline: Timeline, origin: int) -> Iterator[Sequence[object]]:
    # Perfetto reserves id 0, and takes a thread whose id is a process's for that process's main thread.
    pids = np.array([track.group + 1 for track in timeline.tracks])
    tids = np.arange(len(pids)) + len(timeline.groups) + 1
    for pid, name in enumerate(timeline.groups, 1):
        yield _description("process", name, pid, pid)
    for track, pid, tid in zip(timeline.tracks, pids.tolist(), tids.tolist(), strict=True):
        yield _description("thread", track.name, pid, tid)

    strings = np.array([None, *list(timeline.strings)[1:]], object)
    for slices in timeline.slices:
        arguments = msgspec.defstruct(
            "Arguments", [(key, Any, None) for key in (*slices.texts, *slices.numbers)], omit_defaults=True, gc=False
        )
        order = np.lexsort((-slices.end, slices.start))
        for first in range(0, len(order), _CHUNK_ROWS):
            rows = order[first : first + _CHUNK_ROWS]
            tracks, starts = slices.track[rows], slices.start[rows]
            place = pids[tracks].tolist(), tids[tracks].tolist(), ((starts - origin) / 1000).tolist()
            names = [name or "(unnamed)" for name in strings[slices.name[rows]].tolist()]
            durations = ((slices.end[rows] - starts) / 1000).tolist()
            columns = _argument_columns(slices, rows, strings)
            values = map(arguments, *columns) if columns else repeat({})
            events: list[object] = list(map(_Slice, repeat(slices.category), names, *place, durations, values))
            if slices.flow is not None:
                flows = map(_Flow, repeat("f" if slices.ends_flows else "s"), slices.flow[rows].tolist(), *place)
                # Each follows its own slice, or a reader could bind it to another that starts at the same time.
                events = [each for pair in zip(events, flows, strict=True) for each in pair[: 2 if pair[1].id else 1]]
            yield events

    for group, name, unit, times, levels in timeline.counters:
        for first in range(0, len(times), _CHUNK_ROWS):
            chunk = slice(first, first + _CHUNK_ROWS)
            yield [
                {"ph": "C", "name": name, "pid": group + 1, "ts": time, "args": {unit: level}}
                for time, level in zip(((times[chunk] - origin) / 1000).tolist(), levels[chunk].tolist(), strict=True)
            ]


def _argument_columns(slices: Slices, rows: Array, strings: Array) -> list[list[object]]:
    texts = [strings[column[rows]].tolist() for column in slices.texts.values()]
    numbers = (column[rows] for column in slices.numbers.values())
    return texts + [np.where(column == UNKNOWN, np.array(None), column).tolist() for column in numbers]


def _description(kind: str, name: str, pid: int, tid: int) -> list[object]:
    return [
        {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}},
        {"ph": "M", "name": f"{kind}_sort_index", "pid": pid, "tid": tid, "args": {"sort_index": tid}},
    ]
