"""Takes the profiler's own cost out of a detailed step, going by the plain steps of the same run."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from collector.analysis.prediction.step_graph import Kind, StepGraph
from collector.trace.model import Level
from collector.trace.table import Array, Groups

# A phase, and the program's node that is open. Plain steps time both.
Region = tuple[int, int]

# Observing costs about the same before each op. A gap that is longer than this has the program's own work in it.
_MAX_COST_NS = {Level.STEPS: 0, Level.KERNELS: 3_000, Level.OPS: 300_000}


def region_times(plain: Sequence[StepGraph]) -> dict[Region, float]:
    """The mean host time in each region, waits included."""
    totals: Counter[Region] = Counter()
    for graph in plain:
        edges = graph.edges
        is_main = edges["is_in_loop"] & (edges["target"] <= graph.host_end) & (edges["kind"] == Kind.HOST)
        edges = edges.take(is_main & (edges["source"] == edges["target"] - 1) & ~edges["is_twin"])
        edges["length"] = graph.times[edges["target"]] - graph.times[edges["source"]]
        for phase, within, length in edges.rows("phase", "within", "length"):
            totals[phase, within] += length
    return {region: total / len(plain) for region, total in totals.items()}


def calibrate(graph: StepGraph, plain: Mapping[Region, float], input_ns: float) -> None:
    """Changes the durations of the host's edges. Where the host also waited, a plain step gives only an upper bound."""
    edges = graph.edges
    rows = np.flatnonzero(edges["is_in_loop"] & (edges["kind"] == Kind.HOST))
    groups = Groups(edges["phase"][rows], edges["within"][rows])
    max_cost = _MAX_COST_NS[Level(graph.trace.steps["level"][0])]
    for own in np.split(rows[groups.order], groups.starts[1:]) if len(rows) else ():
        target = plain.get((int(edges["phase"][own[0]]), int(edges["within"][own[0]])))
        durations, is_counted = edges["ns"][own], ~edges["is_twin"][own]
        may_have_waited = edges["is_wait"][own].any() or len(graph.device_ends)
        if target is None or (may_have_waited and durations[is_counted].sum() <= target):
            continue
        is_gap = ~edges["in_op"][own]
        cost = _common_cost(durations[is_counted & is_gap], durations[is_counted].sum() - target, max_cost)
        durations = np.maximum(durations - cost * is_gap, 0)
        edges["ns"][own] = durations * (target / (durations[is_counted].sum() or 1))

    # A loader's workers can make one step in several wait, so this one's own wait says little.
    waits = np.flatnonzero(edges["kind"] == Kind.INPUT)
    if total := edges["ns"][waits[~edges["is_twin"][waits]]].sum():
        edges["ns"][waits] *= input_ns / total
    else:
        edges["ns"][waits[:1]] = input_ns


def _common_cost(gaps: Array, excess: float, limit: float) -> float:
    """How much to take from every gap, as far as it goes, for a total of `excess`."""
    if excess <= 0 or not len(gaps):
        return 0
    gaps = np.append(0, np.sort(gaps))
    taken = np.cumsum(gaps) + gaps * np.arange(len(gaps))[::-1]
    return min(float(np.interp(excess, taken, gaps)), limit)
