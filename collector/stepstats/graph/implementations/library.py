"""The functions of a GraphDef that implement the same interface."""

import enum
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from stepstats.analysis.costs.model import CostModel
from stepstats.analysis.costs.node_cost import NodeCost, parse_input
from stepstats.errors import InputError
from stepstats.graph.functions import BACKWARD_OF, FORWARD_OF, INTERFACE, FunctionLibrary, text_attr
from stepstats.graph.graphdef.inlining import called_function
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.protos import FunctionDef, FunctionDefLibrary, OpDef
from stepstats.trace.devices import device_type

PREFERENCE = "api_preferred_device"


class Kind(enum.StrEnum):
    INFERENCE = "inference"
    FORWARD = "forward"
    BACKWARD = "backward"


class Implementation(NamedTuple):
    name: str
    interface: str
    preferred_device: str  # A type of device, such as "GPU", or "".
    kind: Kind
    partner: str  # The backward function of a forward one, and the other way round.
    signature: OpDef


class ImplementationLibrary:
    """Chooses among the functions of a `GraphDef` that implement the same interface.

    `source` is a `GraphDef`, its library or a `Graph`. A faulty function turns off only its own interface, and
    `problems` lists the faults.
    """

    def __init__(self, source: Any) -> None:
        message = FunctionDefLibrary.FromString(getattr(source, "library", source).SerializeToString())
        self.implementations: dict[str, Implementation] = {}
        self.problems: list[str] = []
        self._groups: defaultdict[tuple[str, Kind], list[Implementation]] = defaultdict(list)
        self._broken: set[str] = set()
        # The outer key is a function and a type of device, and the inner key is the shapes of the arguments.
        self.times: dict[tuple[str, str], dict[Hashable, list[float]]] = {}
        for function in FunctionLibrary(message).functions.values():
            self._add(function)

    def check(self) -> None:
        """Raise InputError if signatures disagree, or if a function prefers a device but has no interface."""
        if self.problems:
            raise InputError("; ".join(self.problems))

    def equivalents(self, function: str) -> list[str]:
        """Return the other functions that can replace `function`, in the order of the library."""
        return [each.name for each in self._group_of(function) if each.name != function]

    def record(self, function: str, device: str, nanoseconds: float, shapes: Hashable = None) -> None:
        """Record that one call of `function` on `device` took `nanoseconds`.

        Only times with equal `shapes` are compared with each other.
        """
        self.times.setdefault((function, device_type(device)), {}).setdefault(shapes, []).append(nanoseconds)

    def learn(self, graph: Any, costs: CostModel) -> dict[str, Hashable]:
        """Record each call in `graph` that `costs` has measured. Return the shapes of each call's arguments."""
        found: dict[str, Hashable] = {}
        for node, cost in self._measured_calls(Graph.of(graph), costs):
            if device_type(cost.device):
                found[node.name] = _argument_shapes(node, cost, costs)
                self.record(called_function(node), cost.device, cost.time.total_ns / cost.count, found[node.name])
        return found

    def best(self, function: str, device: str, shapes: Hashable = None) -> str:
        """Return the function to call instead of `function` on this type of `device`.

        It is the fastest if at least two have been measured with these `shapes`. Otherwise their preferences decide.
        """
        group, kind = self._group_of(function), device_type(device)
        if not group:
            return function
        current = self.implementations[function]
        if current.kind == Kind.BACKWARD and self._group_of(current.partner):
            # The two halves share tensors of their own, so they change together.
            partner = self.implementations[self.best(current.partner, device)].partner
            if any(each.name == partner for each in group):
                return partner
        times = self._comparable_times(group, kind, shapes) if current.kind == Kind.INFERENCE else {}
        if len(times) > 1:
            return min(times, key=lambda name: (times[name], name != function))
        return next((each.name for each in (current, *group) if each.preferred_device == kind != ""), function)

    def _add(self, function: FunctionDef) -> None:
        name, interface = function.signature.name, text_attr(function, INTERFACE)
        if not interface:
            if text_attr(function, PREFERENCE):
                self.problems.append(f"{name} prefers a device but implements no interface")
            return
        kind = Kind.BACKWARD if BACKWARD_OF in function.attr else Kind.INFERENCE
        kind = Kind.FORWARD if FORWARD_OF in function.attr else kind
        partner = text_attr(function, FORWARD_OF) or text_attr(function, BACKWARD_OF)
        new = Implementation(name, interface, text_attr(function, PREFERENCE), kind, partner, function.signature)
        group = self._groups[interface, kind]
        if group and (side := _disagreement(group[0], new)):
            self.problems.append(f"{name} and {group[0].name} both implement {interface}, but their {side} differ")
            self._broken.add(interface)
        group.append(new)
        self.implementations[name] = new

    def _group_of(self, function: str) -> list[Implementation]:
        known = self.implementations.get(function)
        return [] if known is None or known.interface in self._broken else self._groups[known.interface, known.kind]

    def _comparable_times(self, group: list[Implementation], kind: str, shapes: Hashable) -> dict[str, float]:
        """Return each function's time for these shapes.

        Without shapes, return its total over the shapes at which all the functions have been measured.
        """
        measured = {each.name: self.times[each.name, kind] for each in group if (each.name, kind) in self.times}
        if shapes is not None:
            return {name: statistics.median(times[shapes]) for name, times in measured.items() if shapes in times}
        shared = set.intersection(*map(set, measured.values())) if measured else set()
        return {
            name: sum(statistics.median(times[key]) for key in shared) for name, times in measured.items() if shared
        }

    def _measured_calls(self, graph: Graph, costs: CostModel) -> Iterator[tuple[Node, NodeCost]]:
        for node in graph:
            if called_function(node) in self.implementations:
                cost = costs.get(node.name, node.device)
                if cost is not None and cost.count and not cost.may_lack_gpu_time:
                    yield node, cost


def _argument_shapes(node: Node, cost: NodeCost, costs: CostModel) -> Hashable:
    """If any is unknown, the call is compared only with the same node in other runs."""
    ran_with = [port for port in map(parse_input, cost.inputs) if port[1] >= 0]
    shapes = []
    for name, port in ran_with if len(ran_with) == len(node.inputs) else node.inputs:
        producer = costs.get(name, cost.device)
        if producer is None or port not in producer.outputs or producer.outputs[port].shape is None:
            return node.name
        shapes.append(producer.outputs[port].shape)
    return tuple(shapes)


def _disagreement(first: Implementation, second: Implementation) -> str:
    def types(arguments: Iterable[OpDef.ArgDef]) -> list[object]:
        return [(each.type, each.type_attr, each.number_attr, each.type_list_attr, each.is_ref) for each in arguments]

    if first.kind != Kind.BACKWARD and types(first.signature.input_arg) != types(second.signature.input_arg):
        return "inputs"
    if first.kind != Kind.FORWARD and types(first.signature.output_arg) != types(second.signature.output_arg):
        return "outputs"
    return ""
