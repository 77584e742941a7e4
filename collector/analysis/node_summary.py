"""The tree of nodes, with each one's time and its largest use of memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from collector.trace.model import NO_NODE, NO_STEP, GpuSource, Level, Trace
from collector.trace.table import Array, Groups, Table

_Criterion = Callable[[Table], Array]


@dataclass
class NodeSummary:
    """None means "not measured": the node ran in none of the steps that the figure is taken from."""

    name: str
    depth: int
    calls: float
    host_ns: int | None  # With the nodes nested in it.
    self_host_ns: int | None
    gpu_ns: int | None  # Kernels, copies and memsets, with those of the nodes nested in it.
    self_gpu_ns: int | None
    peak_bytes: dict[str, int]  # Its own, by allocator.
    persistent_bytes: int


@dataclass
class TimeInNoNode:
    host_ns: int
    gpu_ns: int | None


def nodes_in_steps(traces: Sequence[Trace]) -> tuple[list[NodeSummary], TimeInNoNode | None]:
    """Means for one step, and the rest of that step. Parents come first, and siblings heaviest first."""
    host_steps = _best_steps(traces, _is_whole, lambda steps: steps["level"] != Level.OPS)
    gpu_steps = _best_steps(
        traces,
        lambda steps: ~steps["incomplete"],
        lambda steps: steps["gpu_source"] != GpuSource.CUDA_EVENTS,
        _is_whole,
        required=lambda steps: steps["gpu_source"] != GpuSource.NONE,
    )
    tally = _Tally()
    for trace, host, gpu in zip(traces, host_steps, gpu_steps, strict=True):
        tally.add(trace, trace.spans["step"] != NO_STEP, host["number"], gpu["number"])
    host_count, gpu_count = (sum(map(len, steps)) for steps in (host_steps, gpu_steps))
    if not host_count:
        return tally.summaries(1, 1), None
    step_ns = sum(int((steps["end"] - steps["start"]).sum()) for steps in host_steps)
    rest = TimeInNoNode(
        round(max(step_ns - sum(tally.host.values()), 0) / host_count),
        round(tally.unattributed_ns / gpu_count) if gpu_count else None,
    )
    return tally.summaries(host_count, gpu_count or 1), rest


def nodes_outside_steps(traces: Sequence[Trace]) -> list[NodeSummary]:
    """Totals over the run. They leave out the steps that ran inside these nodes."""
    tally, outside = _Tally(), np.array([NO_STEP])
    for trace in traces:
        is_traced = (trace.device_events["step"] == NO_STEP).any()
        tally.add(trace, trace.spans["step"] == NO_STEP, outside, outside if is_traced else outside[:0])
    return tally.summaries(1, 1)


def path_parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part] or [name]


class _Tally:
    """Keyed by path. A node has a key in `host` or `gpu` if it ran in the steps counted for that."""

    def __init__(self) -> None:
        self.calls, self.host, self.gpu = (defaultdict[str, float](float) for _ in range(3))
        self.unattributed_ns = 0
        self._persistent: dict[str, int] = {}  # Has every node.
        self._peaks: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def add(self, trace: Trace, is_included: Array, host_steps: Array, gpu_steps: Array) -> None:
        spans, events = trace.spans, trace.device_events
        used = np.flatnonzero(np.bincount(np.concatenate((spans["node"], events["node"])))).tolist()
        paths = {node: "/".join(path_parts(trace.names.nodes[node].name)) for node in used}

        def add_up(totals: defaultdict[str, float], nodes: Array, values: Array | None = None) -> None:
            sums = np.bincount(nodes, values).tolist()
            for node in np.flatnonzero(np.bincount(nodes)).tolist():
                totals[paths[node]] += sums[node]

        on_host = np.isin(spans["step"], host_steps)
        add_up(self.calls, spans["node"][on_host])
        add_up(self.host, spans["node"][on_host], spans["self_ns"][on_host])

        traced = spans["node"][np.isin(spans["step"], gpu_steps)]
        add_up(self.gpu, traced, np.zeros(len(traced)))
        durations, is_counted = events["end"] - events["start"], np.isin(events["step"], gpu_steps)
        is_owned = events["node"] != NO_NODE
        add_up(self.gpu, events["node"][is_counted & is_owned], durations[is_counted & is_owned])
        self.unattributed_ns += int(durations[is_counted & ~is_owned].sum())

        nodes = spans["node"][is_included]
        groups = Groups(nodes)
        largest = groups.max(spans["persistent_bytes"][is_included])
        for node, kept in zip(groups.first(nodes).tolist(), largest.tolist(), strict=True):
            self._persistent[paths[node]] = max(self._persistent.get(paths[node], 0), kept)

        memory = trace.memory.take(is_included[trace.memory["span"]])
        memory["node"] = spans["node"][memory["span"]]
        largest_rows = Groups(memory["node"], memory["allocator"]).argmax(memory["peak_bytes"])
        for node, allocator, peak in memory.take(largest_rows).rows("node", "allocator", "peak_bytes"):
            peaks, name = self._peaks[paths[node]], trace.names.strings[allocator]
            peaks[name] = max(peaks.get(name, 0), peak)

    def summaries(self, host_count: int, gpu_count: int) -> list[NodeSummary]:
        host, gpu = _with_descendants(self.host), _with_descendants(self.gpu)
        names = _with_descendants(dict.fromkeys([*self._persistent, *self.gpu], 0))

        def mean(totals: dict[str, float], name: str, count: int, measured: dict[str, float]) -> int | None:
            return round(totals.get(name, 0) / count) if name in measured else None

        return [
            NodeSummary(
                name=name,
                depth=len(path_parts(name)) - 1,
                calls=self.calls.get(name, 0) / host_count,
                host_ns=mean(host, name, host_count, host),
                self_host_ns=mean(self.host, name, host_count, host),
                gpu_ns=mean(gpu, name, gpu_count, gpu),
                self_gpu_ns=mean(self.gpu, name, gpu_count, gpu),
                peak_bytes=self._peaks.get(name, {}),
                persistent_bytes=self._persistent.get(name, 0),
            )
            for name in _depth_first(sorted(names, key=lambda name: (gpu.get(name, 0), host.get(name, 0))))
        ]


def _is_whole(steps: Table) -> Array:
    result: Array = steps["error"] == 0
    return result


def _best_steps(traces: Sequence[Trace], *preferences: _Criterion, required: _Criterion | None = None) -> list[Table]:
    """For each trace, its steps after applying each preference in turn, unless that would leave none at all."""
    chosen = [trace.steps.take(required(trace.steps)) if required else trace.steps for trace in traces]
    for preference in preferences:
        narrowed = [steps.take(preference(steps)) for steps in chosen]
        chosen = narrowed if any(map(len, narrowed)) else chosen
    return chosen


def _parent(name: str) -> str:
    return name.rpartition("/")[0].rstrip("/")


def _with_descendants(own: dict[str, float]) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for name, value in own.items():
        totals[name] += value
        while name := _parent(name):
            totals[name] += value
    return dict(totals)


def _depth_first(lightest_first: list[str]) -> Iterator[str]:
    children = defaultdict(list)
    for name in lightest_first:
        children[_parent(name)].append(name)
    stack = children.pop("", [])
    while stack:
        yield (name := stack.pop())
        stack += children.pop(name, ())
