"""From StepStats, whoever wrote them, to the columns of a Trace."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from collector.protos import DeviceStepStats, NodeExecStats, StepStats
from collector.trace.devices import DeviceName, Row, parse_device
from collector.trace.model import (
    COPY_KINDS,
    DEVICE_EVENT,
    MAX_RANK,
    MEMORY,
    NO_NODE,
    OUTPUT,
    SPAN,
    UNKNOWN,
    DeviceKind,
    NodeInfo,
    Phase,
    Saved,
    ThreadInfo,
    Trace,
)
from collector.trace.table import Table

# Starts the label of a hardware record that is the time between two CUDA events, not a kernel.
CUDA_EVENTS_LABEL = "cuda_events"

_Entry = TypeVar("_Entry", bound=Hashable)

# What tracers put after the node's name: "name:Op", "name#id=1#" and "name@@kernel".
_NAME_END = re.compile(r"[:#]|@@")
_TRANSFER = re.compile(r"(?:^|[:<])mem(?:cpy(\w?)(?:to|2)?(\w?)|(set))", re.IGNORECASE)
_TRANSFER_BYTES = re.compile(r"(\d{1,18}) bytes|num_bytes: ?(\d{1,18})")
_KERNEL_DETAILS = re.compile(r" (?:regs|grid):|@@")


def add_saved(trace: Trace, saved: Iterable[Saved]) -> None:
    """Append these records to the trace's tables. Its `steps` are left to the caller."""
    by_step: defaultdict[int, list[bytes]] = defaultdict(list)
    for step, step_stats in saved:
        by_step[step].append(step_stats)

    reader = _Reader(trace)
    for step, pieces in by_step.items():
        step_stats = b"".join(pieces)  # Protobuf merges messages that are laid end to end.
        reader.read_step(step, StepStats.FromString(step_stats))
        trace.saved.append(Saved(step, step_stats))

    trace.names = dataclasses.replace(
        trace.names, strings=list(reader.strings), nodes=list(reader.nodes), threads=list(reader.threads)
    )
    trace.spans = trace.spans.followed_by(Table.from_tuples(SPAN, reader.spans))
    trace.outputs = trace.outputs.followed_by(Table.from_tuples(OUTPUT, reader.outputs))
    trace.memory = trace.memory.followed_by(Table.from_tuples(MEMORY, reader.memory))
    trace.device_events = trace.device_events.followed_by(Table.from_tuples(DEVICE_EVENT, reader.events))


