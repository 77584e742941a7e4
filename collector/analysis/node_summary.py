"""The tree of nodes, with each one's time and its largest use of memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from collector.analysis.measured_steps import MeasuredSteps
from collector.trace.model import NO_NODE, NO_STEP, UNKNOWN, Level, Phase, Trace
from collector.trace.table import Array, Groups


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
    # The rest is of ops, with those nested in it.
    host_ns_by_phase: dict[str, int]
    gpu_ns_by_phase: dict[str, int]
    flops: int | None  # Also those that the program declared.
    op: str | None  # Its own type, if we named it.


@dataclass
class TimeInNoNode:
    host_ns: int
    gpu_ns: int | None


def nodes_in_steps(traces: Sequence[Trace], measured: MeasuredSteps) -> tuple[list[NodeSummary], TimeInNoNode | None]:
    """Means for one step, and the rest of that step. Parents come first, and siblings heaviest first."""
    host_count, gpu_count = measured.host.total, measured.gpu.total
    tally, step_ns = _Tally(op_weight=host_count / (measured.ops.total or 1)), 0
    for trace, host, ops, gpu in zip(traces, *(chosen.numbers for chosen in measured), strict=True):
        tally.add(trace, trace.spans["step"] != NO_STEP, host, ops, gpu)
        step_ns += int((trace.steps["end"] - trace.steps["start"])[np.isin(trace.steps["number"], host)].sum())
    if not host_count:
        return tally.summaries(1, 1), None
    rest = TimeInNoNode(
        round(max(step_ns - sum(tally.host.values()), 0) / host_count),
        round(tally.unattributed_ns / gpu_count) if gpu_count else None,
    )
    return tally.summaries(host_count, gpu_count or 1), rest


def nodes_outside_steps(traces: Sequence[Trace]) -> list[NodeSummary]:
    """Totals over the run. They leave out the steps that ran inside these nodes."""
    tally, outside = _Tally(op_weight=1), np.array([NO_STEP])
    for trace in traces:
        is_traced = (trace.device_events["step"] == NO_STEP).any()
        tally.add(trace, trace.spans["step"] == NO_STEP, outside, outside[:0], outside if is_traced else outside[:0])
    return tally.summaries(1, 1)


def path_parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part] or [name]


class _Tally:
    """Keyed by path. A node has a key in `host` or `gpu` if it ran in the steps counted for that."""

    def __init__(self, op_weight: float) -> None:
        """Ops are timed in fewer steps than other nodes. `op_weight` makes up for that."""
        self.calls, self.host, self.gpu, self._flops = (defaultdict[str, float](float) for _ in range(4))
        self._host_by_phase, self._gpu_by_phase = (
            {phase: defaultdict[str, float](float) for phase in Phase if phase} for _ in range(2)
        )
        self._op_weight = op_weight
        self._ops: dict[str, str] = {}
        self.unattributed_ns = 0
        self._persistent: dict[str, int] = {}  # Has every node.
        self._peaks: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def add(self, trace: Trace, is_included: Array, host_steps: Array, ops_steps: Array, gpu_steps: Array) -> None:
        spans, events = trace.spans, trace.device_events
        used = np.flatnonzero(np.bincount(np.concatenate((spans["node"], events["node"])))).tolist()
        paths = {node: "/".join(path_parts(trace.names.nodes[node].name)) for node in used}

        def add_up(totals: defaultdict[str, float], nodes: Array, values: Array) -> None:
            sums = np.bincount(nodes, values).tolist()
            for node in np.flatnonzero(np.bincount(nodes)).tolist():
                totals[paths[node]] += sums[node]

        infos = trace.names.nodes
        self._ops |= {paths[node]: infos[node].op for node in used if infos[node].is_op}
        is_op = trace.names.of_nodes("is_op")[spans["node"]]
        timed = spans.take(np.where(is_op, np.isin(spans["step"], ops_steps), np.isin(spans["step"], host_steps)))
        weights = np.where(trace.names.of_nodes("is_op")[timed["node"]], self._op_weight, 1)
        times, phases = timed["self_ns"] * weights, trace.names.of_nodes("phase")[timed["node"]]
        add_up(self.calls, timed["node"], weights)
        add_up(self.host, timed["node"], times)
        has_flops = timed["flops"] != UNKNOWN
        add_up(self._flops, timed["node"][has_flops], (timed["flops"] * weights)[has_flops])
        for phase, totals in self._host_by_phase.items():
            add_up(totals, timed["node"][phases == phase], times[phases == phase])
        if (trace.of_steps("level", host_steps, Level.STEPS) != Level.OPS).all():
            # In those steps, the time of ops is part of the own time of the node that they ran in.
            for node, time in enumerate(np.bincount(timed["node"], times).tolist()):
                if time and (within := infos[node].within) and (path := "/".join(path_parts(within))) in self.host:
                    self.host[path] = max(self.host[path] - time, 0)

        traced = spans["node"][np.isin(spans["step"], gpu_steps)]
        add_up(self.gpu, traced, np.zeros(len(traced)))
        durations, is_counted = events["end"] - events["start"], np.isin(events["step"], gpu_steps)
        is_owned = events["node"] != NO_NODE
        add_up(self.gpu, events["node"][is_counted & is_owned], durations[is_counted & is_owned])
        for phase, totals in self._gpu_by_phase.items():
            is_in_phase = is_counted & is_owned & (events["phase"] == phase)
            add_up(totals, events["node"][is_in_phase], durations[is_in_phase])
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
        host, gpu = with_descendants(self.host), with_descendants(self.gpu)
        names = with_descendants(dict.fromkeys([*self._persistent, *self.gpu], 0))
        flops = with_descendants(self._flops)
        host_phases, gpu_phases = (
            {phase.name.lower(): with_descendants(totals) for phase, totals in by_phase.items() if totals}
            for by_phase in (self._host_by_phase, self._gpu_by_phase)
        )

        def by_phase(phases: dict[str, dict[str, float]], name: str, count: int) -> dict[str, int]:
            return {phase: round(totals[name] / count) for phase, totals in phases.items() if name in totals}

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
                host_ns_by_phase=by_phase(host_phases, name, host_count),
                gpu_ns_by_phase=by_phase(gpu_phases, name, gpu_count),
                flops=mean(flops, name, host_count, flops),
                op=self._ops.get(name),
            )
            for name in _depth_first(sorted(names, key=lambda name: (gpu.get(name, 0), host.get(name, 0))))
        ]


def _parent(name: str) -> str:
    return name.rpartition("/")[0].rstrip("/")


def with_descendants(own: dict[str, float]) -> dict[str, float]:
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
