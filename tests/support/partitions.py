"""Compares partitioned graphs by structure: generated names depend on the order in which things were built."""

import re
from collections import Counter

from stepstats.graph.model import Graph

_GENERATED = re.compile(r".*/_\d+")
# The first two name whichever consumer came first, and a session adds the others.
_IGNORED = ("tensor_name", "_dst", "_XlaHasReferenceVars", "_output_shapes", "_class")


def structure(graph_defs):
    """How often each node occurs. One that partitioning made is known by what it is, and by all that leads to it."""
    nodes = [node for graph_def in graph_defs for node in Graph.of(graph_def)]
    assert len({node.name for node in nodes}) == len(nodes)
    sends = {node.attr["tensor_name"].s: node.name for node in nodes if node.op.endswith("Send")}
    receives = [node.attr["tensor_name"].s for node in nodes if node.op.endswith("Recv")]
    assert sorted(receives) == sorted(sends)
    labels = {node.name: "" if _GENERATED.fullmatch(node.name) else node.name for node in nodes}

    def describe(node):
        attrs = sorted((key, str(value)) for key, value in node.attr.items() if key not in _IGNORED)
        sender = labels[sends[node.attr["tensor_name"].s]] if node.op.endswith("Recv") else ""
        inputs = tuple((labels[name], port) for name, port in node.inputs)
        return node.op, node.device, tuple(attrs), sender, inputs, frozenset(labels[name] for name in node.controls)

    for _ in range(12):
        labels |= {n.name: f"{n.op} {hash(describe(n))}" for n in nodes if _GENERATED.fullmatch(n.name)}
    return Counter((labels[node.name], *describe(node)) for node in nodes)
