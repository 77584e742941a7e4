"""Lays node costs out as a CostGraphDef."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from stepstats.analysis.costs.node_cost import NodeCost, TimeSource, parse_input
from stepstats.protos import CostGraphDef, GraphDef, NodeDef
from stepstats.trace.devices import parse_device

SOURCE, SINK = "_SOURCE", "_SINK"

# A GraphDef does not say how many outputs an op has. These ops have some that can go both unrecorded and unused.
_OUTPUT_COUNTS = {"Merge": 2, "RefMerge": 2, "Switch": 2, "RefSwitch": 2, "_Recv": 1, "_HostRecv": 1}
_SENDS = ("_Send", "_HostSend")
_MAX_OUTPUTS = 100_000
_EXACT_SOURCES = (TimeSource.HARDWARE, TimeSource.HOST)

_Item = TypeVar("_Item", NodeCost, CostGraphDef.Node)


def partition_device(graph: GraphDef) -> str:
    return graph.node[0].device if graph.node else ""


class Nearest(Generic[_Item]):
    """Of what has one name on several devices: the first on a given device, or else in its task, or else anywhere."""

    def __init__(self, items: Iterable[_Item]) -> None:
        self._by_place: dict[str | None, dict[str, _Item]] = defaultdict(dict)  # Then by name.
        for item in items:
            self.add(item)

    def add(self, item: _Item) -> None:
        for place in _places(item.device):
            self._by_place[place].setdefault(item.name, item)

    def get(self, name: str, device: str) -> _Item | None:
        for place in _places(device):
            if (item := self._by_place[place].get(name)) is not None:
                return item
        return None


def _places(device: str) -> tuple[str | None, ...]:
    return device, f"task {parse_device(device).task}", None


def append_recorded(message: CostGraphDef, costs: Sequence[NodeCost]) -> None:
    """Nodes that have no graph but their declared inputs. An input that was never recorded gets an empty node."""
    first_id = len(message.node)
    nodes = Nearest(_add_node(message, cost.name, cost.device, cost) for cost in costs)

    def producer(name: str, consumer: CostGraphDef.Node) -> CostGraphDef.Node:
        if (node := nodes.get(name, consumer.device)) is None:
            nodes.add(node := _add_node(message, name, "", None))
        return node

    for offset, cost in enumerate(costs):
        _add_edges(message.node[first_id + offset], cost.inputs, producer)


def append_graph(message: CostGraphDef, graph: GraphDef, cost_of: Callable[[str, str], NodeCost | None]) -> None:
    """The graph's nodes in order, between a _SOURCE and a _SINK, as TensorFlow writes them."""
    source = _add_node(message, SOURCE, "", cost_of(SOURCE, partition_device(graph)))
    sink = _add_node(message, SINK, "", None)
    by_name = {}
    for node in graph.node:
        cost = cost_of(node.name, node.device)
        by_name[node.name] = added = _add_node(message, node.name, node.device or (cost.device if cost else ""), cost)
        added.is_final = node.op in _SENDS
        _pad_outputs(added, _declared_outputs(node))

    consumed = set()

    def producer(name: str, consumer: CostGraphDef.Node) -> CostGraphDef.Node:
        consumed.add(name)
        if name not in by_name:
            by_name[name] = _add_node(message, name, "", None)
        return by_name[name]

    for node in graph.node:
        _add_edges(by_name[node.name], node.input, producer)
        if not node.input:
            by_name[node.name].control_input.append(source.id)

    # A session copies each graph before it runs it, which repeats this edge. It also leaves this attribute.
    ran_in_session = any("_XlaHasReferenceVars" in node.attr for node in graph.node)
    sink.control_input.extend([source.id] * (2 if ran_in_session else 1))
    sink.control_input.extend(node.id for name, node in by_name.items() if name not in consumed)


def _declared_outputs(node: NodeDef) -> int:
    if "_output_shapes" in node.attr:
        return len(node.attr["_output_shapes"].list.shape)
    return _OUTPUT_COUNTS.get(node.op, 0)


def _add_node(message: CostGraphDef, name: str, device: str, cost: NodeCost | None) -> CostGraphDef.Node:
    node = message.node.add(name=name, device=device, id=len(message.node))
    if cost is None:
        return node
    node.compute_cost = cost.compute_cost_micros
    node.inaccurate = cost.source not in _EXACT_SOURCES or cost.may_lack_gpu_time
    node.temporary_memory_size = cost.temporary_bytes
    node.persistent_memory_size = cost.persistent_bytes
    for slot, output in cost.outputs.items():
        if not 0 <= slot < _MAX_OUTPUTS:
            continue
        _pad_outputs(node, slot + 1)
        info = node.output_info[slot]
        # A persistent output is already counted in persistent_memory_size.
        info.size = 0 if output.persistent and output.alias_of_input is None else output.bytes
        info.alias_input_port = -1 if output.alias_of_input is None else output.alias_of_input
        info.dtype = output.dtype  # type: ignore[assignment]
        info.shape.unknown_rank = output.shape is None
        for size in output.shape or ():
            info.shape.dim.add(size=size)
    return node


def _pad_outputs(node: CostGraphDef.Node, count: int) -> None:
    for _ in range(len(node.output_info), count):
        node.output_info.add(size=-1, alias_input_port=-1).shape.unknown_rank = True


def _add_edges(
    node: CostGraphDef.Node, inputs: Sequence[str], producer: Callable[[str, CostGraphDef.Node], CostGraphDef.Node]
) -> None:
    for name, port in map(parse_input, inputs):
        preceding = producer(name, node)
        if port < 0:
            node.control_input.append(preceding.id)
        else:
            _pad_outputs(preceding, port + 1)
            node.input_info.add(preceding_node=preceding.id, preceding_port=port)
    node.control_input.sort()
