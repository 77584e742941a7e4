"""Replaces calls with their functions' bodies.

Only a function without effects is inlined. Two calls share the state of a function's random ops, which two copies
would not, and a call also orders all that it does against its caller.
"""

import functools
import operator

from stepstats.errors import InputError
from stepstats.graph.functions import INTERFACE, FunctionLibrary
from stepstats.graph.graphdef.bodies import Body, why_left_alone
from stepstats.graph.graphdef.facts import NOTES, has_unknown_fields
from stepstats.graph.graphdef.tensors import type_attrs
from stepstats.graph.model import Graph
from stepstats.graph.node import Node, Port
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import Sweep, is_barrier, unique
from stepstats.protos import AttrValue

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_CALLING = CALLS | {"StatelessIf", "StatelessWhile", "StatelessCase"}
_BRANCHING = ("Switch", "SwitchN", "Enter", "Recv")
# Any other attribute may ask for a compiler, an executor or a cluster.
_CALL_ATTRS = NOTES | frozenset(
    "f Tin Tout config config_proto executor_type _class _read_only_resource_inputs _collective_manager_ids "  # noqa: SIM905
    "_gradient_op_type _disable_call_shape_inference _acd_function_control_output".split()
)
_COMPILING_ATTRS = frozenset({"_XlaMustCompile", "_noinline"})  # With these a call stays, but computes the same.


