"""A mean step by phase, and by type of op."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from stepstats.analysis.figures import Unit, figure
from stepstats.analysis.steps.selection import MeasuredSteps, measured_steps
from stepstats.analysis.totals.sums import Additive, ByName, OverSteps
from stepstats.trace.labels import PHASE_LABELS
from stepstats.trace.model import SOURCE_OPS, UNKNOWN, Phase, Trace


@dataclass
class PhaseSummary:
    name: str
    host_ns: int | None = figure("Host", Unit.TIME)  # None for `recompute`, which the host counts as `backward`.
    gpu_ns: int | None = figure("GPU", Unit.TIME)


@dataclass
class OpSummary:
    op: str
    calls: float | None = figure("Calls", Unit.COUNT)  # This and `host_ns` are None for JAX's ops.
    host_ns: int | None = figure("Host", Unit.TIME)
    gpu_ns: int | None = figure("GPU", Unit.TIME)
    flops: int | None = figure("FLOPs", Unit.FLOPS)  # None if there is no formula for the op.


@dataclass
class Times(OverSteps):
    by_phase: ByName = field(default_factory=ByName)
    by_op: ByName = field(default_factory=ByName)


@dataclass
class OpCalls(OverSteps):
    """By type of op, on the host."""

    calls: ByName = field(default_factory=ByName)
    time_ns: ByName = field(default_factory=ByName)
    flops: ByName = field(default_factory=ByName)
    optimizer_calls: ByName = field(default_factory=ByName)
    recomputed_flops: float = 0


@dataclass
class OpTotals(Additive):
    host: Times = field(default_factory=Times)  # Its steps have phases but no ops.
    gpu: Times = field(default_factory=Times)
    ops: OpCalls = field(default_factory=OpCalls)

    @classmethod
    def of(cls, trace: Trace, measured: MeasuredSteps) -> Self:
        host, gpu, ops = Times.over(measured.host), Times.over(measured.gpu), OpCalls.over(measured.ops)
        ids = {"": 0}
        type_of = np.array([ids.setdefault(node.op, len(ids)) if node.is_op else 0 for node in trace.names.nodes])
        names, phases, spans, events = list(ids), trace.phases, trace.spans, trace.device_events

        is_counted = measured.host.includes(phases["step"])
        host.by_phase = ByName.of(PHASE_LABELS, phases["phase"][is_counted], phases["own_ns"][is_counted])

        is_counted = measured.gpu.includes(events["step"])
        durations = (events["end"] - events["start"])[is_counted]
        gpu.by_phase = ByName.of(PHASE_LABELS, events["phase"][is_counted], durations)
        gpu.by_op = ByName.of(names, type_of[events["node"][is_counted]], durations)

        is_counted = measured.ops.includes(spans["step"])
        nodes, flops = spans["node"][is_counted], spans["flops"][is_counted]
        types, op_phases = type_of[nodes], trace.names.of_nodes("phase")[nodes]
        ops.calls, ops.time_ns = ByName.of(names, types), ByName.of(names, types, spans["self_ns"][is_counted])
        ops.flops = ByName.of(names, types[flops != UNKNOWN], flops[flops != UNKNOWN])
        ops.optimizer_calls = ByName.of(names, types[op_phases == Phase.OPTIMIZER])
        ops.recomputed_flops = int(flops[op_phases == Phase.RECOMPUTE].clip(0).sum())
        return cls(host, gpu, ops)

    def phase_summaries(self) -> list[PhaseSummary]:
        host, gpu = self.host.mean().by_phase, self.gpu.mean().by_phase
        return [
            PhaseSummary(name, round(host[name]) if host[name] else None, round(gpu[name]) if gpu[name] else None)
            for phase, name in enumerate(PHASE_LABELS)
            if phase not in (Phase.OTHER, Phase.CATCHING_UP) and (host[name] or gpu[name])
        ]

    def op_summaries(self) -> list[OpSummary]:
        """Heaviest first."""
        ops, gpu = self.ops.mean(), self.gpu.mean().by_op
        summaries = [
            OpSummary(
                op,
                ops.calls.get(op),
                round(ops.time_ns[op]) if op in ops.time_ns else None,
                round(gpu[op]) if self.gpu.steps else None,
                round(ops.flops[op]) if op in ops.flops else None,
            )
            for op in ops.calls | gpu
            if op and op not in SOURCE_OPS and (op in ops.calls or gpu[op])
        ]
        return sorted(summaries, key=lambda each: (each.gpu_ns or 0, each.host_ns or 0), reverse=True)


def summarize_ops(traces: Sequence[Trace]) -> list[OpSummary]:
    totals = OpTotals()
    for trace in traces:
        totals.merge(OpTotals.of(trace, measured_steps(trace)))
    return totals.op_summaries()
