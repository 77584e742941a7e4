"""Takes the profiler's own cost out of a detailed step, going by the plain steps of the same run."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from stepstats.analysis.prediction.step_graph import Kind, StepGraph
from stepstats.trace.labels import COMMUNICATING_NODE
from stepstats.trace.model import Level, Phase
from stepstats.trace.table import Array, Groups

# A phase, and the name of the program's node that is open. Plain steps time both.
Region = tuple[int, str]

# Observing costs about the same before each op. A gap that is longer than this has the program's own work in it.
_MAX_COST_NS = {Level.STEPS: 0, Level.KERNELS: 3_000, Level.OPS: 300_000}
_MOST_OF_IT = 0.999  # A region needs some time left in it, to be scaled.


def region_times(plain: Sequence[StepGraph]) -> dict[Region, float]:
    """The mean host time in each region, waits included."""
    totals: Counter[Region] = Counter()
    for graph in plain:
        edges = graph.edges
        is_main = edges["is_in_loop"] & (edges["target"] <= graph.host_end) & (edges["kind"] == Kind.HOST)
        edges = edges.take(is_main & (edges["source"] == edges["target"] - 1) & ~edges["is_twin"])
        edges["length"] = graph.times[edges["target"]] - graph.times[edges["source"]]
        for phase, within, length in edges.rows("phase", "within", "length"):
            totals[phase, graph.trace.names.nodes[within].name] += length
    return {region: total / len(plain) for region, total in totals.items()}


def waits_for_others(ranks: Sequence[Mapping[Region, float]], sends_gradients: bool) -> list[dict[Region, float]]:
    """Without a GPU it is the hosts that wait for each other, where they communicate. The last to come does not."""
    least = {
        (phase, node): min(regions.get((phase, node), 0) for regions in ranks)
        for phase, node in ranks[0]
        if COMMUNICATING_NODE.search(node.rpartition("/")[2]) or (sends_gradients and phase == Phase.BACKWARD)
    }
    return [{region: regions[region] - ns for region, ns in least.items() if ns} for regions in ranks]


def calibrate(graph: StepGraph, plain: Mapping[Region, float], waits: Mapping[Region, float], input_ns: float) -> None:
    """Changes the durations of the host's edges, and leaves out `waits` for other ranks.

    Where the host may have waited for its GPU or for a thread, a plain step gives only an upper bound.
    """
    edges = graph.edges
    rows = np.flatnonzero(edges["is_in_loop"] & (edges["kind"] == Kind.HOST))
    groups = Groups(edges["phase"][rows], edges["within"][rows])
    max_cost = _MAX_COST_NS[Level(graph.trace.steps["level"][0])]
    for own in np.split(rows[groups.order], groups.starts[1:]) if len(rows) else ():
        region = int(edges["phase"][own[0]]), graph.trace.names.nodes[edges["within"][own[0]]].name
        if region not in plain:
            continue
        target = plain[region] - waits.get(region, 0)
        durations, is_counted = edges["ns"][own], ~edges["is_twin"][own]
        may_have_waited = edges["is_wait"][own].any() or len(graph.device_ends)
        if may_have_waited and durations[is_counted].sum() <= target:
            continue
        is_gap = ~edges["in_op"][own]
        longest = np.argmax(np.where(is_gap, durations, 0))
        longest_gap = durations[longest] if is_gap[longest] else 0
        durations[longest] -= min(waits.get(region, 0), longest_gap * _MOST_OF_IT)
        cost = _common_cost(durations[is_counted & is_gap], durations[is_counted].sum() - target, max_cost)
        durations = np.maximum(durations - np.where(is_gap, cost, 0), 0)
        edges["ns"][own] = durations * (target / (durations[is_counted].sum() or 1))

    # A loader's workers can make one step in several wait, so this one's own wait says little.
    inputs = np.flatnonzero(edges["kind"] == Kind.INPUT)
    if total := edges["ns"][inputs[~edges["is_twin"][inputs]]].sum():
        edges["ns"][inputs] *= input_ns / total
    else:
        edges["ns"][inputs[:1]] = input_ns


def _common_cost(gaps: Array, excess: float, limit: float) -> float:
    """How much to take from every gap, as far as it goes, for a total of `excess`."""
    if excess <= 0 or not len(gaps):
        return 0
    gaps = np.append(0, np.sort(gaps))
    taken = np.cumsum(gaps) + gaps * np.arange(len(gaps))[::-1]
    return min(float(np.interp(excess, taken, gaps)), limit)
