"""Pruning, and the removal of identities, NoOps and control edges that order nothing."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Container

from stepstats.graph.graphdef.facts import PASSING, SOURCES, Facts
from stepstats.graph.model import Graph
from stepstats.graph.node import Node, Port
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import MAX_INHERITED, Sweep, is_barrier, unique

_MAX_BITS = 1 << 30  # This limit is for all nodes together. Control edges beyond that are kept, needed or not.


def prune(graph: Graph, context: Context) -> Graph:
    """Drops what no kept node needs, and identities that wait for nothing. A call runs its body's effects anyway."""
    roots = context.keep | context.feeds
    if context.function:
        roots |= {node.name for node in graph if not context.facts.is_pure(node)}
    needed = graph.ancestors(roots)
    if len(needed) < len(graph):
        graph = dataclasses.replace(graph, nodes={node.name: node for node in graph if node.name in needed})
    if not any(node.op in PASSING and not node.controls and node.name not in roots for node in graph):
        return graph
    return _Bypass(graph, context, with_controls=False).run()


def simplify(graph: Graph, context: Context) -> Graph:
    return _Bypass(graph, context, with_controls=True).run()


class _Bypass:
    """Every ordering, and every dependence on a branch or a loop, holds afterwards as it did before."""

    def __init__(self, graph: Graph, context: Context, with_controls: bool) -> None:
        self._sweep, self._facts, self._with_controls = (
            Sweep(graph, context.check_deadline),
            context.facts,
            with_controls,
        )
        self._mutable = context.facts.mutable(graph.nodes)
        self._identities: dict[Port, Node] = {}  # Only some of their consumers can do without these.

    def run(self) -> Graph:
        sweep, facts = self._sweep, self._facts
        needed = _needed_for_values(sweep.graph, facts) if self._with_controls else sweep.nodes
        ancestry = _Ancestry(sweep, facts, needed) if self._with_controls else None
        for node in sweep:
            if self._identities and not self._identities.keys().isdisjoint(node.inputs):
                node = self._past_identities(node)
            if ancestry and not ancestry.is_empty and (controls := ancestry.needed_controls(node)) != node.controls:
                node = sweep.put(node._replace(controls=controls))
            if node.op in PASSING and len(node.inputs) == 1 and facts.is_free(node):
                self._offer_identity(node)
            elif node.name not in needed or (node.op == "Const" and self._with_controls and facts.is_pure(node)):
                self._offer_controls(node)
        return sweep.finish(facts.is_free, drop_all_unused=self._with_controls)

    def _offer_identity(self, node: Node) -> None:
        producer = self._sweep.nodes[node.inputs[0][0]]
        # An Identity of an old variable says when it is read.
        if producer.name in self._mutable or (node.controls and not self._with_controls):
            return
        if self._is_crowded(node, node.controls, with_readers=True):
            return
        if node.controls or node.device not in ("", producer.device):
            self._identities[node.name, 0] = node
        else:
            self._sweep.moved_outputs[node.name, 0] = node.inputs[0]
        self._offer_controls(node)

    def _offer_controls(self, node: Node) -> None:
        """Whatever waits for it can wait for its inputs instead."""
        nodes, moved = self._sweep.nodes, self._sweep.moved_controls
        if all(self._facts.can_wait_on(nodes[name]) for name, _ in node.inputs):
            behind = (each for name, _ in node.inputs for each in moved.get(name, (name,)))
            if not self._is_crowded(node, controls := unique((*behind, *node.controls))):
                moved[node.name] = controls

    def _is_crowded(self, node: Node, controls: tuple[str, ...], with_readers: bool = False) -> bool:
        """Whether these are too many to hand on to all that wait for it."""
        if len(controls) < 2:
            return False
        own, (waiters, readers) = self._sweep.graph[node.name], self._uses
        heirs = waiters[node.name] + (readers[node.name] if with_readers else 0)
        return len(controls) > MAX_INHERITED + len(own.controls) + len(own.inputs) or is_barrier(len(controls), heirs)

    @functools.cached_property
    def _uses(self) -> tuple[Counter[str], Counter[str]]:
        graph = self._sweep.graph
        waiters = Counter(name for node in graph for name in node.controls)
        return waiters, Counter(name for node in graph for name, _ in node.inputs)

    def _past_identities(self, node: Node) -> Node:
        inputs, controls = list(node.inputs), list(node.controls)
        for index, port in enumerate(node.inputs):
            if (identity := self._identities.get(port)) is None:
                continue
            # On a third device it is a copy that someone asked for. A Merge would wait for a branch not taken.
            is_copy = identity.device not in ("", node.device, self._sweep.nodes[identity.inputs[0][0]].device)
            if not is_copy and not (identity.controls and node.op.endswith("Merge")):
                inputs[index] = identity.inputs[0]
                controls += identity.controls
        if tuple(inputs) == node.inputs:
            return node
        return self._sweep.put(node._replace(inputs=tuple(inputs), controls=unique(controls)))


class _Ancestry:
    """Finds the control edges that other paths imply. Each node has a bit set of the ancestors that are waited for."""

    def __init__(self, sweep: Sweep, facts: Facts, needed: Container[str]) -> None:
        self._nodes, self._facts = sweep.nodes, facts
        waited_for: dict[str, None] = {}
        for node in reversed(sweep.graph.nodes.values()):
            if node.controls:
                waited_for.update(dict.fromkeys(node.controls))
            if node.name in waited_for and (node.name not in needed or node.op in PASSING):
                waited_for.update(dict.fromkeys(node.producers()))
        # A fed node does not run for the sake of its data edges.
        tracked = (name for name in waited_for if name not in facts.feeds)
        self._bits = {
            name: bit for bit, name in enumerate(itertools.islice(tracked, _MAX_BITS // (len(sweep.nodes) + 1)))
        }
        self._behind: dict[str, int] = {}
        self.is_empty = not waited_for

    def needed_controls(self, node: Node) -> tuple[str, ...]:
        """Call it for every node, producers first."""
        nodes, behind, bits = self._nodes, self._behind, self._bits
        controls = node.controls and unique(
            name for name in node.controls if nodes[name].op not in SOURCES or nodes[name].controls
        )
        if node.op.endswith("Merge") or node.op == "ControlTrigger":
            return controls
        implied = 0
        for name, _ in node.inputs:
            implied |= behind.get(name, 0) | (1 << bits[name] if name in bits else 0)
        if controls:
            for name in controls:
                implied |= behind.get(name, 0)
            controls = tuple(name for name in controls if name not in bits or not implied >> bits[name] & 1)
            for name in controls:
                implied |= 1 << bits[name] if name in bits else 0
        # Other nodes may cross into another loop, or give a result before all their inputs are there.
        is_strict = node.op == "Switch" or node.op.endswith("VariableOp") or node.op.startswith("ResourceApply")
        if implied and (self._facts.is_pure(node) or (is_strict and node.name not in self._facts.feeds)):
            behind[node.name] = implied
        return controls


def _needed_for_values(graph: Graph, facts: Facts) -> set[str]:
    """The rest are only waited for."""
    needed: set[str] = set()
    for node in reversed(graph.nodes.values()):
        if node.name in needed or not facts.is_free(node):
            needed.add(node.name)
            for name, _ in node.inputs:
                needed.add(name)
    return needed
