"""A critical path as people read it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepstats.analysis.prediction.step_graph import EDGE_PHASE_LABELS, Kind, StepGraph
from stepstats.trace.model import Phase
from stepstats.trace.table import Array, Table

BEFORE = "earlier"  # This is time spent on the previous step's GPU work, or on a rank that began this step later.

_KIND_LABELS = [kind.name.lower() for kind in Kind]


@dataclass
class PathPart:
    kind: str
    rank: int
    node: str | None
    phase: str | None
    kernel: str | None
    ns: int


@dataclass
class CriticalPath:
    step: int
    by_kind: dict[str, int]  # These add up to the step's time, and so do the parts.
    parts: list[PathPart]  # In order.


def describe_path(path: Table, graphs: Sequence[StepGraph], replayed_ns: float, ns: int, input_ns: int) -> CriticalPath:
    """`path` is from a replay in which the step took `replayed_ns`. It is scaled to `ns`, and follows `input_ns`."""
    # It is counted back from its end. One that begins on another rank can be longer than the step.
    ends: Array = np.maximum(np.cumsum(path["ns"]) + (replayed_ns - path["ns"].sum()), 0)
    bounds = np.append(max(replayed_ns - path["ns"].sum(), 0), ends) * (ns / (replayed_ns or 1))
    bounds[-1] = ns
    first, *lengths = np.diff(bounds.round().astype(np.int64), prepend=0).tolist()

    openings = (_KIND_LABELS[Kind.INPUT], EDGE_PHASE_LABELS[Phase.INPUT], input_ns), (BEFORE, None, first)
    rank = graphs[0].trace.process.rank
    parts = [PathPart(kind, rank, None, phase, None, length) for kind, phase, length in openings if length]
    columns = [list(graph.edges.rows("kind", "node", "phase", "label")) for graph in graphs]
    for (index, edge), length in zip(path.rows("graph", "edge"), lengths, strict=True):
        if length:
            (kind, node, phase, label), trace = columns[index][edge], graphs[index].trace
            part = PathPart(
                _KIND_LABELS[kind],
                trace.process.rank,
                trace.names.nodes[node].name or None,
                EDGE_PHASE_LABELS[phase] or None,
                graphs[index].labels[label - 1] if label else None,
                length,
            )
            if parts and vars(parts[-1]) | {"ns": length} == vars(part):
                parts[-1].ns += length
            else:
                parts.append(part)
    by_kind: Counter[str] = Counter()
    for part in parts:
        by_kind[part.kind] += part.ns
    return CriticalPath(graphs[0].number, dict(by_kind.most_common()), parts)
