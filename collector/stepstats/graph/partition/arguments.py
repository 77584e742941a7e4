"""A graph's arguments and results: making them from feeds and fetches, and renumbering them in each part."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stepstats.analysis.costs.node_cost import parse_input
from stepstats.errors import InputError
from stepstats.graph.model import Graph
from stepstats.graph.node import FreshNames, Node, Port, spell
from stepstats.graph.partition.signatures import Signatures, is_on_host
from stepstats.protos import AttrValue, NodeDef

ARGUMENT_OPS, RESULT_OPS = frozenset({"_Arg", "_DeviceArg"}), frozenset({"_Retval", "_DeviceRetval"})


class Position(NamedTuple):
    """Where an argument or a result of a part was in the whole graph."""

    index: int  # type: ignore[assignment]
    sub_index: int  # Its place in a packed argument, or -1.
    on_host: bool


def renumber(nodes: Iterable[NodeDef], device_type: str, ints_on_device: bool) -> tuple[Position, ...]:
    """Numbers these arguments, or results, from 0. Returns what they were, in the new order."""
    found = []
    for node in nodes:
        if "index" not in node.attr or "T" not in node.attr:
            raise InputError(f"{node.name} lacks the attribute index or T")
        sub_index = node.attr["sub_index"].i if "sub_index" in node.attr else -1
        on_host = is_on_host(node.attr["T"].type, device_type, ints_on_device or node.op.startswith("_Device"))
        found.append((Position(node.attr["index"].i, sub_index, on_host), node))
    found.sort(key=lambda each: each[0][:2])
    for number, (_, node) in enumerate(found):
        node.attr["index"].i = number
    return tuple(position for position, _ in found)


def for_run(graph: Graph, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str], client: str) -> Graph:
    """What a session would run: feeds and fetches become arguments and results on `client`, and the rest is pruned."""
    signatures, result = Signatures(graph), graph.copy()
    names = FreshNames(result.nodes)

    def add(op: str, port: Port, index: int, inputs: tuple[Port, ...] = ()) -> str:
        if not (dtype := signatures.of(graph[port[0]], "CPU").output(port[1]).dtype):
            raise InputError(f"{spell(port)} is no output, or its type is not known")
        source = NodeDef(attr={"T": AttrValue(type=dtype), "index": AttrValue(i=index)})  # type: ignore[arg-type]
        name = names.like(f"{op.lower()}_{port[0]}_{port[1]}_{index}")
        return result.add(Node(name, op, inputs, (), client, source)).name

    for reference in (*feeds, *fetches, *targets):
        if parse_input(reference)[0] not in graph:
            raise InputError(f"no node is named {reference}")
    fed = {port: (add("_Arg", port, index), 0) for index, port in enumerate(map(parse_input, feeds))}
    if len(fed) < len(feeds):
        raise InputError("a tensor is fed twice")
    # Waiting for a placeholder means waiting for what it is fed.
    replaced = {name: argument for (name, _), (argument, _) in fed.items() if graph[name].op == "Placeholder"}
    for node in graph if fed else ():
        inputs = tuple(fed.get(port, port) for port in node.inputs)
        result.nodes[node.name] = node._replace(
            inputs=inputs, controls=tuple(replaced.get(name, name) for name in node.controls)
        )
    kept = [add("_Retval", port, i, (fed.get(port, port),)) for i, port in enumerate(map(parse_input, fetches))]
    kept += (parse_input(name)[0] for name in targets)
    if kept:
        needed = result.ancestors((*kept, *(name for name, _ in fed.values())))
        result.nodes = {name: node for name, node in result.nodes.items() if name in needed}
    else:
        result.nodes = {name: node for name, node in result.nodes.items() if name not in replaced}
    return result
