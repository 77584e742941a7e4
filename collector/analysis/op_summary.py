"""A mean step by phase, and by type of op."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collector.analysis.measured_steps import MeasuredSteps, measured_steps
from collector.trace.model import SOURCE_OPS, UNKNOWN, Phase, Trace
from collector.trace.table import Array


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


def summarize_phases(traces: Sequence[Trace], measured: MeasuredSteps) -> list[PhaseSummary]:
    host, gpu = np.zeros(len(Phase)), np.zeros(len(Phase))
    for trace, on_host, on_gpu in zip(traces, measured.host.numbers, measured.gpu.numbers, strict=True):
        phases, events = trace.phases, trace.device_events
        host += _sums(phases["phase"], phases["own_ns"], np.isin(phases["step"], on_host), len(Phase))
        gpu += _sums(events["phase"], events["end"] - events["start"], np.isin(events["step"], on_gpu), len(Phase))
    return [
        PhaseSummary(
            phase.name.lower(),
            round(host[phase] / measured.host.total) if host[phase] else None,
            round(gpu[phase] / measured.gpu.total) if gpu[phase] else None,
        )
        for phase in Phase
        if phase not in (Phase.OTHER, Phase.CATCHING_UP) and (host[phase] or gpu[phase])
    ]


def summarize_ops(traces: Sequence[Trace], measured: MeasuredSteps | None = None) -> list[OpSummary]:
    """Heaviest first."""
    measured = measured or measured_steps(traces)
    totals: defaultdict[str, Array] = defaultdict(lambda: np.zeros(5))
    for trace, on_host, on_gpu in zip(traces, measured.ops.numbers, measured.gpu.numbers, strict=True):
        types = {"": 0}
        type_of = np.array([types.setdefault(node.op, len(types)) if node.is_op else 0 for node in trace.names.nodes])
        spans, events = trace.spans, trace.device_events
        is_counted = np.isin(spans["step"], on_host)
        has_flops = spans["flops"] != UNKNOWN
        of_spans = np.ones(len(spans)), spans["self_ns"], has_flops, spans["flops"] * has_flops
        figures = [_sums(type_of[spans["node"]], values, is_counted, len(types)) for values in of_spans]
        durations = events["end"] - events["start"]
        figures.append(_sums(type_of[events["node"]], durations, np.isin(events["step"], on_gpu), len(types)))
        for op, row in zip(types, np.transpose(figures), strict=True):
            if op and op not in SOURCE_OPS and row.any():
                totals[op] += row

    ops_steps, gpu_steps = measured.ops.total, measured.gpu.total
    summaries = [
        OpSummary(
            op,
            calls / ops_steps if calls else None,
            round(host_ns / ops_steps) if calls else None,
            round(gpu_ns / gpu_steps) if gpu_steps else None,
            round(flops / ops_steps) if with_formula else None,
        )
        for op, (calls, host_ns, with_formula, flops, gpu_ns) in ((op, row.tolist()) for op, row in totals.items())
    ]
    return sorted(summaries, key=lambda each: (each.gpu_ns or 0, each.host_ns or 0), reverse=True)


def _sums(keys: Array, values: Array, is_counted: Array, length: int) -> Array:
    return np.bincount(keys[is_counted], values[is_counted], length)[:length]
