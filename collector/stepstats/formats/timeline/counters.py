"""A timeline's counters: memory, and the daemon's samples."""

from collections.abc import Callable

import numpy as np

from stepstats.formats.timeline.model import Counter, Timeline
from stepstats.trace.intervals import innermost
from stepstats.trace.model import UNKNOWN, Trace
from stepstats.trace.samples import gpu_samples, host_samples
from stepstats.trace.table import Array, Table

# A column, with the counter's name and unit.
_OF_STEPS = [
    ("host_peak_bytes", "step's peak resident memory", "bytes"),
    ("device_peak_bytes", "step's peak GPU memory", "bytes"),
]
_OF_GPUS = [
    ("utilization", "utilization", "%"),
    ("used_bytes", "memory used", "bytes"),
    ("milliwatts", "power", "mW"),
    ("megahertz", "clock", "MHz"),
    ("celsius", "temperature", "C"),
    ("throttle", "throttle reasons", "bits"),
]
_OF_HOST = [
    ("cpu_percent", "CPU", "%"),
    ("resident_bytes", "resident memory", "bytes"),
    ("workers_resident_bytes", "workers' resident memory", "bytes"),
    ("gpu_bytes", "GPU memory held", "bytes"),
    ("read_rate", "reading", "bytes/s"),
    ("write_rate", "writing", "bytes/s"),
]
# Longer than the time between two samples, so that even a short step has one on each side.
_SAMPLE_MARGIN_NS = 1_500_000_000


def add_counters(timeline: Timeline, trace: Trace, group_of: Callable[[str], int]) -> None:
    def add(device: str, name: str, unit: str, times: Array, values: Array) -> None:
        known = np.flatnonzero(values != UNKNOWN)
        known = known[np.argsort(times[known], kind="stable")]
        if len(known):
            timeline.counters.append(Counter(group_of(device), name, unit, times[known], values[known]))

    levels = _memory_levels(trace)
    for allocator in np.flatnonzero(np.bincount(levels["allocator"])).tolist():
        own = levels.take(levels["allocator"] == allocator)
        add("", f"memory in {trace.names.strings[allocator]}", "bytes", own["time"], own["in_use_bytes"])
    for column, name, unit in _OF_STEPS:
        add("", name, unit, trace.steps["start"], trace.steps[column])

    sampled = [(f"NVML {uuid}", samples, _OF_GPUS) for uuid, samples in gpu_samples(trace).items()]
    if (samples := host_samples(trace)) is not None:
        sampled.append(("", samples, _OF_HOST))
    for device, samples, columns in sampled:
        samples = samples.take(_is_near_records(trace, samples["time"]))
        for column, name, unit in columns:
            add(device, name, unit, samples["time"], samples[column])


def _memory_levels(trace: Trace) -> Table:
    """Return the bytes in use at each allocation and free.

    For an allocator that has none recorded, use what the nodes saw as they ended.
    """
    allocations, memory = trace.allocations, trace.memory
    allocations = allocations.take(allocations["in_use_bytes"] != UNKNOWN)
    memory = memory.take(~np.isin(memory["allocator"], allocations["allocator"]) & (memory["in_use_bytes"] > 0))
    memory["time"] = trace.spans["end"][memory["span"]]
    return Table({name: allocations[name] for name in ("time", "allocator", "in_use_bytes")}).followed_by(memory)


def _is_near_records(trace: Trace, times: Array) -> Array:
    """A trace has the samples of the whole run, whichever of its steps were chosen."""
    shown = trace.steps if len(trace.steps) else trace.spans
    starts, ends = shown["start"] - _SAMPLE_MARGIN_NS, shown["end"] + _SAMPLE_MARGIN_NS
    result: Array = innermost(np.zeros_like(starts), starts, ends, np.zeros_like(times), times) >= 0
    return result
