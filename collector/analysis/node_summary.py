"""The tree of nodes, with each one's time in an average step and its largest use of memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from collector.trace.model import NO_NODE, NO_STEP, GpuSource, Level, Trace
from collector.trace.table import Array, Groups, Table


@dataclass
class NodeSummary:
    """Times are means for one step, or totals if the run has no steps. None means "not measured"."""

    name: str
    depth: int
    calls: float
    host_ns: int  # With the nodes nested in it.
    self_host_ns: int
    gpu_ns: int | None  # Kernels, copies and memsets, with those of the nodes nested in it.
    self_gpu_ns: int | None
    peak_bytes: dict[str, int]  # Its own, by allocator.
    persistent_bytes: int


def summarize_nodes(traces: Sequence[Trace]) -> list[NodeSummary]:
    """Parents come before their children, and siblings heaviest first."""
    host_steps = _best_steps(traces, lambda steps: (steps["level"] != Level.OPS) & (steps["error"] == 0), _all)
    gpu_steps = _best_steps(
        traces,
        lambda steps: (steps["gpu_source"] == GpuSource.CUPTI) & ~steps["incomplete"],
        lambda steps: (steps["gpu_source"] != GpuSource.NONE) & ~steps["incomplete"],
        lambda steps: steps["gpu_source"] != GpuSource.NONE,
        _all,
    )
    calls, host, gpu = (defaultdict[str, float](float) for _ in range(3))
    persistent: defaultdict[str, int] = defaultdict(int)
    peaks: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for trace, host_numbers, gpu_numbers in zip(traces, host_steps, gpu_steps, strict=True):
        spans, events = trace.spans, trace.device_events
        weights = _weights(trace, spans, host_numbers)
        _add_by_name(calls, trace, spans["node"], weights)
        _add_by_name(host, trace, spans["node"], weights * spans["self_ns"])
        _add_by_name(
            gpu, trace, events["node"], _weights(trace, events, gpu_numbers) * (events["end"] - events["start"])
        )
        for name, allocator, peak, kept in _memory(trace):
            peaks[name][allocator] = max(peaks[name].get(allocator, 0), peak)
            persistent[name] = max(persistent[name], kept)

    total_host, total_gpu = _with_descendants(host), _with_descendants(gpu)
    host_count, gpu_count = (max(sum(map(len, steps)), 1) for steps in (host_steps, gpu_steps))
    has_gpu = any(len(trace.device_events) for trace in traces)

    def weight(name: str) -> tuple[float, float]:
        return total_gpu[name], total_host[name]

    return [
        NodeSummary(
            name=name,
            depth=name.count("/"),
            calls=calls[name] / host_count,
            host_ns=round(total_host[name] / host_count),
            self_host_ns=round(host[name] / host_count),
            gpu_ns=round(total_gpu[name] / gpu_count) if has_gpu else None,
            self_gpu_ns=round(gpu[name] / gpu_count) if has_gpu else None,
            peak_bytes=peaks.get(name, {}),
            persistent_bytes=persistent[name],
        )
        for name in _depth_first(sorted(dict.fromkeys([*total_host, *total_gpu]), key=weight))
    ]


def _all(steps: Table) -> Array:
    return np.ones(len(steps), bool)


def _best_steps(traces: Sequence[Trace], *criteria: Callable[[Table], Array]) -> list[Array]:
    """For each trace, the numbers of the steps that meet the first criterion that any step meets."""
    for criterion in criteria:
        numbers = [trace.steps["number"][criterion(trace.steps)] for trace in traces]
        if any(map(len, numbers)):
            break
    return numbers


def _weights(trace: Trace, rows: Table, numbers: Array) -> Array:
    """1 for rows in these steps. What ran outside any step is shared out over all of them."""
    share = len(numbers) / len(trace.steps) if len(trace.steps) else 1.0
    return np.where(rows["step"] == NO_STEP, share, np.isin(rows["step"], numbers))


def _add_by_name(totals: defaultdict[str, float], trace: Trace, nodes: Array, values: Array) -> None:
    sums = np.bincount(nodes, values).tolist()
    for node in np.flatnonzero(np.bincount(nodes)).tolist():
        if node != NO_NODE:
            totals[trace.names.nodes[node].name] += sums[node]


def _memory(trace: Trace) -> Iterator[tuple[str, str, int, int]]:
    """Node, allocator, peak bytes, and the node's persistent bytes."""
    spans, allocators = trace.spans.take(trace.memory["span"]), trace.memory["allocator"]
    groups = Groups(spans["node"], allocators)
    keys = groups.first(spans["node"]), groups.first(allocators)
    figures = groups.max(trace.memory["peak_bytes"]), groups.max(spans["persistent_bytes"])
    for node, allocator, peak, kept in zip(*(column.tolist() for column in (*keys, *figures)), strict=True):
        yield trace.names.nodes[node].name, trace.names.strings[allocator], peak, kept


def _with_descendants(own: dict[str, float]) -> defaultdict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for name, value in own.items():
        totals[name] += value
        while name := name.rpartition("/")[0]:
            totals[name] += value
    return totals


def _depth_first(lightest_first: list[str]) -> Iterator[str]:
    children = defaultdict(list)
    for name in lightest_first:
        children[name.rpartition("/")[0]].append(name)
    stack = children.pop("", [])
    while stack:
        yield (name := stack.pop())
        stack += children.pop(name, ())
