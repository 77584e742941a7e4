"""Traces that are written out record by record, with times in microseconds from a recent date."""

import numpy as np

from stepstats.trace import model
from stepstats.trace.model import UNKNOWN, NodeInfo, Process, ThreadInfo, Trace
from stepstats.trace.table import Table

ORIGIN = 1_790_000_000_000_000_123
_TIMES = ("start", "end", "launch", "time")
_UNKNOWN = ("input_wait_ns", "host_peak_bytes", "device_peak_bytes", "gpu_ns", "flops")


class Drawing:
    def __init__(self, rank=0, level="auto"):
        self.trace = Trace(Process(rank, 100 + rank, level, "machine"))
        self.trace.names.threads += [ThreadInfo("main", 1), ThreadInfo("autograd", 2, is_helper=True)]
        self._step = model.NO_STEP

    def step(self, start, end, **columns):
        self._step = len(self.trace.steps)
        self._add("steps", model.STEP, number=self._step, start=start, end=end, **columns)

    def phase(self, phase, start, end):
        self._add("phases", model.PHASE, phase=phase, start=start, end=end, own_ns=round((end - start) * 1000))

    def span(self, node, start, end, thread=1, **columns):
        columns.setdefault("self_ns", round((end - start) * 1000))
        columns["self_micros"] = round(columns["self_ns"] / 1000)
        return self._add("spans", model.SPAN, node=self._node(node), start=start, end=end, thread=thread, **columns)

    def kernel(self, name, start, end, launch=None, span=-1, node=None, stream=7, **columns):
        """None is a time that is not known."""
        owner = self._node(node) if node else self.trace.spans["node"][span] if span >= 0 else 0
        self.trace.steps["gpu_source"][self._step :] = model.GpuSource.CUPTI
        columns.setdefault("correlation", len(self.trace.device_events) + 1)
        columns |= {"name": self.string(name), "span": span, "node": owner, "stream": stream, "on_stream_all": True}
        self._add("device_events", model.DEVICE_EVENT, start=start, end=end, launch=launch, **columns)

    def wait(self, name, start, end, span=-1, thread=1):
        self._add("waits", model.WAIT, name=self.string(name), start=start, end=end, span=span, thread=thread)

    def allocation(self, allocator, time, size, in_use, span=-1):
        columns = {"allocator": self.string(allocator), "bytes": size, "in_use_bytes": in_use}
        self._add("allocations", model.ALLOCATION, time=time, span=span, **columns)

    def string(self, text):
        return _index(self.trace.names.strings, text)

    def _node(self, node):
        return _index(self.trace.names.nodes, NodeInfo(node) if isinstance(node, str) else node)

    def _add(self, table, schema, **columns):
        row = np.zeros(1, schema)
        for name, value in ({"step": self._step} | dict.fromkeys(_UNKNOWN, UNKNOWN) | columns).items():
            if name in columns or name in schema.names:
                row[name] = value if name not in _TIMES else 0 if value is None else ORIGIN + round(value * 1000)
        before = getattr(self.trace, table)
        setattr(self.trace, table, before.followed_by(Table.from_structured(row)))
        return len(before)


def _index(entries, entry):
    if entry not in entries:
        entries.append(entry)
    return entries.index(entry)
