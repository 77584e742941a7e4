"""A mean step by phase, and by type of op."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepstats.analysis.steps.selection import MeasuredSteps, measured_steps
from stepstats.analysis.totals.sums import StepSums
from stepstats.trace.labels import PHASE_LABELS
from stepstats.trace.model import SOURCE_OPS, UNKNOWN, Phase, Trace


@dataclass
class PhaseSummary:
    name: str
    host_ns: int | None  # None for `recompute`, which is part of `backward` there.
    gpu_ns: int | None


@dataclass
class OpSummary:
    op: str
    calls: float | None  # None, with `host_ns`, for JAX's, which only the GPU sees.
    host_ns: int | None
    gpu_ns: int | None
    flops: int | None  # None if there is no formula for it.


def add_phases(sums: StepSums, trace: Trace, measured: MeasuredSteps) -> None:
    phases, events = trace.phases, trace.device_events
    on_host, on_gpu = (
        np.isin(phases["step"], measured.host.numbers[0]),
        np.isin(events["step"], measured.gpu.numbers[0]),
    )
    sums.host.add_up("phases", PHASE_LABELS, phases["phase"][on_host], phases["own_ns"][on_host])
    sums.gpu.add_up("phases", PHASE_LABELS, events["phase"][on_gpu], (events["end"] - events["start"])[on_gpu])


def phase_summaries(sums: StepSums) -> list[PhaseSummary]:
    host, gpu = sums.host.means("phases"), sums.gpu.means("phases")
    return [
        PhaseSummary(name, round(host[name]) if host.get(name) else None, round(gpu[name]) if gpu.get(name) else None)
        for phase, name in enumerate(PHASE_LABELS)
        if phase not in (Phase.OTHER, Phase.CATCHING_UP) and (host.get(name) or gpu.get(name))
    ]


def summarize_ops(traces: Sequence[Trace]) -> list[OpSummary]:
    measured = measured_steps(traces)
    sums = StepSums.over(measured)
    for index, trace in enumerate(traces):
        add_ops(sums, trace, measured.of_trace(index))
    return op_summaries(sums)


def add_ops(sums: StepSums, trace: Trace, measured: MeasuredSteps) -> None:
    ids = {"": 0}
    type_of = np.array([ids.setdefault(node.op, len(ids)) if node.is_op else 0 for node in trace.names.nodes])
    types, spans, events = list(ids), trace.spans, trace.device_events
    is_counted, on_gpu = (
        np.isin(spans["step"], measured.ops.numbers[0]),
        np.isin(events["step"], measured.gpu.numbers[0]),
    )
    ops, flops = type_of[spans["node"][is_counted]], spans["flops"][is_counted]
    sums.ops.add_up("op calls", types, ops, np.ones(len(ops)))
    sums.ops.add_up("op times", types, ops, spans["self_ns"][is_counted])
    sums.ops.add_up("op flops", types, ops[flops != UNKNOWN], flops[flops != UNKNOWN])
    sums.gpu.add_up("op times", types, type_of[events["node"][on_gpu]], (events["end"] - events["start"])[on_gpu])

    phases = trace.names.of_nodes("phase")[spans["node"][is_counted]]
    sums.ops["step"]["recomputed flops"] += int(flops[phases == Phase.RECOMPUTE].clip(0).sum())
    sums.ops.add_up("optimizer ops", types, updates := ops[phases == Phase.OPTIMIZER], np.ones(len(updates)))


def op_summaries(sums: StepSums) -> list[OpSummary]:
    """Heaviest first."""
    calls, host, flops = (sums.ops.means(table) for table in ("op calls", "op times", "op flops"))
    gpu = sums.gpu.means("op times")
    summaries = [
        OpSummary(
            op,
            calls.get(op),
            round(host[op]) if op in host else None,
            round(gpu.get(op, 0)) if sums.gpu.steps else None,
            round(flops[op]) if op in flops else None,
        )
        for op in calls | gpu
        if op and op not in SOURCE_OPS and (op in calls or gpu[op])
    ]
    return sorted(summaries, key=lambda each: (each.gpu_ns or 0, each.host_ns or 0), reverse=True)
