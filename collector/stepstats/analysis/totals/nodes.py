"""The tree of nodes, with each one's time and its largest use of memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from stepstats.analysis.steps.selection import MeasuredSteps
from stepstats.analysis.totals.sums import StepSums, Sums
from stepstats.trace.labels import PHASE_LABELS
from stepstats.trace.model import NO_NODE, NO_STEP, UNKNOWN, Level, Trace
from stepstats.trace.table import Array, Groups

_Key = TypeVar("_Key")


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


def path_parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part] or [name]


def _path(name: str) -> str:
    return "/".join(path_parts(name)) if "//" in f"/{name}/" else name


class NodeTotals:
    """Keyed by path. A node has a time if it ran in the steps counted for that."""

    def __init__(self, measured: MeasuredSteps | None = None) -> None:
        self._sums = StepSums.over(measured)
        self._ops: dict[str, str] = {}
        self._persistent: dict[str, int] = {}  # Has every node.
        self._peaks: dict[tuple[str, str], int] = {}  # By node and allocator.

    @classmethod
    def in_steps(cls, trace: Trace, measured: MeasuredSteps) -> Self:
        totals = cls(measured)
        host, ops, gpu, _ = (chosen.numbers[0] for chosen in measured)
        totals._add(trace, trace.spans["step"] != NO_STEP, host, ops, gpu)
        steps = trace.steps.take(np.isin(trace.steps["number"], host))
        totals._sums.host["step"].update(
            time=int((steps["end"] - steps["start"]).sum()), inflated=int((steps["level"] == Level.OPS).sum())
        )
        return totals

    @classmethod
    def outside_steps(cls, trace: Trace) -> Self:
        totals, outside = cls(), np.array([NO_STEP])
        is_outside, is_traced = trace.spans["step"] == NO_STEP, (trace.device_events["step"] == NO_STEP).any()
        if is_traced or is_outside.any():
            totals._add(trace, is_outside, outside, outside, outside if is_traced else outside[:0])
            totals._sums.host["step"]["inflated"] = (
                1  # Nodes and ops were timed together, so none has the other's time.
            )
        return totals

    def merge(self, other: "NodeTotals") -> None:
        self._sums.merge(other._sums)
        self._ops |= other._ops
        _keep_largest(self._persistent, other._persistent.items())
        _keep_largest(self._peaks, other._peaks.items())

    def means(self) -> tuple[list[NodeSummary], TimeInNoNode | None]:
        """For one step, and the rest of that step. Parents come first, and siblings heaviest first."""
        host, ops, gpu, _ = self._sums
        nodes = self._summaries(host.steps or 1, ops.steps or 1, gpu.steps or 1)
        if not host.steps:
            return nodes, None
        in_nodes = sum(self._own_times(host.steps, ops.steps or 1).values())
        unattributed = round(gpu["step"]["unattributed"] / gpu.steps) if gpu.steps else None
        return nodes, TimeInNoNode(round(max(host["step"]["time"] / host.steps - in_nodes, 0)), unattributed)

    def totals(self) -> list[NodeSummary]:
        """Of what ran outside steps. They leave out the steps that ran inside these nodes."""
        return self._summaries(1, 1, 1)

    def _add(self, trace: Trace, is_included: Array, host_steps: Array, ops_steps: Array, gpu_steps: Array) -> None:
        spans, events, infos = trace.spans, trace.device_events, trace.names.nodes
        used = np.flatnonzero(np.bincount(np.concatenate((spans["node"], events["node"])))).tolist()
        paths = {node: _path(infos[node].name) for node in used}
        self._ops = {paths[node]: infos[node].op for node in used if infos[node].is_op}
        host, ops, gpu, _ = self._sums

        is_op, phase_of = trace.names.of_nodes("is_op")[spans["node"]], trace.names.of_nodes("phase")
        for sums, is_counted in (
            (host, ~is_op & np.isin(spans["step"], host_steps)),
            (ops, is_op & np.isin(spans["step"], ops_steps)),
        ):
            nodes, times, flops = (spans[column][is_counted] for column in ("node", "self_ns", "flops"))
            sums.add_up("calls", paths, nodes, np.ones(len(nodes)))
            sums.add_up("flops", paths, nodes[flops != UNKNOWN], flops[flops != UNKNOWN])
            _add_times(sums, paths, nodes, times, phase_of[nodes])
        ops.add_up(
            "within", {node: (within := infos[node].within or "") and _path(within) for node in used}, nodes, times
        )

        traced = spans["node"][np.isin(spans["step"], gpu_steps)]
        gpu.add_up("time", paths, traced, np.zeros(len(traced)))
        durations, is_counted = events["end"] - events["start"], np.isin(events["step"], gpu_steps)
        is_owned = is_counted & (events["node"] != NO_NODE)
        _add_times(gpu, paths, events["node"][is_owned], durations[is_owned], events["phase"][is_owned])
        gpu["step"]["unattributed"] += int(durations[is_counted & ~is_owned].sum())

        kept = np.full(len(infos), UNKNOWN)
        np.maximum.at(kept, spans["node"][is_included], spans["persistent_bytes"][is_included].clip(0))
        sizes = kept.tolist()
        _keep_largest(self._persistent, ((paths[node], sizes[node]) for node in used if sizes[node] != UNKNOWN))

        memory = trace.memory.take(is_included[trace.memory["span"]])
        memory["node"] = spans["node"][memory["span"]]
        largest = memory.take(Groups(memory["node"], memory["allocator"]).argmax(memory["peak_bytes"]))
        rows = largest.rows("node", "allocator", "peak_bytes")
        _keep_largest(self._peaks, (((paths[node], trace.names.strings[name]), peak) for node, name, peak in rows))

    def _on_host(self, table: str, host_steps: int, ops_steps: int) -> dict[str, float]:
        """Means. Ops are timed in fewer steps than other nodes."""
        means = {name: total / host_steps for name, total in self._sums.host[table].items()}
        for name, total in self._sums.ops[table].items():
            means[name] = means.get(name, 0) + total / ops_steps
        return means

    def _own_times(self, host_steps: int, ops_steps: int) -> dict[str, float]:
        times = self._on_host("time", host_steps, ops_steps)
        if not self._sums.host["step"]["inflated"]:
            # In those steps, the time of ops is part of the own time of the node that they ran in.
            for path, total in self._sums.ops["within"].items():
                if path and path in times:
                    times[path] = max(times[path] - total / ops_steps, 0)
        return times

    def _summaries(self, host_steps: int, ops_steps: int, gpu_steps: int) -> list[NodeSummary]:
        def on_host(table: str) -> dict[str, float]:
            return self._on_host(table, host_steps, ops_steps)

        def on_gpu(table: str) -> dict[str, float]:
            return {name: total / gpu_steps for name, total in self._sums.gpu[table].items()}

        own_host, own_gpu, calls = self._own_times(host_steps, ops_steps), on_gpu("time"), on_host("calls")
        host, gpu, flops = map(with_descendants, (own_host, own_gpu, on_host("flops")))
        names = with_descendants(dict.fromkeys([*self._persistent, *own_gpu], 0))
        host_phases, gpu_phases = (
            {phase: with_descendants(times) for phase in PHASE_LABELS[1:] if (times := means(phase))}
            for means in (on_host, on_gpu)
        )
        peaks: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for (name, allocator), peak in self._peaks.items():
            peaks[name][allocator] = peak

        def by_phase(phases: dict[str, dict[str, float]], name: str) -> dict[str, int]:
            return {phase: round(times[name]) for phase, times in phases.items() if name in times}

        def rounded(means: dict[str, float], name: str, measured: dict[str, float]) -> int | None:
            return round(means.get(name, 0)) if name in measured else None

        return [
            NodeSummary(
                name=name,
                depth=len(path_parts(name)) - 1,
                calls=calls.get(name, 0),
                host_ns=rounded(host, name, host),
                self_host_ns=rounded(own_host, name, host),
                gpu_ns=rounded(gpu, name, gpu),
                self_gpu_ns=rounded(own_gpu, name, gpu),
                peak_bytes=peaks.get(name, {}),
                persistent_bytes=self._persistent.get(name, 0),
                host_ns_by_phase=by_phase(host_phases, name),
                gpu_ns_by_phase=by_phase(gpu_phases, name),
                flops=rounded(flops, name, flops),
                op=self._ops.get(name),
            )
            for name in _depth_first(sorted(names, key=lambda name: (gpu.get(name, 0), host.get(name, 0))))
        ]


def _add_times(sums: Sums, paths: dict[int, str], nodes: Array, times: Array, phases: Array) -> None:
    sums.add_up("time", paths, nodes, times)
    for phase in np.flatnonzero(np.bincount(phases)[1:]) + 1:
        sums.add_up(PHASE_LABELS[phase], paths, nodes[phases == phase], times[phases == phase])


def _keep_largest(largest: dict[_Key, int], values: Iterable[tuple[_Key, int]]) -> None:
    for key, value in values:
        if key not in largest or value > largest[key]:
            largest[key] = value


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
