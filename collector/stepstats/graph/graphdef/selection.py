"""Points each call at the best implementation for its device."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from stepstats.errors import InputError
from stepstats.graph.graphdef.inlining import CALLS
from stepstats.graph.implementations.library import Implementation, ImplementationLibrary, Kind
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import Sweep
from stepstats.protos import AttrValue, OpDef
from stepstats.trace.devices import device_type

_SPECIALIZED = "_specialized_for_"  # TensorFlow has made such a copy for one call, and changed its signature.


def select(
    graph: Graph, context: Context, library: ImplementationLibrary, shapes: Mapping[str, Hashable], default_device: str
) -> Graph:
    """`shapes` has those of each measured call's arguments."""
    sweep = Sweep(graph, context.check_deadline)
    forwards: dict[str, Implementation] = {}  # The calls whose outputs have changed.
    for node in sweep:
        if node.op in ("Case", "StatelessCase") and node.inputs:
            _fix_device_index(sweep, context, node, node.device or default_device)
        if forwards and node.op == "Identity" and node.inputs and node.inputs[0][0] in forwards:
            outputs, index = forwards[node.inputs[0][0]].signature.output_arg, node.inputs[0][1]
            if index < len(outputs):
                sweep.put(_without_hints(node.with_attrs(T=AttrValue(type=outputs[index].type))))
            sweep.skip(node.name)
        for key, name in _named_implementations(node, library):
            if not (device := device_type(node.device) or device_type(default_device)):
                raise InputError(f"{node.name} calls an implementation but has no device, so none can be chosen")
            best = library.implementations[library.best(name, device, shapes.get(node.name, node.name))]
            if best.name != name and (best.kind == Kind.INFERENCE or node.op in CALLS or not key):
                node = sweep.put(_calling(sweep, node, key, best))
                if best.kind == Kind.FORWARD:
                    forwards[node.name] = best
    result = sweep.finish(context.facts.is_free)
    for node in result if forwards else ():
        for name, index in node.inputs:
            if name in forwards and index >= len(forwards[name].signature.output_arg):
                raise InputError(f"{node.name} needs output {index} of {name}, which {forwards[name].name} lacks")
    return result


def _named_implementations(node: Node, library: ImplementationLibrary) -> list[tuple[str, str]]:
    """Each with the attribute that names it, or "" for the op."""
    if not library.implementations:
        return []
    named = [("", node.op), *((key, value.func.name) for key, value in node.attr.items() if value.HasField("func"))]
    return [(key, name) for key, name in named if name in library.implementations and _SPECIALIZED not in name]


def _calling(sweep: Sweep, node: Node, key: str, function: Implementation) -> Node:
    if key:
        value = AttrValue()
        value.CopyFrom(node.attr[key])
        value.func.name = function.name
        node = node.with_attrs(**{key: value})
    else:
        node = node._replace(op=function.name)
    if function.kind == Kind.INFERENCE:
        return node
    # A forward function has its own extra outputs, and its backward function takes them as its last inputs.
    signature = function.signature
    if key:
        node = node.with_attrs(Tin=_types(signature.input_arg), Tout=_types(signature.output_arg))
    inputs = list(node.inputs[: len(signature.input_arg)])
    if missing := len(signature.input_arg) - len(inputs):
        name, last = inputs[-1]
        if sweep.nodes[name].op == "Identity":
            name, last = sweep.nodes[name].inputs[0]
        inputs += [(name, last + 1 + index) for index in range(missing)]
    return _without_hints(node._replace(inputs=tuple(inputs)))


def _without_hints(node: Node) -> Node:
    """They describe the old outputs."""
    node = node.with_attrs(_output_shapes=None)
    node.source.ClearField("experimental_type")
    return node


def _types(arguments: Iterable[OpDef.ArgDef]) -> AttrValue:
    return AttrValue(list=AttrValue.ListValue(type=[argument.type for argument in arguments]))


def _fix_device_index(sweep: Sweep, context: Context, case: Node, device: str) -> None:
    """The position of the Case's type of device among those listed, or else their number."""
    index, kind = sweep.nodes[case.inputs[0][0]], device_type(device)
    if index.op == "DeviceIndex" and kind and "device_names" in index.attr and index.name not in context.feeds:
        names = [name.decode(errors="replace") for name in index.attr["device_names"].list.s]
        value = np.array(names.index(kind) if kind in names else len(names), np.int32)
        sweep.put(context.facts.constant(index.name, value, index.controls, index))
