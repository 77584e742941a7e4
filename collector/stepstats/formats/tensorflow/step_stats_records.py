"""The records of serialized StepStats, as a table."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepstats.formats.tensorflow.message_columns import Columns, field_class
from stepstats.protos import DeviceStepStats, NodeExecStats, StepStats
from stepstats.trace.devices import Row, parse_device
from stepstats.trace.model import Saved
from stepstats.trace.table import Table

_BATCH_BYTES = 4 << 20  # Small steps are read together, because NumPy's overhead is by the call.
_TIMES = (
    *("all_start_micros", "op_end_rel_micros", "all_end_rel_micros"),
    *("all_start_nanos", "op_end_rel_nanos", "all_end_rel_nanos"),
)
# What tracers put after the node's name: "name:Op", "name#id=1#" and "name@@kernel".
_NAME_END = re.compile(r"[:#]|@@")
_MAX_NAME_ENDS = 256  # Trying each of them takes the square of their number.
_TOO_LATE = "the record of {!r} ends after the year 2262: do its *_micros fields hold nanoseconds?"
HARDWARE_AND_OTHER = Row.ALL_STREAMS, Row.STREAM, Row.COPIES, Row.OTHER


class RecordError(ValueError):
    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class Batch(NamedTuple):
    """Whole steps."""

    devices: list[str]
    records: Table  # It has each record's `step`, `device` and serialized `message`.
    thread_names: dict[tuple[int, int, int], str]  # The key is a step, a device and a thread.

    def in_rows(self, *rows: Row) -> Table:
        is_wanted = np.array([parse_device(device).row in rows for device in self.devices], bool)
        return self.records.take(is_wanted[self.records["device"]])


def batches(saved: Iterable[Saved], *rows: Row) -> Iterator[Batch]:
    """Yield batches with the records of these kinds of row, or of all kinds if none is given."""
    waiting, size = [], 0
    for step in saved:
        waiting.append(step)
        if (size := size + len(step.step_stats)) >= _BATCH_BYTES:
            yield _batch(waiting, rows or tuple(Row))
            waiting, size = [], 0
    if waiting:
        yield _batch(waiting, rows or tuple(Row))


def _batch(saved: list[Saved], rows: tuple[Row, ...]) -> Batch:
    entries, owners = Columns(StepStats, [each.step_stats for each in saved], "dev_stats").all_messages("dev_stats")
    steps = np.array([each.step for each in saved], np.int64)[owners]
    fields = Columns(DeviceStepStats, entries, "device", "node_stats", "thread_names")
    ids: dict[bytes, int] = {}
    devices = np.array([ids.setdefault(name, len(ids)) for name in fields.texts("device")], np.int64)
    is_wanted = np.array([parse_device(name.decode()).row in rows for name in ids], bool)[devices]
    if not is_wanted.all():
        steps, devices = steps[is_wanted], devices[is_wanted]
        fields = Columns(DeviceStepStats, entries[is_wanted], "device", "node_stats", "thread_names")

    del entries  # Each of these is a copy of the whole step.
    names, owners = fields.all_messages("thread_names")
    pairs = Columns(field_class(DeviceStepStats, "thread_names"), names, "key", "value")
    keys = zip(steps[owners].tolist(), devices[owners].tolist(), pairs.numbers("key").tolist(), strict=True)
    thread_names = dict(zip(keys, map(bytes.decode, pairs.texts("value")), strict=True))

    messages, owners = fields.all_messages("node_stats")
    records = Table({"step": steps[owners], "device": devices[owners], "message": messages})
    return Batch([name.decode() for name in ids], records, thread_names)


def decode(records: Table, *paths: str) -> Columns:
    """Adds to the table each record's `name` and `label` as bytes, and its times. Returns the further fields.

    `start`, `duration` and `end` are at the finest resolution that the record has. `micros` is the duration as
    TensorFlow's tools take it. Raises RecordError for times that the columns cannot hold.
    """
    fields = Columns(NodeExecStats, records["message"], "node_name", "timeline_label", *_TIMES, *paths)
    records["name"], records["label"] = fields.texts("node_name"), fields.texts("timeline_label")
    times = [fields.numbers(name) for name in _TIMES]
    pairs = list(zip(times[:3], times[3:], strict=True))
    start, duration, length = (np.maximum(np.where(nanos, nanos, micros * 1e3), 0) for micros, nanos in pairs)
    for row in np.flatnonzero(start + np.maximum(duration, length) >= 2.0**63)[:1]:
        raise RecordError(_TOO_LATE.format(records["name"][row].decode()), int(records["step"][row]))

    start, duration, length = (
        np.where(nanos, np.maximum(nanos, 0), np.maximum(micros, 0) * 1000) for micros, nanos in pairs
    )
    records["start"], records["duration"], records["end"] = start, duration, start + np.maximum(duration, length)
    records["micros"] = np.where(times[0] | times[1], np.maximum(times[1], 0), (duration + 500) // 1000)
    return fields


def check_times(record: NodeExecStats) -> None:
    """Raises ValueError for one record that decode() would refuse."""
    start = record.all_start_nanos or record.all_start_micros * 1000
    duration = record.op_end_rel_nanos or record.op_end_rel_micros * 1000
    length = record.all_end_rel_nanos or record.all_end_rel_micros * 1000
    if float(max(start, 0)) + max(duration, length, 0) >= 2.0**63:
        raise ValueError(_TOO_LATE.format(record.node_name))


def possible_owners(decorated_name: str) -> Sequence[str]:
    """The names of the nodes that a kernel's record may belong to, longest first."""
    if "#" not in decorated_name and "@" not in decorated_name and decorated_name.count(":") < 2:
        return decorated_name, decorated_name.partition(":")[0]
    ends = [match.start() for match in itertools.islice(_NAME_END.finditer(decorated_name), _MAX_NAME_ENDS)]
    return [decorated_name, *(decorated_name[:end] for end in reversed(ends))]
