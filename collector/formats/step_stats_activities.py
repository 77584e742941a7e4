"""The kernels and transfers among the records of StepStats."""

import re
from typing import NamedTuple

import numpy as np

from collector.formats.step_stats_records import Batch, decode, distinct
from collector.trace.devices import Row, parse_device
from collector.trace.model import COPY_KINDS, DeviceKind
from collector.trace.table import Groups, Table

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


def activities(batch: Batch) -> tuple[list[Activity], Table]:
    """A row for each thing that a GPU did, though its stream and `stream:all` or `memcpy` both list it.

    The rows are as decode() leaves them, and their `activity` is a place in the list.
    """
    records = batch.in_rows(Row.ALL_STREAMS, Row.STREAM, Row.COPIES)
    decode(records)
    devices = [parse_device(name) for name in batch.devices]
    gpu_ids: dict[tuple[str, int], int] = {}
    gpus = np.array([gpu_ids.setdefault((each.task, each.gpu), len(gpu_ids)) for each in devices], np.int64)
    rows = np.array([each.row.value for each in devices], np.int64)[records["device"]]

    keys = records["step"], gpus[records["device"]], distinct(records["name"])[1], records["start"], records["duration"]
    listings = Groups(*keys, Groups(*keys, rows).running_sum(np.ones(len(rows))))
    is_compute, is_copy = (listings.max(rows == row.value) > 0 for row in (Row.ALL_STREAMS, Row.COPIES))
    order = np.argsort(listings.first(np.arange(len(rows))))
    events = records.take(listings.argmax(rows == Row.STREAM.value)[order])

    kinds, events["activity"] = distinct(
        events["name"], events["label"], events["device"], is_compute[order], is_copy[order]
    )
    found = [_activity(name.decode(), label.decode(), batch.devices[at], *listed) for name, label, at, *listed in kinds]
    return found, events


def is_transfer(record_name: str) -> bool:
    return bool(_TRANSFER.search(record_name))


def _activity(name: str, label: str, device: str, is_compute: bool, is_copy: bool) -> Activity:
    transfer = None if is_compute and not is_copy else _TRANSFER.search(name) or _TRANSFER.search(device)
    if label == CUDA_EVENTS_LABEL:
        return Activity(name, label, device, is_compute, DeviceKind.INTERVAL, label)
    if not (is_copy or transfer):
        kernel = _KERNEL_DETAILS.split(label, maxsplit=1)[0] or name
        return Activity(name, label, device, is_compute, DeviceKind.KERNEL, kernel)
    kind = DeviceKind.MEMSET if transfer and transfer[3] else DeviceKind.COPY
    direction = f"{transfer[1]}to{transfer[2]}" if transfer else ""
    size = int(found[1] or found[2]) if (found := _TRANSFER_BYTES.search(label)) else 0
    copy_kind = COPY_KINDS.index(direction) if direction in COPY_KINDS else 0
    return Activity(name, label, device, is_compute, kind, "", copy_kind, size)
