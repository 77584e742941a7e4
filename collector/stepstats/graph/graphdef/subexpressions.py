"""Merges nodes that compute the same thing."""

from stepstats.graph.graphdef.facts import data_type
from stepstats.graph.graphdef.inlining import Callees
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import Sweep

_STRING = 7
# Maximum and Minimum are not here: with NaN or with -0.0, the order shows.
_COMMUTATIVE = frozenset(
    "Add AddV2 AddN Mul Equal NotEqual LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor SquaredDifference".split()  # noqa: SIM905
)


def merge(graph: Graph, context: Context, callees: Callees) -> Graph:
    sweep, facts = Sweep(graph, context.check_deadline), context.facts
    mutable = facts.mutable(graph.nodes)

    def is_pure(node: Node) -> bool:
        return facts.is_pure(node) or (node.name not in facts.feeds and callees.is_pure_call(node))

    # Attributes are slow to compare, so they are looked at only where all else is equal.
    first_by_edges: dict[object, Node] = {}
    first_by_attrs: dict[object, Node] = {}
    for node in sweep:
        if not is_pure(node) or node.name in mutable:
            continue
        inputs = node.inputs
        if len(inputs) == 2 and inputs[0] > inputs[1] and node.op in _COMMUTATIVE and not _joins_strings(node):
            inputs = inputs[::-1]
        edges = node.op, node.device, inputs, node.controls and frozenset(node.controls)
        if (similar := first_by_edges.setdefault(edges, node)) is node:
            continue
        first_by_attrs.setdefault((edges, facts.fingerprint(similar)), similar)
        first = first_by_attrs.setdefault((edges, facts.fingerprint(node)), node)
        if first is not node and node.name not in facts.keep:
            count = 1 if node.op == "Const" else len(facts.signatures.of(node, "CPU").outputs)
            for index in range(count):
                sweep.moved_outputs[node.name, index] = first.name, index
            sweep.moved_controls[node.name] = (first.name,)
            sweep.skip(node.name)
    return sweep.finish(lambda node: node.name not in facts.keep and is_pure(node))


def _joins_strings(node: Node) -> bool:
    return node.op == "Add" and data_type(node) == _STRING
