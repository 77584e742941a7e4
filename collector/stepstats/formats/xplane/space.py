"""All events of an XSpace as columns, with no Python object for an event."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stepstats.formats.building import ASSUMED_START_NS, check_times, for_distinct
from stepstats.formats.tensorflow.message_columns import Columns, field_class
from stepstats.protos import XEvent, XEventMetadata, XLine, XPlane, XSpace, XStat, XStatMetadata
from stepstats.trace.table import Array, Table, lookup, position_of, stacked

MAX_PLANES = 1024
ABSENT = np.iinfo(np.int64).min  # The number of an event that lacks the stat.

_EVENTS_IN_A_BATCH = 1 << 16  # Each stat is a Python object for as long as its batch is decoded.
_ABSOLUTE_FROM_NS = 10**17  # In 1973. Lines count from the profile's start, or in some old files from 1970.
_NUMBER_STATS = (
    *("correlation_id", "program_id", "run_id", "group_id", "step_num", "flops", "_pt", "_p", "_ct", "_c"),
    *("bytes_allocated", "allocation_bytes", "addr", "index_on_host"),
)
_TEXT_STATS = (
    *("hlo_op", "hlo_module", "name", "tf_op", "annotation", "level 0", "source", "hlo_category"),
    *("kernel_details", "memcpy_details", "memset_details", "allocator_name", "eager_op"),
)
_STAT_INDEX = {name: index for index, name in enumerate(_NUMBER_STATS + _TEXT_STATS)}


class Plane(NamedTuple):
    name: str
    stats: dict[str, Any]
    programs: dict[str, bytes]  # Serialized HloProtos, by "module(program id)".


class Line(NamedTuple):
    plane: int
    id: int
    name: str


class Space:
    """`events` has each one's `lane` (an index into `lines`), `start`, `end`, `name`, `short_name` and own `row`.

    Names and other text are indices into `texts`, where 0 is the empty text.
    """

    def __init__(self, contents: bytes) -> None:
        self.planes: list[Plane] = []
        self.lines: list[Line] = []
        self.texts = [""]
        self._text_ids = {b"": 0}
        # For each stat, tables of `row` and `value`. Later ones take precedence.
        self._stats: defaultdict[int, list[Table]] = defaultdict(list)
        self._batches = [Table(dict.fromkeys(("lane", "start", "end", "name", "short_name"), np.zeros(0, np.int64)))]
        self._count = 0

        planes, _ = Columns(XSpace, [contents], "planes").all_messages("planes")
        del contents
        if len(planes) > MAX_PLANES:
            raise ValueError(f"it has more than {MAX_PLANES:,} planes")
        for index in range(len(planes)):
            fields = Columns(XPlane, [planes[index]], "name", "lines", "event_metadata", "stat_metadata", "stats")
            planes[index] = None
            self._add_plane(fields)
        self.events = stacked(self._batches)
        self._batches.clear()
        self.events["row"] = np.arange(self._count)
        self._count_from_1970()

    def fact(self, name: str, kind: type) -> Any:
        """A stat of the first plane that has it, or None."""
        return next((plane.stats[name] for plane in self.planes if type(plane.stats.get(name)) is kind), None)

    def stat(self, name: str, events: Table) -> Array:
        """Each event's number or ABSENT; or for text, an index into `texts`."""
        column = np.full(self._count, 0 if name in _TEXT_STATS else ABSENT)
        for part in self._stats[_STAT_INDEX[name]]:
            column[part["row"]] = part["value"]
        result: Array = column[events["row"]]
        return result

    def matches(self, texts: Array, pattern: re.Pattern[str]) -> Array:
        """Whether each text starts with the pattern."""
        used = np.flatnonzero(np.bincount(texts))
        is_match = np.zeros(len(self.texts), bool)
        is_match[used] = [pattern.match(self.texts[text]) is not None for text in used.tolist()]
        result: Array = is_match[texts]
        return result

    def on_lines(self, plane_name: re.Pattern[str], line_name: str = "") -> Table:
        planes = [plane_name.match(plane.name) is not None for plane in self.planes]
        is_wanted = [planes[line.plane] and re.match(line_name, line.name) is not None for line in self.lines]
        return self.events.take(np.array(is_wanted, bool)[self.events["lane"]])

    def _add_plane(self, fields: Columns) -> None:
        stat_ids, stat_messages = _map_entries(fields, "stat_metadata")
        stat_names = Columns(XStatMetadata, stat_messages, "name").texts("name")
        stats = _StatNames(stat_ids, self._ids_of(stat_names), self.texts)
        kind_ids, kind_messages = _map_entries(fields, "event_metadata")
        described = Columns(XEventMetadata, kind_messages, "name", "display_name", "stats")
        names, short_names = (self._ids_of(described.texts(each)) for each in ("name", "display_name"))
        kinds = Table({"id": kind_ids, "name": names, "short_name": short_names})
        shared, owners = described.all_messages("stats")

        plane = Plane(_decoded(fields.texts("name")[0]), dict(stats.values(fields.all_messages("stats")[0])), {})
        if plane.name == "/host:metadata":
            for owner, (name, value) in zip(owners.tolist(), stats.values(shared), strict=True):
                if name == "Hlo Proto" and isinstance(value, bytes):
                    plane.programs[self.texts[names[owner]]] = value
        self.planes.append(plane)

        lines = Columns(XLine, fields.all_messages("lines")[0], "id", "name", "timestamp_ns", "events")
        first_lane, timestamps = len(self.lines), lines.numbers("timestamp_ns")
        for number, line_name in zip(lines.numbers("id").tolist(), lines.texts("name"), strict=True):
            self.lines.append(Line(len(self.planes) - 1, number, _decoded(line_name)))
        events, line_rows = lines.all_messages("events")
        del lines
        of_kinds = list(self._decode_stats(shared, owners, stats))
        for first in range(0, len(events), _EVENTS_IN_A_BATCH):
            batch = slice(first, first + _EVENTS_IN_A_BATCH)
            lanes = line_rows[batch]
            self._add_events(events[batch], first_lane + lanes, timestamps[lanes], kinds, of_kinds, stats)
            events[batch] = None

    def _add_events(
        self,
        messages: Array,
        lanes: Array,
        timestamps: Array,
        kinds: Table,
        stats_of_kinds: list[tuple[int, Table]],
        stats: "_StatNames",
    ) -> None:
        fields = Columns(XEvent, messages, "metadata_id", "offset_ps", "duration_ps", "stats", "num_occurrences")
        kind = position_of(fields.numbers("metadata_id"), kinds["id"])
        offsets, lengths = fields.numbers("offset_ps"), np.maximum(fields.numbers("duration_ps"), 0)
        starts = timestamps + offsets // 1000
        ends = starts + lengths // 1000 + (offsets % 1000 + lengths % 1000) // 1000
        names = {column: lookup(kinds[column], kind, 0) for column in ("name", "short_name")}
        is_timed = fields.numbers("num_occurrences") == 0  # The others are totals of several events.
        self._batches.append(Table({"lane": lanes, "start": starts, "end": ends, **names}).take(is_timed))

        rows = np.where(is_timed, self._count + np.cumsum(is_timed) - 1, -1)
        self._count += int(is_timed.sum())
        for stat, shared in stats_of_kinds:
            found = position_of(kind, shared["row"])
            self._keep(stat, rows[found >= 0], shared["value"][found[found >= 0]])
        for stat, own in self._decode_stats(*fields.all_messages("stats"), stats):
            self._keep(stat, rows[own["row"]], own["value"])

    def _keep(self, stat: int, rows: Array, values: Array) -> None:
        self._stats[stat].append(Table({"row": rows, "value": values}).take(rows >= 0))

    def _decode_stats(self, messages: Array, owners: Array, names: "_StatNames") -> Iterator[tuple[int, Table]]:
        """The wanted stats. Most are the same bytes in many events, and each is decoded once."""
        firsts: dict[bytes, int] = {}
        first_equal = np.fromiter(map(firsts.setdefault, messages, itertools.count()), np.int64, len(messages))
        distinct = np.empty(len(messages), np.int64)
        distinct[np.fromiter(firsts.values(), np.int64, len(firsts))] = np.arange(len(firsts))
        which = distinct[first_equal]

        fields = Columns(XStat, list(firsts), "metadata_id", "uint64_value", "int64_value", "str_value", "ref_value")
        stats = lookup(names.wanted, position_of(fields.numbers("metadata_id"), names.ids), -1)
        values = fields.numbers("uint64_value") | fields.numbers("int64_value")
        if len(of_text := np.flatnonzero(stats >= len(_NUMBER_STATS))):
            references = position_of(fields.numbers("ref_value")[of_text], names.ids)
            spelled = self._ids_of(fields.texts("str_value")[of_text])
            values[of_text] = np.where(spelled > 0, spelled, lookup(names.names, references, 0))
        stat_of_each = stats.astype(np.int8)[which]
        for stat in np.unique(stats[stats >= 0]).tolist():
            rows = np.flatnonzero(stat_of_each == stat)
            yield stat, Table({"row": owners[rows], "value": values[which[rows]]})

    def _ids_of(self, texts: Array) -> Array:
        for text in dict.fromkeys(texts):
            if text not in self._text_ids:
                self._text_ids[text] = len(self.texts)
                self.texts.append(_decoded(text))
        return np.fromiter(map(self._text_ids.__getitem__, texts), np.int64, len(texts))

    def _count_from_1970(self) -> None:
        events, began = self.events, self.fact("profile_start_time", int) or ASSUMED_START_NS
        check_times(np.array([began], object))
        shift = np.where(events["start"] < _ABSOLUTE_FROM_NS, began, 0)
        for column in ("start", "end"):
            events[column] += shift
            check_times(events[column])


class _StatNames:
    """What the ids of one plane's stats stand for: the name of a stat, or a text that a stat refers to."""

    def __init__(self, ids: Array, names: Array, texts: list[str]) -> None:
        self.ids, self.names = ids, names
        self.wanted = for_distinct(lambda name: _STAT_INDEX.get(texts[name], -1), names)
        self._texts = {number: texts[name] for number, name in zip(ids.tolist(), names.tolist(), strict=True)}

    def values(self, messages: Iterable[bytes]) -> Iterator[tuple[str, Any]]:
        """The name and the value of each of a few stats."""
        for stat in map(XStat.FromString, messages):
            field = stat.WhichOneof("value")
            value: Any = getattr(stat, field) if field else None
            if field == "ref_value":
                value = self._texts.get(value, "")
            yield self._texts.get(stat.metadata_id, ""), _decoded(value) if field == "str_value" else value


def _map_entries(plane: Columns, field: str) -> tuple[Array, Array]:
    entries = Columns(field_class(XPlane, field), plane.all_messages(field)[0], "key", "value")
    return entries.numbers("key"), entries.texts("value")


def _decoded(text: bytes) -> str:
    return text.decode(errors="replace")
