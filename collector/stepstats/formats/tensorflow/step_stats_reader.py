"""Converts StepStats from any writer to the columns of a Trace."""

import dataclasses
import math
import mmap
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from stepstats.formats.tensorflow.message_columns import Columns, field_class
from stepstats.formats.tensorflow.step_stats_activities import Activities, Owners
from stepstats.formats.tensorflow.step_stats_records import HARDWARE_AND_OTHER, Batch, batches, check_times, decode
from stepstats.protos import NodeExecStats, TensorShapeProto
from stepstats.trace.devices import Row, parse_device
from stepstats.trace.model import MAX_RANK, UNKNOWN, NodeInfo, Saved, ThreadInfo, Trace
from stepstats.trace.table import Array, Groups, Table

__all__ = ["add_saved", "check_times"]

_Use, _Output = field_class(NodeExecStats, "memory"), field_class(NodeExecStats, "output")
_Change = field_class(_Use, "allocation_records")
_Entry = TypeVar("_Entry", bound=Hashable)

_GROWTH = 4
_MAPPED_BYTES = 1 << 20
_CHUNK_RECORDS = 1 << 13  # The parser is faster on what fits the processor's cache.
_TEMPORARY, _PERSISTENT = "memory_stats.temp_memory_size", "memory_stats.persistent_memory_size"
_PERSISTENT_IDS = "memory_stats.persistent_tensor_alloc_ids"
_USES = {
    "total_bytes": "total_bytes",
    "peak_bytes": "peak_bytes",
    "live_bytes": "live_bytes",
    "in_use_bytes": "allocator_bytes_in_use",
}
_BLOCK, _SHAPE = "tensor_description.allocation_description", "tensor_description.shape"
_OUTPUTS = {
    "slot": "slot",
    "dtype": "tensor_description.dtype",
    "bytes": f"{_BLOCK}.allocated_bytes",
    "allocation_id": f"{_BLOCK}.allocation_id",
    # Only outputs that come from here have these two. TensorFlow leaves `bytes` 0 for memory that it does not track.
    "requested_bytes": f"{_BLOCK}.requested_bytes",
    "address": f"{_BLOCK}.ptr",
}


def add_saved(trace: Trace, saved: Iterable[Saved]) -> None:
    """Append these records to the trace's tables. Its `steps` are left to the caller. Raises RecordError."""
    by_step: defaultdict[int, list[bytes]] = defaultdict(list)
    for step, step_stats in saved:
        by_step[step].append(step_stats)
    # Protobuf merges messages that are laid end to end.
    whole = [Saved(step, b"".join(pieces)) for step, pieces in by_step.items()]

    reader = _Reader(trace)
    for batch in batches(whole):
        reader.read(batch)
    trace.saved += whole
    trace.names = dataclasses.replace(
        trace.names, strings=reader.strings.entries, nodes=reader.nodes.entries, threads=reader.threads.entries
    )
    trace.spans = reader.spans.table()
    trace.outputs = reader.outputs.table()
    trace.memory = reader.memory.table()
    trace.allocations = reader.allocations.table()
    trace.device_events = reader.events.table()


class _Interned(Generic[_Entry]):
    """A copy of a list of names that can grow. The original may belong to a live collector."""

    def __init__(self, entries: list[_Entry]) -> None:
        self.entries = list(entries)
        self._ids = {entry: i for i, entry in enumerate(self.entries)}

    def id(self, entry: _Entry) -> int:
        found = self._ids.setdefault(entry, len(self.entries))
        if found == len(self.entries):
            self.entries.append(entry)
        return found

    def ids(self, entries: Iterable[_Entry]) -> Array:
        return np.fromiter(map(self.id, entries), np.int64)


class _Growing:
    """A copy of a table that can grow. Room that is never written takes no memory, so it is reserved generously."""

    def __init__(self, table: Table) -> None:
        self.count = self._room = len(table)
        self._columns = dict(table.columns)

    def add(self, count: int, **columns: Any) -> None:
        """A column may be one value for all rows. One that is left out is 0, and so is a new one in earlier rows."""
        end = self.count + count
        if end > self._room:
            self._room = _GROWTH * end
            for name, old in self._columns.items():
                self._columns[name] = _untouched((self._room, *old.shape[1:]), old.dtype)
                _write(self._columns[name][: self.count], old[: self.count])
        for name, column in columns.items() if count else ():
            if name not in self._columns:
                self._columns[name] = _untouched((self._room,), np.dtype(np.int64))
            _write(self._columns[name][self.count : end], column)
        self.count = end

    def table(self) -> Table:
        return Table({name: column[: self.count] for name, column in self._columns.items()})


