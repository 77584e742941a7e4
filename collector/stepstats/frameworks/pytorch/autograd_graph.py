"""What autograd's graph says about the ops of forward: their edges, their results, and what they keep for backward."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stepstats import clock, torch_private, torch_private_marks
from stepstats.frameworks.pytorch.ops import MAX_OPS, BackwardNode, Op, Origins, Result
from stepstats.trace.model import LATEST_TIME
from stepstats.trace.ops import flops
from stepstats.trace.ops.names import ACCUMULATE


class Edge(NamedTuple):
    """To an input that needs a gradient."""

    number: int  # Of the node that made it, or -1 for a leaf.
    slot: int
    leaf: int = 0  # Its id.
    result: Result = None, None  # Of a leaf.


class Saved(NamedTuple):
    storage: int
    bytes: int
    is_on_gpu: bool
    may_be_result: bool


class NodeFacts(NamedTuple):
    edges: list[Edge | None]
    results: list[Result]
    saved: list[Saved]


class Input(NamedTuple):
    producer: Op | None
    slot: int
    leaf: int
    result: Result


@dataclass(eq=False)
class Graph:
    """As it was when one backward began."""

    start: int
    end: int = LATEST_TIME
    nodes: dict[int, NodeFacts] = field(default_factory=dict)  # By sequence number.
    runs: list[BackwardNode] = field(default_factory=list)


class GraphReader:
    def __init__(self, marking: torch_private_marks.Marking, tensors: torch_private.Tensors) -> None:
        self.graphs: list[Graph] = []
        self._marking, self._tensors = marking, tensors
        self._nodes_left = MAX_OPS

    def read(self, roots: list[Any]) -> Graph:
        graph = Graph(clock.now())
        accumulator: Any = self._marking.accumulator
        self.graphs.append(graph)
        pending = [root for root in roots if type(root) is not accumulator]
        seen = set(pending)
        with self._marking.without_overrides():
            while pending and self._nodes_left:
                self._nodes_left -= 1
                node = pending.pop()
                edges: list[Edge | None] = []
                for child, slot in node.next_functions:
                    if child is None:
                        edges.append(None)
                    elif type(child) is accumulator:
                        edges.append(Edge(-1, 0, id(child.variable), (self._results(child) or [(None, None)])[0]))
                    else:
                        edges.append(Edge(child._sequence_nr(), slot))
                        if child not in seen:
                            seen.add(child)
                            pending.append(child)
                graph.nodes[node._sequence_nr()] = NodeFacts(edges, self._results(node), self._saved(node))
        return graph

    def _results(self, node: Any) -> list[Result]:
        try:
            return self._tensors.results_of(node)
        except (AttributeError, RuntimeError):  # An older release does not tell, and a shape can be symbolic.
            return []

    def _saved(self, node: Any) -> list[Saved]:
        found, tensors = [], self._tensors
        try:
            for tensor, may_be_result in tensors.saved_by(node):
                if type(tensor) is torch.Tensor and not tensor.is_meta:
                    size = tensors.base(tensor).nbytes
                    found.append(Saved(tensors.storage_identity(tensor), size, not tensor.is_cpu, may_be_result))
        except RuntimeError:  # An earlier backward has freed it, or it is sparse.
            pass
        return found


def link_graphs(graphs: list[Graph], nodes: list[BackwardNode], origins: Origins) -> dict[Op, list[Input]]:
    """Fills in what follows from the graphs, and returns the inputs that they show for each forward op."""
    for graph, node in _with_graphs(graphs, nodes):
        graph.runs.append(node)
    inputs: dict[Op, list[Input]] = {}
    for graph in graphs:
        _find_parameters(graph)
        _link_backward(graph)
        linked = set(inputs)  # A retained graph comes again.
        for node in graph.runs:
            if (origin := node.origin) is None or (facts := graph.nodes.get(node.number)) is None:
                continue
            _find_convolution_settings(node, facts)
            first, last = (origin.parts or [origin])[0], (origin.parts or [origin])[-1]
            if first in linked:
                continue
            origin.has_node = first.has_node = last.has_node = True
            last.outputs = last.outputs or facts.results
            found = inputs.setdefault(first, [])
            for edge in filter(None, facts.edges):
                if edge.leaf:
                    found.append(Input(None, 0, edge.leaf, edge.result))
                elif (maker := origins.find(node.forward_thread, edge.number)) and maker is not origin:
                    results = graph.nodes[edge.number].results if edge.number in graph.nodes else []
                    result = results[edge.slot] if edge.slot < len(results) else (None, None)
                    found.append(Input((maker.parts or [maker])[-1], edge.slot, 0, result))
    return inputs


def _with_graphs(graphs: list[Graph], nodes: list[BackwardNode]) -> Iterator[tuple[Graph, BackwardNode]]:
    """Each node, in order of time, with the innermost backward that was running."""
    waiting, running = graphs[::-1], []
    for node in sorted(nodes, key=lambda node: node.start):
        while waiting and waiting[-1].start <= node.start:
            running.append(waiting.pop())
        while running and running[-1].end < node.start:
            running.pop()
        if running:
            yield running[-1], node


def _find_parameters(graph: Graph) -> None:
    """A gradient is accumulated as soon as the last node that feeds it has run. Its shape tells those apart."""
    feeders: defaultdict[int, int] = defaultdict(int)
    for facts in graph.nodes.values():
        for edge in facts.edges:
            if edge and edge.leaf:
                feeders[edge.leaf] += 1
    ready: list[Edge] = []
    for node in graph.runs:
        if node.name == ACCUMULATE:
            shape = tuple(node.shapes[0]) if node.shapes else None
            if found := next((edge for edge in ready if edge.result[1] == shape), ready[0] if ready else None):
                ready.remove(found)
                node.parameter = found.leaf
        elif node.number in graph.nodes:
            for edge in graph.nodes[node.number].edges:
                if edge and edge.leaf:
                    feeders[edge.leaf] -= 1
                    if not feeders[edge.leaf]:
                        ready.append(edge)


def _link_backward(graph: Graph) -> None:
    """Which tensor goes where is not known in backward, so its ops get control edges to what must come first."""
    before: defaultdict[int, list[Op]] = defaultdict(list)  # By the number of a node, or the negated id of a leaf.
    for node in graph.runs:
        earlier = before.pop(-node.parameter or node.number, [])
        for op in node.ops:
            op.inputs += ((each, -1) for each in dict.fromkeys(earlier))
            earlier = [op]
        for edge in graph.nodes[node.number].edges if node.number in graph.nodes else ():
            if edge:
                before[-edge.leaf or edge.number] += dict.fromkeys(earlier)


def _find_convolution_settings(node: BackwardNode, facts: NodeFacts) -> None:
    for op in node.ops:
        if op.kind == flops.CONVOLUTION_BACKWARD and node.origin and node.origin.kind == flops.CONVOLUTION:
            needs_gradient = [edge is not None for edge in facts.edges]
            op.values = {flops.BACKWARD_TRANSPOSED: is_transposed(node.origin), flops.BACKWARD_MASK: needs_gradient}


def is_transposed(convolution: Op) -> bool:
    return convolution.recipe.startswith("aten.conv_transpose")
