"""The kernels and transfers among the records of StepStats."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from stepstats.formats.tensorflow.step_stats_records import possible_owners
from stepstats.trace.devices import Row, parse_device
from stepstats.trace.model import COPY_KINDS, NO_NODE, DeviceKind, NodeInfo
from stepstats.trace.table import Array, Groups, Table

# Starts the label of a hardware record that is the time between two CUDA events, not a kernel.
CUDA_EVENTS_LABEL = "cuda_events"

_TRANSFER = re.compile(r"(?:^|[:<])mem(?:cpy(\w?)(?:to|2)?(\w?)|(set))", re.IGNORECASE)
_TRANSFER_BYTES = re.compile(r"(\d{1,18}) bytes|num_bytes: ?(\d{1,18})")
_KERNEL_DETAILS = re.compile(r" (?:regs|grid):|@@")


class Activity(NamedTuple):
    record_name: str
    label: str
    device: str
    is_compute: bool  # `stream:all` lists it.
    kind: DeviceKind
    kernel: str = ""
    copy_kind: int = 0
    size: int = 0


class Activities:
    """`kinds` has each different activity once, however many steps repeat it."""

    def __init__(self) -> None:
        self.kinds: list[Activity] = []
        self._places: dict[tuple[bytes, bytes, str, bool, bool], int] = {}

    def among(self, records: Table, device_names: list[str]) -> Table:
        """A row for each thing that a GPU did, though its stream and `stream:all` or `memcpy` both list it.

        The rows are some of the decoded `records`, and their `activity` is a place in `kinds`.
        """
        devices = [parse_device(name) for name in device_names]
        gpu_ids: dict[tuple[str, int], int] = {}
        gpus = np.array([gpu_ids.setdefault((each.task, each.gpu), len(gpu_ids)) for each in devices], np.int64)
        rows = np.array([each.row.value for each in devices], np.int64)[records["device"]]
        records, rows = records.take(rows != Row.OTHER.value), rows[rows != Row.OTHER.value]

        ids: dict[bytes, int] = {}
        names = np.fromiter(map(ids.setdefault, records["name"].tolist(), itertools.count()), np.int64, len(rows))
        alike = Groups(records["step"], gpus[records["device"]], names, records["start"], records["duration"])
        same = alike.spread(np.arange(len(alike.starts)))
        listings = Groups(same, Groups(same, rows).running_sum(np.ones(len(rows))))
        order = np.argsort(listings.first(np.arange(len(rows))))
        events = records.take(listings.argmax(rows == Row.STREAM.value)[order])

        listed = (listings.max(rows == row.value)[order] > 0 for row in (Row.ALL_STREAMS, Row.COPIES))
        columns = events["name"], events["label"], np.array(device_names, object)[events["device"]], *listed
        keys, known = zip(*(column.tolist() for column in columns), strict=True), self._places.get
        events["activity"] = np.array(
            [at if (at := known(key)) is not None else self._add(key) for key in keys], np.int64
        )
        return events

    def _add(self, key: tuple[bytes, bytes, str, bool, bool]) -> int:
        self._places[key] = len(self.kinds)
        self.kinds.append(_activity(key[0].decode(), key[1].decode(), *key[2:]))
        return len(self.kinds) - 1


class Owners:
    """Finds the nodes of a step's activities. The answers hold for as long as steps run the same nodes."""

    def __init__(self, nodes: list[NodeInfo], kinds: list[Activity]) -> None:
        """Both lists may grow."""
        self._nodes, self._kinds = nodes, kinds
        self._live = {node.name: i for i, node in enumerate(nodes) if i and not node.device}
        self._ran: Array = np.empty(0, np.int64)
        self._ran_by_name: dict[str, list[int]] = {}
        self._found: dict[int, int] = {}

    def of(self, kinds: Array, span_nodes: Array) -> list[int]:
        if not np.array_equal(ran := np.unique(span_nodes), self._ran):
            self._ran, self._ran_by_name, self._found = ran, {}, {}
            for node in ran.tolist():
                self._ran_by_name.setdefault(self._nodes[node].name, []).append(node)
        listed = kinds.tolist()
        self._found |= {kind: self._owner(self._kinds[kind]) for kind in set(listed) - self._found.keys()}
        return list(map(self._found.__getitem__, listed))

    def _owner(self, activity: Activity) -> int:
        """The node with the longest name that the record's name starts with, on the best-matching device."""
        hardware = parse_device(activity.device)
        for name in possible_owners(activity.record_name):
            elsewhere = NO_NODE
            for node in self._ran_by_name.get(name, ()):
                device = parse_device(self._nodes[node].device)
                if hardware.task in ("", device.task) or not device.task:
                    if device.gpu == hardware.gpu:
                        return node
                    elsewhere = elsewhere or node
            if owner := elsewhere or self._live.get(name):
                return owner
        return NO_NODE


def is_transfer(record_name: str) -> bool:
    return "mem" in record_name.lower() and bool(_TRANSFER.search(record_name))


def _activity(name: str, label: str, device: str, is_compute: bool, is_copy: bool) -> Activity:
    transfer = None if is_compute and not is_copy else _TRANSFER.search(name) or _TRANSFER.search(device)
    if label == CUDA_EVENTS_LABEL:
        return Activity(name, label, device, is_compute, DeviceKind.INTERVAL, label)
    if not (is_copy or transfer):
        kernel = (label and _KERNEL_DETAILS.split(label, maxsplit=1)[0]) or name
        return Activity(name, label, device, is_compute, DeviceKind.KERNEL, kernel)
    kind = DeviceKind.MEMSET if transfer and transfer[3] else DeviceKind.COPY
    direction = f"{transfer[1]}to{transfer[2]}" if transfer else ""
    size = int(found[1] or found[2]) if (found := _TRANSFER_BYTES.search(label)) else 0
    copy_kind = COPY_KINDS.index(direction) if direction in COPY_KINDS else 0
    return Activity(name, label, device, is_compute, kind, "", copy_kind, size)