class Callees:
    """The functions of one library that can be inlined. It serves the main graph and all the bodies."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.header, self._context = graph.header, context
        self._library = FunctionLibrary(graph.library)
        self._pure = self._pure_functions()
        self._bodies: dict[str, Body | None] = {}

    def body(self, name: str, notes: list[str]) -> Body | None:
        if name in self._pure and name not in self._bodies:
            function, self._bodies[name] = self._library.functions[name], None
            # An implementation stays a call, so that another can be chosen once the call has a device.
            is_marked = INTERFACE in function.attr or ("_noinline" in function.attr and function.attr["_noinline"].b)
            if not is_marked and not why_left_alone(function):
                try:
                    self._bodies[name] = Body(function, Graph(header=self.header), self._context.facts.signatures)
                except InputError as error:
                    notes.append(f"{name} is not inlined: {error}")
        return self._bodies.get(name)

    def is_pure_call(self, node: Node) -> bool:
        """Whether its results depend on its inputs alone. An implementation may yet be swapped for one with effects."""
        name = called_function(node)
        if name not in self._pure or INTERFACE in self._library.functions[name].attr:
            return False
        is_understood = _CALL_ATTRS.issuperset(key for key in node.attr if key not in _COMPILING_ATTRS)
        return is_understood and not has_unknown_fields(node)

    def _pure_functions(self) -> set[str]:
        """One that reaches itself is not among them."""
        library, waiting_for = self._library, {}
        for name, function in library.functions.items():
            nodes = (Node("", message.op, source=message) for message in function.node_def)
            calls = [node for node in nodes if not self._context.facts.is_pure(node)]
            if all(
                (node.op in _CALLING or node.op in library.functions) and any(library.called_by(node)) for node in calls
            ):
                waiting_for[name] = {each for node in calls for each in library.called_by(node)}
        pure: set[str] = set()
        while ready := [name for name, called in waiting_for.items() if name not in pure and called <= pure]:
            self._context.check_deadline()
            pure.update(ready)
        return pure


def inline(graph: Graph, context: Context, callees: Callees, max_added_nodes: int) -> Graph:
    return _Inliner(graph, context, callees).run(len(graph) + max_added_nodes)


class _Inliner:
    def __init__(self, graph: Graph, context: Context, callees: Callees) -> None:
        self._graph, self._context, self._facts, self._callees = graph, context, context.facts, callees
        self._has_branches = any(node.op.endswith(_BRANCHING) for node in graph)

    def run(self, limit: int) -> Graph:
        """Each round inlines one level of calls."""
        graph = self._graph
        while True:
            sweep, mutable = Sweep(graph, self._context.check_deadline), self._facts.mutable(graph.nodes)
            for node in sweep:
                if (body := self._body_of(node)) is None or len(node.inputs) != len(body.arguments):
                    continue
                if len(sweep.nodes) + len(body.graph) > limit:
                    self._context.notes[:] = ["some calls stay: inlining them would add too many nodes"]
                elif node.name not in mutable:
                    self._expand(sweep, node, body)
            if (result := sweep.finish(self._facts.is_free)) is graph:
                return graph
            graph = result

    def _body_of(self, call: Node) -> Body | None:
        if call.name in self._facts.keep or call.name in self._facts.feeds:
            return None
        if (body := self._callees.body(called_function(call), self._context.notes)) is None or has_unknown_fields(call):
            return None
        asked = [key for key in call.attr if key not in _CALL_ATTRS and call.attr[key] != AttrValue(b=False)]
        return None if asked or ("executor_type" in call.attr and call.attr["executor_type"].s) else body

    def _expand(self, sweep: Sweep, call: Node, body: Body) -> None:
        """The body runs only if the call would have, and its results wait for all that the call's did."""
        ports: dict[str, Port] = {}  # This maps each argument to the port that feeds it.
        for name, port in zip(body.arguments, call.inputs, strict=True):
            if not self._facts.can_wait_on(sweep.nodes[port[0]]):
                port = self._identity(sweep, call, name, port, body.graph[name], ()), 0
            ports[name] = port
        producers = unique(name for name, _ in ports.values())
        gate = unique((*call.controls, *producers)) if self._has_branches else call.controls
        inner = [node for node in body.graph if node.op not in ("_Arg", "_Retval")]
        firsts = {node.name for node in inner if all(name in ports for name in node.producers())}
        entry = self._gathered(sweep, call, "entry", gate, len(firsts))

        names = {name: port[0] for name, port in ports.items()}
        for node in inner:
            names[node.name] = sweep.names.like(f"{call.name}/{node.name}")
            inputs = tuple(ports.get(name) or (names[name], index) for name, index in node.inputs)
            controls = unique((*(names[name] for name in node.controls), *(entry if node.name in firsts else ())))
            if "_class" in node.attr:
                prefix = f"loc:@{call.name}/".encode()
                groups = [prefix + each.removeprefix(b"loc:@") for each in node.attr["_class"].list.s]
                node = node.with_attrs(_class=AttrValue(list=AttrValue.ListValue(s=groups)))
            sweep.put(Node(names[node.name], node.op, inputs, controls, node.device or call.device, node.source))

        finished = unique((*producers, *call.controls, *(names[name] for name in body.function.control_ret.values())))
        finished = self._gathered(sweep, call, "exit", finished, len(body.results))
        # For each node of the body, a bit for each of `finished` that it waits for anyway.
        bits = {name: 1 << place for place, name in enumerate(finished)}
        of_gate, behind = sum(bits.get(name, 0) for name in gate), dict[str, int]()
        for node in body.graph:
            own = bits.get(names.get(node.name, ""), 0) | (of_gate if node.name in firsts else 0)
            behind[node.name] = functools.reduce(operator.or_, map(behind.__getitem__, node.producers()), own)
        ends = list(finished)
        for index, name in enumerate(body.results):
            [(source, slot)] = body.graph[name].inputs
            port = ports.get(source) or (names[source], slot)
            if waits := tuple(each for each in finished if not behind[source] & bits[each]):
                port = self._identity(sweep, call, f"output_{index}", port, body.graph[name], waits), 0
            sweep.moved_outputs[call.name, index] = port
            ends.append(port[0])
        sweep.put(Node(call.name, "NoOp", (), unique(ends), call.device))
        sweep.skip(call.name)

    @staticmethod
    def _gathered(sweep: Sweep, call: Node, label: str, waits: tuple[str, ...], waiters: int) -> tuple[str, ...]:
        """Many wait for many through one NoOp."""
        if not is_barrier(len(waits), waiters):
            return waits
        return (sweep.put(Node(sweep.names.like(f"{call.name}/{label}"), "NoOp", (), waits, call.device)).name,)

    @staticmethod
    def _identity(sweep: Sweep, call: Node, label: str, port: Port, typed: Node, waits: tuple[str, ...]) -> str:
        name = sweep.names.like(f"{call.name}/{label}")
        return sweep.put(Node(name, "Identity", (port,), waits, call.device, type_attrs(T=typed.attr["T"].type))).name


def called_function(node: Node) -> str:
    """The name that a call gives. For any other node it is the op, which no function has."""
    return node.attr["f"].func.name if node.op in CALLS and "f" in node.attr else node.op
