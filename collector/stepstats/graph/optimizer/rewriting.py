"""One sweep over a graph, producers first. It is how every built-in pass edits, and it takes linear time."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from stepstats.graph.model import Graph
from stepstats.graph.node import FreshNames, Node, Port

# Control edges that a node may inherit and pass on. Without a limit, a chain's would grow with its square.
MAX_INHERITED = 64
_NODES_BETWEEN_CHECKS = 512


class Sweep:
    """Iterating gives each node with its inputs redirected. It is in `nodes` by then, and so are its producers.

    No node is deleted on the way, so a consumer may always keep its old input. `finish` drops those left unused.
    """

    def __init__(self, graph: Graph, check_deadline: Callable[[], None]) -> None:
        self.graph, self._check_deadline = graph, check_deadline
        self.nodes = dict(graph.nodes)
        self.moved_outputs: dict[Port, Port] = {}
        self.moved_controls: dict[str, tuple[str, ...]] = {}
        self.names = FreshNames(self.nodes)
        self._orphans: set[str] = set()  # They have lost a consumer.
        self._has_changed = self._has_grown = False

    def __iter__(self) -> Iterator[Node]:
        outputs, controls = self.moved_outputs.keys(), self.moved_controls.keys()
        for count, node in enumerate(self.graph):
            if not count % _NODES_BETWEEN_CHECKS:
                self._check_deadline()
            if (outputs and not outputs.isdisjoint(node.inputs)) or (
                node.controls and not controls.isdisjoint(node.controls)
            ):
                node = self.put(self.redirected(node))
            yield node

    def redirected(self, node: Node) -> Node:
        inputs = tuple([self.moved_outputs.get(port, port) for port in node.inputs])
        controls = node.controls and unique(
            each for name in node.controls for each in self.moved_controls.get(name, (name,))
        )
        return Node(node.name, node.op, inputs, controls, node.device, node.source, node.call)

    def put(self, node: Node) -> Node:
        """Add a node, or replace the one of its name."""
        if (old := self.nodes.get(node.name)) is None:
            self._has_grown = True
            self._orphans.add(node.name)
        else:
            self._orphans.update(old.producers())
        self.nodes[node.name], self._has_changed = node, True
        return node

    def skip(self, name: str) -> None:
        """Drop it at the end, if it is free and nothing uses it by then."""
        self._orphans.add(name)

    def finish(self, is_free: Callable[[Node], bool], *, drop_all_unused: bool = False) -> Graph:
        if not (self._has_changed or self._orphans or drop_all_unused):
            return self.graph
        graph = dataclasses.replace(self.graph, nodes=self.nodes)
        order = graph.topological_order() if self._has_grown else list(graph)
        # A loop's back edge comes from a NextIteration, which is never free.
        used: set[str] = set()
        kept = []
        for node in reversed(order):
            if node.name not in used and (drop_all_unused or node.name in self._orphans) and is_free(node):
                self._orphans.update(node.producers())
                continue
            kept.append(node)
            for name, _ in node.inputs:
                used.add(name)
            if node.controls:
                used.update(node.controls)
        graph.nodes = {node.name: node for node in reversed(kept)}
        return graph


def is_barrier(before: int, after: int) -> bool:
    """Whether an edge from each of some nodes to each of some others is far more than one node between them needs."""
    return before * after > before + after + MAX_INHERITED


def unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def feeding(graph: Graph, is_sensitive: Callable[[Node], bool]) -> set[str]:
    """The nodes whose values can reach one that `is_sensitive`."""
    found = {name for node in graph if is_sensitive(node) for name, _ in node.inputs}
    pending = list(found)
    while pending:
        for name, _ in graph.nodes[pending.pop()].inputs:
            if name not in found:
                found.add(name)
                pending.append(name)
    return found
