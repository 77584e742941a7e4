"""Changes to ask about, and the durations that they lead to."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stepstats.analysis.prediction.step_graph import Kind, StepGraph
from stepstats.errors import InputError
from stepstats.trace.labels import PHASE_LABELS
from stepstats.trace.model import NodeInfo
from stepstats.trace.table import Array

_ON_GPU = (Kind.KERNEL, Kind.COPY, Kind.COLLECTIVE)
_HOST_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):")
# The GPU's own pause between two kernels that are both queued, as they all are in a graph.
_GAP_IN_GRAPH_NS = 1_000


@dataclass(frozen=True)
class WhatIf:
    """A factor of 2 is twice as fast, and infinity is free. A name is a node, a module, an op, a phase or a kernel."""

    faster: Mapping[str, float] = field(default_factory=dict)  # These apply on the host and on the GPU.
    faster_kernels: Mapping[str, float] = field(default_factory=dict)  # These apply only on the GPU.
    no_input_wait: bool = False
    no_launch_cost: bool = False
    faster_links: float = 1

    def __post_init__(self) -> None:
        for name, factor in (*self.faster.items(), *self.faster_kernels.items(), ("the links", self.faster_links)):
            if not factor >= 1e-6:
                raise InputError(f"{name}: {factor} is no factor of speed; 2 is twice as fast, and 0.5 half as fast")

    def each(self) -> Iterator[tuple[str, "WhatIf"]]:
        """Yield a label and a WhatIf for each change on its own."""
        for name, factor in self.faster.items():
            yield f"{name} {_as_fast(factor)}", WhatIf(faster={name: factor})
        for name, factor in self.faster_kernels.items():
            yield f"kernels of {name} {_as_fast(factor)}", WhatIf(faster_kernels={name: factor})
        if self.no_input_wait:
            yield "no input wait", WhatIf(no_input_wait=True)
        if self.no_launch_cost:
            yield "no launch cost", WhatIf(no_launch_cost=True)
        if self.faster_links != 1:
            yield f"links {_as_fast(self.faster_links)}", WhatIf(faster_links=self.faster_links)

    def durations(self, graphs: Sequence[StepGraph]) -> list[Array]:
        """Return the duration of each edge of each graph after the changes."""
        results = [graph.edges["ns"].copy() for graph in graphs]
        for factors, kinds in ((self.faster, (*_ON_GPU, Kind.HOST, Kind.INPUT)), (self.faster_kernels, _ON_GPU)):
            for name, factor in factors.items():
                for graph, ns, is_named in zip(graphs, results, edges_named(name, graphs), strict=True):
                    ns[is_named & np.isin(graph.edges["kind"], kinds)] /= factor
        for graph, ns in zip(graphs, results, strict=True):
            edges = graph.edges
            ns[uses_link(graph)] /= self.faster_links
            if self.no_input_wait:
                ns[edges["kind"] == Kind.INPUT] = 0
            if self.no_launch_cost:
                ns[edges["is_launching"]] = 0
                is_between = np.isin(edges["kind"], (Kind.LAUNCH, Kind.QUEUE))
                ns[is_between] = np.minimum(ns[is_between], _GAP_IN_GRAPH_NS)
        return results


def uses_link(graph: StepGraph) -> Array:
    is_collective = np.array([bool(_HOST_COLLECTIVE.match(node.op)) for node in graph.trace.names.nodes])
    result: Array = graph.edges["uses_link"] | (is_collective[graph.edges["node"]] & graph.edges["in_op"])
    return result


def edges_named(name: str, graphs: Sequence[StepGraph]) -> list[Array]:
    """Return which edges of each graph have this name. The first way to read the name that finds any is used."""
    # Only * is special: brackets are common in the names of fused ops and of kernels.
    literal = re.sub(r"[\[?]", r"[\g<0>]", name.strip("/") or name)
    spellings = {literal, literal.replace(".", "/"), literal.replace("::", ".")}
    is_path = _matcher(literal, f"{literal}/*")
    is_in_path = _matcher(*(f"{at}{each}{end}" for each in spellings for at in ("", "*/") for end in ("", "/*")))
    phase = PHASE_LABELS.index(name) if name in PHASE_LABELS[1:] else -1

    def by_path(graph: StepGraph) -> Array:
        result: Array = _of_nodes(graph, lambda node: is_path(node.name, node.within)) | (graph.edges["phase"] == phase)
        return result

    def by_part(graph: StepGraph) -> Array:
        return _of_nodes(graph, lambda node: is_in_path(node.name, node.within, node.op, *node.modules))

    def by_kernel(graph: StepGraph) -> Array:
        result: Array = np.array([False, *map(_matcher(f"*{literal}*"), graph.labels)])[graph.edges["label"]]
        return result

    for reading in (by_path, by_part, by_kernel):
        found = list(map(reading, graphs))
        if any(each.any() for each in found):
            break
    return found


def _matcher(*globs: str) -> Callable[..., bool]:
    pattern = re.compile("|".join(map(fnmatch.translate, globs)))
    return lambda *texts: any(text and pattern.match(text) for text in texts)


def _of_nodes(graph: StepGraph, is_wanted: Callable[[NodeInfo], bool]) -> Array:
    edges, nodes = graph.edges, graph.trace.names.nodes
    is_named, used = np.zeros(len(nodes), bool), np.union1d(edges["node"], edges["within"]).tolist()
    is_named[used] = [is_wanted(nodes[node]) for node in used]
    result: Array = is_named[edges["node"]] | is_named[edges["within"]]
    return result


def _as_fast(factor: float) -> str:
    return "free" if math.isinf(factor) else f"{factor:g}x as fast"
