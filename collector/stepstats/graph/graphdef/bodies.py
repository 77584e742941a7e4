"""A function's body as a Graph, and back. Inside a function, an input is written `node:output:index`."""

import dataclasses
from collections import Counter

from stepstats.errors import InputError
from stepstats.graph.graphdef.tensors import type_attrs
from stepstats.graph.model import Graph
from stepstats.graph.node import FreshNames, Node, Port
from stepstats.graph.partition.signatures import Signatures
from stepstats.protos import FunctionDef, NodeDef

_MUST_COMPILE = ("_XlaMustCompile", "_XlaCompile", "_tf_data_function")


class Body:
    """Arguments are `_Arg` nodes and results `_Retval` nodes. Raises InputError if the function is malformed."""

    def __init__(self, function: FunctionDef, outer: Graph, signatures: Signatures) -> None:
        self.function, self.signatures = function, signatures
        self.graph = Graph(header=outer.header)
        self.arguments = [argument.name for argument in function.signature.input_arg]
        self.results: list[str] = []
        self._guessed: dict[Port, str] = {}  # The spelling of each port that we numbered without knowing its op.
        self._guesses = Counter[str]()  # By node.
        self._ports: dict[str, Port] = {}

        for argument in function.signature.input_arg:
            self.graph.add(Node(argument.name, "_Arg", source=type_attrs(T=argument.type)))
        for message in function.node_def:
            self.graph.add(Node(message.name, message.op, device=message.device, source=message))
        for message in function.node_def:
            inputs = tuple(self._port(each) for each in message.input if not each.startswith("^"))
            controls = tuple(each[1:] for each in message.input if each.startswith("^"))
            self.graph.nodes[message.name] = self.graph[message.name]._replace(inputs=inputs, controls=controls)
        names = FreshNames(self.graph.nodes)
        for result in function.signature.output_arg:
            if result.name not in function.ret:
                raise InputError(f"nothing gives the result {result.name}")
            inputs = (self._port(function.ret[result.name]),)
            node = Node(names.like(f"{result.name}_result"), "_Retval", inputs, source=type_attrs(T=result.type))
            self.results.append(self.graph.add(node).name)
        self.keep = frozenset({*self.arguments, *self.results, *function.control_ret.values()})
        if missing := self.keep - self.graph.nodes.keys():
            raise InputError(f"the control result {min(missing)} is no node")
        self.graph.check_edges()
        self.graph.sort()

    def to_function(self, graph: Graph) -> FunctionDef:
        """The same function with another body."""
        function = FunctionDef()
        function.CopyFrom(self.function)
        del function.node_def[:]
        graph = dataclasses.replace(graph, nodes=dict(graph.nodes))
        for result, name in zip(function.signature.output_arg, self.results, strict=True):
            # A result cannot have control inputs, but an Identity before it can.
            if (node := graph.nodes.pop(name)).controls:
                node = Node(name, "Identity", ((graph.add(node._replace(op="Identity")).name, 0),))
            function.ret[result.name] = self._spell(graph, node.inputs[0])
        arguments = set(self.arguments)
        for node in graph:
            if node.name not in arguments:
                message: NodeDef = function.node_def.add()
                node.write_to(message)
                controls = ("^" + name for name in node.controls)
                message.input[:] = [*(self._spell(graph, port) for port in node.inputs), *controls]
        return function

    def _port(self, reference: str) -> Port:
        if reference in self._ports:
            return self._ports[reference]
        name, *parts = reference.split(":")
        node = self.graph.nodes.get(name)
        if node is None or len(parts) != (0 if node.op == "_Arg" else 2):
            raise InputError(f"the input {reference} is not one output of a node")
        slots = self.signatures.of(node, "CPU").outputs if parts else ()
        spellings = [[slot.argument, str(slot.position)] for slot in slots if slot.argument]
        if not parts:
            port = name, 0
        elif parts in spellings:
            port = name, spellings.index(parts)
        elif spellings:
            raise InputError(f"{name} has no output {':'.join(parts)}")
        else:
            port = name, self._guesses[name]
            self._guesses[name] += 1
            self._guessed[port] = reference
        self._ports[reference] = port
        return port

    def _spell(self, graph: Graph, port: Port) -> str:
        node = graph[port[0]]
        if node.op == "_Arg" or port in self._guessed:
            return self._guessed.get(port, node.name)
        slot = self.signatures.of(node, "CPU").output(port[1])
        if not slot.argument:
            raise InputError(f"cannot name output {port[1]} of {node.name}, whose op is {node.op}")
        return f"{node.name}:{slot.argument}:{slot.position}"


def why_left_alone(function: FunctionDef) -> str:
    """Empty if its body may be rewritten."""
    arguments = *function.signature.input_arg, *function.signature.output_arg
    if function.signature.attr or not all(each.type and not each.number_attr for each in arguments):
        return "its types are parameters"
    if any(key in function.attr and function.attr[key].b for key in _MUST_COMPILE):
        return "it is for XLA or tf.data"
    if "_implements" in function.attr:
        return "converters recognise it by its body"
    return ""
