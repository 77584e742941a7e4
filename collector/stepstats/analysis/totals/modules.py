"""The host time of modules and of their ops, in a mean step.

A module's time comes from the marks of steps that ran at their usual speed. Ops are timed only in `ops` steps, which
are slow, so they just say how a module's time divides. They are scaled down if they would not fit in it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from stepstats.analysis.steps.selection import MeasuredSteps
from stepstats.analysis.totals.sums import Additive, OverSteps
from stepstats.trace.intervals import innermost
from stepstats.trace.model import NO_NODE, NodeInfo, Phase, Trace
from stepstats.trace.table import Array, Groups, lookup

MODEL_ITSELF = "(the model itself)"


class Part(NamedTuple):
    """A mark's node or an op's, without what can differ between its ids."""

    name: str
    phase: int
    within: str

    @classmethod
    def of(cls, node: NodeInfo) -> Self:
        return cls(node.name, node.phase, node.within or "")

    @property
    def module(self) -> str:
        """Of a mark: the path under which the module's ops are."""
        return self.name.rpartition("/")[0] or MODEL_ITSELF


class ModuleTimes(NamedTuple):
    ops: dict[Part, float]
    rests: dict[Part, float]  # By mark: the module's own time that is in none of its ops, such as its Python.


@dataclass
class _Marks(OverSteps):
    times: dict[Part, float] = field(default_factory=dict)
    step_ns: float = 0


@dataclass
class _Ops(OverSteps):
    times: dict[Part | None, dict[Part, float]] = field(default_factory=dict)  # By the mark under which they ran.


@dataclass
class _Host(OverSteps):
    step_ns: float = 0
    optimizer_ns: float = 0


@dataclass
class ModuleTotals(Additive):
    marks: _Marks = field(default_factory=_Marks)
    ops: _Ops = field(default_factory=_Ops)
    host: _Host = field(default_factory=_Host)

    @classmethod
    def of(cls, trace: Trace, measured: MeasuredSteps) -> Self:
        totals = cls(_Marks.over(measured.modules), _Ops.over(measured.ops), _Host.over(measured.host))
        steps, marks, phases, nodes = trace.steps, trace.marks, trace.phases, trace.names.nodes
        durations = steps["end"] - steps["start"]
        totals.host.step_ns = int(durations[measured.host.includes(steps["number"])].sum())
        is_update = (phases["phase"] == Phase.OPTIMIZER) & measured.host.includes(phases["step"])
        totals.host.optimizer_ns = int(phases["own_ns"][is_update].sum())
        if not len(marks):
            return totals

        totals.marks.step_ns = int(durations[measured.modules.includes(steps["number"])].sum())
        counted = marks.take(measured.modules.includes(marks["step"]))
        for (node,), time in _added_up(counted["end"] - counted["start"], counted["node"]):
            part = Part.of(nodes[node])
            totals.marks.times[part] = totals.marks.times.get(part, 0) + time
        if len(measured.ops.numbers):
            spans = trace.spans.take(measured.ops.includes(trace.spans["step"]))
            ops = spans.take(trace.names.of_nodes("is_op")[spans["node"]])
            rows = innermost(marks["step"], marks["start"], marks["end"], ops["step"], ops["start"])
            for (mark, node), time in _added_up(ops["self_ns"], lookup(marks["node"], rows, NO_NODE), ops["node"]):
                times, part = (
                    totals.ops.times.setdefault(Part.of(nodes[mark]) if mark else None, {}),
                    Part.of(nodes[node]),
                )
                times[part] = times.get(part, 0) + time
        return totals

    @property
    def steps(self) -> int:
        """How many the times of modules rest on. It is 0 for a run that has no marks."""
        return self.marks.steps

    def mean_times(self, *, ops_take_all: bool = False) -> ModuleTimes:
        """Together they fit in the mean step. With `ops_take_all`, a module that has ops has no time besides them."""
        host = self.host.mean()
        # The marked steps are a sample, and can be slower than the mean one.
        per_step = min(1 / self.marks.steps, host.step_ns / (self.marks.step_ns or 1))
        rests = {mark: time * per_step for mark, time in self.marks.times.items()}
        left = max(host.step_ns - sum(rests.values()), 0)

        ops: defaultdict[Part, float] = defaultdict(float)

        def share_out(times: dict[Part, float], limit: float, *, fills: bool = False) -> float:
            total = sum(times.values())
            taken = limit if fills and total else min(total / self.ops.steps, limit) if total else 0
            for op, time in times.items():
                ops[op] += time * taken / (total or 1)
            return taken

        for mark, times in self.ops.times.items():
            if mark is not None:
                rests[mark] = rests.get(mark, 0) - share_out(times, rests.get(mark, 0), fills=ops_take_all)
        outside = self.ops.times.get(None, {})
        if updates := {op: time for op, time in outside.items() if op.phase == Phase.OPTIMIZER}:
            left -= share_out(
                updates, min(host.optimizer_ns or left, left), fills=ops_take_all and bool(host.optimizer_ns)
            )
        share_out({op: time for op, time in outside.items() if op not in updates}, left)
        return ModuleTimes(dict(ops), {mark: max(time, 0) for mark, time in rests.items()})


def _added_up(values: Array, *keys: Array) -> list[tuple[tuple[int, ...], int]]:
    if not len(values):
        return []
    groups = Groups(*keys)
    firsts = np.stack([groups.first(key) for key in keys], axis=1)
    return list(zip(map(tuple, firsts.tolist()), groups.sum(values).tolist(), strict=True))
