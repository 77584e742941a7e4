"""Perfetto's own trace format, which is smaller than Chrome's and keeps whole nanoseconds."""

from collections.abc import Iterator

import numpy as np

from stepstats.formats.column_encoding import Encoded, integers, messages
from stepstats.formats.timeline.model import Slices, Timeline
from stepstats.protos import PerfettoTrace
from stepstats.trace.model import UNKNOWN
from stepstats.trace.table import Array

_Packet, _Event, _Annotation = PerfettoTrace.Packet, PerfettoTrace.TrackEvent, PerfettoTrace.Annotation
_SEQUENCE = 1
_CHUNK_ROWS = 1 << 13


def to_perfetto(timeline: Timeline) -> Iterator[bytes]:
    """The file, in pieces. Uuids count from 1 through the groups, the tracks and the counters."""
    keys = [key for slices in timeline.slices for key in (*slices.texts, *slices.numbers)]
    key_ids = {key: index for index, key in enumerate(dict.fromkeys(keys), 1)}
    first_track = len(timeline.groups) + 1
    first_counter = first_track + len(timeline.tracks)
    yield _header(timeline, key_ids, first_track, first_counter).SerializeToString()

    for category, slices in enumerate(timeline.slices, 1):
        yield from _slices(slices, category, key_ids, first_track)
    for uuid, counter in enumerate(timeline.counters, first_counter):
        for first in range(0, len(counter.time), _CHUNK_ROWS):
            times, values = (column[first : first + _CHUNK_ROWS] for column in (counter.time, counter.value))
            yield _packets(
                times,
                integers(_Event, "type", np.full(len(times), _Event.COUNTER)),
                integers(_Event, "track_uuid", np.full(len(times), uuid)),
                integers(_Event, "counter_value", values),
            )


def _header(timeline: Timeline, key_ids: dict[str, int], first_track: int, first_counter: int) -> PerfettoTrace:
    header = PerfettoTrace()
    interned = header.packet.add(
        trusted_packet_sequence_id=_SEQUENCE, sequence_flags=_Packet.STATE_CLEARED
    ).interned_data
    for category, slices in enumerate(timeline.slices, 1):
        interned.event_categories.add(iid=category, name=slices.category)
    for key, iid in key_ids.items():
        interned.debug_annotation_names.add(iid=iid, name=key)
    strings = ["(unnamed)", *list(timeline.strings)[1:]]
    for entries, columns in (
        (interned.event_names, [slices.name for slices in timeline.slices]),
        (
            interned.debug_annotation_string_values,
            [each for slices in timeline.slices for each in slices.texts.values()],
        ),
    ):
        for string in np.flatnonzero(np.bincount(np.concatenate([[0], *columns]))).tolist():
            entries.add(iid=string + 1, name=strings[string])

    def add_track(uuid: int) -> PerfettoTrace.Track:
        track = header.packet.add(trusted_packet_sequence_id=_SEQUENCE).track_descriptor
        track.uuid = track.sibling_order_rank = uuid
        return track

    for uuid, name in enumerate(timeline.groups, 1):
        track = add_track(uuid)
        track.process.pid, track.process.process_name, track.child_ordering = uuid, name, track.EXPLICIT
    for uuid, (group, name) in enumerate(timeline.tracks, first_track):
        track = add_track(uuid)
        track.parent_uuid, track.name = group + 1, name
    for uuid, counter in enumerate(timeline.counters, first_counter):
        track = add_track(uuid)
        track.parent_uuid, track.name, track.counter.unit_name = counter.group + 1, counter.name, counter.unit
    return header


def _slices(slices: Slices, category: int, key_ids: dict[str, int], first_track: int) -> Iterator[bytes]:
    """A slice is an event at each of its ends, and an end closes the latest that is open on its track."""
    is_lasting = slices.end > slices.start
    rows = np.concatenate((np.flatnonzero(is_lasting), np.arange(len(is_lasting))))
    is_start = np.arange(len(rows)) >= is_lasting.sum()
    times = np.where(is_start, slices.start[rows], slices.end[rows])
    types = np.where(is_start, np.where(is_lasting[rows], _Event.SLICE_BEGIN, _Event.INSTANT), _Event.SLICE_END)
    order = np.lexsort((-slices.end[rows], is_start, times))

    for first in range(0, len(order), _CHUNK_ROWS):
        chunk = order[first : first + _CHUNK_ROWS]
        own, starts_here = rows[chunk], is_start[chunk]
        details = [
            integers(_Event, "category_iids", np.full(len(own), category)),
            integers(_Event, "name_iid", slices.name[own] + 1),
        ]
        for key, column in slices.texts.items():
            details.append(_annotations(key_ids[key], "string_value_iid", column[own] + 1).where(column[own] > 0))
        for key, column in slices.numbers.items():
            is_known = column[own] != UNKNOWN
            details.append(_annotations(key_ids[key], "int_value", np.where(is_known, column[own], 0)).where(is_known))
        if slices.flow is not None:
            field = "terminating_flow_ids" if slices.ends_flows else "flow_ids"
            details.append(integers(_Event, field, slices.flow[own]).where(slices.flow[own] > 0))
        yield _packets(
            times[chunk],
            integers(_Event, "type", types[chunk]),
            integers(_Event, "track_uuid", slices.track[own] + first_track),
            *(detail.where(starts_here) for detail in details),
        )


def _annotations(key_id: int, field: str, values: Array) -> Encoded:
    keys = integers(_Annotation, "name_iid", np.full(len(values), key_id))
    return messages(_Event, "debug_annotations", keys, integers(_Annotation, field, values))


def _packets(times: Array, *event_fields: Encoded) -> bytes:
    return messages(
        PerfettoTrace,
        "packet",
        integers(_Packet, "timestamp", times),
        integers(_Packet, "trusted_packet_sequence_id", np.full(len(times), _SEQUENCE)),
        integers(_Packet, "sequence_flags", np.full(len(times), _Packet.NEEDS_STATE)),
        messages(_Packet, "track_event", *event_fields),
    ).to_bytes()
