"""Splits a graph by assigned device."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepstats.errors import InputError
from stepstats.garbage import paused_gc
from stepstats.graph.functions import FunctionLibrary
from stepstats.graph.model import Graph
from stepstats.graph.node import FreshNames, Port
from stepstats.graph.partition.arguments import ARGUMENT_OPS, RESULT_OPS, Position, for_run, renumber
from stepstats.graph.partition.devices import assigned_devices, full_name
from stepstats.graph.partition.signatures import Signatures
from stepstats.graph.partition.transfers import INCARNATION, TRANSFER_OPS, Splitter
from stepstats.protos import FunctionDef, GraphDef, NodeDef
from stepstats.trace.devices import device_type

_LOCAL_INCARNATION, _UNKNOWN_INCARNATION = 1, 0


@dataclass(frozen=True)
class Part:
    """The part of a graph that one device runs. `partition()` returns these."""

    device: str
    graph_def: GraphDef
    arguments: tuple[Position, ...]  # They are in the order of their new indexes.
    results: tuple[Position, ...]
    function_name: str  # Neither the library nor another part has it.

    def to_function(self) -> FunctionDef:
        """Return the part as a `FunctionDef` called `function_name`.

        A node that no result depends on, such as a send, becomes a control output.
        """
        graph, function = Graph.of(self.graph_def), FunctionDef()
        signatures, consumers, names = Signatures(graph), graph.consumers(), FreshNames(graph.nodes)
        function.signature.name, function.signature.is_stateful = self.function_name, True
        arguments, results = (
            sorted((node for node in graph if node.op in ops), key=lambda node: node.attr["index"].i)
            for ops in (ARGUMENT_OPS, RESULT_OPS)
        )
        renamed = {node.name: names.numbered("argument") for node in arguments}

        def tensor(port: Port) -> str:
            if port[0] in renamed:
                return renamed[port[0]]
            if not (slot := signatures.of(graph[port[0]], "CPU").output(port[1])).argument:
                raise InputError(f"the outputs of {graph[port[0]].op} have no known names")
            return f"{port[0]}:{slot.argument}:{slot.position}"

        for node in arguments:
            function.signature.input_arg.add(name=renamed[node.name], type=node.attr["T"].type)
        for node in results:
            output = function.signature.output_arg.add(name=names.numbered("result"), type=node.attr["T"].type)
            function.ret[output.name] = tensor(node.inputs[0])
        awaited = {name for result in results for name in result.controls}
        for node in graph:
            if node.op not in ARGUMENT_OPS and node.op not in RESULT_OPS:
                node.write_to(message := function.node_def.add())
                message.input[:] = [*map(tensor, node.inputs), *("^" + renamed.get(n, n) for n in node.controls)]
                if not consumers[node.name] or node.name in awaited:
                    function.signature.control_output.append(node.name)
                    function.control_ret[node.name] = node.name
        return function


@paused_gc()
def partition(
    source: Any,
    *,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    targets: Sequence[str] = (),
    default_device: str = "",
    incarnations: Mapping[str, int] | None = None,
    ints_on_device: bool = False,
    name: str = "partition",
) -> list[Part]:
    """Split a graph into one graph for each device, as `stepstats partition` does.

    An edge between two devices becomes a pair of nodes that send and receive.

    Args:
        source: A `Graph` or a `GraphDef` whose nodes have devices. It is not changed.
        feeds: The outputs whose values you will supply. They become `_Arg` nodes on CPU:0.
        fetches: The outputs that you want back. They become `_Retval` nodes on CPU:0.
        targets: Other nodes that must run. What no fetch or target needs is left out.
        default_device: The device of nodes that have none. It also completes partial names, such as "/job:ps".
        incarnations: Each device's incarnation number. Without any, all are 1. With some, the others are 0.
        ints_on_device: Do not mark int32 arguments and results for host memory.
        name: The start of each part's `function_name`.

    Returns:
        One `Part` for each device, in order of device.

    Example:
        from stepstats.graph.partition import partition
        from stepstats.protos import GraphDef

        graph = GraphDef()
        graph.node.add(name="x", op="Placeholder", device="/cpu:0").attr["dtype"].type = "DT_FLOAT"
        graph.node.add(name="y", op="Relu", input=["x"], device="/gpu:0").attr["T"].type = "DT_FLOAT"
        on_host, on_gpu = partition(graph, feeds=["x"], fetches=["y"])
    """
    graph = Graph.of(source)
    if graph.origin is not None:
        raise TypeError("a graph from PyTorch has no sends and receives: use split_stages")
    if feeds or fetches or targets:
        graph = for_run(graph, feeds, fetches, targets, full_name("CPU:0", default_device))
    signatures, library = Signatures(graph), FunctionLibrary(graph.library)
    devices, incarnation = assigned_devices(graph, signatures, default_device), _incarnation_of(incarnations)
    has_transfers = any(node.op in TRANSFER_OPS for node in graph)
    has_positions = any(node.op in ARGUMENT_OPS or node.op in RESULT_OPS for node in graph)
    messages, parts = Splitter(graph, devices, signatures, incarnation).split(), []
    for device in sorted(messages, key=_natural_order):
        message = messages[device]
        if graph.header.HasField("versions"):
            message.versions.CopyFrom(graph.header.versions)
        if library.functions:
            called = library.reachable(node for node in graph if devices[node.name] == device)
            message.library.CopyFrom(library.to_message(called))
        bodies = (function.node_def for function in message.library.function)
        for node in itertools.chain(message.node if has_transfers else (), *bodies):
            _fill_incarnation(node, incarnation)
        arguments, results = (
            renumber((node for node in message.node if node.op in ops), device_type(device), ints_on_device)
            if has_positions
            else ()
            for ops in (ARGUMENT_OPS, RESULT_OPS)
        )
        parts.append(Part(device, message, arguments, results, library.fresh_name(name)))
    return parts


def _natural_order(device: str) -> tuple[str, int]:
    prefix, _, index = device.rpartition(":")
    return prefix, int(index)


def _incarnation_of(incarnations: Mapping[str, int] | None) -> Callable[[str], int]:
    if incarnations is None:
        return lambda device: _LOCAL_INCARNATION
    if not all(-(1 << 63) <= number < 1 << 64 for number in incarnations.values()):
        raise InputError("an incarnation must fit in 64 bits")
    # TensorFlow draws them unsigned, and an attribute is signed.
    known = {
        full_name(device): number - (1 << 64) if number >= 1 << 63 else number
        for device, number in incarnations.items()
    }
    return lambda device: known.get(full_name(device), _UNKNOWN_INCARNATION)


def _fill_incarnation(node: NodeDef, incarnation: Callable[[str], int]) -> None:
    """Set the incarnation of a send or a receive that the graph already had, if it lacks one."""
    if node.op in TRANSFER_OPS and "send_device" in node.attr and node.attr["send_device"].s:
        attr = node.attr[INCARNATION]
        attr.i = attr.i or incarnation(node.attr["send_device"].s.decode(errors="replace"))
