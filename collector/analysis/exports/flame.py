"""A mean step as pprof's stacks: modules, then the node, then its kernels."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from collector.analysis.measured_steps import measured_steps
from collector.analysis.node_summary import nodes_in_steps, nodes_outside_steps, path_parts
from collector.formats.pprof import Frame, PprofWriter
from collector.protos import PprofProfile
from collector.trace.labels import PHASE_LABELS, device_event_labels
from collector.trace.model import NO_NODE, NO_STEP, UNKNOWN, Trace
from collector.trace.table import Array, Groups, Table

_UNITS = {"gpu": "nanoseconds", "host": "nanoseconds", "calls": "count", "flops": "count", "allocated": "bytes"}
_IN_NO_NODE = "(in no node)"


def to_pprof(traces: Iterable[Trace], remarks: list[str]) -> PprofProfile:
    """Ranks add up. Of a rank that was restarted, the process with the most steps stands for it."""
    samples: dict[int, _Samples] = {}
    for trace in traces:
        rank = trace.process.rank
        if rank in samples:
            remarks.append(f"rank {rank} has several processes: the profile is of the one with the most steps")
        if rank not in samples or len(trace.steps) >= samples[rank].steps:
            samples[rank] = _Samples(trace)
    writer = PprofWriter(_UNITS)
    for rank, own in sorted(samples.items()):
        for stack, values, phase in own.rows:
            writer.add(stack, values, {"rank": str(rank), "phase": PHASE_LABELS[phase]})
    return writer.finish("stepstats: a mean step of each rank")


class _Samples:
    def __init__(self, trace: Trace) -> None:
        self.steps = len(trace.steps)
        self.rows: list[tuple[list[Frame], dict[str, int], int]] = []
        self._frames = {
            node.name: Frame(node.name, lines[-1].file, lines[-1].line)
            for node in trace.names.nodes
            if (lines := trace.names.stacks.get(node.stack))
        }
        measured = measured_steps([trace])
        nodes, rest = nodes_in_steps([trace], measured) if self.steps else (nodes_outside_steps([trace]), None)
        phases = {node.name: node.phase for node in trace.names.nodes}
        for node in nodes:
            values = {"host": node.self_host_ns or 0, "calls": round(node.calls)}
            self.rows.append((self._stack(node.name), values, phases.get(node.name, 0)))
        if rest:
            self.rows.append(([Frame(_IN_NO_NODE)], {"host": rest.host_ns}, 0))

        counted = trace.steps["number"] if self.steps else np.array([NO_STEP])
        self._add_kernels(trace, measured.gpu.numbers[0] if self.steps else counted)
        spans, memory = trace.spans, trace.memory
        self._add_amounts(trace, "flops", np.arange(len(spans)), spans["flops"], counted)
        self._add_amounts(trace, "allocated", memory["span"], memory["total_bytes"], counted)

    def _add_kernels(self, trace: Trace, steps: Array) -> None:
        labels, label_of = device_event_labels(trace)
        events = Table(trace.device_events.columns | {"label": label_of})
        events = events.take(np.isin(events["step"], steps))
        groups = Groups(events["node"], events["label"], events["phase"])
        firsts = events.take(groups.first(np.arange(len(events))))
        firsts["total"] = groups.sum(events["end"] - events["start"])
        for node, label, phase, total in firsts.rows("node", "label", "phase", "total"):
            stack = [Frame(_IN_NO_NODE)] if node == NO_NODE else self._stack(trace.names.nodes[node].name)
            self.rows.append(([*stack, Frame(labels[label])], {"gpu": round(total / len(steps))}, phase))

    def _add_amounts(self, trace: Trace, kind: str, span_rows: Array, amounts: Array, steps: Array) -> None:
        """Only some steps record these, so the mean is over those."""
        is_counted = (amounts != UNKNOWN) & np.isin(trace.spans["step"][span_rows], steps)
        spans = trace.spans.take(span_rows[is_counted])
        step_count, groups = len(np.unique(spans["step"])), Groups(spans["node"])
        totals = np.bincount(groups.spread(np.arange(len(groups.sizes))), amounts[is_counted])
        for node, total in zip(groups.first(spans["node"]).tolist(), totals.tolist(), strict=True):
            info = trace.names.nodes[node]
            self.rows.append((self._stack(info.name), {kind: round(total / step_count)}, info.phase))

    def _stack(self, name: str) -> list[Frame]:
        """pprof merges frames of one name, so each has its whole path."""
        stack = []
        for path in accumulate(path_parts(name), "{}/{}".format):
            if path not in self._frames:
                self._frames[path] = Frame(path)
            stack.append(self._frames[path])
        return stack
