"""Traces with a timeline that a test lays out by hand, in microseconds."""

import numpy as np

from stepstats.trace.model import (
    DEVICE_EVENT,
    SPAN,
    STEP,
    UNKNOWN,
    DeviceKind,
    GpuSource,
    Level,
    NodeInfo,
    Note,
    Process,
    Trace,
)
from stepstats.trace.table import Table

US = 1000
_ORIGIN = 1_700_000_000_000_000


def _table(dtype, rows):
    table = Table.from_structured(np.zeros(len(rows), dtype))
    for index, row in enumerate(rows):
        for name, value in row.items():
            table[name][index] = (_ORIGIN + value) * US if name in ("start", "end", "launch") else value
    return table


def timeline(period, events, *, steps=4, wait=0, rank=0, level=Level.KERNELS, flops=UNKNOWN, notes=()):
    """Each step starts after `wait`. An event is a name, its launch, start and end in the period, and other columns."""
    trace = Trace(Process(rank, 1, "kernels", "m"), notes=[Note(*note) for note in notes])
    trace.names.nodes.append(NodeInfo("net"))
    trace.names.strings += [event[0] for event in events]
    step_rows, event_rows, span_rows = [], [], []
    for step in range(steps):
        at = step * period
        times = {"start": at + wait, "end": at + period}
        unknown = dict.fromkeys(("gpu_ns", "host_peak_bytes", "device_peak_bytes"), UNKNOWN)
        step_rows.append(
            times
            | unknown
            | {"number": step, "level": level, "input_wait_ns": wait * US, "gpu_source": GpuSource.CUPTI}
        )
        span_rows.append(times | {"step": step, "node": 1, "self_ns": (period - wait) * US, "flops": flops})
        for name, (text, launch, start, end, *more) in enumerate(events, 1):
            kind = DeviceKind.COPY if text.startswith("Memcpy") else DeviceKind.KERNEL
            row = {"name": name, "kind": kind, "copy_kind": 2 * ("DtoH" in text), "step": step, "node": 1, "span": step}
            event_rows.append(row | {"launch": at + launch, "start": at + start, "end": at + end} | dict(*more))
    trace.steps, trace.spans = _table(STEP, step_rows), _table(SPAN, span_rows)
    trace.device_events = _table(DEVICE_EVENT, event_rows)
    return trace