def _untouched(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Zeros, axis by axis. NumPy's own would be pages that malloc had to clear, and that it would keep afterwards."""
    if (size := math.prod(shape) * dtype.itemsize) < _MAPPED_BYTES:
        return np.zeros(shape, dtype, order="F")
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape, order="F")


def _write(zeros: Array, values: Any) -> None:
    """Leaves untouched what stays 0, such as the axes that no tensor has."""
    if zeros.ndim > 1:
        for axis in range(zeros.shape[1]):
            _write(zeros[:, axis], values[:, axis])
    elif np.any(values):
        zeros[:] = values


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self.strings = _Interned(trace.names.strings)
        self.nodes = _Interned(trace.names.nodes)
        self.threads = _Interned(trace.names.threads)
        self.spans, self.outputs, self.memory, self.allocations, self.events = map(
            _Growing, (trace.spans, trace.outputs, trace.memory, trace.allocations, trace.device_events)
        )
        self._activities, self._kinds = Activities(), _Growing(Table({"kind": np.empty(0, np.int64)}))
        self._owners = Owners(self.nodes.entries, self._activities.kinds)
        self._node_ids: dict[tuple[bytes, bytes, str], int] = {}  # The key is a record's name, label and device.

    def read(self, batch: Batch) -> None:
        records = batch.in_rows(Row.NODES)
        rows = np.arange(len(records))
        records["span"] = self.spans.count + rows
        chunks = np.split(rows, rows[_CHUNK_RECORDS::_CHUNK_RECORDS])
        nodes, allocations = zip(*(self._read_executions(batch, records.take(chunk)) for chunk in chunks), strict=True)
        self._add_allocations(
            Table({name: np.concatenate([each[name] for each in allocations]) for name in allocations[0].columns})
        )
        if len(records) < len(batch.records):
            self._read_hardware(batch, records["step"], np.concatenate(nodes))

    def _read_executions(self, batch: Batch, records: Table) -> tuple[Array, Table]:
        """Returns their nodes and their allocations."""
        fields = decode(records, "thread_id", "memory", "output", _TEMPORARY, _PERSISTENT, _PERSISTENT_IDS)
        devices = np.array(batch.devices, object)[records["device"]]
        keys = zip(records["name"].tolist(), records["label"].tolist(), devices.tolist(), strict=True)
        known = self._node_ids.get
        nodes = np.array([known(key) or self._new_node(key) for key in keys], np.int64)

        lanes = records["step"], records["device"], fields.numbers("thread_id") & 0xFFFFFFFF
        groups = Groups(*lanes)
        firsts = zip(*(groups.first(column).tolist() for column in lanes), strict=True)
        threads = self.threads.ids(ThreadInfo(batch.thread_names.get(lane, ""), lane[2]) for lane in firsts)
        self.spans.add(
            len(records),
            **{name: records[name] for name in ("start", "end", "step")},
            self_ns=records["duration"],
            self_micros=records["micros"],
            node=nodes,
            thread=groups.spread(threads),
            flops=UNKNOWN,
            temporary_bytes=fields.numbers(_TEMPORARY),
            persistent_bytes=fields.numbers(_PERSISTENT),
            saved=True,
        )
        self._read_outputs(fields, records["span"])
        return nodes, self._read_memory(fields, records)

    def _new_node(self, key: tuple[bytes, bytes, str]) -> int:
        name = key[0].decode()
        op, _, inputs = key[1].decode().partition(f"{name} = ")[2].partition("(")
        inputs = inputs.removesuffix(")")
        info = NodeInfo(name, sys.intern(op), tuple(inputs.split(", ")) if inputs else (), key[2] or "unknown")
        self._node_ids[key] = node = self.nodes.id(info)
        return node

    def _string_ids(self, texts: Array) -> Array:
        ids = {text: self.strings.id(text.decode()) for text in dict.fromkeys(texts.tolist())}
        return np.fromiter(map(ids.__getitem__, texts.tolist()), np.int64, len(texts))

    def _read_memory(self, fields: Columns, records: Table) -> Table:
        messages, owners = fields.all_messages("memory")
        uses = Columns(_Use, messages, "allocator_name", "allocation_records", *_USES.values())
        allocators = self._string_ids(uses.texts("allocator_name"))
        figures = {column: uses.numbers(path) for column, path in _USES.items()}
        self.memory.add(len(owners), span=records["span"][owners], allocator=allocators, **figures)

        messages, of_use = uses.all_messages("allocation_records")
        changes = Columns(_Change, messages, "alloc_micros", "alloc_bytes")
        return Table(
            {
                "time": changes.numbers("alloc_micros") * 1000,
                "bytes": changes.numbers("alloc_bytes"),
                "allocator": allocators[of_use],
                **{name: records[name][owners[of_use]] for name in ("step", "span")},
            }
        )

    def _add_allocations(self, allocations: Table) -> None:
        """What was in use before the step is not recorded, so `in_use_bytes` counts from the step's start."""
        allocations = allocations.take(np.argsort(allocations["time"], kind="stable"))
        pools = Groups(allocations["step"], allocations["allocator"])
        self.allocations.add(
            len(allocations), **allocations.columns, in_use_bytes=np.maximum(pools.running_sum(allocations["bytes"]), 0)
        )

    def _read_outputs(self, fields: Columns, spans: Array) -> None:
        messages, owners = fields.all_messages("output")
        paths = *_OUTPUTS.values(), f"{_BLOCK}.allocator_name", f"{_SHAPE}.dim", f"{_SHAPE}.unknown_rank"
        outputs = Columns(_Output, messages, *paths)
        figures = {column: outputs.numbers(path) for column, path in _OUTPUTS.items()}

        messages, of_output = outputs.all_messages(f"{_SHAPE}.dim")
        sizes = Columns(TensorShapeProto.Dim, messages, "size").numbers("size")
        ranks = np.bincount(of_output, minlength=len(owners))
        axes = np.arange(len(sizes)) - (np.cumsum(ranks) - ranks)[of_output]
        dims, fits = np.zeros((len(owners), MAX_RANK), np.int64), axes < MAX_RANK
        dims[of_output[fits], axes[fits]] = sizes[fits]

        ids, of_record = fields.all_numbers(_PERSISTENT_IDS)
        blocks = Groups(np.append(owners, of_record), np.append(figures["allocation_id"], ids))
        is_listed = np.arange(len(owners) + len(ids)) >= len(owners)
        self.outputs.add(
            len(owners),
            span=spans[owners],
            rank=np.where((outputs.numbers(f"{_SHAPE}.unknown_rank") != 0) | (ranks > MAX_RANK), UNKNOWN, ranks),
            dims=dims,
            allocator=self._string_ids(outputs.texts(f"{_BLOCK}.allocator_name")),
            persistent=blocks.spread(blocks.max(is_listed))[: len(owners)] > 0,
            **figures,
        )

    def _read_hardware(self, batch: Batch, span_steps: Array, span_nodes: Array) -> None:
        records = batch.in_rows(*HARDWARE_AND_OTHER)
        decode(records)
        events = self._activities.among(records, batch.devices)
        added = self._activities.kinds[self._kinds.count :]
        devices = [parse_device(each.device) for each in added]
        self._kinds.add(
            len(added),
            kind=np.array([each.kind for each in added]),
            copy_kind=np.array([each.copy_kind for each in added]),
            name=self.strings.ids(each.kernel for each in added),
            host=self.strings.ids(device.task for device in devices),
            device=np.array([device.gpu for device in devices]),
            stream=np.array([device.stream for device in devices]),
            bytes=np.array([each.size for each in added]),
            on_stream_all=np.array([each.is_compute for each in added]),
        )

        owners, steps = np.zeros(len(events), np.int64), Groups(events["step"])
        by_step = np.argsort(span_steps, kind="stable")
        numbers = steps.first(events["step"])
        bounds = np.searchsorted(span_steps[by_step], (numbers, numbers + 1)).T.tolist()
        for rows, (first, end) in zip(np.split(steps.order, steps.starts[1:]), bounds, strict=False):
            owners[rows] = self._owners.of(events["activity"][rows], span_nodes[by_step[first:end]])
        self.events.add(
            len(events),
            start=events["start"],
            end=events["start"] + events["duration"],
            step=events["step"],
            node=owners,
            span=-1,
            saved=True,
            **self._kinds.table().take(events["activity"]).columns,
        )
