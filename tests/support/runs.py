"""Runs for the tests of the page."""

import json
import re

import numpy as np

from stepstats.trace.model import SPAN, STEP, UNKNOWN, NodeInfo, Process, ThreadInfo, Trace
from stepstats.trace.table import Table
from tests.support.helpers import DATA, MS

HOSTILE = "<img src=x onerror=\"document.title='taken'\"><!--<script>&amp;$data\x1b[31m\u202e"
SHOWN = HOSTILE[:-6] + "\\x1b[31m\\u202e"
STEPS_OF_TENSORFLOW = sorted(DATA.glob("tensorflow/gpu_names/run_metadata_?.pb"))


def data_of(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text(), re.DOTALL)[1])


def huge_trace(steps=200_000, nodes=30_000):
    trace = Trace(Process(0, 1, "auto"), steps=Table.from_structured(np.zeros(steps, STEP)))
    for column in ("input_wait_ns", "gpu_ns", "host_peak_bytes", "device_peak_bytes"):
        trace.steps[column][:] = UNKNOWN
    trace.steps["number"] = np.arange(steps)
    trace.steps["start"] = 10**18 + 1000 * MS * trace.steps["number"]
    trace.steps["end"] = trace.steps["start"] + np.where(trace.steps["number"] == 123_456, 900 * MS, 10 * MS)
    trace.names.threads.append(ThreadInfo("main"))
    trace.names.nodes += [NodeInfo(f"layer{node // 100}/op{node}") for node in range(nodes)]
    spans = trace.spans = Table.from_structured(np.zeros(nodes, SPAN))
    spans["step"][:], spans["thread"][:], spans["flops"][:] = 123_456, 1, UNKNOWN
    spans["node"] = spans["self_ns"] = np.arange(1, nodes + 1)
    spans["end"] = trace.steps["start"][123_456] + np.cumsum(spans["self_ns"])
    spans["start"] = spans["end"] - spans["self_ns"]
    return trace


def paced(node_ms, *, rank=0, wait_ms=0, between_ms=0, start_ms=0, restart=0):
    """A run whose steps are each some nodes in a row. `node_ms` has each node's time in every step."""
    times = {name: np.round(np.array(each) * MS).astype(np.int64) for name, each in node_ms.items()}
    lengths = sum(times.values())
    count, process = len(lengths), Process(rank, 100 + rank + 10_000 * restart, "auto", "machine", restart=restart)
    trace = Trace(process, steps=Table.from_structured(np.zeros(count, STEP)))
    steps = trace.steps
    for column in ("gpu_ns", "host_peak_bytes", "device_peak_bytes"):
        steps[column][:] = UNKNOWN
    steps["number"], steps["input_wait_ns"][:] = np.arange(count), wait_ms * MS
    steps["turn_end"] = 1_790_000_000 * 1000 * MS + start_ms * MS + np.cumsum(lengths + (wait_ms + between_ms) * MS)
    steps["end"] = steps["turn_end"] - between_ms * MS
    steps["start"] = steps["end"] - lengths
    trace.names.threads.append(ThreadInfo("main"))
    trace.names.nodes += map(NodeInfo, times)
    spans = trace.spans = Table.from_structured(np.zeros(count * len(times), SPAN))
    own = np.stack(list(times.values()), axis=1)
    spans["step"], spans["node"] = np.repeat(steps["number"], len(times)), np.tile(np.arange(len(times)) + 1, count)
    spans["thread"][:], spans["flops"][:], spans["self_ns"] = 1, UNKNOWN, own.ravel()
    spans["end"] = (steps["start"][:, None] + own.cumsum(axis=1)).ravel()
    spans["start"] = spans["end"] - spans["self_ns"]
    return trace


def late_ranks(count, late, steps=40):
    """One rank computes for 30 ms instead of 10, and the others wait for it."""
    work = {rank: 30 if rank == late else 10 for rank in range(count)}
    return [paced({"work": [ms] * steps, "all_reduce": [32 - ms] * steps}, rank=rank) for rank, ms in work.items()]
