"""Each node's figures, for one step or averaged."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from stepstats.analysis.profile.nodes import NONE, Nodes
from stepstats.analysis.profile.records import Records
from stepstats.analysis.profile.steps import Steps
from stepstats.analysis.profile.tallies import Tally
from stepstats.analysis.steps.selection import measured_steps
from stepstats.analysis.totals.modules import ModuleTotals
from stepstats.trace.model import IMPORTED, NO_STEP, Level, Phase
from stepstats.trace.table import Array, Table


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
    host_backward_ns: int  # It includes recomputation.
    gpu_forward_ns: int
    gpu_backward_ns: int
    executed_flops: int
    trainable_parameters: int
    # How many nodes ran, but not in the steps that `host_ns` or `gpu_ns` is taken from. Their time is not 0.
    unmeasured_on_host: int
    unmeasured_on_gpu: int


COLUMN = {name: column for column, name in enumerate(Figures._fields)}
_TIMES_OF_PHASE: dict[int, tuple[str]] = {
    Phase.FORWARD: ("host_forward_ns",),
    Phase.BACKWARD: ("host_backward_ns",),
    Phase.RECOMPUTE: ("host_backward_ns",),
}
_LARGEST = 9 * 10**18  # As a float too, it fits 64 bits.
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
        return np.where(is_host == name.startswith("host"), temporary if "temp" in name else persistent, 0)
    if name == "output_bytes":
        sizes, rows, values = np.zeros(len(trace.spans), np.int64), trace.outputs["span"], output_sizes(trace.outputs)
    else:
        column = {"requested_bytes": "total_bytes", "peak_bytes": "peak_bytes", "residual_bytes": "live_bytes"}[name]
        sizes, rows, values = (
            persistent.copy() if name == "residual_bytes" else persistent + temporary,
            trace.memory["span"],
            trace.memory[column],
        )
    np.add.at(sizes, rows, values)
    return sizes


def output_sizes(outputs: Table) -> Array:
    return np.maximum(outputs["bytes"], outputs.columns.get("requested_bytes", 0))


class Totals:
    """A Tally for each field of Steps. A node's `entries` are the steps of that kind in which it has a record."""

    def __init__(self, nodes: Nodes, phase: Phase | None) -> None:
        self._nodes, self._phase = nodes, phase
        self._finished, self._process = _tallies(), _tallies()
        self.modules = ModuleTotals()
        self._is_ours = self._is_outside = False  # These describe the current process.

    def counts(self, kind: str) -> Counter[str]:
        return self._finished[kind].counts

    def add(self, records: Records, steps: Steps) -> None:
        trace, size = records.trace, len(self._nodes) + 1
        self._is_ours, self._is_outside = trace.process.level != IMPORTED, NO_STEP in steps.every.numbers
        if self._is_ours and not self._is_outside:
            self.modules.merge(ModuleTotals.of(trace, measured_steps(trace)))
        spans, listed, is_op = trace.spans, records.listed, self._nodes.is_op
        nodes = records.number_of[spans["node"]]
        entry_steps, entry_nodes = _distinct((nodes, spans["step"]), (listed["node"], listed["step"]), size=size)
        self._process["every"].add("records", entry_nodes, np.ones(len(entry_nodes), bool), 1)
        is_kept = records.has_run() & (nodes != NONE) & self._is_wanted(nodes, records.span_phases)

        for kind, (numbers, grade) in steps._asdict().items():
            if not (tally := self._process[kind]).admits(grade) or not len(numbers):
                continue
            tally.counts.update(_counts(records, numbers, kind))
            is_entry, is_counted = np.isin(entry_steps, numbers), is_kept & np.isin(spans["step"], numbers)
            if kind in ("host", "ops"):
                is_entry &= is_op[entry_nodes] == (kind == "ops")
                is_counted &= is_op[nodes] == (kind == "ops")
            tally.add("entries", entry_nodes, is_entry, 1)
            if kind in ("every", "host", "ops") and is_counted.any():
                _add_host_times(tally, records, nodes, is_counted, is_measured=kind != "every")
            if kind in ("every", "memory") and (len(trace.memory) or len(trace.outputs) or _has_stored(spans)):
                for name in _MEMORY:
                    tally.add(name, nodes, is_counted, memory_of_spans(records, name))
            if kind in ("every", "gpu"):
                self._add_gpu_times(tally, records, numbers, is_measured=kind == "gpu")
            if kind == "ops" and records.is_op.any():
                around = np.array([self._nodes.numbers.get(info.within or "", NONE) for info in trace.names.nodes])
                tally.add("within", around[spans["node"]], np.isin(spans["step"], numbers), spans["self_ns"])
        if not self._is_outside:
            events = trace.device_events
            self._process["every"].counts.update(
                records=int((spans["step"] != NO_STEP).sum() + (events["step"] != NO_STEP).sum()),
                outside=int((spans["step"] == NO_STEP).sum() + (events["step"] == NO_STEP).sum()),
                outside_gpu_ns=int((events["end"] - events["start"])[events["step"] == NO_STEP].sum()),
            )

    def finish_process(self) -> None:
        count = len(self._nodes)
        for kind, tally in self._process.items():
            entries = tally.get("entries", count)
            if self._is_outside:  # Its batches are parts of one step.
                tally.counts["steps"], entries = min(tally.counts["steps"], 1), np.minimum(entries, 1)
            if kind == "gpu":
                # A kernel's name depends on whether its step was recognised, so an op's absence shows nothing.
                is_learned = self._nodes.is_op & self._is_ours
                is_learned[self._nodes.unowned] = True
                entries[is_learned & (entries > 0)] = tally.counts["steps"]
            tally.set("entries", entries)
            self._finished[kind].merge(tally)
        self._process = _tallies()

    def is_in_phase(self) -> Array:
        """Return, for each node, whether it has work in the chosen phase."""
        if self._phase is None:
            return np.ones(len(self._nodes), bool)
        result: Array = (self._nodes.phases == self._phase) | (self._sum("wanted", "every")[:-1] > 0)
        return result

    def figures(self) -> Array:
        """A row of Figures for each node, and a last one for what belongs to none."""
        nodes, result = self._nodes, no_figures(len(self._nodes) + 1)
        kinds = {"host": ("host", "ops"), "gpu": ("gpu",), "memory": ("memory",)}
        every, entries = self._sum("entries", "every"), {side: self._sum("entries", *kinds[side]) for side in kinds}
        host, gpu, memory = (np.maximum(np.where(counts, counts, every), 1) for counts in entries.values())

        def counted(name: str, side: str) -> Array:
            return np.where(entries[side], self._sum(name, *kinds[side]), self._sum(name, "every"))

        def put(name: str, column: Array) -> None:
            if column.any():
                result[:, COLUMN[name]] = np.clip(column, -_LARGEST, _LARGEST)

        plain, ops, traced = (self.counts(kind)["steps"] for kind in ("host", "ops", "gpu"))
        timed = np.maximum(np.where(nodes.is_op, ops, plain), 1)
        # Where ops were not observed, their time is part of the own time of the node that they ran in.
        within = self._sum("within", "ops") / max(ops, 1) * timed
        if self.counts("host")["inflated"]:
            within = np.zeros_like(within)
        cpu = np.maximum(counted("cpu_exec_micros", "host") - (within / 1000).astype(np.int64), 0)
        accelerator, run_count = counted("accelerator_exec_micros", "gpu"), counted("run_count", "host") // host
        kept = np.maximum(1 - within / np.maximum(self._sum("host_ns", "host", "ops"), 1), 0)

        for name in _MEMORY:
            put(name, counted(name, "memory") // memory)
        put("run_count", run_count)
        put("cpu_exec_micros", cpu // host)
        put("accelerator_exec_micros", accelerator // gpu)
        carry = (cpu % host * gpu + accelerator % gpu * host) // (host * gpu)
        put("exec_micros", cpu // host + accelerator // gpu + carry)
        for name, times in self._host_times(timed, kept).items():
            put(name, np.rint(times))
        for name in ("gpu_ns", "transfer_ns", "gpu_forward_ns", "gpu_backward_ns"):
            put(name, np.rint(self._sum(name, "gpu") / max(traced, 1)))

        logged, measured_runs = np.append(nodes.logged_flops, 0), self._sum("run_count", "host", "ops")
        runs = np.where(self._sum("records", "every"), run_count, 1)
        put("float_ops", np.where(logged, logged * runs, counted("float_ops", "host") // host))
        runs = np.where(measured_runs, measured_runs, np.where(accelerator > 0, entries["gpu"], 0)) / timed
        put("executed_flops", np.rint(np.where(logged, logged * runs, self._sum("float_ops", "host", "ops") / timed)))
        for name, column in zip(("parameters", "trainable_parameters"), nodes.parameters, strict=True):
            put(name, np.append(column, 0))
        put("definition_count", is_node := np.arange(len(result)) < len(nodes))
        put("unmeasured_on_host", is_node & (every > 0) & (measured_runs == 0))
        put("unmeasured_on_gpu", is_node & (every > 0) & (entries["gpu"] == 0))
        return result

    def _host_times(self, timed: Array, kept: Array) -> dict[str, Array]:
        """Return each node's host times in a mean step.

        `kept` is the share of each node's own time that is not in its ops.
        """
        names = "host_ns", "host_forward_ns", "host_backward_ns"
        if not self.modules.steps:
            return {name: self._sum(name, "host", "ops") * kept / timed for name in names}
        numbers, times = self._nodes.numbers, {name: self._sum(name, "host") / timed for name in names}
        # A node's own time has all that the framework did in it, except for the ops of a step that recorded them.
        inside = -self._sum("within", "ops") / max(self.counts("ops")["steps"], 1)
        if not self.counts("host")["inflated"]:
            inside = np.zeros_like(inside)
        ops, rests = self.modules.mean_times()
        parts = [*ops.items(), *rests.items()]
        for part, time in parts:
            inside[numbers.get(part.within, NONE)] += time
        share = np.maximum(1 - inside / np.maximum(times["host_ns"], 1), 0)
        times = {name: each * share for name, each in times.items()}
        for part, time in parts:
            if part.name in numbers and self._phase in (None, part.phase):
                for name in ("host_ns", *_TIMES_OF_PHASE.get(part.phase, ())):
                    times[name][numbers[part.name]] += time
        return times

    def _sum(self, name: str, *kinds: str) -> Array:
        result: Array = np.sum([self._finished[kind].get(name, len(self._nodes)) for kind in kinds], axis=0)
        return result

    def _is_wanted(self, nodes: Array, phases: Array) -> Array:
        if self._phase is None:
            return np.ones(len(nodes), bool)
        is_wanted: Array = phases == self._phase
        self._process["every"].add("wanted", nodes, is_wanted, 1)
        return is_wanted

    def _add_gpu_times(self, tally: Tally, records: Records, steps: Array, is_measured: bool) -> None:
        listed, work = records.listed, records.work
        is_counted = self._is_wanted(listed["node"], records.device_phases(listed)) & np.isin(listed["step"], steps)
        is_counted &= listed["timed"] & (listed["start"] > 0)
        tally.add("accelerator_exec_micros", listed["node"], is_counted, np.maximum(listed["micros"], 1))
        phases = records.device_phases(work)
        is_counted = self._is_wanted(work["node"], phases) & np.isin(work["step"], steps)
        if is_measured:
            _add_times(tally, "gpu", work["node"], is_counted, work["ns"], phases)
            tally.add("transfer_ns", work["node"], is_counted & work["is_transfer"], work["ns"])


def _tallies() -> dict[str, Tally]:
    return {kind: Tally() for kind in Steps._fields}


def _distinct(*tables: tuple[Array, Array], size: int) -> tuple[Array, Array]:
    """The steps and the nodes of the distinct pairs of a node and a step."""
    keys = np.concatenate([step * size + (node + 1) for node, step in tables])
    keys.sort()
    steps, nodes = np.divmod(keys[np.diff(keys, prepend=keys[:1] - 1) != 0], size)
    return steps, np.subtract(nodes, 1, out=nodes)


def _has_stored(spans: Table) -> bool:
    return bool(spans["temporary_bytes"].any() or spans["persistent_bytes"].any())


def _counts(records: Records, numbers: Array, kind: str) -> dict[str, int]:
    steps, events = records.trace.steps, records.trace.device_events
    is_chosen = np.isin(steps["number"], numbers)
    return {
        "steps": len(numbers),
        "length": int((steps["end"] - steps["start"])[is_chosen].sum()),
        "inflated": int((steps["level"][is_chosen] == Level.OPS).sum()),
        "incomplete": int(steps["incomplete"][is_chosen].sum()),
        "learned": int(events["learned"][np.isin(events["step"], numbers)].sum()) if kind == "gpu" else 0,
    }


def _add_host_times(tally: Tally, records: Records, nodes: Array, is_counted: Array, is_measured: bool) -> None:
    spans = records.trace.spans
    tally.add("run_count", nodes, is_counted, 1)
    tally.add("cpu_exec_micros", nodes, is_counted, np.maximum(spans["self_micros"], 1))
    tally.add("float_ops", nodes, is_counted, np.maximum(spans["flops"], 0))
    if is_measured:
        _add_times(tally, "host", nodes, is_counted, spans["self_ns"], records.span_phases)


def _add_times(tally: Tally, side: str, nodes: Array, mask: Array, times: Array, phases: Array) -> None:
    tally.add(f"{side}_ns", nodes, mask, times)
    if phases.any():
        tally.add(f"{side}_forward_ns", nodes, mask & (phases == Phase.FORWARD), times)
        tally.add(f"{side}_backward_ns", nodes, mask & np.isin(phases, (Phase.BACKWARD, Phase.RECOMPUTE)), times)