class _Interned(Generic[_Entry]):
    """A copy of a list of names that can grow. The original may belong to a live collector."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = list(entries)
        self._ids = {entry: i for i, entry in enumerate(self._entries)}

    def __iter__(self) -> Iterator[_Entry]:
        return iter(self._entries)

    def id(self, entry: _Entry) -> int:
        found = self._ids.setdefault(entry, len(self._entries))
        if found == len(self._entries):
            self._entries.append(entry)
        return found


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self.strings = _Interned(trace.names.strings)
        self.nodes = _Interned(trace.names.nodes)
        self.threads = _Interned(trace.names.threads)
        self.spans: list[tuple[Any, ...]] = []
        self.outputs: list[tuple[Any, ...]] = []
        self.memory: list[tuple[Any, ...]] = []
        self.events: list[tuple[Any, ...]] = []
        self._first_span = len(trace.spans)
        self._live_nodes = {node.name: i for i, node in enumerate(self.nodes) if i and not node.device}
        self._step = 0
        self._ran_on: defaultdict[str, dict[DeviceName, int]] = defaultdict(dict)  # Node ids, in this step.

    def read_step(self, step: int, step_stats: StepStats) -> None:
        self._step = step
        self._ran_on.clear()
        thread_names: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for entry in step_stats.dev_stats:
            thread_names[entry.device].update(entry.thread_names)

        gpus: defaultdict[tuple[str, int], list[DeviceStepStats]] = defaultdict(list)
        for entry in step_stats.dev_stats:
            device = parse_device(entry.device)
            if device.row is Row.NODES:
                for record in entry.node_stats:
                    name = thread_names[entry.device].get(record.thread_id, "")
                    self._read_execution(record, entry.device, ThreadInfo(name, record.thread_id))
            elif device.row is not Row.OTHER:
                gpus[device.task, device.gpu].append(entry)
        for entries in gpus.values():
            self._read_hardware(entries)

    def _read_execution(self, record: NodeExecStats, device: str, thread: ThreadInfo) -> None:
        name = record.node_name
        op, _, inputs = record.timeline_label.partition(f"{name} = ")[2].partition("(")
        inputs = inputs.removesuffix(")")
        node = self.nodes.id(NodeInfo(name, op, tuple(inputs.split(", ")) if inputs else (), device or "unknown"))
        self._ran_on[name][parse_device(device)] = node

        start, duration = _times(record)
        end = start + max(record.all_end_rel_nanos or record.all_end_rel_micros * 1000, duration)
        has_micros = record.all_start_micros or record.op_end_rel_micros
        micros = max(record.op_end_rel_micros, 0) if has_micros else (duration + 500) // 1000
        stats = record.memory_stats
        sizes = stats.temp_memory_size, stats.persistent_memory_size
        span = self._first_span + len(self.spans)
        self.spans.append(
            (start, end, duration, micros, self._step, node, self.threads.id(thread), UNKNOWN, *sizes, True)
        )
        for use in record.memory:
            figures = use.total_bytes, use.peak_bytes, use.live_bytes, use.allocator_bytes_in_use
            self.memory.append((span, self.strings.id(use.allocator_name), *figures))
        for output in record.output:
            tensor = output.tensor_description
            allocation = tensor.allocation_description
            dims = [dim.size for dim in tensor.shape.dim]
            rank = UNKNOWN if tensor.shape.unknown_rank or len(dims) > MAX_RANK else len(dims)
            self.outputs.append(
                (
                    *(span, output.slot, tensor.dtype, rank, (dims + [0] * MAX_RANK)[:MAX_RANK]),
                    *(allocation.allocated_bytes, allocation.allocation_id),
                    self.strings.id(allocation.allocator_name),
                    allocation.allocation_id in stats.persistent_tensor_alloc_ids,
                )
            )

    def _read_hardware(self, entries: list[DeviceStepStats]) -> None:
        """One event for each activity of a GPU, though its stream and `stream:all` or `memcpy` both list it."""
        listings: defaultdict[tuple[str, int, int], defaultdict[Row, list[tuple[NodeExecStats, str]]]]
        listings = defaultdict(lambda: defaultdict(list))
        for entry in entries:
            row = parse_device(entry.device).row
            for record in entry.node_stats:
                listings[record.node_name, *_times(record)][row].append((record, entry.device))

        for rows in listings.values():
            for i in range(max(map(len, rows.values()))):
                listed = {row: records[i] for row, records in rows.items() if i < len(records)}
                record, device = listed.get(Row.STREAM) or next(iter(listed.values()))
                self._read_activity(record, device, listed.keys())

    def _read_activity(self, record: NodeExecStats, device_name: str, rows: Iterable[Row]) -> None:
        device, label = parse_device(device_name), record.timeline_label
        kind, copy_kind, size = DeviceKind.KERNEL, "", 0
        name = _KERNEL_DETAILS.split(label, maxsplit=1)[0] or record.node_name
        transfer = _TRANSFER.search(record.node_name) or _TRANSFER.search(device_name)
        if label == CUDA_EVENTS_LABEL:
            kind = DeviceKind.INTERVAL
        elif Row.COPIES in rows or (transfer and Row.ALL_STREAMS not in rows):
            kind, name = DeviceKind.MEMSET if transfer and transfer[3] else DeviceKind.COPY, ""
            copy_kind = f"{transfer[1]}to{transfer[2]}" if transfer else ""
            size = int(found[1] or found[2]) if (found := _TRANSFER_BYTES.search(label)) else 0

        start, duration = _times(record)
        self.events.append(
            (
                *(start, start + duration, 0, kind),
                COPY_KINDS.index(copy_kind) if copy_kind in COPY_KINDS else 0,
                *(self.strings.id(name), self.strings.id(device.task), device.gpu, device.stream, size),
                *((0, 0, 0), (0, 0, 0), 0, 0, self._step, self._owner(record.node_name, device), -1),
                *(Row.ALL_STREAMS in rows, False, False, Phase.OTHER, True),
            )
        )

    def _owner(self, decorated_name: str, hardware: DeviceName) -> int:
        """The node with the longest name that the record's name starts with, on the best-matching device."""
        ends = [match.start() for match in _NAME_END.finditer(decorated_name)]
        for end in (len(decorated_name), *reversed(ends)):
            name = decorated_name[:end]
            candidates = [
                (device.gpu != hardware.gpu, node)
                for device, node in self._ran_on.get(name, {}).items()
                if hardware.task in ("", device.task) or not device.task
            ]
            if candidates:
                return min(candidates, key=lambda candidate: candidate[0])[1]
            if name in self._live_nodes:
                return self._live_nodes[name]
        return NO_NODE


def _times(record: NodeExecStats) -> tuple[int, int]:
    """Start and duration, at the finest resolution that the record has."""
    start = record.all_start_nanos or record.all_start_micros * 1000
    duration = record.op_end_rel_nanos or record.op_end_rel_micros * 1000
    return max(start, 0), max(duration, 0)


def check_times(record: NodeExecStats) -> None:
    """Raises ValueError for a record that the columns cannot hold."""
    start, duration = _times(record)
    if start + max(duration, record.all_end_rel_nanos, record.all_end_rel_micros * 1000) >= 1 << 63:
        raise ValueError(
            f"the record of {record.node_name!r} ends after the year 2262: do its *_micros fields hold nanoseconds?"
        )
