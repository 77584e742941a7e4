"""Allocations and frees, which the allocators report as events of the host."""

import re

import numpy as np

from stepstats.formats.building import TraceBuilder, for_distinct, open_on_lane
from stepstats.formats.xplane.space import Space
from stepstats.formats.xplane.steps import Steps
from stepstats.trace.memory import memory_by_span, persistent_bytes, temporary_bytes
from stepstats.trace.model import ALLOCATION
from stepstats.trace.table import Groups, Table, lookup, position_of

_MEMORY_EVENT = re.compile("Memory(Allocation|Deallocation)$")
_ALLOCATION = re.compile("MemoryAllocation")
_ON_DEVICE = re.compile(r"[GT]PU_[0-9]")
_LARGEST_BYTES = 1 << 48


def add_memory(space: Space, host: Table, spans: Table, steps: Steps, builder: TraceBuilder) -> None:
    """`spans` are the trace's, with their `lane`."""
    rows = host.take(space.matches(host["name"], _MEMORY_EVENT))
    if not len(rows):
        return
    rows, trace = rows.take(np.argsort(rows["start"], kind="stable")), builder.trace

    def allocator(name: int, tpu: int) -> int:
        return builder.string(space.texts[name] or (f"TPU_{tpu}" if tpu >= 0 else "(unnamed allocator)"))

    rows["allocator"] = for_distinct(allocator, space.stat("allocator_name", rows), space.stat("index_on_host", rows))
    is_new = space.matches(rows["name"], _ALLOCATION)
    groups = Groups(rows["allocator"], space.stat("addr", rows))
    before = np.empty(len(rows), np.int64)
    before[groups.order] = np.roll(groups.order, 1)
    before[groups.order[groups.starts]] = -1
    allocation = np.where(is_new, np.arange(len(rows)), np.where(is_new[before], before, -1))

    sizes = space.stat("allocation_bytes", rows).clip(0, _LARGEST_BYTES)
    sizes = np.where(sizes > 0, sizes, lookup(sizes, allocation, 0))  # A TPU's frees have no size.
    rows["bytes"], rows["time"] = np.where(is_new, sizes, -sizes), rows["start"]
    rows["in_use_bytes"] = space.stat("bytes_allocated", rows).clip(0, _LARGEST_BYTES)
    rows["step"] = steps.of(rows, rows["start"])
    rows["span"] = lookup(open_on_lane(spans, rows["lane"], rows["start"]), allocation, -1)

    trace.allocations = Table({name: rows[name] for name in ALLOCATION.names or ()}).take(sizes > 0)
    trace.memory = memory_by_span(trace.allocations, trace.spans["end"])
    trace.spans["temporary_bytes"] = temporary_bytes(trace.memory, len(spans))
    trace.spans["persistent_bytes"] = persistent_bytes(trace.allocations, trace.spans["step"])

    is_on_device = for_distinct(lambda name: bool(_ON_DEVICE.match(trace.names.strings[name])), rows["allocator"]) > 0
    step_rows = position_of(rows["step"], trace.steps["number"])
    is_counted = is_on_device & (step_rows >= 0)
    highest = rows["in_use_bytes"] - np.minimum(rows["bytes"], 0)  # A step can begin at its peak.
    np.maximum.at(trace.steps["device_peak_bytes"], step_rows[is_counted], highest[is_counted])
