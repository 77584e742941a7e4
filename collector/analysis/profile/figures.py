"""Each node's figures, for one step or averaged."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from collector.analysis.profile.nodes import NONE, Nodes
from collector.analysis.profile.records import Records
from collector.analysis.profile.steps import Steps
from collector.trace.model import IMPORTED, Level, Phase
from collector.trace.table import Array, Table


class Figures(NamedTuple):
    # tfprof's: means over the steps in which the node has a record, rounded down.
    exec_micros: int
    accelerator_exec_micros: int
    cpu_exec_micros: int
    requested_bytes: int
    peak_bytes: int  # A sum of peaks, so no high-water mark.
    residual_bytes: int
    output_bytes: int
    parameters: int
    float_ops: int
    run_count: int
    definition_count: int
    host_temp_bytes: int
    host_persistent_bytes: int
    accelerator_temp_bytes: int
    accelerator_persistent_bytes: int
    # Ours, which add up to a mean step: a node that runs in every other step counts half.
    host_ns: int
    gpu_ns: int  # Kernels and transfers.
    transfer_ns: int
    host_forward_ns: int
    host_backward_ns: int  # With recomputation.
    gpu_forward_ns: int
    gpu_backward_ns: int
    executed_flops: int
    trainable_parameters: int
    # How many nodes ran, but not in the steps that `host_ns` or `gpu_ns` is taken from. Their time is not 0.
    unmeasured_on_host: int
    unmeasured_on_gpu: int


COLUMN = {name: column for column, name in enumerate(Figures._fields)}
_STORED = "host_temp_bytes", "host_persistent_bytes", "accelerator_temp_bytes", "accelerator_persistent_bytes"
_MEMORY = "requested_bytes", "peak_bytes", "residual_bytes", "output_bytes", *_STORED


def no_figures(rows: int) -> Array:
    """Column by column, so that one which stays 0 takes no memory."""
    return np.zeros((rows, len(COLUMN)), np.int64, order="F")


def memory_of_spans(records: Records, name: str) -> Array:
    """One of the figures in bytes, for each span."""
    trace = records.trace
    temporary, persistent = trace.spans["temporary_bytes"], trace.spans["persistent_bytes"]
    if name in _STORED:
        is_host = np.array(["cpu" in device for device in records.devices])[records.device_of][trace.spans["node"]]
        stored: Array = (temporary if "temp" in name else persistent) * (is_host == name.startswith("host"))
        return stored
    if name == "output_bytes":
        sizes, rows, values = np.zeros(len(trace.spans), np.int64), trace.outputs["span"], output_sizes(trace.outputs)
    else:
        column = {"requested_bytes": "total_bytes", "peak_bytes": "peak_bytes", "residual_bytes": "live_bytes"}[name]
        sizes, rows, values = (
            persistent + (name != "residual_bytes") * temporary,
            trace.memory["span"],
            trace.memory[column],
        )
    np.add.at(sizes, rows, values)
    return sizes


def output_sizes(outputs: Table) -> Array:
    return np.maximum(outputs["bytes"], outputs.columns.get("requested_bytes", 0))


def figures_of(nodes: Nodes, parts: Sequence[tuple[Records, Steps]], phase: Phase | None) -> tuple[Array, Array]:
    """A row of Figures for each node and a last one for what belongs to none, and which nodes are in the phase."""
    totals = _Totals(nodes, phase)
    for records, steps in parts:
        totals.add_entries(records, steps)
    for records, steps in parts:
        totals.add(records, steps)
    return totals.figures([steps for _, steps in parts]), totals.is_in_phase[:-1]


class _Totals:
    """Sums by node, with a last row for NONE. A kind of figure is "host", "gpu" or "memory"."""

    def __init__(self, nodes: Nodes, phase: Phase | None) -> None:
        self._nodes, self._phase, self._size = nodes, phase, len(nodes) + 1
        self._sums: defaultdict[str, Array] = defaultdict(lambda: np.zeros(self._size, np.int64))
        self._entries: defaultdict[str, Array] = defaultdict(lambda: np.zeros(self._size, np.int64))
        self._is_op = np.array([*(info.is_op for info in nodes.infos), False])
        self._has_record = np.zeros(self._size, bool)
        self._within = np.zeros(self._size)  # The time of ops, by the node that they ran in.
        self.is_in_phase = np.full(self._size, True) if phase is None else np.append(nodes.phases == phase, True)

    def add_entries(self, records: Records, steps: Steps) -> None:
        """Counts the steps in which each node has a record: all of them, and those that suit each kind of figure."""
        spans, size = records.trace.spans, self._size
        tables = (records.number_of[spans["node"]], spans["step"]), (records.listed["node"], records.listed["step"])
        keys = np.concatenate([step * size + node % size for node, step in tables])
        keys.sort()
        step, node = np.divmod(keys[np.diff(keys, prepend=keys[:1] - 1) != 0], size)
        self._has_record[node] = True
        for kind in ("every", "host", "gpu", "memory"):
            counts = np.bincount(node[self._suits(kind, node, step, steps)], minlength=size)
            if kind == "gpu":
                # A kernel's name depends on whether its step was recognised, so an op's absence shows nothing.
                is_learned = self._is_op & (records.trace.process.level != IMPORTED)
                is_learned[self._nodes.unowned] = True
                counts[is_learned & (counts > 0)] = len(steps.gpu)
            self._entries[kind] += counts

    def add(self, records: Records, steps: Steps) -> None:
        spans, listed, work = records.trace.spans, records.listed, records.work
        node, step = records.number_of[spans["node"]], spans["step"]
        is_kept = records.has_run() & (node != NONE)
        self._add_ops_within(records, steps)
        is_kept &= self._is_wanted(node, phases := records.span_phases)
        counted, measured = self._rows("host", node, step, steps, is_kept)
        self._sum("run_count", node, counted, 1)
        self._sum("cpu_exec_micros", node, counted, np.maximum(spans["self_micros"], 1))
        self._sum("measured_runs", node, measured, 1)
        self._sum("host_ns", node, measured, spans["self_ns"])
        self._sum_phases("host", node, measured, spans["self_ns"], phases)
        self._sum("float_ops", node, counted, np.maximum(spans["flops"], 0))
        self._sum("executed_flops", node, measured, np.maximum(spans["flops"], 0))
        counted, _ = self._rows("memory", node, step, steps, is_kept)
        for name in _MEMORY:
            self._sum(name, node, counted, memory_of_spans(records, name))

        node, step = listed["node"], listed["step"]
        is_kept = listed["timed"] & (listed["start"] > 0) & self._is_wanted(node, records.device_phases(listed))
        counted, _ = self._rows("gpu", node, step, steps, is_kept)
        self._sum("accelerator_exec_micros", node, counted, np.maximum(listed["micros"], 1))

        node, step, phases = work["node"], work["step"], records.device_phases(work)
        _, measured = self._rows("gpu", node, step, steps, self._is_wanted(node, phases))
        self._sum("gpu_ns", node, measured, work["ns"])
        self._sum("transfer_ns", node, measured & work["is_transfer"], work["ns"])
        self._sum_phases("gpu", node, measured, work["ns"], phases)

    def figures(self, steps: Sequence[Steps]) -> Array:
        nodes, sums, entries = self._nodes, self._sums, self._entries
        host, gpu, memory = (
            np.maximum(np.where(entries[kind], entries[kind], entries["every"]), 1)
            for kind in ("host", "gpu", "memory")
        )
        plain, ops, traced = (sum(len(getattr(each, kind)) for each in steps) for kind in ("host", "ops", "gpu"))
        timed = np.maximum(np.where(self._is_op, ops, plain), 1)
        # Where ops were not observed, their time is part of the own time of the node that they ran in.
        within = self._within / max(ops, 1) * timed
        sums["cpu_exec_micros"] = np.maximum(sums["cpu_exec_micros"] - (within / 1000).astype(np.int64), 0)
        kept = np.maximum(1 - within / np.maximum(sums["host_ns"], 1), 0)

        cpu, accelerator = sums["cpu_exec_micros"], sums["accelerator_exec_micros"]
        columns = {name: sums[name] // memory for name in _MEMORY}
        columns |= {name: sums[name] // host for name in ("run_count", "cpu_exec_micros", "float_ops")}
        columns["accelerator_exec_micros"] = accelerator // gpu
        carry = (cpu % host * gpu + accelerator % gpu * host) // (host * gpu)
        columns["exec_micros"] = cpu // host + accelerator // gpu + carry
        for name in ("host_ns", "host_forward_ns", "host_backward_ns"):
            columns[name] = np.rint(sums[name] * kept / timed)
        for name in ("gpu_ns", "transfer_ns", "gpu_forward_ns", "gpu_backward_ns"):
            columns[name] = np.rint(sums[name] / max(traced, 1))

        logged = np.append(nodes.logged_flops, 0)
        runs = np.where(self._has_record, columns["run_count"], 1)
        columns["float_ops"] = np.where(logged, logged * runs, columns["float_ops"])
        runs = np.where(sums["measured_runs"], sums["measured_runs"], entries["gpu"] * (accelerator > 0)) / timed
        columns["executed_flops"] = np.rint(np.where(logged, logged * runs, sums["executed_flops"] / timed))
        columns["parameters"], columns["trainable_parameters"] = (np.append(each, 0) for each in nodes.parameters)
        columns["definition_count"] = np.arange(self._size) < len(nodes)
        has_run = (entries["every"] > 0) & columns["definition_count"]
        columns["unmeasured_on_host"] = has_run & (sums["measured_runs"] == 0)
        columns["unmeasured_on_gpu"] = has_run & (entries["gpu"] == 0)

        result = no_figures(self._size)
        for name, column in COLUMN.items():
            if columns[name].any():
                result[:, column] = columns[name]
        return result

    def _suits(self, kind: str, node: Array, step: Array, steps: Steps) -> Array:
        suits = np.isin(step, getattr(steps, kind))
        if kind == "host" and steps.ops is not steps.host:
            return np.where(self._is_op[node], np.isin(step, steps.ops), suits)
        return suits

    def _rows(self, kind: str, node: Array, step: Array, steps: Steps, is_kept: Array) -> tuple[Array, Array]:
        """Masks of the records that count towards tfprof's figures of this kind, and towards ours."""
        measured = is_kept & self._suits(kind, node, step, steps)
        return measured | (is_kept & (self._entries[kind] == 0)[node] & np.isin(step, steps.every)), measured

    def _is_wanted(self, node: Array, phases: Array) -> Array:
        if self._phase is None:
            return np.ones(len(node), bool)
        is_wanted: Array = phases == self._phase
        self.is_in_phase[node[is_wanted]] = True
        return is_wanted

    def _sum(self, name: str, node: Array, mask: Array, values: Array | int) -> None:
        np.add.at(self._sums[name], node, np.multiply(mask, values, dtype=np.int64))

    def _sum_phases(self, side: str, node: Array, mask: Array, times: Array, phases: Array) -> None:
        if phases.any():
            self._sum(f"{side}_forward_ns", node, mask & (phases == Phase.FORWARD), times)
            self._sum(f"{side}_backward_ns", node, mask & np.isin(phases, (Phase.BACKWARD, Phase.RECOMPUTE)), times)

    def _add_ops_within(self, records: Records, steps: Steps) -> None:
        trace = records.trace
        if len(steps.ops) and records.is_op.any() and (trace.of_steps("level", steps.host, 0) != Level.OPS).all():
            spans = trace.spans.take(np.isin(trace.spans["step"], steps.ops))
            around = np.array([self._nodes.numbers.get(info.within or "", NONE) for info in trace.names.nodes])
            np.add.at(self._within, around[spans["node"]], spans["self_ns"])
